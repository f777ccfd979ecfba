"""Functions whose arguments and results hold lists and absent tensors."""

from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from opwright.runtime.calling.values import map_tensors
from opwright.runtime.inductor.losses import Extent
from opwright.runtime.registry.loaded import table_entry
from support.tensors import assert_same

#: Inside a function with this decorator, Inductor gets a formula even where its kernel is faster.
always_fusing = mock.patch.object(Extent, "loses_by_fusing", lambda *_: False)


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


@always_fusing
def decomposed(function, *inputs, wholly=True):
    """Its results, from the graph that Inductor gets. With `wholly`, that has no op of ours."""
    from torch._inductor.compile_fx import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    ours = {
        op: rule
        for op, rule in select_decomp_table().items()
        if table_entry(op.namespace, op.__name__.partition(".")[0])
    }
    traced = make_fx(lambda *given: function(*given), ours, "fake")(*inputs)  # noqa: PLW0108
    assert not (wholly and any(node.target in ours for node in traced.graph.nodes))
    return traced(*inputs)


def of_flat_tensors(function, inputs):
    """`function` as one from the tensors in `inputs` to a tuple of tensors."""

    def flat(*tensors):
        remaining = iter(tensors)
        return tuple(tensors_in(function(*map_tensors(lambda _: next(remaining), inputs))))

    return flat


def results_and_gradients(function, inputs):
    """The cotangents are exact in every dtype."""
    inputs = map_tensors(lambda x: x.detach().requires_grad_(x.requires_grad), list(inputs))
    results = tensors_in(function(*inputs))
    outputs = [each for each in results if each.requires_grad]
    cotangents = [
        (torch.arange(x.numel(), device=x.device) % 7 / 4 - 0.5).to(x.dtype).view(x.shape)
        for x in outputs
    ]
    wanted = [each for each in tensors_in(inputs) if each.requires_grad]
    return [*results, *torch.autograd.grad(outputs, wanted, cotangents)]


def assert_rounds_from_float64(ours, reference, inputs, dtype, roundings=1):
    """Results and gradients are off by a few roundings at the size of their largest value."""
    wide = map_tensors(lambda x: x.double() if x.is_floating_point() else x, list(inputs))
    pairs = zip(
        results_and_gradients(ours, inputs), results_and_gradients(reference, wide), strict=True
    )
    unit = {torch.float64: 1e-12, torch.float32: 4e-6}.get(dtype, torch.finfo(dtype).eps)
    for actual, expected in pairs:
        largest = max(1.0, expected.double().abs().max().item()) if expected.numel() else 1.0
        assert_same(actual.to(expected.dtype), expected, rtol=0, atol=roundings * unit * largest)


def assert_exact_gradients(op, plain, *given):
    """With whole numbers as gradients and factors, every sum is exact."""
    leaves = [each.requires_grad_() for each in given]
    found, expected = op(*leaves), plain(*leaves)
    grad = torch.randint_like(expected, -9, 10)
    pairs = zip(*(torch.autograd.grad(y, leaves, grad) for y in (found, expected)), strict=True)
    assert torch.equal(found, expected)
    assert all(torch.equal(*pair) for pair in pairs)
