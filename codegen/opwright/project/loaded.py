"""Makes the ops from `opwright.load` pickle.

pickle stores a function as the names of its module and of itself. So each load gives its functions
a module name under this one, which spells the request. Importing that name repeats the load.
A wrapper object could pickle itself, but would add to the cost of every call.
"""

import base64
import json
import os
import sys
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from opwright.errors import OpwrightError
from opwright.project import Project, StrPath, open_project, text_project
from opwright.project.loading import load_project

__path__: list[str] = []

_loads: Counter[str] = Counter()


@dataclass(frozen=True, slots=True)
class Request:
    directory: str | None
    package: str | None
    specs: str | None
    text: str | None
    allow_missing: bool

    @staticmethod
    def of(
        directory: StrPath | None,
        package: str | None,
        specs: StrPath | None,
        text: str | None,
        allow_missing: bool,
    ) -> "Request":
        if text is not None and specs is not None:
            raise OpwrightError("give the specs as `text` or as the path `specs`, not as both")
        paths = (None if each is None else os.fspath(each) for each in (directory, specs))
        return Request(next(paths), package, next(paths), text, allow_missing)

    def _project(self, start: str) -> Project:
        """`start` is the folder that relative paths start from."""
        directory, specs = (p and Path(start, p) for p in (self.directory, self.specs))
        if self.text is None:
            return open_project(
                directory or start or ".",
                package=self.package,
                specs=specs,
                allow_missing=self.allow_missing,
            )
        project = text_project(self.text, directory, self.package, self.allow_missing)
        return (
            project if directory or not os.path.isdir(start) else replace(project, root=Path(start))
        )

    def load(self, start: str = "", name: str = "") -> ModuleType:
        library = load_project(self._project(start))
        # With the count, a worker that has loaded this library before loads it again too.
        _loads[library.__name__] += 1
        facts = [os.getcwd(), _loads[library.__name__], *astuple(self)]
        word = base64.urlsafe_b64encode(zlib.compress(json.dumps(facts).encode())).decode()
        sys.modules[name := name or f"{__name__}.{word}"] = library
        for wrapper in library.__all__:
            getattr(library, wrapper).__module__ = name
        return library


class _Importer(Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(f"{__name__}.") else None

    def exec_module(self, module: ModuleType) -> None:
        word = module.__name__.rpartition(".")[2]
        start, _, *request = json.loads(zlib.decompress(base64.urlsafe_b64decode(word)))
        Request(*request).load(start, module.__name__)


sys.meta_path.append(_Importer())
