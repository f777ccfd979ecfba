"""The `opwright` command. It exits with 0 if all is well, 1 for problems and 2 for wrong usage."""

import argparse
import io
import re
import sys
from collections.abc import Sequence

from opwright import __version__
from opwright.diagnostics import Diagnostic
from opwright.errors import OpwrightError, SpecError
from opwright.explain import explain
from opwright.formula.dtypes import DEVICES
from opwright.loading import import_files
from opwright.project import Generated, Project, open_project
from opwright.report import render_concise, render_full, render_json, wants_colour
from opwright.writer import apply_changes, plan_changes


def _mesh(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", text):
        raise argparse.ArgumentTypeError("write the size of each mesh dim, as in 2x4")
    return tuple(map(int, re.split("[x,]", text)))


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("directory", metavar="DIR", nargs="?", default=".", help="the project")
    shared.add_argument("--specs", metavar="PATH", help="the spec folder (default: DIR/specs)")
    shared.add_argument(
        "--out", metavar="PATH", help="the folder that gets the package (default: DIR/generated)"
    )
    shared.add_argument("--package", metavar="NAME", help="the package and torch.ops namespace")
    shared.add_argument(
        "--allow-missing",
        action="store_true",
        help="only warn of a missing kernel, rule or cross-reference",
    )
    shared.add_argument(
        "--format", choices=("full", "concise", "json"), default="full", help="how to show problems"
    )

    parser = argparse.ArgumentParser("opwright", description="PyTorch operators from YAML.")
    parser.add_argument("--version", action="version", version=f"opwright {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("check", parents=[shared], help="report every problem in the specs")
    generate = commands.add_parser("generate", parents=[shared], help="write the package")
    generate.add_argument(
        "--check", action="store_true", help="write nothing; show a diff and fail if it is stale"
    )
    build = commands.add_parser("build", parents=[shared], help="compile ahead of first use")
    build.add_argument("--device", choices=DEVICES, default="cpu", help="(default: cpu)")
    named = argparse.ArgumentParser(add_help=False)
    named.add_argument("op", metavar="OP")
    shown = commands.add_parser(
        "explain",
        parents=[named, shared],
        help="show an op's schema, kernels, backward and sharding",
    )
    shown.add_argument("--mesh", type=_mesh, metavar="2x4", help="also show a call on this mesh")
    shown.add_argument(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an attribute, or a tensor such as x=8x6:S0,P; repeat it for the items of a list",
    )
    shown.add_argument("--itemsize", type=int, default=4, metavar="BYTES", help="(default: 4)")
    return parser


def _show(diagnostics: Sequence[Diagnostic], options: argparse.Namespace) -> None:
    is_check = options.command == "check"
    stream = sys.stdout if is_check else sys.stderr
    if options.format == "json":
        print(render_json(diagnostics))
    elif diagnostics and options.format == "concise":
        print(render_concise(diagnostics), file=stream)
    elif diagnostics:
        print(
            render_full(diagnostics, colour=wants_colour(stream), brief=not is_check), file=stream
        )


def _say(message: str, options: argparse.Namespace) -> None:
    print(message, file=sys.stderr if options.format == "json" else sys.stdout)


def _generate(project: Project, generated: Generated, options: argparse.Namespace) -> int:
    folder = project.out / project.package
    changes = plan_changes(folder, generated.files)
    if not changes:
        _say(f"{folder} is up to date", options)
    elif options.check:
        _say("\n".join(line for change in changes for line in change.diff()), options)
        _say(f"\n{folder} is stale: run `opwright generate`, or `make generate`", options)
        return 1
    else:
        apply_changes(changes)
        _say(f"updated {len(changes)} file(s) in {folder}", options)
    return 0


def _build(project: Project, generated: Generated, options: argparse.Namespace) -> int:
    from opwright.runtime.library import build_all  # only this command needs torch

    import_files(project.package, generated.files)
    count = build_all(project.package, options.device)
    _say(f"{project.package}: {count} {options.device} kernel(s) are ready", options)
    return 0


def _run(options: argparse.Namespace) -> int:
    project = open_project(
        options.directory,
        package=options.package,
        specs=options.specs,
        out=options.out,
        allow_missing=options.allow_missing,
    )
    try:
        if options.command == "explain":
            print(explain(project, options.op, options.mesh, options.arg, options.itemsize))
            return 0
        generated = project.generate(for_cache=options.command == "build")
    except SpecError as error:
        _show(error.diagnostics, options)
        if options.command in ("generate", "build") and options.format == "full":
            print("no files were written", file=sys.stderr)
        return 1
    _show(generated.warnings, options)
    if options.command == "check":
        return 0
    return (_generate if options.command == "generate" else _build)(project, generated, options)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "explain" and options.arg and not options.mesh:
        parser.error("--arg needs --mesh")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # specs may hold any character
    try:
        return _run(options)
    except (OpwrightError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        print("error: building needs PyTorch; run `pip install torch`", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
