import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

from support.bundled import each_case
from support.tensors import FLOATS, allocations, assert_same, leaf, operands, random, shapes

pytestmark = pytest.mark.usefixtures("on_device")


@each_case(lambda case: case.in_place)
def test_overwrites_and_returns_its_target(ops, case):
    inputs = case.inputs()
    target, expected = inputs[case.target], case.reference(*inputs)
    assert case.ours(ops, "_")(*inputs) is target
    assert target._version == 1
    assert_same(target, expected.to(target.dtype))


@given(data=st.data(), shape=shapes())
def test_writes_only_the_targets_elements(ops, data, shape):
    x = data.draw(operands(shape, FLOATS))
    y = data.draw(operands(tuple(x.shape), [*FLOATS, torch.int16]))
    assume(0 not in x.stride())
    storage = x.new_empty(0).set_(x.untyped_storage())
    expected = storage.clone()
    expected.as_strided(x.shape, x.stride(), x.storage_offset()).mul_(y)
    ops.multiply_(x, y)
    assert_same(storage, expected)


def test_allocates_nothing(ops, samples):
    with torch.device("cpu"):
        x, wider = torch.randn(300, 200), torch.randn(200, dtype=torch.float64)
        assert allocations(lambda: ops.cos_(x)) == []
        assert allocations(lambda: samples.swish_gate_(x.T[::2].T, wider[::2])) == []


@each_case(lambda case: case.in_place and case.differentiable)
@pytest.mark.parametrize("view", [False, True])
def test_gradients(ops, case, view):
    inputs = case.inputs(shape=(3,), requires_grad=True)

    def function(*inputs):
        inputs = list(inputs)
        base = torch.stack([inputs[case.target]] * 2, 1)
        inputs[case.target] = base[:, 1] if view else base[:, 1].clone()
        return base, case.ours(ops, "_")(*inputs) * 2

    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)


def test_gradients_with_aliased_or_constant_targets(ops):
    def squared(x):
        copy = x.clone()
        return ops.multiply_(copy, copy)

    constant = random((3,), torch.float64)
    assert gradgradcheck(squared, leaf(3))
    assert gradcheck(lambda y: ops.divide_(constant.clone(), y), leaf(3))
    assert gradcheck(lambda y: ops.multiply_(constant.clone()[1:], y), leaf(2))


def test_a_comparison_cuts_the_old_history(ops):
    x = leaf(3)
    (ops.equal_(x * 2, x * 2) + x).sum().backward()
    assert_same(x.grad, torch.ones_like(x))


def test_several_targets(samples):
    def function(x, y):
        both = torch.stack([x, y])
        samples.several_(both[0], both[1])
        return both

    x, y = leaf(3, positive=True), leaf(3)
    assert_same(function(x, y), torch.stack([x.sqrt(), 2 * x * y]))
    with torch.no_grad():
        assert_same(function(x, y), torch.stack([x.sqrt(), 2 * x * y]))
    assert gradcheck(function, (x, y))


def test_overwriting_a_saved_tensor_is_noticed(ops):
    result = leaf(3).exp()
    with torch.no_grad():
        ops.cos_(result)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("make", "call", "message"),
    [
        (lambda: leaf(3), lambda ops, x: ops.cos_(x), "a leaf Variable"),
        (lambda: leaf(3), lambda ops, x: ops.cos_(x[1:]), "a view of a leaf"),
        (lambda: torch.arange(3), lambda ops, x: ops.cos_(x), "float32 can't be cast.*int64"),
        (lambda: torch.ones(3), lambda ops, x: ops.add_(x, 1j), "complex64 can't be cast"),
        (lambda: torch.ones(3), lambda ops, x: ops.add_(x, torch.ones(1, 3)), "broadcast shape"),
        (lambda: torch.ones(1), lambda ops, x: ops.cos_(x.expand(3)), "single memory location"),
        (lambda: torch.ones(4), lambda ops, x: ops.add_(x[1:], x[:-1]), "single memory location"),
        (lambda: torch.eye(2), lambda ops, x: ops.add_(x, x.T), "single memory location"),
    ],
)
def test_bad_calls_raise_and_write_nothing(ops, make, call, message):
    x = make()
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match=message):
        call(ops, x)
    assert torch.equal(x, before)
