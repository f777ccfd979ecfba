"""`FlopCounterMode` counts the products as it does torch's own."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.layers import each_layer
from support.nested import tensors_in


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        out = tensors_in(function(*inputs))[0]
        forward = counter.get_total_flops()
        out.sum().backward()
    return forward, counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_product_and_its_gradients(ops, device):
    x, y = (torch.ones(shape, device=device, requires_grad=True) for shape in ((5, 8), (8, 6)))
    assert flops(ops.matmul, x, y) == flops(torch.matmul, x, y) == (480, 1440)
    assert flops(ops.fused_gemm_epilogue, x, y, y[0]) == (480, 1440)


# torch counts nothing for a product with a vector.
@each_layer(lambda layer: "gemm" in layer.name or layer.name == "matmul")
def test_each_layout(ops, layer):
    x, y, *_ = inputs = layer.inputs()
    terms = x.shape[-2 if x.dim() > 1 and layer.attributes[:1] == (True,) else -1]
    expected = 2 * terms * tensors_in(layer.theirs(*inputs))[0].numel()
    assert flops(layer.ours(ops), *inputs)[0] == expected
    if min(x.dim(), y.dim()) > 1:
        assert flops(layer.theirs, *inputs)[0] == expected
