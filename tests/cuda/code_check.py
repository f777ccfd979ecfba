"""What ptxas and the PTX say of the CUDA kernels. It needs nvcc, but no GPU.

`make test-cuda-build` checks a few ops, and `make test-cuda-code` all.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, include_paths

import opwright_ops  # noqa: F401
from opwright.jit import toolchain
from opwright.runtime import library, native
from support.projects import write_files

FEW = ("cos", "gelu_grad", "swiglu")
SOURCES = [
    source
    for source in library.kernel_sources("opwright_ops", "cuda")
    # The all-reduce has no device code.
    if source.op in FEW or (os.environ.get("ALL_KERNELS") and source.op != "mp_allreduce_sum")
]


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.op)
def test_no_spills_and_wide_loads(monkeypatch, tmp_path, source):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert torch.version.cuda
    recipe, tools = native.kernel_recipe(source), Path(toolchain.find_cuda_home(), "bin")
    write_files(tmp_path, recipe.files)

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    includes = [f"-I{each}" for each in ("include", *include_paths())]
    flags = ["-std=c++20", *COMMON_NVCC_FLAGS, *recipe.flags, *includes]
    for arch in ("sm_80", "sm_90"):
        run(tools / "nvcc", *flags, f"-arch={arch}", "-ptx", recipe.units[0], "-o", "kernels.ptx")
        report = run(tools / "ptxas", "-v", f"-arch={arch}", "kernels.ptx")
        spills = re.findall(r"(\d+) bytes spill", report)
        assert spills
        assert set(spills) == {"0"}, report
    entries = re.split(
        r"^(?:\.visible )?\.entry ", (tmp_path / "kernels.ptx").read_text(), flags=re.M
    )[1:]
    wide = r"ld\.global(?:\.nc)?\.(?:v4\.[bfsu]32|v2\.[bfsu]64|v8\.[bsu]16|b128)"
    dense = [each for each in entries if "Dense" in each.partition("(")[0]]
    if source.is_formula:
        assert dense
        assert all(re.search(wide, each) for each in dense)
    else:
        assert source.op.startswith("fused_rotary") or any(
            re.search(wide, each) for each in entries
        )
