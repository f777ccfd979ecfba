"""What a call with products stores, saves and computes again, in the blocks that it really gets."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from support import products as plain
from support.products import labels, leaf
from support.tensors import allocations, assert_same

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.xdist_group("products"),
    pytest.mark.slow,
]


def gradients(function, given):
    return torch.autograd.grad(function(*given).sum(), [x for x in given if x.requires_grad])


def multiplications(function):
    """Return how many terms the calls of the BLAS have."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    calls = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm_": 1, "aten::baddbmm_": 1}
    calls["opwright::multiply_in_panels"] = 0
    shapes = (e.input_shapes[calls[e.name] :] for e in profile.events() if e.name in calls)
    return sum(torch.Size(a).numel() * b[-1] for a, b, *_ in shapes)


def loss_arguments():
    return leaf(512, 8), leaf(2048, 8), labels(2048, 512)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", ["token_loss", "mean_loss"])
def test_the_logits_are_never_whole(products, name, is_compiled):
    op, given = getattr(products, name), [each.cpu() for each in loss_arguments()]
    op = torch.compile(op, fullgraph=True) if is_compiled else op
    assert max(allocations(lambda: gradients(op, given))) <= 512 * 2048 * 8 / 2
    assert_same(gradients(op, given), gradients(getattr(plain, name), given))


def test_a_single_pair_of_long_sequences_is_cut_along_its_tokens(products):
    given = [each.cpu() for each in (leaf(2, 256, 8), leaf(2048, 8), torch.randint(2048, (2, 256)))]
    assert max(allocations(lambda: gradients(products.preference_loss, given))) <= 512 * 2048 * 4


@pytest.mark.parametrize(("name", "count"), [("mean_loss", 3), ("token_loss", 4)])
def test_a_single_number_has_its_gradients_computed_ahead(products, name, count):
    op, (hidden, weight, label) = getattr(products, name), loss_arguments()
    one = 512 * 2048 * 8
    assert multiplications(lambda: gradients(op, [hidden, weight, label])) == count * one
    frozen = [hidden, weight.detach(), label]
    assert multiplications(lambda: gradients(op, frozen)) == (count - 1) * one
    with torch.no_grad():
        assert multiplications(lambda: op(hidden, weight, label)) == one


def test_a_loss_of_whole_sequences_computes_its_logits_once(products):
    op = products.preference_loss
    given = [each.cpu() for each in (leaf(32, 16, 8), leaf(2048, 8), torch.randint(2048, (32, 16)))]
    assert multiplications(lambda: gradients(op, given)) == 3 * 512 * 2048 * 8
    assert_same(gradients(op, given), gradients(plain.preference_loss, given))


def test_a_gradient_that_needs_taken_logits_still_overwrites_them(products):
    """The scratch holds the logits of one sequence, but not a second block of that size."""
    op = products.focal_loss
    given = [each.cpu() for each in (leaf(3, 192, 8), leaf(2048, 8), labels(2048, 3, 192))]
    assert multiplications(lambda: gradients(op, given)) == 3 * 576 * 2048 * 8
    assert_same(gradients(op, given), gradients(plain.focal_loss, given))


def test_a_retained_graph_gives_each_backward_its_own_gradients(products):
    given = loss_arguments()
    loss, expected = products.mean_loss(*given), gradients(plain.mean_loss, given)
    found = [torch.autograd.grad(loss * n, given[:2], retain_graph=True) for n in (3, 1, 0.5)]
    assert_same(found, [tuple(each * n for each in expected) for n in (3, 1, 0.5)])


def test_a_detached_output_beside_the_loss_costs_no_product(products):
    given = loss_arguments()[:2]

    def ours(*given):
        largest, loss = products.logged_loss(*given)
        return 5 * largest + 2 * loss

    expected = gradients(lambda x, w: 2 * (x @ w.T).logsumexp(1).square().mean(), given)
    assert_same(gradients(ours, given), expected)
    assert multiplications(lambda: gradients(ours, given)) == 3 * 512 * 2048 * 8


def test_a_few_rows_need_no_blas(products):
    given = leaf(2, 64), leaf(300, 64), leaf(300, 64), leaf(64, 300)
    given = [each.detach().cpu() for each in given]
    assert multiplications(lambda: products.mlp(*given)) == 0
    assert multiplications(lambda: products.linear(*given[:2])) == 0
    assert_same(products.mlp(*given), plain.mlp(*given))


