"""The compiler flags for the processors that this machine has."""

import os
import platform

import torch

from opwright.errors import BuildError
from opwright.runtime import torch_internals

# at::vec is scalar without both the macros and the instruction sets.
_X86_FLAGS = {
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma", "-mf16c"),
    "AVX2": ("-mavx2", "-mfma", "-mf16c"),
}


def cpu_flags() -> tuple[str, ...]:
    """For the instruction set that torch itself uses, which ATEN_CPU_CAPABILITY can lower."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability in _X86_FLAGS:
        macros = (f"-DCPU_CAPABILITY={capability}", f"-DCPU_CAPABILITY_{capability}")
        return (*macros, *_X86_FLAGS[capability])
    if platform.machine() in ("aarch64", "arm64"):
        # Every 64-bit Arm has NEON. Without the last macro, its maths functions are scalar.
        macros = ("-DCPU_CAPABILITY=NEON", "-DCPU_CAPABILITY_NEON")
        return (*macros, *["-DAT_BUILD_ARM_VEC256_WITH_SLEEF"] * (platform.system() == "Linux"))
    return ("-DCPU_CAPABILITY=DEFAULT",)


def cuda_flags() -> tuple[str, ...]:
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
        return torch_internals.cuda_architecture_flags()
    except ValueError as error:
        raise BuildError(f"cannot use TORCH_CUDA_ARCH_LIST: {error}") from None
