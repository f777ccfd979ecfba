"""Imports a generated package from the text of its files."""

import hashlib
import importlib.util
import json
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from opwright.errors import OpwrightError
from opwright.jit.locations import PACKAGES, made_cache_folder
from opwright.project.writer import apply_changes, plan_changes

_lock = threading.RLock()


def _forget(package: str) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == package]
    return {name: sys.modules.pop(name) for name in names}


def _import(package: str, folder: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(package, folder / "__init__.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    before = _forget(package)
    sys.modules[package] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        _forget(package)
        sys.modules.update(before)
        raise
    return module


def import_files(package: str, files: Mapping[str, str]) -> ModuleType:
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:24]
    with _lock:
        if package in sys.modules and f"{package}._table" not in sys.modules:
            raise OpwrightError(f"a module `{package}` is already imported; pick another `package`")
        try:
            folder = made_cache_folder(PACKAGES) / digest / package
            apply_changes(plan_changes(folder, files))
        except (OSError, OpwrightError):
            # A cache that is read-only or damaged may still hold the kernels.
            with tempfile.TemporaryDirectory(prefix="opwright-") as scratch:
                apply_changes(plan_changes(Path(scratch), files))
                return _import(package, Path(scratch))
        return _import(package, folder)
