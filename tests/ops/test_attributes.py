"""Attributes from numpy or in tensors, and attributes that change under `torch.compile`."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from support.tensors import assert_same, gradients, leaf

pytestmark = pytest.mark.usefixtures("on_device")

SCHEDULE = (0.5, 0.25, 0.125, 2.0, 3.5, -1.5)


@pytest.mark.parametrize(
    "make", [np.float64, np.float32, np.array, torch.tensor], ids=lambda make: make.__name__
)
def test_a_float_may_be_a_numpy_scalar_or_a_tensor(ops, make):
    def both(x, value):
        return ops.rms_norm(ops.scale(x, value, 1 / np.sqrt(64)), x[0], value)

    x, compiled = leaf(2, 3), torch.compile(both, backend="aot_eager", fullgraph=True)
    for value in SCHEDULE[:2]:
        for function in (both, compiled):
            assert_same(gradients(function, x, make(value)), gradients(both, x, value))


@pytest.mark.parametrize("make", [np.array, torch.tensor], ids=lambda make: make.__name__)
def test_so_may_every_other_attribute(ops, make):
    def each(x, one, yes, half):
        scaled = ops.scale(x.long(), one, 1, yes)
        return scaled, ops.softmax(x, one), ops.sum(x, [one]), ops.dropout(x, None, half, yes)

    x, given = leaf(2, 3), (1, True, 0.5)
    for function in (each, torch.compile(each, backend="aot_eager")):
        assert_same(function(x, *map(make, given)), each(x, *given))


def compiles_of(function, check, backend="aot_eager"):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=(counter := CompileCounterWithBackend(backend)))
    for value in SCHEDULE:
        check(compiled, value)
    return counter.frame_count


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_schedule_compiles_as_often_as_plain_torch(ops, backend):
    def ours(x, value):
        scaled = ops.scale_(ops.multiply(x, value), value, 1)
        return ops.layer_norm(ops.rms_norm(scaled, x[0], value * value), None, None, value * value)

    def check(compiled, value):
        assert_same(gradients(compiled, x, value), gradients(ours, x, value))

    x = leaf(2, 3)
    plain = compiles_of(lambda x, value: x * value, lambda compiled, value: compiled(x, value))
    assert compiles_of(ours, check, backend) == plain == 2


def test_a_learning_rate_may_change_in_an_optimizer(serving):
    def step(param, grad, m, v, lr):
        serving.adamw(param, grad, m, v, 3, lr)

    def check(compiled, lr):
        compiled(*states[0], lr)
        step(*states[1], lr)
        assert_same(*states)

    start = torch.rand(4, 2, 5, device="cpu")
    states = [[[x.clone() for x in role] for role in start] for _ in range(2)]
    assert compiles_of(step, check) == 2


@pytest.mark.long
def test_inductor_leaves_to_the_kernel_a_branch_on_a_changing_float(serving):
    def capped(x, cap):
        return serving.capped(x, cap) + serving.capped(x, None, 1)

    def check(compiled, cap):
        assert_same(gradients(compiled, x, cap), gradients(capped, x, cap))

    x = leaf(5).cpu()
    assert compiles_of(capped, check, "inductor") == 2
