"""Precompiles the headers of torch that a CPU formula includes. They take 4/5 of its build."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opwright.errors import BuildError
from opwright.jit.cache import cached_library, find_cached
from opwright.jit.recipes import Recipe
from opwright.jit.toolchain import compile_library, gcc_version

_NAME = "headers"
_TEXT = """\
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/core/ScalarType.h>
#include <c10/util/complex.h>
"""


def _headers_for(kernel: Recipe) -> Recipe:
    """Return the recipe of the headers, which serve only the same compiler with the same flags."""
    return replace(
        kernel,
        name=_NAME,
        title="torch's headers",
        files={f"{_NAME}.cpp": _TEXT, "compiler.txt": gcc_version()},
        units=(f"{_NAME}.cpp",),
        flags=(*kernel.flags, "-x", "c++-header"),
        output=f"{_NAME}.o",
    )


def _precompile(kernel: Recipe) -> None:
    with suppress(BuildError):  # kernels compile without them too
        if gcc_version():
            cached_library(_headers_for(kernel), compile_library)


def _yield_to_the_runtime() -> None:
    """Its longest unit decides the wait, and takes three times as long as the headers.

    On Linux, this gives the thread and its compilers a sixth of the usual share of a core.
    """
    if sys.platform == "linux":
        os.nice(8)


def compile_with_headers(runtime: Recipe, kernel: Recipe) -> tuple[bytes, str]:
    """Compile the runtime, and precompile the headers of `kernel` on the core that stays idle."""
    if os.environ.get("MAX_JOBS"):  # the runtime's compilers may take all of them
        _precompile(kernel)
        return compile_library(runtime)
    with ThreadPoolExecutor(1, initializer=_yield_to_the_runtime) as pool:
        pool.submit(_precompile, kernel)
        return compile_library(runtime)


def compile_kernel(kernel: Recipe) -> tuple[bytes, str]:
    """Compile with the precompiled headers, if the cache has them and the compiler takes them."""
    with suppress(BuildError):
        if headers := find_cached(_headers_for(kernel)):
            files, flags = {**kernel.files, _NAME: _TEXT}, (*kernel.flags, "-include", _NAME)
            quick = replace(kernel, files=files, flags=flags)
            return compile_library(quick, links={f"{_NAME}.gch": headers})
    return compile_library(kernel)


def kernel_library(kernel: Recipe) -> Path:
    return cached_library(kernel, compile_kernel)
