"""Says how the runtime and the kernels are built, and loads them."""

import ctypes
import importlib.util
import os
import shlex
import sysconfig
import threading
from functools import cache
from pathlib import Path
from types import ModuleType

from opwright.errors import BuildError
from opwright.runtime import targets
from opwright.runtime.cache import cached_library
from opwright.runtime.sources import KernelSource
from opwright.runtime.toolchain import Recipe

_HERE = Path(__file__).parent
_MODULE = "opwright_runtime"
# torch's headers take most of the time, so files that need the same ones compile as one unit.
_RUNTIME_UNITS = {
    "autograd": ("autograd", "backward_node", "gradients", "inplace"),
    "dispatch": (
        *("autocast", "batching", "execution", "formula", "hand_written", "kernels", "layout"),
        *("plan", "promotion", "registry", "results", "unboxing"),
    ),
    "python": ("callbacks", "module", "table"),
    "staging": ("staging",),
}
_COMMON_FLAGS = ("-fvisibility=hidden", "-fwrapv", "-fno-math-errno", "-ffp-contract=off")

_runtime_lock = threading.Lock()


def _read_folder(folder: str) -> dict[str, str]:
    paths = sorted((_HERE / folder).rglob("*.[hc]*"))
    return {path.relative_to(_HERE).as_posix(): path.read_text(encoding="utf-8") for path in paths}


@cache
def _headers() -> dict[str, str]:
    return _read_folder("include")


def _extra_flags() -> tuple[str, ...]:
    """For the C++ compiler and the linker, in every build: a sanitizer, for example."""
    return tuple(shlex.split(os.environ.get("OPWRIGHT_CXXFLAGS", "")))


def kernel_recipe(source: KernelSource) -> Recipe:
    # Integers wrap and products round as in torch. A hand-written kernel makes its own choices.
    common = _COMMON_FLAGS if source.is_formula else ("-fvisibility=hidden", "-fno-math-errno")
    if source.device == "cuda":
        lambdas = () if source.is_formula else ("--extended-lambda",)
        flags = (*(f"-Xcompiler={flag}" for flag in common), *lambdas, *targets.cuda_flags())
    else:
        threads = () if source.is_formula else targets.thread_flags()
        flags = (*common, *targets.cpu_flags(), *threads, *_extra_flags())
    return Recipe(
        name=f"{source.op[:64]}-{source.device}",
        title=f"{source.title} for {source.device}",
        files={**_headers(), **source.files},
        units=source.units,
        flags=("-O3", *flags, *targets.version_flags(), *source.flags),
        link_flags=(*source.link_flags, *_extra_flags()),
        cuda=source.device == "cuda",
    )


def load_kernels(source: KernelSource) -> int:
    """The address of the library's KernelList. The library stays loaded."""
    path = cached_library(kernel_recipe(source))
    try:
        library = ctypes.CDLL(str(path), mode=os.RTLD_LOCAL | os.RTLD_NOW)
    except OSError as error:
        raise BuildError(f"cannot load the kernels of {source.title}: {error}") from None
    kernels = library[f"opwright_kernels_{source.op}"]
    kernels.restype = ctypes.c_void_p
    return int(kernels())


def _runtime_recipe() -> Recipe:
    units = {
        f"{unit}_unit.cpp": "".join(f'#include "csrc/{name}.cpp"\n' for name in names)
        for unit, names in _RUNTIME_UNITS.items()
    }
    shared = {
        path: text for path, text in _headers().items() if path.endswith(("abi.h", "dtypes.h"))
    }
    return Recipe(
        name="runtime",
        title="the runtime, once for this version of torch",
        files={**shared, **_read_folder("csrc"), **units},
        units=tuple(units),
        flags=(
            "-O2",
            "-ftree-vectorize",
            "-DNDEBUG",
            *_COMMON_FLAGS,
            *targets.version_flags(),
            *_extra_flags(),
        ),
        link_flags=_extra_flags(),
        python_abi=sysconfig.get_config_var("SOABI"),
    )


@cache
def _load_runtime() -> ModuleType:
    path = cached_library(_runtime_recipe())
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"cannot load Opwright's runtime: {error}") from None
    return module


def runtime() -> ModuleType:
    with _runtime_lock:
        return _load_runtime()
