import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from support.bundled import each_case
from support.tensors import allocations, assert_same, gradients, leaf, random, saved_tensors

pytestmark = pytest.mark.usefixtures("on_device")
each_differentiable = each_case(lambda case: case.differentiable)


@each_differentiable
def test_first_and_second_order(ops, case):
    is_real_only = case.name in ("gelu", "relu")
    for dtype in [torch.float64] + [torch.complex128] * (not is_real_only):
        inputs = case.inputs(dtype, shape=(3,), requires_grad=True)
        assert gradcheck(case.ours(ops), inputs, check_batched_grad=True)
        assert gradgradcheck(case.ours(ops), inputs, check_batched_grad=True)


@each_case(lambda case: case.differentiable and case.arity == 2)
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float32, torch.float64),
        (torch.float64, torch.complex128),
        (torch.complex64, torch.float64),
        (torch.bfloat16, torch.float32),
        (torch.int32, torch.float32),
    ],
    ids=str,
)
def test_gradients_have_each_inputs_shape_and_dtype(ops, case, dtypes):
    x, y = (random(*pair, positive=True) for pair in zip([(2, 1), (3,)], dtypes, strict=True))
    inputs = [*case.inputs()[:-2], x.requires_grad_(dtypes[0] != torch.int32), y.requires_grad_()]
    ours, wide = gradients(case.ours(ops), *inputs), torch.result_type(x, y)
    theirs = gradients(lambda *a: case.reference(*a[:-2], a[-2].to(wide), a[-1].to(wide)), *inputs)
    assert_same(ours, theirs)


@each_case(lambda case: case.differentiable and case.arity == 2)
def test_second_order_with_broadcasting_and_numbers(ops, case):
    condition, x, y = case.inputs()[:-2], leaf(2, 1, positive=True), leaf(3, positive=True)
    function = case.ours(ops)
    for call in (
        lambda x, y: function(*condition, x, y),
        lambda x, y: function(*condition, x, 1.5) * function(*condition, 2, y),
    ):
        assert gradcheck(call, (x, y))
        assert gradgradcheck(call, (x, y))


def test_derived_backward_of_a_fused_formula(samples):
    x, y = leaf(2, 3), leaf(3)
    plain = gradients(lambda x, y: x * torch.sigmoid(1.5 * x) * y, x, y)
    assert_same(gradients(lambda x, y: samples.swish_gate(x, y, 1.5), x, y), plain)
    assert gradgradcheck(samples.swish_gate, (x, y))
    # With one gradient wanted, the other operand may go unsaved.
    assert gradgradcheck(samples.swish_gate, (x.detach(), y))
    assert gradgradcheck(samples.swish_gate, (x, y.detach()))
    assert samples.swish_gate(x, y).grad_fn.name() == "SwishGateBackward"


def test_an_unused_output_adds_nothing(samples):
    # The square root's derivative is infinite at zero, and NaN below it.
    x, y = torch.tensor([0.0, -1.0], requires_grad=True), torch.tensor([2.0, 3.0])
    _, product, larger = samples.several(x, y)
    assert not larger.requires_grad
    assert_same(torch.autograd.grad(product.sum(), x)[0], 2 * y)
    inputs = leaf(3, positive=True), leaf(3)
    assert gradcheck(lambda x, y: samples.several(x, y)[:2], inputs)
    assert gradgradcheck(lambda x, y: samples.several(x, y)[:2], inputs)


def test_real_inputs_of_a_complex_formula(samples):
    x, y = leaf(3), leaf(3)
    assert_same(gradients(samples.phase, x, y), gradients(lambda x, y: x * (1j * y).exp(), x, y))
    assert gradgradcheck(samples.phase, (x, y))


def test_only_what_is_needed_is_saved(ops, samples):
    x, y = leaf(3), leaf(3)

    def saved(function):
        names = {x.data_ptr(): "x", y.data_ptr(): "y"}
        return [names.get(tensor.data_ptr(), "other") for tensor in saved_tensors(function)]

    assert saved(lambda: ops.cos(x)) == ["x"]
    assert saved(lambda: ops.exp(x)) == ["other"]
    assert saved(lambda: ops.add(x, y)) == []
    assert saved(lambda: ops.multiply(x, y.detach())) == ["y"]
    assert saved(lambda: samples.swish_gate(x, y)) == ["x", "y"]
    assert saved(lambda: samples.axpy(x, y, 1.0)) == ["x"]


def test_unwanted_gradients_are_not_allocated(ops):
    with torch.device("cpu"):
        x, y, grad = leaf(1000), random((1000,), torch.float64), random((1000,), torch.float64)
        out = ops.divide(x, y)
        assert allocations(lambda: torch.autograd.grad(out, x, grad, retain_graph=True)) == [8000]


def test_backward_entry_matches_its_forward_by_position(samples):
    x, y, z = leaf(2, 3), leaf(3), random((3,), torch.float64)
    plain = gradients(lambda x, y: 0.5 * x * x + y + z, x, y)
    assert_same(gradients(lambda x, y: samples.axpy(x, y, z, 0.5), x, y), plain)


def test_a_gradient_that_the_entry_omits_raises(samples):
    out = samples.axpy(leaf(3), leaf(3), leaf(3))
    with pytest.raises(NotImplementedError, match="gradient of `z` is needed"):
        out.sum().backward()


def test_an_order_with_no_entry_raises(ops, samples):
    x = leaf(3)
    for function, orders in (
        (samples.float, 0),
        (lambda x: samples.axpy(x, 1, 1), 1),
        (ops.cos, 2),
    ):
        value = function(x)
        for _ in range(orders):
            (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match=r"derivative of .* is not implemented"):
            value.sum().backward()


def test_saved_tensors_are_guarded_and_released(ops):
    x = leaf(3).clone()
    out = ops.sin(x).sum()
    out.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        out.backward()
    out = ops.sin(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


def test_a_long_graph_is_freed_without_recursion(ops):
    value = leaf(1)
    for _ in range(100_000):
        value = ops.add(value, 1.0)
    assert value.item() > 99_000
    del value


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(ops, reentrant):
    def layer(x, y):
        return ops.exp_(ops.divide(ops.silu(x), y))

    x, y = leaf(4), leaf(4)
    expected = torch.autograd.grad(layer(x, y).sum(), (x, y))
    checkpoint(layer, x, y, use_reentrant=reentrant).sum().backward()
    assert_same((x.grad, y.grad), expected)


def test_inference_mode(ops):
    x, outside = leaf(3), torch.ones(3)
    with torch.inference_mode():
        out = ops.cos_(ops.sin(x))
        ops.exp_(outside)
    assert out.is_inference()
    assert outside._version == 1
    assert_same(out, x.detach().sin().cos())
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        ops.cos_(out)
