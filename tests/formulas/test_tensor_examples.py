"""Norms, rotary embeddings, losses and quantisers as formulas, beside plain torch."""

from functools import partial

import pytest
import torch

from opwright.runtime.calling.values import map_tensors
from support import tensor_ops as plain
from support.nested import (
    assert_rounds_from_float64,
    decomposed,
    results_and_gradients,
    tensors_in,
)
from support.tensor_ops import NAMES, case
from support.tensors import assert_same, leaf, saved_tensors

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("tensor_ops")]
every_op = pytest.mark.parametrize("name", NAMES)


def with_gradients(function):
    """A function that gives the gradients too, so that it can be differentiated again."""

    def both(*arguments):
        outputs = [each for each in tensors_in(function(*arguments)) if each.requires_grad]
        wanted = [each for each in tensors_in(arguments) if each.requires_grad]
        total = sum(each.sin().sum() for each in outputs)
        return *outputs, *torch.autograd.grad(total, wanted, create_graph=True)

    return both


def assert_as_torch(ours, reference, arguments):
    found, expected = (results_and_gradients(f, arguments) for f in (ours, reference))
    assert_same(found, expected, rtol=1e-10, atol=1e-10)


@every_op
def test_values_and_both_orders_of_gradient(tensor_ops, name):
    op, (reference, arguments) = getattr(tensor_ops, name), case(name)
    assert_as_torch(op, reference, arguments)
    assert_as_torch(with_gradients(op), with_gradients(reference), arguments)


@every_op
def test_any_strides(tensor_ops, name):
    def scattered(x):
        wide = x.new_zeros([2 * size for size in reversed(x.shape)])
        view = wide[(slice(None, None, 2),) * x.dim()].permute(*reversed(range(x.dim())))
        return view.copy_(x.detach()).requires_grad_(x.requires_grad)

    op, (_, arguments) = getattr(tensor_ops, name), case(name)
    found = results_and_gradients(op, map_tensors(scattered, arguments))
    # Two axes that are adjacent in memory share a loop, and are then summed in another order.
    tolerance = 1e-13 if name == "group_norm" else 0
    assert_same(found, results_and_gradients(op, arguments), rtol=0, atol=tolerance)


@every_op
def test_half_precision_rounds_once(tensor_ops, name):
    op, (reference, arguments) = getattr(tensor_ops, name), case(name, torch.bfloat16)
    assert_rounds_from_float64(op, reference, arguments, torch.bfloat16)
    expected = torch.float32 if name == "cross_entropy" else torch.bfloat16
    assert tensors_in(op(*arguments))[0].dtype == expected


@every_op
def test_inductor_sees_torchs_own_ops(tensor_ops, device, name):
    op, (_, arguments) = getattr(tensor_ops, name), case(name)
    both = with_gradients(op)
    assert_same(
        decomposed(both, *arguments, wholly=device == "cpu"),
        both(*arguments),
        rtol=1e-10,
        atol=1e-10,
    )


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (torch.bfloat16, ["add_rms_norm", "group_norm", "rotate", "lookup", "cross_entropy"]),
        pytest.param(torch.bfloat16, NAMES, marks=pytest.mark.long),
        pytest.param(torch.float64, NAMES, marks=pytest.mark.long),
    ],
)
def test_compiled(tensor_ops, dtype, names):
    def every(arguments):
        return [getattr(tensor_ops, name)(*own) for name, own in arguments.items()]

    arguments = [{name: case(name, dtype)[1] for name in names}]
    found = results_and_gradients(torch.compile(every, fullgraph=True), arguments)
    tolerance = 2 * torch.finfo(dtype).eps + 1e-10
    assert_same(found, results_and_gradients(every, arguments), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_quantize(tensor_ops, dtype):
    x = torch.randn(5, 3, 96).mul(50).to(dtype)
    x[0, 0, :32] = 0
    expected = plain.quantize(x, 32)
    assert_same(tensor_ops.quantize(x, 32), expected, rtol=0, atol=0)
    compiled = torch.compile(partial(tensor_ops.quantize, group=32), fullgraph=True)
    assert_same(compiled(x), expected, rtol=0, atol=0)


def test_a_cast_rounds_before_the_next_step(tensor_ops):
    x, residual, weight = (each.detach() for each in case("add_rms_norm", torch.bfloat16)[1])
    expected = tensor_ops.rms_norm(x + residual, weight), x + residual
    for op in (tensor_ops.add_rms_norm, torch.compile(tensor_ops.add_rms_norm, fullgraph=True)):
        assert_same(op(x, residual, weight), expected, rtol=0, atol=0)


@pytest.mark.parametrize("given", [(), (0,), (1,)])
def test_optional_tensors(tensor_ops, given):
    x, *others = case("layer_norm")[1]
    arguments = [x, *(each if at in given else None for at, each in enumerate(others))]
    for wrap in (lambda f: f, with_gradients):
        assert_as_torch(wrap(tensor_ops.layer_norm), wrap(plain.layer_norm), arguments)


def test_a_wider_weight_takes_no_part_in_promotion(tensor_ops):
    x, weight = leaf(4, 37, dtype=torch.bfloat16), leaf(37, dtype=torch.float32)
    out, x_grad, weight_grad = results_and_gradients(tensor_ops.rms_norm, [x, weight])
    assert (out.dtype, x_grad.dtype) == (torch.bfloat16, torch.bfloat16)
    assert_same(weight_grad, results_and_gradients(plain.rms_norm, [x.float(), weight])[2])


def test_leading_dims_broadcast(tensor_ops):
    arguments = [leaf(3, 1, 37), leaf(5, 37)]

    def reference(*both):
        return plain.kl_divergence(*torch.broadcast_tensors(*both))

    assert_as_torch(tensor_ops.kl_divergence, reference, arguments)


def test_nothing_large_is_saved_but_the_inputs(tensor_ops):
    for name in ("layer_norm", "cross_entropy", "rotate"):
        arguments = case(name)[1]
        saved = saved_tensors(partial(getattr(tensor_ops, name), *arguments))
        assert {id(each) for each in saved} <= {id(each) for each in arguments}
