"""Runs the CUDA kernels' own indexing and arithmetic on the host, with only the launch replaced."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.nested import results_and_gradients
from support.on_host import emulated_library, load_emulated
from support.projects import ROOT
from support.tensors import COMMON_DTYPES, allocations, assert_same, gradients, operands, shapes

pytestmark = pytest.mark.xdist_group("emulated")


@pytest.fixture(scope="module")
def emulated():
    return emulated_library()


@pytest.mark.long
@given(data=st.data(), shape=shapes())
def test_any_layout_and_dtype(emulated, data, shape):
    x, y = (data.draw(operands(shape, COMMON_DTYPES)) for _ in range(2))
    x, y = (each if each.dim() else each.reshape(1) for each in (x, y))
    condition = data.draw(operands(shape, [torch.bool]))
    assert_same(emulated.where(condition, x, y), torch.where(condition, x, y))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128], ids=str)
def test_packs_at_every_alignment_and_length(emulated, dtype):
    for start in range(3):
        for length in (1, 7, 8, 9, 1025):
            x = torch.randn(length + 12, dtype=dtype)
            expected = x.clone()
            expected[start : start + length] /= 3
            emulated.divide_(x[start : start + length], 3)
            assert_same(x, expected)


def test_gradients_that_are_wanted_and_not(emulated):
    x, y = torch.randn(5, 9), torch.rand(9) + 1
    for wanted in ((True, True), (True, False), (False, True)):
        inputs = [each.requires_grad_(flag) for each, flag in zip((x, y), wanted, strict=True)]
        assert_same(gradients(emulated.divide, *inputs), gradients(torch.div, *inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "shape", [(24,), (5, 24), (40, 1, 24), (40, 5, 1), (1, 1), (5, 7), ()], ids=str
)
def test_a_broadcast_operand_and_its_gradient(emulated, dtype, shape):
    """Small integers, so that every sum is exact."""
    whole = (40, 5, 7 if 7 in shape else 24)
    x, y = (torch.randint(-2, 3, each).to(dtype).requires_grad_() for each in (whole, shape))
    for inputs in (
        (x, y),
        (x.detach(), y),
        (x.detach().transpose(0, 1).contiguous().transpose(0, 1), y),
    ):
        found = results_and_gradients(emulated.multiply, inputs)
        exact = results_and_gradients(torch.mul, [each.double() for each in inputs])
        assert_same(found, [each.to(dtype) for each in exact])


@pytest.mark.slow
@pytest.mark.parametrize("width", [24, 27])
def test_a_bias_gelu(width):
    def plain(x, bias):
        return torch.nn.functional.gelu(x + bias)

    library = load_emulated(ROOT / "benchmarks" / "library", "emulated_gelu")
    inputs = [torch.randn(shape, requires_grad=True) for shape in ([40, width], [width])]
    assert_same(*(results_and_gradients(each, inputs) for each in (library.bias_gelu, plain)))


def test_the_gradient_of_a_bias_is_never_stored_whole(emulated):
    x, bias = torch.randn(256, 64), torch.randn(64, requires_grad=True)
    out, cotangent = emulated.multiply(x, bias), torch.ones(256, 64)
    sizes = allocations(lambda: torch.autograd.grad(out, bias, cotangent, retain_graph=True))
    assert max(sizes) < x.nbytes / 8


def test_offsets_beyond_32_bits(emulated):
    storage = torch.empty(2**32 + 8, dtype=torch.uint8)  # its pages are never touched
    x = storage.as_strided((3, 2), (2**31, 3))
    x.copy_(torch.arange(6).view(3, 2))
    assert emulated.where(x > 1, x, 9).tolist() == [[9, 9], [2, 3], [4, 5]]
