"""Compiles, links and loads CUDA kernels. It needs nvcc and a CUDA build of torch, but no GPU.

`make test-cuda-build` runs it on samples, and `make test-cuda-code` on the bundled library too.
"""

import ctypes

import pytest
import torch

from opwright.runtime import library
from opwright.runtime.building import native
from opwright.runtime.registry.binding import registered_dtypes
from support.projects import ROOT, run_cli


class Kernel(ctypes.Structure):
    _fields_ = [
        ("dtype", ctypes.c_int8),
        *((name, ctypes.c_void_p) for name in ("operand_dtypes", "loop", "launch", "call")),
        *((name, ctypes.c_void_p) for name in ("run", "run_on_device")),
        *((name, ctypes.c_void_p) for name in ("launch_together", "launcher", "device_operands")),
    ]


class KernelList(ctypes.Structure):
    _fields_ = [("kernels", ctypes.POINTER(Kernel)), ("size", ctypes.c_int64)]


def dtype_named_by(number):
    """The dtype that has this value in c10::ScalarType."""
    return torch.ops.aten.empty.memory_format([0], dtype=number).dtype


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(ROOT, marks=pytest.mark.long),
        pytest.param(ROOT / "tests" / "fixtures" / "serving", marks=pytest.mark.long),
        ROOT / "tests" / "fixtures" / "handwritten",
        ROOT / "templates" / "starter",
        ROOT / "tests" / "golden" / "tensor",
    ],
    ids=["bundled", "serving", "guarded", "starter", "tensor"],
)
def test_every_kernel_builds_and_is_registered(capsys, monkeypatch, folder):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    status, _, errors = run_cli(capsys, "build", folder, "--device", "cuda", "--package", "on_cuda")
    assert status == 0, errors
    from on_cuda._table import OPS

    compiled = [op for op in OPS if (own := op.kernel.devices.get("cuda")) and own.source]
    for op, source in zip(compiled, library.kernel_sources("on_cuda", "cuda"), strict=True):
        listed = KernelList.from_address(native.load_kernels(source))
        kernels = listed.kernels[: listed.size]
        if source.is_launcher:
            assert [bool(kernel.launcher) for kernel in kernels] == [True]
            continue
        expected = registered_dtypes(op.kernel.devices["cuda"])
        assert [dtype_named_by(kernel.dtype) for kernel in kernels] == expected
        assert all(
            (kernel.launch or kernel.run_on_device if source.is_formula else kernel.call)
            and not (kernel.loop or kernel.run)
            for kernel in kernels
        )
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"on_cuda::{op.name}", "CUDA")
