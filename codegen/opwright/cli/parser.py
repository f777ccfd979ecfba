"""The commands, and their flags."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from opwright import __version__
from opwright.cli.init import BACKENDS, SCHEMAS
from opwright.compiler.ir.dtypes import DEVICES
from opwright.project.settings import WHEEL_LISTS, Settings


def _mesh(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", text):
        raise ArgumentTypeError("write the size of each mesh dim, as in 2x4")
    return tuple(map(int, re.split("[x,]", text)))


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise ArgumentTypeError("write a whole number above 0")
    return int(text)


def _add_project(command: ArgumentParser) -> ArgumentParser:
    add, defaults = command.add_argument, Settings()
    add("directory", metavar="DIR", nargs="?", default=".", help="the project")
    add("--specs", metavar="PATH", help=f"the spec folder (default: DIR/{defaults.specs})")
    add(
        "--out",
        metavar="PATH",
        help=f"the folder that gets the package (default: DIR/{defaults.out})",
    )
    add("--package", metavar="NAME", help="the package, and by default its torch.ops namespace")
    add(
        "--allow-missing",
        action="store_true",
        help="only warn of a missing kernel, rule or cross-reference",
    )
    add("--format", choices=("full", "concise", "json"), default="full", help="of problems")
    return command


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _add_selection(command: ArgumentParser, *kinds: str) -> None:
    for kind in kinds:
        text = "only these, with commas between them"
        command.add_argument(f"--{kind}", type=_words, action="extend", default=[], help=text)


def _add_wheel(command: ArgumentParser) -> None:
    add = command.add_argument
    add("directory", metavar="DIR", nargs="?", default=".", help="the project")
    add("--prebuilt", action="store_true", help="compile now, so that users need no compiler")
    add("--dist", metavar="PATH", type=Path, help="the folder for the wheel (default: DIR/dist)")
    _add_selection(command, *WHEEL_LISTS)


def _add_init(command: ArgumentParser) -> None:
    add = command.add_argument
    add("directory", metavar="DIR", type=Path, help="it is made if need be")
    add("--package", metavar="NAME", help="(default: the folder's name, and _ops)")
    add("--backend", choices=BACKENDS, default="hatchling", help="(default: %(default)s)")


def _add_import(command: ArgumentParser) -> None:
    add = command.add_argument
    add("namespace", metavar="NAMESPACE", help="its name under torch.ops")
    add("--module", action="append", default=[], help="import it first (default: NAMESPACE)")
    add("--library", action="append", default=[], metavar="FILE", help="load this .so first")
    _add_selection(command, "ops")


def _add_cache(command: ArgumentParser) -> None:
    add = command.add_argument
    add("action", nargs="?", choices=("list", "prune"), default="list")
    add(
        "--days",
        type=float,
        default=30,
        help="prune what was unused this long (default: %(default)s)",
    )


def _add_device(command: ArgumentParser) -> None:
    command.add_argument("--device", choices=DEVICES, default="cpu", help="(default: %(default)s)")


def _add_explain(command: ArgumentParser) -> None:
    add = command.add_argument
    add("op", metavar="OP")
    _add_project(command)
    add("--mesh", type=_mesh, metavar="2x4", help="also show a call on this mesh")
    add(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an attribute, or a tensor such as x=8x6:S0,P; repeat it for the items of a list",
    )
    add("--ir", action="store_true", help="also show the graph and the loops of each formula")
    add("--itemsize", type=_positive, default=4, metavar="BYTES", help="(default: %(default)s)")
    add("--cluster", metavar="FILE", help="also show the time on the cluster in this file")


def _add_measure(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", nargs="?", type=Path, default="cluster.toml", help="to write")
    add(
        "--ranks",
        type=_positive,
        default=2,
        help="to start, if not under torchrun (default: %(default)s)",
    )
    add("--largest", type=_positive, default=2**26, metavar="BYTES", help="(default: %(default)s)")
    _add_device(command)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("opwright", description="PyTorch operators from YAML.")
    parser.add_argument("--version", action="version", version=f"opwright {__version__}")
    parser.set_defaults(format="full")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    _add_init(command("init", "start a library"))
    _add_import(command("import", "print specs for ops that are already registered"))
    _add_project(command("check", "report every problem in the specs"))
    generate = _add_project(command("generate", "write the package"))
    generate.add_argument(
        "--check", action="store_true", help="write nothing; show a diff and fail if it is stale"
    )
    _add_selection(generate, "ops", "devices", "dtypes")
    _add_device(build := _add_project(command("build", "compile ahead of first use")))
    _add_selection(build, "ops", "dtypes")
    build.add_argument("--no-stages", action="store_true", help="skip what only DTensors need")
    test = _add_project(command("test", "run the tests that the specs imply"))
    _add_selection(test, "ops", "devices", "dtypes")
    _add_wheel(command("wheel", "build a wheel of the library"))
    _add_project(command("docs", "print the library's reference page, in Markdown"))
    command("schema", "write the JSON Schemas of the spec files").add_argument(
        "folder",
        metavar="FOLDER",
        nargs="?",
        type=Path,
        default=SCHEMAS,
        help="(default: %(default)s)",
    )
    command("doctor", "check the compilers, torch and the cache")
    _add_cache(command("cache", "list or prune the cache"))
    _add_explain(command("explain", "show an op's schema, kernels, backward and sharding"))
    _add_measure(command("measure", "time collectives, and describe this cluster in a file"))
    return parser


def parse(arguments: Sequence[str] | None) -> Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "explain" and (options.arg or options.cluster) and not options.mesh:
        parser.error("--arg and --cluster need --mesh")
    return options
