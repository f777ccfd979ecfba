"""Calls that could only give a wrong number or a crash, and so must raise."""

import pytest
import torch
from torch.autograd import forward_ad

import opwright
from support.projects import entry, write_project
from support.tensors import assert_same, leaf

pytestmark = pytest.mark.usefixtures("on_device")

CALLS = {
    "formula": lambda ops, x, w: ops.multiply(x, w),
    "in_place": lambda ops, x, w: ops.multiply_(x * 1, w),
    "tensor_formula": lambda ops, x, w: ops.rms_norm(x, w),
    "replayed": lambda ops, x, w: ops.layer_norm(x, w),
    "product": lambda ops, x, w: torch.ops.opwright_ops.matvec(w, x),
    "python": lambda ops, x, w: ops.matmul(x, w),
    "list": lambda ops, x, w: ops.concat([x[0], w]),
    "vmap": lambda ops, x, w: torch.vmap(ops.multiply, (0, None))(x, w),
}


def shrink(tensor, size=0):
    tensor.untyped_storage().resize_(size)


@pytest.mark.parametrize("size", [0, 60])
@pytest.mark.parametrize("name", CALLS)
def test_freed_storage(ops, name, size):
    x, w = leaf(64, 8), leaf(8)
    shrink(w, size)
    with pytest.raises(RuntimeError, match=f"was freed or shrunk. It has {size} bytes.* needs 64"):
        CALLS[name](ops, x, w)


@pytest.mark.parametrize("size", [0, 60])
def test_freed_storage_never_reaches_a_kernel_in_cpp(by_hand, size):
    shrink(x := torch.ones(8, dtype=torch.float64, device="cpu"), size)
    with pytest.raises(RuntimeError, match=f"was freed or shrunk. It has {size} bytes.* needs 64"):
        by_hand.running_sum(x)


@pytest.mark.parametrize("name", ["formula", "tensor_formula", "replayed", "python"])
def test_storage_that_is_freed_before_the_backward(ops, name):
    x, w = leaf(64, 8), leaf(8)
    out = CALLS[name](ops, x, w)
    shrink(w)
    with pytest.raises(RuntimeError, match="was freed"):
        out.sum().backward()


def test_freed_targets_views_and_casts(ops, device):
    x = torch.ones(4, 8)
    views = x, x.T, x[3], x[0, 0]
    shrink(x)
    for view in views:
        with pytest.raises(RuntimeError, match="`x` was freed"):
            ops.cos_(view)
    with torch.autocast(device, torch.bfloat16), pytest.raises(RuntimeError, match="was freed"):
        ops.matmul(x, torch.ones(8))


def test_storage_that_nobody_reads_may_be_freed(ops, tmp_path):
    spec = entry("x * 2", "Tensor x, Tensor like", dtypes="float32")
    op, like = opwright.load(write_project(tmp_path, spec), "unread").f, torch.ones(3)
    shrink(like)
    assert op(torch.ones(1), like).tolist() == [2, 2, 2]
    x, y = leaf(3), leaf(3)
    out = ops.add(x, y)
    shrink(y)
    out.sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_an_attribute_would_drop_its_gradient(ops, samples):
    x, w, value = leaf(2, 3), leaf(3), torch.tensor(2.0, requires_grad=True)
    for call in (
        lambda value: ops.rms_norm(x, w, value),
        lambda value: ops.layer_norm(x, epsilon=value),
        lambda value: samples.swish_gate_(x * 1, x, value),
        lambda value: samples.swish_gate(x, x, value),
    ):
        for run in (call, torch.func.grad(call), torch.compile(call, backend="aot_eager")):
            with pytest.raises(TypeError, match="is an attribute, and would get no gradient"):
                run(value)
        with forward_ad.dual_level(), pytest.raises(TypeError, match="is an attribute"):
            call(forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0)))
        with torch.no_grad():
            assert_same(call(value), call(2.0))
        assert_same(call(value.detach()), call(2.0))


def test_an_attribute_that_torch_would_misread(ops):
    x = torch.randn(2, 3)
    assert_same(ops.softmax(x, torch.tensor(0)), x.softmax(0))
    with pytest.raises(TypeError, match="`axis` takes an integer, not a tensor"):
        ops.softmax(x, torch.tensor(0.7))
    with pytest.raises(OverflowError, match="`axis` does not fit in int64"):
        ops.softmax(x, 2**63)
    epsilon = torch.tensor(0.1)
    shrink(epsilon)
    with pytest.raises(RuntimeError, match="`epsilon` is a tensor whose storage was freed"):
        ops.layer_norm(x, epsilon=epsilon)


def test_an_item_of_a_list_would_drop_its_gradient(tmp_path):
    spec = entry("x * 2", "Tensor x, float[] weights", dtypes="float32")
    op = opwright.load(write_project(tmp_path, spec), "listed_gradient").f
    with pytest.raises(TypeError, match="`weights` is an attribute"):
        op(torch.ones(1), [1.0, torch.tensor(2.0, requires_grad=True)])
