"""Each command, with its flags. Those that need torch import it themselves."""

import os
from argparse import Namespace
from pathlib import Path

from opwright.cli import parser
from opwright.cli.doctor import doctor
from opwright.cli.explain import explain
from opwright.cli.explain_call import CallOnMesh
from opwright.cli.init import BACKENDS, SCHEMAS, own_requirement, start_library
from opwright.cli.output import say, show_diagnostics
from opwright.cli.parser import PROJECT, command, defaulted, flag, selection, switch
from opwright.cost import Cluster
from opwright.emit.reference import reference_view
from opwright.emit.templates import render
from opwright.jit import entries
from opwright.jit.locations import cache_root
from opwright.packaging.wheels import build_wheel
from opwright.project import Project, open_project
from opwright.project.loading import import_files
from opwright.project.settings import WHEEL_LISTS
from opwright.project.writer import apply_changes, plan_changes
from opwright.spec.json_schema import schema_files
from opwright.spec.link.selection import Selection
from opwright.testing.command import report, run_checks
from opwright.testing.plan import checks_of
from opwright.tools.level_field import is_level, run_on_level_field


def _project(options: Namespace) -> Project:
    return open_project(
        options.directory,
        package=options.package,
        specs=options.specs,
        out=options.out,
        allow_missing=options.allow_missing,
    )


def _selection(options: Namespace) -> Selection:
    return Selection(*(tuple(getattr(options, key, ())) for key in ("ops", "devices", "dtypes")))


def _files(project: Project, options: Namespace, root: Path | None = None) -> dict[str, str]:
    generated = project.generate(root, _selection(options))
    show_diagnostics(generated.warnings, options)
    return generated.files


@command(
    "init",
    "start a library",
    flag("directory", "it is made if need be", metavar="DIR", type=Path),
    flag("--package", "(default: the folder's name, and _ops)", metavar="NAME"),
    defaulted("--backend", "hatchling", choices=BACKENDS),
)
def _init(options: Namespace) -> None:
    package = start_library(options.directory, options.package, options.backend)
    print(f"started `{package}` in {options.directory}; there, run `opwright test`")
    if "file:" in (source := own_requirement()):
        print(f"note: its pyproject.toml builds with `{source}`; change that before you share it")


@command(
    "import",
    "print specs for ops that are already registered",
    flag("namespace", "its name under torch.ops", metavar="NAMESPACE"),
    flag("--module", "import it first (default: NAMESPACE)", action="append", default=[]),
    flag("--library", "load this .so first", action="append", default=[], metavar="FILE"),
    *selection("ops"),
)
def _import(options: Namespace) -> None:
    from opwright.cli.importing import import_specs

    print(import_specs(options.namespace, options.module, options.library, options.ops), end="")


@command("check", "report every problem in the specs", *PROJECT)
def _check(options: Namespace) -> None:
    _files(_project(options), options)


@command(
    "generate",
    "write the package",
    *PROJECT,
    switch("--check", "write nothing; show a diff and fail if it is stale"),
    *selection("ops", "devices", "dtypes"),
)
def _generate(options: Namespace) -> int:
    project = _project(options)
    folder = project.folder
    changes = plan_changes(folder, _files(project, options))
    if not changes:
        say(f"{folder} is up to date", options)
    elif options.check:
        say("\n".join(line for change in changes for line in change.diff()), options)
        say(f"\n{folder} is stale: run `opwright generate`, or `make generate`", options)
        return 1
    else:
        apply_changes(changes)
        say(f"updated {len(changes)} file(s) in {folder}", options)
    return 0


@command(
    "build",
    "compile ahead of first use",
    *PROJECT,
    parser.DEVICE,
    *selection("ops", "dtypes"),
    switch("--no-stages", "skip what only DTensors, unusual layouts or long rows need"),
)
def _build(options: Namespace) -> None:
    project = _project(options)
    files = _files(project, options, project.root.resolve())

    from opwright.runtime.library import build_all

    import_files(project.package, files)
    count = build_all(project.package, options.device, is_complete=not options.no_stages)
    say(f"{project.package}: {count} {options.device} kernel(s) are ready", options)


@command(
    "test", "run the tests that the specs imply", *PROJECT, *selection("ops", "devices", "dtypes")
)
def _test(options: Namespace) -> int:
    project = _project(options)
    library, warnings = project.read()
    if options.format != "json":
        show_diagnostics(warnings, options)
    outcomes = run_checks(project, checks_of(library, _selection(options)))
    return report(outcomes, as_json=options.format == "json")


