"""Says how the runtime and the kernels are built, and loads them."""

import ctypes
import importlib.util
import os
import shlex
import sysconfig
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from opwright.base.names import nesting_name
from opwright.errors import BuildError
from opwright.jit import prebuilt, targets
from opwright.jit.cache import Build, cached_library
from opwright.jit.recipes import Recipe
from opwright.runtime.building.sources import KernelSource

_PACKAGE = Path(__file__).parents[2]
_MODULE = "opwright_runtime"
# torch's headers take half the time, so the sources that need the heavy ones share a unit.
_HEAVY_SOURCES = """transforms/autograd transforms/backward_node transforms/forward_mode
    transforms/gradients transforms/inplace transforms/unrecorded_write callbacks entry_points
    module products/reading table"""
_COMMON_FLAGS = ("-fvisibility=hidden", "-fwrapv", "-fno-math-errno", "-ffp-contract=off")

_Loaded = TypeVar("_Loaded")

_runtime_lock = threading.Lock()


@cache
def _read_folder(folder: str) -> dict[str, str]:
    paths = sorted((_PACKAGE / folder).rglob("*.[hc]*"))
    return {path.relative_to(_PACKAGE).as_posix(): path.read_text("utf-8") for path in paths}


def _headers(source: KernelSource) -> dict[str, str]:
    """A kernel is built again when one of these changes."""
    is_cuda = source.device == "cuda" or any(name.endswith(".cu") for name in source.files)
    headers = _read_folder("include").items()
    return {path: text for path, text in headers if is_cuda or not path.endswith(".cuh")}


def _extra_flags() -> tuple[str, ...]:
    """For the C++ compiler and the linker, in every build: a sanitizer, for example."""
    return tuple(shlex.split(os.environ.get("OPWRIGHT_CXXFLAGS", "")))


def kernel_recipe(source: KernelSource, instruction_set: str = "") -> Recipe:
    # Integers wrap and products round as in torch. A hand-written kernel makes its own choices.
    common = _COMMON_FLAGS if source.is_formula else ("-fvisibility=hidden", "-fno-math-errno")
    if source.device == "cuda":
        target = targets.cuda_target(targets.OLDEST_GPU if source.is_formula else 0)
        own = "--fmad=false" if source.is_formula else "--extended-lambda"
        flags = (*(f"-Xcompiler={flag}" for flag in common), own)
    else:
        target = targets.cpu_target(instruction_set)
        threads = () if source.is_formula else targets.thread_flags()
        flags = (*common, *threads, *_extra_flags())
    return Recipe(
        name=f"{'launchers' if source.is_launcher else source.op[:64]}-{source.device}",
        title=f"{source.title} for {source.device}",
        files={**_headers(source), **source.files},
        units=source.units,
        flags=("-O3", *flags, *targets.version_flags(), *source.flags),
        link_flags=(*source.link_flags, *_extra_flags()),
        target=target,
        cuda=source.device == "cuda",
        # An existing extension may include <torch/extension.h>.
        python_abi=sysconfig.get_config_var("SOABI") if source.is_launcher else None,
    )


def _compile_kernel(recipe: Recipe) -> tuple[bytes, str]:
    from opwright.jit.precompiled import compile_kernel  # a warm start has no use for it

    return compile_kernel(recipe)


def _compile_runtime(recipe: Recipe) -> tuple[bytes, str]:
    """Compile the runtime, and precompile the headers that the kernels of formulas include."""
    from opwright.jit.precompiled import compile_with_headers

    return compile_with_headers(recipe, kernel_recipe(KernelSource("", "", "cpu", (), {})))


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


def load_kernels(usual: KernelSource, nesting: int = 0) -> int:
    """Return the address of the library's KernelList. The library stays loaded."""
    source = (usual, *usual.others)[nesting]
    library = _load(kernel_recipe(source), partial(ctypes.CDLL, mode=os.RTLD_LOCAL | os.RTLD_NOW))
    kernels = library[f"opwright_kernels_{nesting_name(source.op, source.nesting)}"]
    kernels.restype = ctypes.c_void_p
    return int(kernels())


def runtime_recipe() -> Recipe:
    sources, heavy = _read_folder("csrc"), [f"csrc/{name}.cpp" for name in _HEAVY_SOURCES.split()]
    others = [path for path in sources if path.endswith(".cpp") and path not in heavy]
    units = {
        unit: "".join(f'#include "{path}"\n' for path in paths)
        for unit, paths in (("autograd_unit.cpp", heavy), ("dispatch_unit.cpp", others))
    }
    headers = _read_folder("include")
    shared = {path: text for path, text in headers.items() if path.endswith(("abi.h", "dtypes.h"))}
    return Recipe(
        name="runtime",
        title="the runtime, once for each build of torch",
        files={**shared, **sources, **units},
        units=tuple(units),
        flags=(
            "-O2",
            "-ftree-vectorize",
            "-Icsrc",
            "-DNDEBUG",
            "-DAT_PER_OPERATOR_HEADERS",
            *_COMMON_FLAGS,
            *targets.version_flags(),
            *_extra_flags(),
        ),
        link_flags=_extra_flags(),
        # Wrappers call a C entry point, because `torch.ops` takes as long to parse its arguments as
        # a small op takes to run.
        python_abi=sysconfig.get_config_var("SOABI"),
    )


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _load_runtime() -> ModuleType:
    return _load(runtime_recipe(), _import, _compile_runtime)


def runtime() -> ModuleType:
    with _runtime_lock:
        return _load_runtime()
