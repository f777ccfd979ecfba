"""torch.func: grad, vmap and functionalize."""

import itertools

import pytest
import torch
from torch.func import functionalize, grad, jacrev, vmap
from torch.utils._python_dispatch import TorchDispatchMode

from support.bundled import each_case
from support.tensors import assert_same, random

pytestmark = pytest.mark.usefixtures("on_device")


@each_case()
def test_vmap_over_any_dims(ops, case):
    inputs = case.inputs(shape=(3, 3))
    for dims in itertools.product([0, 1, None], repeat=len(inputs)):
        if set(dims) != {None}:
            assert_same(vmap(case.ours(ops), dims)(*inputs), vmap(case.reference, dims)(*inputs))


def test_vmap_makes_one_call(ops):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.extend([function] * (function.namespace == "opwright_ops"))
            return function(*args, **kwargs or {})

    x, y = torch.randn(5), torch.randn(4, 2, 3)
    with Record():
        out = vmap(vmap(ops.subtract, (None, 0)), (0, None))(x, y)
    assert_same(out, x[:, None, None, None] - y)
    assert len(calls) == 1


def test_vmap_promotes_as_each_sample_does(ops):
    wide, narrow = random((4,), torch.float64), random((3,), torch.float32)
    assert_same(vmap(ops.add, (0, None))(wide, narrow), torch.stack([x + narrow for x in wide]))
    assert_same(
        vmap(ops.add, (0, None))(narrow, wide[0]), torch.stack([x + wide[0] for x in narrow])
    )
    assert_same(vmap(lambda x: ops.add_(x, wide[0]))(narrow.clone()), narrow + wide[0])


def test_vmap_in_place(ops):
    x, y = torch.randn(3, 4), torch.randn(4)
    expected = x * y
    vmap(ops.multiply_, (1, 0))(x, y)
    assert_same(x, expected)
    with pytest.raises(RuntimeError, match="`x`, which is not batched"):
        vmap(ops.multiply_, (None, 0))(y, x)
    with pytest.raises(RuntimeError, match="broadcast shape"):
        vmap(ops.multiply_, (0, None))(y, torch.ones(1))


def test_grad_and_its_compositions(ops, samples):
    def ours(x, y):
        return ops.cos_(samples.swish_gate(ops.divide(x, 2), y)).sum()

    def plain(x, y):
        return (x / 2 * torch.sigmoid(x / 2) * y).cos().sum()

    x, y = random((4, 3), torch.float64), random((3,), torch.float64)
    for transform in (
        lambda f: grad(f, (0, 1)),
        lambda f: vmap(grad(f), (0, None)),
        lambda f: grad(lambda x, y: vmap(f, (0, None))(x, y).sum(), 1),
        lambda f: jacrev(jacrev(f, 1), 0),
        functionalize,
        lambda f: torch.compile(vmap(grad(f), (0, None)), fullgraph=True, backend="aot_eager"),
    ):
        assert_same(transform(ours)(x, y), transform(plain)(x, y))