@command(
    "wheel",
    "build a wheel of the library",
    parser.DIRECTORY,
    switch("--prebuilt", "compile now, so that users need no compiler"),
    flag("--dist", "the folder for the wheel (default: DIR/dist)", metavar="PATH", type=Path),
    *selection(*WHEEL_LISTS),
)
def _wheel(options: Namespace) -> int:
    project = open_project(options.directory)
    settings = {key: ",".join(getattr(options, key.replace("-", "_"))) for key in WHEEL_LISTS}
    settings["prebuilt"] = "1" if options.prebuilt else ""
    project.generate(selection=_selection(options))  # a mistake reads better here than in pip's log
    return build_wheel(project, options.dist or project.root / "dist", settings)


@command("docs", "print the library's reference page, in Markdown", *PROJECT)
def _docs(options: Namespace) -> None:
    project = _project(options)
    print(render("reference.md", reference_view(project.read()[0], project.package)), end="")


@command(
    "schema",
    "write the JSON Schemas of the spec files",
    defaulted("folder", SCHEMAS, metavar="FOLDER", nargs="?", type=Path),
)
def _schema(options: Namespace) -> None:
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, text in schema_files().items():
        (options.folder / name).write_text(text, encoding="utf-8")


@command(
    "doctor",
    "check the compilers, the cache, torch, and our patches of torch",
    flag("--no-probes", "do not test the patches, which takes a minute", action="store_true"),
)
def _doctor(options: Namespace) -> int:
    return doctor(with_probes=not options.no_probes)


@command(
    "cache",
    "list or prune the cache",
    flag("action", nargs="?", choices=("list", "prune"), default="list"),
    defaulted("--days", 30, "prune what was unused this long", type=float),
)
def _cache(options: Namespace) -> None:
    prunes = options.action == "prune"
    found = entries.prune(options.days) if prunes else list(entries.entries())
    for each in found:
        size, age = f"{each.bytes / 2**20:.1f} MB", f"unused for {each.days_unused:.0f} day(s)"
        print(f"{each.path.name:<64} {size:>8}  {age}  {each.made_for}")
    total = f"{len(found)} entries, {sum(each.bytes for each in found) / 2**20:.1f} MB"
    print(f"removed {total}, from {cache_root()}" if prunes else f"{total}, in {cache_root()}")


@command(
    "explain",
    "show an op's schema, kernels, backward and sharding",
    flag("op", metavar="OP"),
    *PROJECT,
    flag("--mesh", "also show a call on this mesh", type=parser.mesh, metavar="2x4"),
    flag(
        "--arg",
        "an attribute, or a tensor such as x=8x6:S0,P; repeat it for the items of a list",
        action="append",
        default=[],
        metavar="NAME=VALUE",
    ),
    switch("--ir", "also show the graph and the loops of each formula"),
    defaulted("--itemsize", 4, type=parser.positive, metavar="BYTES"),
    flag("--cluster", "also show the time on the cluster in this file", metavar="FILE"),
)
def _explain(options: Namespace) -> None:
    if (options.arg or options.cluster) and not options.mesh:
        parser.PARSER.error("--arg and --cluster need --mesh")
    cluster = Cluster.read(options.cluster) if options.cluster else None
    call = options.mesh and CallOnMesh(options.mesh, options.arg, options.itemsize, cluster)
    print(explain(_project(options), options.op, call, options.itemsize, with_ir=options.ir))


@command(
    "bench",
    "time an op beside eager torch and Inductor",
    flag("op", metavar="OP"),
    *PROJECT,
    flag(
        "--arg",
        "an attribute, or a tensor such as x=512x4096:bfloat16; commas separate several sizes",
        action="append",
        default=[],
        metavar="NAME=VALUE",
    ),
    parser.DEVICE,
    flag("--plot", "also draw the sizes, as an SVG", metavar="FILE", type=Path),
)
def _bench(options: Namespace) -> int | None:
    if not is_level():
        return run_on_level_field(options.words)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop

    from opwright.tools import bench, bench_plot, bench_report

    report = bench.bench(_project(options), options.op, options.arg, options.device)
    print((bench_report.as_json if options.format == "json" else bench_report.as_text)(report))
    if options.plot:
        options.plot.write_text(bench_plot.plot(report), encoding="utf-8")
        say(f"\nwrote an SVG to {options.plot}", options)
    return None


@command(
    "measure",
    "time collectives, and describe this cluster in a file",
    flag("file", "to write", metavar="FILE", nargs="?", type=Path, default="cluster.toml"),
    defaulted("--ranks", 2, "to start, if not under torchrun", type=parser.positive),
    defaulted("--largest", 2**26, type=parser.positive, metavar="BYTES"),
    parser.DEVICE,
)
def _measure(options: Namespace) -> int:
    from opwright.cli.measure import measure

    return measure(options.file, options.ranks, options.largest, options.device)