def test_gradients_that_were_computed_ahead_notice_a_write(products):
    hidden, weight, label = loss_arguments()
    loss = products.mean_loss(own := hidden.clone(), weight, label)
    own.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_checkpoint_repeats_no_gradient(products):
    given = loss_arguments()

    def checkpointed(*given):
        return checkpoint(products.mean_loss, *given, use_reentrant=False)

    assert multiplications(lambda: gradients(checkpointed, given)) <= 5 * 512 * 2048 * 8
    assert_same(gradients(checkpointed, given), gradients(plain.mean_loss, given))


@pytest.mark.parametrize(("name", "count"), [("linear_gelu", 3), ("mlp", 11), ("saving_mlp", 9)])
def test_a_product_is_saved_if_it_is_an_output_or_no_larger(products, name, count):
    x, wide = leaf(64, 24), [leaf(48, 24), leaf(48, 24), leaf(24, 48)]
    given = [x, wide[0], leaf(48)] if name == "linear_gelu" else [x, *wide]
    assert (
        multiplications(lambda: gradients(getattr(products, name), given)) == count * 64 * 24 * 48
    )


def test_heads_that_are_transposed_or_shared_are_not_copied(products):
    query = leaf(3, 64, 5, 32).transpose(1, 2).cpu()
    key, value = leaf(3, 1, 600, 32).cpu(), leaf(3, 600, 5, 32).transpose(1, 2).cpu()
    with torch.no_grad():
        sizes = allocations(lambda: products.sigmoid_attention(query, key, value))
    assert max(sizes) < value.nbytes
    pair = products.sigmoid_attention, plain.sigmoid_attention
    assert_same(*(gradients(each, [query, key, value]) for each in pair))


def test_a_causal_mask_spares_the_hidden_blocks(products):
    given = [leaf(1024, 4) for _ in range(3)]
    assert multiplications(lambda: products.sigmoid_attention(*given)) <= 0.7 * 2 * 1024 * 1024 * 4


def test_flops_count_only_the_wanted_gradients(products):
    def flops(function, *given):
        with FlopCounterMode(display=False) as counter:
            gradients(function, given)
        return counter.get_total_flops()

    x, weight, bias = leaf(5, 7, 16), leaf(48, 16), leaf(48)
    for given in (
        [x, weight, bias],
        [x, weight.detach(), bias],
        [x.detach(), weight.detach(), bias],
    ):
        assert flops(products.linear, *given) == flops(torch.nn.functional.linear, *given)
    for name in ("linear_gelu", "mean_loss", "saving_mlp"):
        reference, arguments = plain.CASES[name]
        assert flops(getattr(products, name), *arguments()) == flops(reference, *arguments())


def test_a_loss_in_bfloat16_is_as_accurate_as_torch_s(products):
    hidden, weight = (torch.randn(n, 32).bfloat16().requires_grad_() for n in (4096, 600))
    label = labels(600, 4096)
    wide = [hidden.detach().double().requires_grad_(), weight.detach().double().requires_grad_()]

    def results(function, hidden, weight):
        loss = function(hidden, weight, label)
        return loss, *torch.autograd.grad(loss, [hidden, weight])

    found = results(products.mean_loss, hidden, weight), results(plain.mean_loss, hidden, weight)
    for exact, ours, theirs in zip(results(plain.mean_loss, *wide), *found, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - exact).norm() <= (theirs - exact).norm()


def test_a_very_long_result_is_computed_in_parts(products):
    x, weight = leaf(256, 256), leaf(4500, 256)
    pair = products.linear, torch.nn.functional.linear
    assert_same(*((f(x, weight), *gradients(f, [x, weight])) for f in pair))


def test_a_large_operand_is_converted_in_tiles(products):
    x, weight = torch.randn(17, 2100).bfloat16(), torch.randn(1500, 2100).bfloat16()
    x, weight = x.cpu(), weight.cpu()
    assert max(allocations(lambda: products.linear(x, weight))) < weight.numel() * 2
    assert_same(products.linear(x, weight), (x.double() @ weight.double().T).bfloat16())
