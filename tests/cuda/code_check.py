"""What ptxas and the PTX say of the CUDA kernels. It needs nvcc, but no GPU.

`make test-cuda-build` checks a few ops, and `make test-cuda-code` all.
"""

import ctypes
import os
import re
import subprocess

import pytest
import torch
from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, include_paths

import opwright
import opwright_ops  # noqa: F401
from opwright.jit import targets
from opwright.jit.cuda_toolkit import find_toolkit
from opwright.runtime import library
from opwright.runtime.building.recipes import kernel_recipe
from support.projects import ROOT, entry, write_files, write_project

FEW = ("cos", "gelu_grad", "gate")
EXAMPLES = ("rms_norm", "silu_and_mul", "rotate", "cross_entropy", "quantize", "add_rms_norm")
WIDE_LOAD = r"ld\.global(?:\.nc)?\.(?:v4\.[bfsu]32|v2\.[bfsu]64|v8\.[bsu]16|b128)"
ARCHITECTURES = (pytest.param("sm_80", marks=pytest.mark.long), "sm_90")
EVERYTHING = bool(os.environ.get("ALL_KERNELS"))

opwright.load(ROOT / "tests" / "fixtures" / "tensors", package="tensors_on_cuda")
opwright.load(ROOT / "benchmarks" / "library", package="bench_on_cuda")
ELEMENTWISE = [
    source
    for source in library.kernel_sources("opwright_ops", "cuda")
    if source.op in FEW or (EVERYTHING and "<opwright/cuda.cuh>" in source.files[source.units[0]])
]
ELEMENTWISE += [
    source
    for source in library.kernel_sources("bench_on_cuda", "cuda")
    if source.op in ("bias_gelu", "bias_gelu_grad")
]
TENSOR_FORMULAS = [
    source
    for source in library.kernel_sources("tensors_on_cuda", "cuda")
    if source.op.removesuffix("_grad") in EXAMPLES or EVERYTHING
]


@pytest.fixture
def kernels_of(monkeypatch, tmp_path):
    """Gives the PTX of each kernel in some sources by its name, once ptxas has found no spill."""
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert torch.version.cuda
    nvcc = find_toolkit().nvcc

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=900, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    def compiled(sources, arch):
        for source in sources:
            write_files(tmp_path, (recipe := kernel_recipe(source)).files)
        write_files(tmp_path, {"all.cu": "".join(f'#include "{s.units[0]}"\n' for s in sources)})
        includes = [f"-I{each}" for each in ("include", *include_paths())]
        flags = ["-std=c++20", *COMMON_NVCC_FLAGS, *recipe.flags, *includes, f"-arch={arch}"]
        run(nvcc, *flags, "-ptx", "all.cu", "-o", "kernels.ptx")
        report = run(nvcc.with_name("ptxas"), "-v", f"-arch={arch}", "kernels.ptx")
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
        text = (tmp_path / "kernels.ptx").read_text()
        entries = re.split(r"^(?:\.visible )?\.entry ", text, flags=re.M)[1:]
        return {each.partition("(")[0]: each.partition("\n}")[0] for each in entries}

    return compiled


def named(kernels, *parts):
    found = [text for name, text in kernels.items() if all(part in name for part in parts)]
    assert found, parts
    return found


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("source", ELEMENTWISE, ids=lambda source: source.op)
def test_no_spills_and_wide_loads(kernels_of, source, arch):
    kernels = kernels_of([source], arch)
    packed = named(kernels, "Dense") + named(kernels, "Rows")
    assert all(re.search(WIDE_LOAD, each) for each in packed)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_tensor_formulas_have_no_spills_no_atomics_and_wide_loads(kernels_of, arch):
    kernels = kernels_of(TENSOR_FORMULAS, arch)
    assert not any(re.search(r"\b(atom|red)\.", each) for each in kernels.values())
    # The stages of an integer formula are ops of their own, with no kernel for bfloat16.
    halves = [each.op for each in TENSOR_FORMULAS if "BFloat16" in each.files[each.units[0]]]
    assert set(EXAMPLES) <= set(halves)
    for op in halves:
        stages = named(kernels, "run_stages", f"{len(op) + 3}op_{op}", "BFloat16")
        assert any(re.search(WIDE_LOAD, each) for each in stages), op


def test_device_code_rounds_each_product_and_wraps_integers(kernels_of, tmp_path):
    spec = entry("x * x - y * y", "Tensor x, Tensor y", name="products", dtypes="float32")
    spec += entry("x + 1 > x", name="overflows", dtypes="int32")
    opwright.load(write_project(tmp_path / "project", spec), package="arithmetic")
    kernels = kernels_of(library.kernel_sources("arithmetic", "cuda"), "sm_80")
    (products,), (overflows,) = (named(kernels, "Dense", op) for op in ("products", "overflows"))
    # ptxas may still fuse a product that has no rounding mode.
    assert set(re.findall(r"\b(?:mul|fma|mad)[.\w]*\.f32", products)) == {"mul.rn.f32"}
    assert re.search(WIDE_LOAD, overflows)  # a constant result would need no load


CONVERTING = """
#include <opwright/cuda_convert.cuh>

template <typename T>
void convert(const float (*given)[2], T* narrow, float* wide, int count) {
  for (int at = 0; at < count; at += 2) {
    const auto pair = opwright::cuda::converted<T>(given[at / 2]);
    pair.write(narrow + at);
    opwright::cuda::converted<float>(pair.items).write(wide + at);
  }
}

extern "C" {
auto* float8_e4m3fn = convert<c10::Float8_e4m3fn>;
auto* float8_e5m2 = convert<c10::Float8_e5m2>;
auto* bfloat16 = convert<c10::BFloat16>;
auto* float16 = convert<c10::Half>;
}
"""


def test_the_toolkit_s_conversions_give_torch_s_values(tmp_path):
    """The toolkit's headers have versions for the host, which stand in for the instructions."""
    write_files(tmp_path, {"converting.cu": CONVERTING})
    includes = [f"-I{each}" for each in (ROOT / "codegen/opwright/include", *include_paths())]
    flags = ["-std=c++20", *COMMON_NVCC_FLAGS, *targets.version_flags(), *includes, "-arch=sm_90"]
    command = [find_toolkit().nvcc, *flags, "-shared", "-Xcompiler=-fPIC", "converting.cu"]
    subprocess.run([*command, "-o", "converting.so"], cwd=tmp_path, timeout=900, check=True)
    converting = ctypes.CDLL(tmp_path / "converting.so")
    # Each bfloat16, the ties beside it, and the floats next to those.
    low_bits = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    given = (torch.arange(2**16)[:, None] << 16 | low_bits).int().flatten().view(torch.float32)
    kind = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int)
    for name in ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16"):
        narrow, wide = torch.empty_like(given, dtype=getattr(torch, name)), torch.empty_like(given)
        convert = kind(ctypes.c_void_p.in_dll(converting, name).value)
        convert(given.data_ptr(), narrow.data_ptr(), wide.data_ptr(), len(given))
        expected = given.to(narrow.dtype).float()
        for found in (narrow.float(), wide):
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
