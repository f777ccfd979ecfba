"""`opwright.load`, whose ops can be pickled.

pickle stores a function as the names of its module and of itself. So each load gives its functions
a module name under this one, which spells the request. Importing that name repeats the load.
A wrapper object could pickle itself, but would add to the cost of every call.
"""

import base64
import hashlib
import json
import os
import sys
import warnings
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from opwright.diagnostics.render import render_full
from opwright.errors import OpwrightError
from opwright.project import Project, StrPath, check_package, open_project
from opwright.project.imported import remember
from opwright.project.loading import import_files
from opwright.project.settings import Settings

__path__: list[str] = []

_loads: Counter[str] = Counter()


@dataclass(frozen=True)
class Request:
    """The arguments of `opwright.load`."""

    directory: StrPath | None
    package: str | None
    specs: StrPath | None
    text: str | None
    allow_missing: bool

    def _project(self, start: str) -> Project:
        """`start` is the folder that relative paths start from."""
        directory, specs = (p and Path(start, p) for p in (self.directory, self.specs))
        opened = partial(open_project, allow_missing=self.allow_missing)
        if (text := self.text) is None:
            return opened(directory or start or ".", package=self.package, specs=specs)
        if specs is not None:
            raise OpwrightError("give the specs as `text` or as the path `specs`, not as both")
        if not isinstance(text, str):
            raise TypeError(f"`text` takes a string of YAML, not {type(text).__name__}")
        # Two texts must not replace each other's ops, unless the caller gives them one name.
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        name = check_package(f"ops_{digest[:8]}" if self.package is None else self.package)
        if directory is not None:  # only a directory that is named lends its settings
            return replace(opened(directory or start, package=name), text=text)
        root = Path(start if os.path.isdir(start) else "")
        return Project(root, Path(), Path(), name, Settings(), self.allow_missing, text)

    def load(self, start: str = "", name: str = "") -> ModuleType:
        project = self._project(start)
        generated = project.generate(project.root.resolve())
        if generated.warnings:
            warnings.warn("\n" + render_full(generated.warnings, brief=True), stacklevel=3)
        library = import_files(project.package, generated.files)
        remember(library, generated.library)
        # With the count, a worker that has loaded this library before loads it again too.
        _loads[library.__name__] += 1
        facts = [os.getcwd(), _loads[library.__name__], *vars(self).values()]
        packed = zlib.compress(json.dumps(facts, default=os.fspath).encode())
        name = name or f"{__name__}.{base64.urlsafe_b64encode(packed).decode()}"
        sys.modules[name] = library
        for wrapper in library.__all__:
            getattr(library, wrapper).__module__ = name
        return library


class _Importer(Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(f"{__name__}.") else None

    def exec_module(self, module: ModuleType) -> None:
        word = module.__name__.rpartition(".")[2]
        start, _, *request = json.loads(zlib.decompress(base64.urlsafe_b64decode(word)))
        Request(*request).load(start, module.__name__)


sys.meta_path.append(_Importer())
