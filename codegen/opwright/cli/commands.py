"""What each command does. Those that need torch import it themselves."""

from argparse import Namespace
from collections.abc import Callable

from opwright.cli.output import say, show_diagnostics
from opwright.cost import Cluster
from opwright.explain import explain
from opwright.explain_call import CallOnMesh
from opwright.loading import import_files
from opwright.project import Project, open_project
from opwright.writer import apply_changes, plan_changes


def _project(options: Namespace) -> Project:
    return open_project(
        options.directory,
        package=options.package,
        specs=options.specs,
        out=options.out,
        allow_missing=options.allow_missing,
    )


def _files(project: Project, options: Namespace, *, for_cache: bool = False) -> dict[str, str]:
    generated = project.generate(for_cache=for_cache)
    show_diagnostics(generated.warnings, options)
    return generated.files


def _check(options: Namespace) -> int:
    _files(_project(options), options)
    return 0


def _generate(options: Namespace) -> int:
    project = _project(options)
    folder = project.out / project.package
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
    files = _files(project, options, for_cache=True)

    from opwright.runtime.library import build_all

    import_files(project.package, files)
    count = build_all(project.package, options.device)
    say(f"{project.package}: {count} {options.device} kernel(s) are ready", options)
    return 0


def _explain(options: Namespace) -> int:
    cluster = Cluster.read(options.cluster) if options.cluster else None
    call = options.mesh and CallOnMesh(options.mesh, options.arg, options.itemsize, cluster)
    print(explain(_project(options), options.op, call))
    return 0


def _measure(options: Namespace) -> int:
    from opwright.measuring import measure

    return measure(options.file, options.ranks, options.largest, options.device)


BY_NAME: dict[str, Callable[[Namespace], int]] = {
    "build": _build,
    "check": _check,
    "explain": _explain,
    "generate": _generate,
    "measure": _measure,
}
