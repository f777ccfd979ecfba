"""Imports a library's `python/` folder, as the private package `<package>._python`."""

import hashlib
import importlib
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from opwright.errors import OpwrightError
from opwright.runtime.adapters import torch_internals

Function = Callable[..., Any]

_folders: dict[str, Path] = {}


class _SourceOnlyLoader(SourceFileLoader):
    """Python would trust old bytecode after an edit that keeps the size and the second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = ".".join(name.split(".")[:2])
        if top not in _folders:
            return None
        if name == top:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(_folders[top])]
            return spec
        found = PathFinder.find_spec(name, path)
        if found and found.origin and isinstance(found.loader, SourceFileLoader):
            found.loader = _SourceOnlyLoader(name, found.origin)
        return found


class PythonModules:
    """Forgets the modules of an earlier load of the package. It imports none until one is used."""

    def __init__(self, package: str, folder: Path) -> None:
        self._name = f"{package}._python"
        self._folder = _folders[self._name] = folder
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        for name in [name for name in sys.modules if f"{name}.".startswith(f"{self._name}.")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def digest(self) -> str:
        texts = [path.read_bytes() for path in sorted(self._folder.rglob("*.py"))]
        return hashlib.sha256(b"\0".join(texts)).hexdigest()

    def _find(self, reference: str, is_installed: bool) -> Function:
        module_name, _, name = reference.partition(":")
        # The first use may come inside a trace, and the module may make tensors that it keeps.
        with torch_internals.outside_tracing(), torch.inference_mode(False):
            module = importlib.import_module(f"{self._name}." * (not is_installed) + module_name)
        function: Function | None = getattr(module, name, None)
        if function is None:
            where = module_name if is_installed else module.__file__
            raise OpwrightError(f"{where} has no function `{name}`")
        return function

    def lazy(self, reference: str, *, is_installed: bool = False) -> Callable[[], Function]:
        """Gives the function that `module:function` names."""
        return cache(lambda: self._find(reference, is_installed))
