"""A project folder, and its settings."""

import keyword
import os
import re
import sys
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from opwright.base.names import LONGEST_NAME
from opwright.diagnostics import Diagnostic, Reporter
from opwright.emit.package import render_package
from opwright.errors import OpwrightError, SpecError
from opwright.project.settings import Settings, read_settings
from opwright.spec.folder import read_library, read_text
from opwright.spec.link.selection import Selection
from opwright.spec.model import Library
from opwright.spec.read.definitions import Sources
from opwright.spec.syntax.tokens import IDENTIFIER

StrPath = str | PathLike[str]

# A package's name is its namespace in `torch.ops` too, unless the settings name another.
_TAKEN_PACKAGES = frozenset(
    {"torch", "opwright", "aten", "prim", "prims", "c10d", "quantized", "higher_order", "inductor"}
    | {"load_library", "loaded_libraries", "import_module"}
)


@dataclass(frozen=True, slots=True)
class Generated:
    library: Library
    files: dict[str, str]
    warnings: tuple[Diagnostic, ...]


@dataclass(frozen=True, slots=True)
class Project:
    root: Path
    specs: Path
    out: Path
    package: str
    settings: Settings
    allow_missing: bool
    #: The specs themselves, in place of those under `specs`.
    text: str | None = None

    @property
    def namespace(self) -> str:
        return self.settings.namespace or self.package

    @property
    def folder(self) -> Path:
        """That of its generated package."""
        return self.out / self.package

    def read(self) -> tuple[Library, tuple[Diagnostic, ...]]:
        """The library, and the warnings about it. Raises SpecError if the specs have mistakes."""
        reporter = Reporter(allow_missing=self.allow_missing)
        sources = Sources(self.root, self.settings.build, reporter)
        text = self.text
        library = read_library(self.specs, sources) if text is None else read_text(text, sources)
        if reporter.error_count:
            raise SpecError(reporter.diagnostics)
        return library, reporter.diagnostics

    def generate(
        self, root: StrPath | None = None, selection: Selection | None = None
    ) -> Generated:
        """Writes nothing. `root` leads from the package to the project, by default from `out`."""
        library, warnings = self.read()
        library = selection.apply(library) if selection else library
        modules, wrappers = self.settings.modules, (f.wrapper for o in library.ops for f in o.forms)
        for name in sorted(set(modules).intersection(wrappers)):
            raise OpwrightError(f"`{name}` is an op, and also listed under `modules`; rename one")
        root = root or os.path.relpath(self.root.resolve(), self.folder.resolve())
        files = render_package(
            library, self.package, self.namespace, str(root), self.settings.build, modules
        )
        return Generated(library, files, warnings)


def default_package(root: Path) -> str:
    words = re.findall("[a-z0-9]+", root.resolve().name.lower())
    if words[-1:] != ["ops"]:
        words.append("ops")
    name = "_".join(words)
    return f"lib_{name}" if name[0].isdigit() else name


def check_package(name: str) -> str:
    if not IDENTIFIER.fullmatch(name) or keyword.iskeyword(name) or name.startswith("_"):
        problem = "it must be a Python identifier that starts with an ASCII letter"
    elif len(name) > LONGEST_NAME:
        problem = f"it has more than {LONGEST_NAME} characters"
    elif name in _TAKEN_PACKAGES or name in sys.stdlib_module_names:
        problem = "Python or torch has taken that name"
    else:
        return name
    raise OpwrightError(f"the package cannot be named `{name}`: {problem}")


def _check_namespace(name: str) -> None:
    if not re.fullmatch(r"_?[A-Za-z][A-Za-z0-9_]*", name) or keyword.iskeyword(name):
        problem = "it must be an ASCII identifier, with at most one underscore in front"
    elif name in _TAKEN_PACKAGES | {"_dir"}:
        problem = "torch or Opwright has taken that name"
    else:
        return
    raise OpwrightError(f"the namespace cannot be named `{name}`: {problem}")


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
    if not os.path.isdir(root):
        raise OpwrightError(f"{root} is not a folder; give the one that holds `specs/`")
    settings = read_settings(root / "pyproject.toml")
    if settings.namespace is not None:
        _check_namespace(settings.namespace)
    if package is None:
        package = default_package(root) if settings.package is None else settings.package
    return Project(
        root,
        root / settings.specs if specs is None else Path(specs),
        root / settings.out if out is None else Path(out),
        check_package(package),
        settings,
        allow_missing,
    )
