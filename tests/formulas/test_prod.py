"""`prod` is torch's on every route, and its derivatives are right at zeros."""

import pytest
import torch
from torch.distributed.tensor import Shard

from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from support.nested import decomposed, results_and_gradients
from support.random_sharding import preferring_stages
from support.tensors import assert_same
from support.threaded_mesh import on_threads, spread

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("meanings")]


def products(x):
    return x.prod(1), x.prod(0), x.prod()


def with_zeros(rows, columns, zeros):
    x = 1 + torch.randn(rows, columns, dtype=torch.float64) / 8
    x[0, :zeros] = 0
    return x.requires_grad_()


@pytest.mark.parametrize("zeros", range(4))
@pytest.mark.parametrize("shape", [(2, 3), (5, 37), (300, 20), (3, 0)])
def test_values_and_gradients(on_each_device, shape, zeros):
    x = with_zeros(*shape, zeros)
    assert_same(*(results_and_gradients(each, [x]) for each in (on_each_device.products, products)))


def test_integers_wrap_around_in_int64(on_each_device):
    x = 2 * torch.randint(-500, 500, (7, 19), dtype=torch.int32) + 1
    assert_same(on_each_device.products(x), products(x))


@pytest.mark.parametrize("zeros", range(4))
def test_second_derivatives(meanings, zeros):
    assert torch.autograd.gradgradcheck(meanings.products, with_zeros(2, 3, zeros))


def test_in_torch_s_own_ops(meanings):
    x = with_zeros(3, 4, 1).detach()
    assert_same(decomposed(meanings.products, x), products(x))


@pytest.mark.parametrize("zeros", range(3))
def test_on_shards_of_which_one_is_empty(meanings, zeros):
    x = with_zeros(4, 2, zeros).cpu()
    expected = (*products(x), *torch.autograd.grad(sum(each.sum() for each in products(x)), x))
    stages = [each for each in kernel_sources("meanings", "cpu") if "_products" in each.op]
    compile_kernels(stages)

    def on_a_rank(mesh):
        results = meanings.products(own := spread(x, mesh, [Shard(1)]))
        (gradient,) = torch.autograd.grad(sum(each.sum() for each in results), own)
        return [each.full_tensor() for each in (*results, gradient)]

    with preferring_stages():
        for found in on_threads((3,), on_a_rank):
            assert_same(found, expected)
