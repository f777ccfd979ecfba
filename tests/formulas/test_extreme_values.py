"""Values and gradients keep their digits at outliers, near an overflow, and over many terms."""

import pytest
import torch

from support.nested import decomposed
from support.tensors import assert_same

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("meanings")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("length", "at"), [(10**6, 0), (10**6, 2**19), (10**6, -1), (1000, 0)])
def test_a_mean_with_an_outlier(on_each_device, dtype, length, at):
    x = torch.full((length,), 0.01, dtype=dtype)
    x[at] = length
    exact = (length + (length - 1) * x[1].item()) / length
    tolerance = 4 * torch.finfo(dtype).eps
    assert on_each_device.centred(x)[1].item() == pytest.approx(exact, rel=tolerance)


@pytest.mark.parametrize("length", [7, 1000, 300_001])
def test_a_constant_row_is_centred_exactly(meanings, length):
    x = torch.tensor([[0.1], [-1e6 / 3], [3e38], [1e-40]]).repeat(1, length)
    assert meanings.centred(x)[0].count_nonzero() == 0


def test_a_mean_of_opposite_extremes(meanings):
    assert meanings.centred(torch.tensor([3e38, -3e38]))[1] == 0


@pytest.mark.parametrize(("x", "d", "seed"), [(1e38, 1e20, 1.0), (1e-30, 1e-30, 1e-20)])
def test_a_gradient_whose_factors_could_be_grouped_badly(on_each_device, x, d, seed):
    t = torch.ones((), requires_grad=True)
    outputs = on_each_device.rescaled(torch.full((4,), x), t, torch.tensor(d))
    for out, expected in zip(outputs, (4 * x / d, 4), strict=True):
        (found,) = torch.autograd.grad(out, t, torch.full((4,), seed), retain_graph=True)
        assert found.item() == pytest.approx(expected * seed, rel=1e-6, abs=0)


def test_the_gradient_of_an_index_that_repeats(on_each_device):
    values, table = torch.ones(3, requires_grad=True), torch.ones(3, 2, requires_grad=True)
    outputs = on_each_device.picked(values, table, torch.ones(10**6, dtype=torch.int64))
    seeds = [torch.full_like(each, 0.1) for each in outputs]
    found = torch.autograd.grad(outputs, (values, table), seeds)
    expected = torch.tensor([0, 1e5, 0])
    assert_same(found, (expected, expected[:, None].expand(3, 2)), rtol=2e-7, atol=0)


def test_an_infinite_gradient_of_an_index_stays_infinite(on_each_device):
    values, table = torch.ones(2, requires_grad=True), torch.ones(2, 1, requires_grad=True)
    outputs = on_each_device.picked(values, table, torch.tensor([0, 0, 0, 1]))
    seed = torch.tensor([1, torch.inf, 1, 2])
    found = torch.autograd.grad(outputs, (values, table), (seed, seed[:, None]))
    assert [each.flatten().tolist() for each in found] == [[torch.inf, 2]] * 2


@pytest.mark.parametrize("output", range(4))
def test_the_side_that_is_not_chosen_has_no_gradient(meanings, output):
    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(meanings.clipped(x)[output].sum(), x)[0]

    x, expected = torch.tensor([100.0, 0.0]), torch.tensor([0.0, (-1.0) ** output])
    assert_same(slope(x), expected)
    assert_same(decomposed(slope, x), expected)
    tangent = torch.func.jvp(meanings.clipped, (x,), (torch.ones(2),))[1][output]
    assert_same(tangent, expected)


def test_a_row_that_is_clipped_everywhere_has_no_gradient(meanings):
    s = torch.tensor([100.0, 0.0], requires_grad=True)
    (found,) = torch.autograd.grad(meanings.clipped_rows(torch.ones(2, 3), s).sum(), s)
    assert found.tolist() == [0, 3]
