"""Formulas with `dot` give torch's values and gradients, when they run in many blocks."""

import pytest
import torch

from support.nested import results_and_gradients
from support.products import CASES, labels, leaf, token_loss
from support.tensors import assert_same

pytestmark = [pytest.mark.usefixtures("in_tiny_blocks"), pytest.mark.xdist_group("products")]


def assert_agrees(ours, reference, arguments):
    assert_same(*(results_and_gradients(each, arguments) for each in (ours, reference)))


def with_dims_reversed(x):
    """The same values, in memory that has gaps and whose first dim is the fastest."""
    if not isinstance(x, torch.Tensor):
        return x
    dims = [*reversed(range(x.dim()))]
    moved = x.detach().permute(dims).repeat_interleave(2, 0)[::2].permute(dims)
    return moved.requires_grad_(x.requires_grad)


@pytest.mark.parametrize("name", CASES)
def test_both_passes(products, name):
    reference, arguments = CASES[name]
    assert_agrees(getattr(products, name), reference, given := arguments())
    with torch.no_grad():
        assert_same(getattr(products, name)(*given), reference(*given))


@pytest.mark.parametrize("name", CASES)
def test_any_strides(products, name):
    reference, arguments = CASES[name]
    assert_agrees(getattr(products, name), reference, [*map(with_dims_reversed, arguments())])


@pytest.mark.parametrize("name", CASES)
def test_each_gradient_alone(products, name):
    reference, arguments = CASES[name]
    given = arguments()
    for one in (each for each in given if getattr(each, "requires_grad", False)):
        own = [x.detach() if x is not one and isinstance(x, torch.Tensor) else x for x in given]
        assert_agrees(getattr(products, name), reference, own)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mean_loss", "linear_gelu", "saving_mlp", "sigmoid_attention"])
def test_second_derivatives(products, name):
    reference, arguments = CASES[name]

    def slopes(function):
        def of(*given):
            wanted = [each for each in given if each.requires_grad]
            return torch.autograd.grad(function(*given).sin().sum(), wanted, create_graph=True)

        return of

    assert_agrees(slopes(getattr(products, name)), slopes(reference), arguments())


def test_an_absent_bias(products):
    x, weight = leaf(12, 6), leaf(13, 6)
    assert_agrees(products.linear, torch.nn.functional.linear, [x, weight])


def test_more_queries_than_keys(products):
    reference, _ = CASES["sigmoid_attention"]
    assert_agrees(products.sigmoid_attention, reference, [leaf(29, 4), leaf(6, 4), leaf(6, 5)])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_integers_are_exact(products, dtype):
    least = torch.iinfo(dtype).min
    a, b = (torch.randint(least, least // 2, s, dtype=dtype) for s in [(9, 3000), (3000, 11)])
    assert_same(products.integer_product(a, b), (a.long().cpu() @ b.long().cpu()).to(a.device))


def test_a_written_argument_may_be_an_operand_too(products):
    total = torch.randn(20, 20, dtype=torch.float64)
    expected = 0.5 * total + total.T @ total
    products.accumulate(total, total, total)
    assert_same(total, expected)


def test_ties_share_the_gradient_across_blocks(products):
    reference, _ = CASES["nearest"]
    a, b = (torch.randint(-1, 2, (n, 2), dtype=torch.float64).requires_grad_() for n in (25, 23))
    assert_agrees(products.nearest, reference, [a, b])


@pytest.mark.parametrize("name", ["token_loss", "mean_loss"])
@pytest.mark.parametrize("wrong", [19, -1])
def test_a_label_out_of_range_raises(products, name, wrong, device):
    hidden, weight, label = (each.cpu() for each in CASES[name][1]())
    label[2, 5] = wrong
    with pytest.raises(IndexError, match=f"products::{name}: an index from `label`.*{wrong}"):
        getattr(products, name)(hidden, weight, label)


@pytest.mark.usefixtures("on_cpu")
def test_an_ignored_label_is_not_checked_on_the_way_to_another_index(products):
    hidden, weight = (torch.randn(count, 6, dtype=torch.float64) for count in (30, 19))
    label, classes = torch.arange(30) % 7, torch.tensor([3, 18, 0, 5, 5, 9, 1])
    own = torch.nn.functional.logsigmoid((hidden * weight[classes[label]]).sum(-1))
    label[::4], own[::4] = -100, 0
    assert_same(products.mapped_loss(hidden, weight, label, classes), own)
    with pytest.raises(IndexError, match=r"from `label` is 6.*axis `u`"):
        products.mapped_loss(hidden, weight, label, classes[:6])
    with pytest.raises(IndexError, match=r"is 18.*axis `v`"):
        products.mapped_loss(hidden, weight[:18], label, classes)


@pytest.mark.parametrize(("tokens", "width"), [(0, 5), (4, 0)])
def test_empty_axes(products, tokens, width):
    given = leaf(tokens, width), leaf(19, width), labels(19, tokens)
    assert_agrees(products.token_loss, token_loss, given)
