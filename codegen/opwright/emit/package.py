"""The pure function from a library to the files of its package."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from opwright.emit.kernels import header_path, header_view, registration_view, source_path
from opwright.emit.table import table_view
from opwright.emit.text import BANNER
from opwright.emit.wrappers import wrappers_view
from opwright.spec.model import Library


@cache
def _environment() -> Environment:
    # A wheel carries the templates inside the package, and a checkout beside `codegen/`.
    package = Path(__file__).resolve().parents[1]
    installed = package / "templates"
    return Environment(
        loader=FileSystemLoader(
            installed if installed.is_dir() else package.parents[1] / "templates"
        ),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )


def _render(template: str, view: object) -> str:
    return _environment().get_template(f"{template}.jinja").render(banner=BANNER, view=view)


def render_package(library: Library, package: str) -> dict[str, str]:
    """The text of each file, by its path inside the package."""
    files = {
        "__init__.py": _render("wrappers.py", wrappers_view(library, package)),
        "_table.py": _render("table.py", table_view(library)),
        "py.typed": "",
    }
    for op in library.ops:
        assert op.kernel
        files[header_path(op)] = _render("formula.h", header_view(op))
        for device in op.kernel.dtypes:
            files[source_path(op, device)] = _render("registration", registration_view(op, device))
    return dict(sorted(files.items()))
