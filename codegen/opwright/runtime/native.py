"""Says how the runtime and the kernels are built, and loads them."""

import ctypes
import importlib.util
import os
import sysconfig
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType

from opwright.errors import BuildError
from opwright.runtime import targets
from opwright.runtime.cache import cached_library
from opwright.runtime.table import Op
from opwright.runtime.toolchain import Recipe

_HERE = Path(__file__).parent
_MODULE = "opwright_runtime"
# torch's headers take most of the time, so files that need the same ones compile as one unit.
_RUNTIME_UNITS = {
    "dispatch": (
        *("autograd", "backward_node", "batching", "execution", "formula", "inplace", "layout"),
        *("promotion", "registry"),
    ),
    "python": ("module", "table"),
    "staging": ("staging",),
}
_COMMON_FLAGS = ("-fvisibility=hidden", "-fwrapv", "-fno-math-errno", "-ffp-contract=off")

_runtime_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class KernelSource:
    """One op's kernels for one device."""

    title: str
    device: str
    main: str
    files: Mapping[str, str]


def _read_folder(folder: str) -> dict[str, str]:
    paths = sorted((_HERE / folder).rglob("*.[hc]*"))
    return {path.relative_to(_HERE).as_posix(): path.read_text(encoding="utf-8") for path in paths}


@cache
def _headers() -> dict[str, str]:
    return _read_folder("include")


def read_sources(package: str, op: Op, folder: Path) -> dict[str, KernelSource]:
    def read(path: str) -> str:
        try:
            return (folder / path).read_text(encoding="utf-8")
        except OSError as error:
            raise BuildError(f"`{package}` is incomplete; generate it again: {error}") from None

    header_path = f"_kernels/{op.name}.h"
    header = {header_path: read(header_path)}
    return {
        device: KernelSource(f"{package}::{op.name}", device, path, {**header, path: read(path)})
        for device, path in op.kernel.sources.items()
    }


def kernel_recipe(source: KernelSource) -> Recipe:
    if source.device == "cuda":
        host = (f"-Xcompiler={flag}" for flag in _COMMON_FLAGS)
        flags = ("-O3", *host, *targets.cuda_flags())
    else:
        flags = ("-O3", *_COMMON_FLAGS, *targets.cpu_flags())
    return Recipe(
        name=f"{Path(source.main).stem[:64]}-{source.device}",
        title=f"{source.title} for {source.device}",
        files={**_headers(), **source.files},
        units=(source.main,),
        flags=flags,
        cuda=source.device == "cuda",
    )


def load_kernels(source: KernelSource) -> int:
    """The address of the library's KernelList. The library stays loaded."""
    path = cached_library(kernel_recipe(source))
    try:
        kernels = ctypes.CDLL(str(path), mode=os.RTLD_LOCAL | os.RTLD_NOW).opwright_kernels
    except OSError as error:
        raise BuildError(f"cannot load the kernels of {source.title}: {error}") from None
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
        flags=("-O2", "-ftree-vectorize", "-DNDEBUG", *_COMMON_FLAGS),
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
