"""The paths that only large tensors take: threads, tiles, fused sums and the product with a row."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.nested import assert_rounds_from_float64, results_and_gradients
from support.tensors import FLOATS, allocations, assert_same, leaf, operands, random

pytestmark = pytest.mark.usefixtures("on_device")

SHAPES = st.sampled_from(
    [(300, 260), (7, 40, 333), (5000, 17), (2, 40001), (36, 2, 1028), (12000, 3), (9, 80, 49)]
)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@settings(max_examples=60)
@given(data=st.data(), shape=SHAPES)
def test_any_layout(ops, data, shape):
    dtypes = data.draw(st.sampled_from([[torch.float32], [torch.bfloat16], [torch.int16], FLOATS]))
    x, y = (data.draw(operands(shape, dtypes)) for _ in range(2))
    x, y = (each if each.dim() else each.reshape(1) for each in (x, y))
    condition = data.draw(operands(shape, [torch.bool]))
    assert_same(ops.where(condition, x, y), torch.where(condition, x, y), rtol=0, atol=0)
    assert_same(ops.subtract(x, y), x - y)


@pytest.mark.usefixtures("threads")
@settings(max_examples=40)
@given(data=st.data(), shape=SHAPES, dtype=st.sampled_from([torch.float32, torch.float64]))
def test_gradients_of_broadcast_inputs(ops, data, shape, dtype):
    inputs = [data.draw(operands(shape, [dtype])) for _ in range(2)]
    for index in data.draw(st.sets(st.integers(0, 1), min_size=1)):
        inputs[index].requires_grad_()
    found = results_and_gradients(ops.multiply, inputs)
    expected = results_and_gradients(torch.mul, [each.double() for each in inputs])
    largest = max(each.abs().max().item() for each in expected)
    assert_same(found, expected, check_dtype=False, rtol=0, atol=1e-5 * largest)


@pytest.mark.parametrize("columns", [3, 8, 31, 32, 49, 128, 129, 196, 255, 256, 257])
def test_rows_of_each_length_that_is_staged_in_its_own_way(ops, columns):
    """Small integers, so that every sum is exact."""
    rows = 2**16 // columns

    def integers(*shape):
        return torch.randint(-4, 5, shape).float().requires_grad_()

    transposed = integers(columns, rows).T
    for other in (transposed, integers(columns), integers(rows, 1), integers(1, 1)):
        inputs = integers(rows, columns), other
        found = results_and_gradients(ops.multiply, inputs)
        assert_same(found, results_and_gradients(torch.mul, inputs), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_bias_gradient_is_summed_as_it_is_made(ops, device, dtype):
    x, bias = random((40000, 32), dtype, positive=True), leaf(32, dtype=dtype)
    out, ones = ops.multiply(x, bias), torch.ones_like(x)

    def backward():
        return torch.autograd.grad(out, bias, ones, retain_graph=True)[0]

    assert_same(backward(), x.double().sum(0).to(dtype))
    assert device != "cpu" or max(allocations(backward)) < x.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(263,), (1, 1, 263), (2, 263), (0, 263)])
def test_a_row_times_a_large_matrix(ops, dtype, shape):
    inputs = leaf(*shape, dtype=dtype), leaf(301, 263, dtype=dtype)
    assert_rounds_from_float64(
        lambda x, y: ops.matmul(x, y, False, True), lambda x, y: x @ y.T, inputs, dtype
    )
