"""A project folder, and its settings."""

import keyword
import re
import sys
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from opwright.diagnostics import Diagnostic, Reporter, suggest
from opwright.emit.package import render_package
from opwright.errors import OpwrightError, SpecError
from opwright.spec.folder import read_library
from opwright.spec.signature import IDENTIFIER

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

StrPath = str | PathLike[str]

_SETTINGS = ("package", "specs", "out")
# A package's name is its namespace in `torch.ops` too.
_TAKEN_PACKAGES = frozenset(
    {"torch", "opwright", "aten", "prim", "prims", "c10d", "quantized", "higher_order", "inductor"}
    | {"load_library", "loaded_libraries", "import_module"}
)


@dataclass(frozen=True, slots=True)
class Generated:
    files: dict[str, str]
    warnings: tuple[Diagnostic, ...]


@dataclass(frozen=True, slots=True)
class Project:
    specs: Path
    out: Path
    package: str
    allow_missing: bool

    def generate(self) -> Generated:
        """Reads the specs, and writes nothing. Raises SpecError if they have mistakes."""
        reporter = Reporter(allow_missing=self.allow_missing)
        library = read_library(self.specs, reporter)
        if reporter.error_count:
            raise SpecError(reporter.diagnostics)
        return Generated(render_package(library, self.package), reporter.diagnostics)


def _read_settings(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    try:
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool")
    except (OSError, ValueError) as error:
        raise OpwrightError(f"cannot read {path}: {error}") from None
    settings = tools.get("opwright", {}) if isinstance(tools, dict) else {}
    if not isinstance(settings, dict):
        raise OpwrightError(f"{path}: `tool.opwright` must be a table")
    for key, value in settings.items():
        if key not in _SETTINGS:
            raise OpwrightError(
                f"{path}: [tool.opwright] has no `{key}`; {suggest(key, _SETTINGS)}"
            )
        if not isinstance(value, str):
            raise OpwrightError(f"{path}: `{key}` in [tool.opwright] must be a string")
    return settings


def _default_package(root: Path) -> str:
    words = re.findall("[a-z0-9]+", root.resolve().name.lower())
    if words[-1:] != ["ops"]:
        words.append("ops")
    name = "_".join(words)
    return f"lib_{name}" if name[0].isdigit() else name


def _check_package(name: str) -> str:
    if not IDENTIFIER.fullmatch(name) or keyword.iskeyword(name) or name.startswith("_"):
        problem = "it must be a Python identifier that starts with an ASCII letter"
    elif name in _TAKEN_PACKAGES or name in sys.stdlib_module_names:
        problem = "Python or torch has taken that name"
    else:
        return name
    raise OpwrightError(f"the package cannot be named `{name}`: {problem}")


def open_project(
    directory: StrPath,
    *,
    package: str | None = None,
    specs: StrPath | None = None,
    out: StrPath | None = None,
    allow_missing: bool = False,
) -> Project:
    """Arguments override `[tool.opwright]`, whose paths are relative to `directory`."""
    root = Path(directory)
    if not root.is_dir():
        raise OpwrightError(f"{root} is not a folder; give the one that holds `specs/`")
    settings = _read_settings(root / "pyproject.toml")
    if package is None:
        package = settings.get("package", _default_package(root))
    return Project(
        root / settings.get("specs", "specs") if specs is None else Path(specs),
        root / settings.get("out", "generated") if out is None else Path(out),
        _check_package(package),
        allow_missing,
    )
