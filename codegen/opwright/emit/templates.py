"""Finds and renders the Jinja templates."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from opwright.emit.text import BANNER

# A wheel carries them inside the package, and a checkout beside `codegen/`.
_PACKAGE = Path(__file__).resolve().parents[1]
FOLDER = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parents[1]) / "templates"
_ENVIRONMENT = Environment(
    loader=FileSystemLoader(FOLDER),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)


def render(template: str, view: object) -> str:
    return _ENVIRONMENT.get_template(f"{template}.jinja").render(banner=BANNER, view=view)
