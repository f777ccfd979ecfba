"""Loads the runtime and the kernels, from a wheel or from the cache."""

import ctypes
import importlib.util
import os
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from opwright.base.names import nesting_name
from opwright.errors import BuildError
from opwright.jit import prebuilt
from opwright.jit.cache import Build, cached_library
from opwright.jit.recipes import Recipe
from opwright.runtime.building.recipes import (
    FIRST_PART,
    first_part_recipe,
    kernel_recipe,
    second_part_recipe,
)
from opwright.runtime.building.sources import KernelSource

_MODULE = "opwright_runtime"

_Loaded = TypeVar("_Loaded")

_runtime_lock = threading.Lock()


def _compile_kernel(recipe: Recipe) -> tuple[bytes, str]:
    from opwright.jit.precompiled import compile_kernel  # a warm start has no use for it

    return compile_kernel(recipe)


def _compile_first_part(recipe: Recipe) -> tuple[bytes, str]:
    """Compile it, and precompile the headers that the kernels of formulas include."""
    from opwright.jit.precompiled import compile_with_headers

    return compile_with_headers(recipe, kernel_recipe(KernelSource("", "", "cpu", (), {})))


def _compile_second_part(recipe: Recipe) -> tuple[bytes, str]:
    from opwright.jit.toolchain import compile_library

    first = _load(first_part_recipe(), Path, _compile_first_part)
    return compile_library(recipe, links={FIRST_PART: first})


def runtime_libraries() -> list[tuple[Recipe, Path]]:
    """Return both parts of the runtime, after compiling what is missing."""
    parts = (first_part_recipe(), _compile_first_part), (second_part_recipe(), _compile_second_part)
    return [(recipe, _load(recipe, Path, build)) for recipe, build in parts]


def _load(
    recipe: Recipe, load: Callable[[Path], _Loaded], build: Build = _compile_kernel
) -> _Loaded:
    """Load a library from a wheel that fits this machine, or else from the cache."""
    path, misfits = prebuilt.find(recipe)
    try:
        path = path or cached_library(recipe, build, misfits)
    except BuildError as error:
        raise BuildError("\n".join([*misfits, str(error)])) from None
    try:
        return load(path)
    except (OSError, ImportError) as error:
        if path.exists():
            raise BuildError(f"cannot load {recipe.title}: {error}") from None
    return _load(recipe, load, build)  # it was pruned just now


def _address(recipe: Recipe, symbol: str, build: Build = _compile_kernel) -> int:
    """Return what a function of the library returns. The library stays loaded."""
    function = _load(recipe, partial(ctypes.CDLL, mode=os.RTLD_LOCAL | os.RTLD_NOW), build)[symbol]
    function.restype = ctypes.c_void_p
    return int(function())


def load_kernels(usual: KernelSource, nesting: int = 0) -> int:
    """Return the address of the library's KernelList."""
    source = (usual, *usual.others)[nesting]
    name = nesting_name(source.op, source.nesting)
    return _address(kernel_recipe(source), f"opwright_kernels_{name}")


@cache
def load_second_part() -> int:
    """Return the address of its SecondPart."""
    runtime()
    return _address(second_part_recipe(), "opwright_second_part", _compile_second_part)


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _load_runtime() -> ModuleType:
    module = _load(first_part_recipe(), _import, _compile_first_part)
    module.set_second_part(load_second_part)
    return module


def runtime() -> ModuleType:
    with _runtime_lock:
        return _load_runtime()
