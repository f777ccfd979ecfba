"""Says how the kernels and the two parts of the runtime are built."""

import os
import shlex
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from opwright.jit import targets
from opwright.jit.recipes import Recipe
from opwright.runtime.building.sources import KernelSource

#: The name by which the second part of the runtime finds the first, which is loaded already.
FIRST_PART = "libopwright_runtime.so"

_PACKAGE = Path(__file__).parents[2]
_COMMON_FLAGS = ("-fvisibility=hidden", "-fwrapv", "-fno-math-errno", "-ffp-contract=off")

# torch's headers take half of a build, so each part has only two units, of about equal time.
_FIRST_UNITS = {
    "python_unit.cpp": "entry_points callbacks module products/reading table",
    "dispatch_unit.cpp": """attributes dispatch formula/elementwise_driver formula/formula
        formula/grid formula/mixed formula/promotion formula/staging kernels plan
        second_part_stubs tensors/layout tensors/overlap tensors/storage tensors/suspects
        transforms/recording""",
}
_SECOND_UNITS = {
    "autograd_unit.cpp": """formula/converting formula/summing formula/transposing products/panels
        tensors/buffers transforms/autograd transforms/backward_node transforms/forward_mode
        transforms/gradients transforms/inplace transforms/unrecorded_write""",
    "kernels_unit.cpp": """formula/lists formula/operands formula/tensor_cpu_driver
        formula/tensor_device_driver hand_written/arguments hand_written/destinations
        hand_written/hand_written hand_written/launchers hand_written/recording
        hand_written/results hand_written/unboxing products/blocks products/multiply second_part
        transforms/autocast transforms/batched_scalars transforms/batching transforms/sample_loop
        transforms/saved_products transforms/saved_reductions""",
}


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
    number = source.nesting or ""
    return Recipe(
        name=f"{'launchers' if source.is_launcher else source.op[:64]}-{source.device}{number}",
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


def _unit(sources: str) -> str:
    return "".join(f'#include "csrc/{each}.cpp"\n' for each in sources.split())


def _part(
    name: str, title: str, units: Mapping[str, str], flags: tuple[str, ...], link_flag: str
) -> Recipe:
    headers = _read_folder("include")
    shared = {path: text for path, text in headers.items() if path.endswith(("abi.h", "dtypes.h"))}
    texts = {unit: _unit(sources) for unit, sources in units.items()}
    return Recipe(
        name=name,
        title=f"{title}, once for each build of torch",
        files={**shared, **_read_folder("csrc"), **texts},
        units=tuple(units),
        flags=(
            *flags,
            "-ftree-vectorize",
            "-Icsrc",
            "-DNDEBUG",
            "-DAT_PER_OPERATOR_HEADERS",
            "-fno-semantic-interposition",
            "-fvisibility-inlines-hidden",
            *_COMMON_FLAGS,
            *targets.version_flags(),
            *_extra_flags(),
        ),
        link_flags=(link_flag, *_extra_flags()),
    )


def first_part_recipe() -> Recipe:
    naming = "-install_name,@rpath/" if sys.platform == "darwin" else "-soname,"
    # A first result waits for this build. pybind11's usual guard of the GIL needs much of its code.
    flags = "-O1", "-fstrict-aliasing", "-fno-plt", "-pipe", "-DPYBIND11_SIMPLE_GIL_MANAGEMENT"
    recipe = _part("runtime", "the runtime", _FIRST_UNITS, flags, f"-Wl,{naming}{FIRST_PART}")
    # Wrappers call a C entry point, because `torch.ops` takes as long to parse its arguments as a
    # small op takes to run.
    return replace(recipe, python_abi=sysconfig.get_config_var("SOABI"))


def second_part_recipe() -> Recipe:
    """csrc/second_part.h says what it serves."""
    return _part("runtime2", "the second part of the runtime", _SECOND_UNITS, ("-O2",), FIRST_PART)
