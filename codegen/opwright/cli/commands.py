"""What each command does. Those that need torch import it themselves."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from opwright.cli.doctor import doctor
from opwright.cli.explain import explain
from opwright.cli.explain_call import CallOnMesh
from opwright.cli.init import own_requirement, start_library
from opwright.cli.output import say, show_diagnostics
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


def _init(options: Namespace) -> int:
    package = start_library(options.directory, options.package, options.backend)
    print(f"started `{package}` in {options.directory}; there, run `opwright test`")
    if "file:" in (requirement := own_requirement()):
        print(
            f"note: its pyproject.toml builds with `{requirement}`; change that before you share it"
        )
    return 0


def _import(options: Namespace) -> int:
    from opwright.cli.importing import import_specs

    print(import_specs(options.namespace, options.module, options.library, options.ops), end="")
    return 0


def _check(options: Namespace) -> int:
    _files(_project(options), options)
    return 0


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


def _build(options: Namespace) -> int:
    project = _project(options)
    files = _files(project, options, project.root.resolve())

    from opwright.runtime.library import build_all

    import_files(project.package, files)
    count = build_all(project.package, options.device, with_stages=not options.no_stages)
    say(f"{project.package}: {count} {options.device} kernel(s) are ready", options)
    return 0


def _test(options: Namespace) -> int:
    project = _project(options)
    library, warnings = project.read()
    if options.format != "json":
        show_diagnostics(warnings, options)
    outcomes = run_checks(project, checks_of(library, _selection(options)))
    return report(outcomes, as_json=options.format == "json")


def _wheel(options: Namespace) -> int:
    project = open_project(options.directory)
    settings = {key: ",".join(getattr(options, key.replace("-", "_"))) for key in WHEEL_LISTS}
    settings["prebuilt"] = "1" * options.prebuilt
    project.generate(selection=_selection(options))  # a mistake reads better here than in pip's log
    return build_wheel(project, options.dist or project.root / "dist", settings)


def _docs(options: Namespace) -> int:
    project = _project(options)
    print(render("reference.md", reference_view(project.read()[0], project.package)), end="")
    return 0


def _schema(options: Namespace) -> int:
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, text in schema_files().items():
        (options.folder / name).write_text(text, encoding="utf-8")
    return 0


def _cache(options: Namespace) -> int:
    prunes = options.action == "prune"
    found = entries.prune(options.days) if prunes else list(entries.entries())
    for each in found:
        size, age = f"{each.bytes / 2**20:.1f} MB", f"unused for {each.days_unused:.0f} day(s)"
        print(f"{each.path.name:<64} {size:>8}  {age}  {each.made_for}")
    total = f"{len(found)} entries, {sum(each.bytes for each in found) / 2**20:.1f} MB"
    print(f"removed {total}, from {cache_root()}" if prunes else f"{total}, in {cache_root()}")
    return 0


def _explain(options: Namespace) -> int:
    cluster = Cluster.read(options.cluster) if options.cluster else None
    call = options.mesh and CallOnMesh(options.mesh, options.arg, options.itemsize, cluster)
    print(explain(_project(options), options.op, call, options.itemsize, with_ir=options.ir))
    return 0


def _measure(options: Namespace) -> int:
    from opwright.cli.measure import measure

    return measure(options.file, options.ranks, options.largest, options.device)


BY_NAME: dict[str, Callable[[Namespace], int]] = {
    "build": _build,
    "cache": _cache,
    "check": _check,
    "docs": _docs,
    "doctor": lambda _: doctor(),
    "explain": _explain,
    "generate": _generate,
    "import": _import,
    "init": _init,
    "measure": _measure,
    "schema": _schema,
    "test": _test,
    "wheel": _wheel,
}
