"""The pure function from a library to the files of its package."""

from collections.abc import Mapping, Sequence

from opwright.base.build_options import BuildOptions
from opwright.emit.cpp.formulas import header_view, source_view
from opwright.emit.cpp.functions import function_view, launcher_view
from opwright.emit.cpp.kernel_lists import compiled_devices, header_path, source_path
from opwright.emit.cpp.tensor_formulas import tensor_source_views
from opwright.emit.inductor import inductor_view
from opwright.emit.legacy import legacy_view
from opwright.emit.spmd import spmd_view, staged_formulas
from opwright.emit.table import Derived, table_view
from opwright.emit.templates import render
from opwright.emit.wrappers import wrappers_view
from opwright.spec.link.block_ops import blocked_formulas
from opwright.spec.link.exact_forms import mixed_calls
from opwright.spec.link.saved_reductions import with_readers
from opwright.spec.model import Library, Op


def _kernel_files(op: Op) -> dict[str, str]:
    paths = {device: source_path(op, device) for device in compiled_devices(op)}
    if op.formula and not op.is_elementwise:
        return {
            source_path(op, device, number): render("tensor_formula.cpp", view)
            for device in paths
            for number, view in enumerate(tensor_source_views(op, device))
        }
    if op.hand_written and op.hand_written.is_launcher:
        return {path: render("launcher.cpp", launcher_view(op, at)) for at, path in paths.items()}
    kind, view = ("formula", source_view) if op.formula else ("function", function_view)
    files = {}
    for device, path in paths.items():
        files[path] = render(f"{kind}.cpp", source := view(op, device))
    if files:
        files[header_path(op)] = render(f"{kind}.h", header_view(op) if op.formula else source)
    return files


def render_package(
    library: Library,
    package: str,
    namespace: str,
    root: str,
    build: Mapping[str, BuildOptions],
    modules: Sequence[str],
) -> dict[str, str]:
    """The text of each file, by its path inside the package. `root` leads to the project."""
    staged = staged_formulas(library)
    stages = tuple(op for _, ops in staged.values() for op in ops)
    mixed = mixed_calls([*library.ops, *stages])
    exact = tuple(each.exact for each in mixed.values() if each.exact)
    saving = with_readers(library)
    blocked = blocked_formulas([*saving.ops, *saving.twins, *stages])
    steps = tuple(op for each in blocked.values() for op in each.ops)
    forwards = {op.backward.op.name: op for op in saving.ops if op.backward and op.backward.saver}
    table = table_view(
        saving, stages, Derived(mixed, blocked, forwards), root, build, bool(modules)
    )
    files = {
        "__init__.py": render("wrappers.py", wrappers_view(library, package, namespace)),
        "_table.py": render("table.py", table),
        "_spmd.py": render("spmd.py", spmd_view(library, staged)),
        "_inductor.py": render(
            "inductor.py", inductor_view(Library((*exact, *library.ops, *stages)))
        ),
        "legacy.py": render("legacy.py", legacy_view(library, package)),
        "py.typed": "",
        **{f"{name}.py": render("module.py", name) for name in modules},
    }
    for op in (*exact, *saving.ops, *saving.twins, *stages, *steps):
        files.update(_kernel_files(op))
    return dict(sorted(files.items()))
