"""The compiler flags for the processors that this machine has."""

import os
import platform
import re
import sys
from collections.abc import Sequence
from functools import cache

import torch

from opwright.base.conditions import Version, parse_version, version_macro
from opwright.errors import BuildError
from opwright.jit import torch_build
from opwright.jit.recipes import Target

#: The kernels of formulas take `__grid_constant__` parameters, and synchronise parts of warps.
OLDEST_GPU = 70

# at::vec is scalar without both the macros and the instruction sets.
_X86_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma", "-mf16c"),
    "AVX2": ("-mavx2", "-mfma", "-mf16c"),
}


def cpu_target(capability: str = "") -> Target:
    """By default the instruction set that torch uses, which ATEN_CPU_CAPABILITY can lower."""
    capability = capability.upper() or torch.backends.cpu.get_cpu_capability()
    if platform.machine() in ("aarch64", "arm64"):
        # Every 64-bit Arm has NEON. Without the last macro, its maths functions are scalar.
        sleef = ["-DAT_BUILD_ARM_VEC256_WITH_SLEEF"] * (platform.system() == "Linux")
        return Target("NEON", ("-DCPU_CAPABILITY=NEON", "-DCPU_CAPABILITY_NEON", *sleef))
    if capability in _X86_FLAGS:
        macros = (f"-DCPU_CAPABILITY={capability}", f"-DCPU_CAPABILITY_{capability}")
        return Target(capability, (*macros, *_X86_FLAGS[capability]))
    return Target("DEFAULT", ("-DCPU_CAPABILITY=DEFAULT",))


def thread_flags() -> tuple[str, ...]:
    """at::parallel_for is inline code. It links to the OpenMP library that torch has loaded."""
    return ("-fopenmp",) if torch.backends.openmp.is_available() and sys.platform == "linux" else ()


@cache
def toolchain_versions() -> dict[str, Version]:
    """Those that the installed torch was built with."""
    found = {"torch": torch.__version__, "cuda": torch.version.cuda, "hip": torch.version.hip}
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        found["nccl"] = str(torch.cuda.nccl.version())
    return {tool: parse_version(text) for tool, text in found.items() if text}


def version_flags() -> tuple[str, ...]:
    return tuple(
        f"-D{version_macro(tool)}={major * 1_000_000 + minor * 1000 + min(patch, 999)}"
        for tool, (major, minor, patch) in toolchain_versions().items()
    )


def visible_architectures() -> str:
    """Those of this machine's GPUs, as a target names them."""
    found = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    return " ".join(f"sm_{major}{minor}" for major, minor in sorted(found))


def _architecture(text: str) -> int:
    """Return 90 for `sm_90a`, or for a flag that names it."""
    return int(re.findall(r"(?:sm|compute)_(\d+)", text)[0])


def _from_architecture(oldest: int, flags: Sequence[str]) -> tuple[str, ...]:
    """Container images list old architectures too, which matters only if such a GPU is here."""
    choices = flags, visible_architectures().split() or flags
    if (newest := min(max(map(_architecture, each)) for each in choices)) < oldest:
        raise BuildError(
            f"the kernels of formulas need a GPU of sm_{oldest} or later, but the newest that is "
            f"visible or in TORCH_CUDA_ARCH_LIST is sm_{newest}"
        )
    return tuple(flag for flag in flags if _architecture(flag) >= oldest)


def cuda_target(oldest: int = 0) -> Target:
    """`oldest` is the first architecture that the kernel can run on."""
    if torch.version.cuda is None:
        raise BuildError(
            f"CUDA kernels need a CUDA build of torch, and {torch.__version__} is not one. "
            "Install one, or build with `--device cpu`."
        )
    if (
        os.environ.get("TORCH_CUDA_ARCH_LIST", "") in ("", "native")
        and not torch.cuda.device_count()
    ):
        raise BuildError(
            "no GPU is visible, so name the architectures to compile for, "
            'as in TORCH_CUDA_ARCH_LIST="8.0;9.0"'
        )
    try:
        flags = _from_architecture(oldest, torch_build.cuda_architecture_flags())
    except ValueError as error:
        raise BuildError(f"cannot use TORCH_CUDA_ARCH_LIST: {error}") from None
    codes = sorted(flag.rpartition("code=")[2] for flag in flags)
    # PTX comes with the newest visible GPU's code, and is no need of that GPU.
    return Target(" ".join([code for code in codes if code.startswith("sm_")] or codes), flags)
