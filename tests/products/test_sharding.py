"""Tensor-parallel layers and losses follow from their formulas."""

import pytest
from torch.distributed.tensor import Partial, Replicate, Shard

from support.products import labels, leaf
from support.traffic import run

pytestmark = [
    pytest.mark.usefixtures("in_tiny_blocks"),
    pytest.mark.xdist_group("products"),
    pytest.mark.slow,
]
R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
TOKENS, WIDTH, WIDE = 6, 16, 41


def test_column_and_row_parallel_layers_send_nothing(products):
    given = [leaf(TOKENS, WIDTH), leaf(WIDE, WIDTH), leaf(WIDE)]
    assert run(products.linear, given, [R, S0, S0]) == ([S1], [], [])
    assert run(products.linear, given, [S1, S1, R]) == ([P], [], [])
    assert run(products.linear, given, [S0, R, R]) == ([S0], [], [])


def test_a_gated_mlp_needs_one_all_reduce(products):
    def replicated(*given):
        out = products.mlp(*given)
        return out.redistribute(placements=[R]) if hasattr(out, "placements") else out

    given = [leaf(TOKENS, WIDTH), leaf(WIDE, WIDTH), leaf(WIDE, WIDTH), leaf(WIDTH, WIDE)]
    sent = [("all_reduce", TOKENS * WIDTH)]
    assert run(replicated, given, [R, S0, S0, S1], ranks=3) == ([R], sent, [])


@pytest.mark.parametrize("name", ["token_loss", "mean_loss"])
def test_a_loss_gathers_neither_the_weight_nor_the_logits(products, name):
    given = [leaf(TOKENS, WIDTH), leaf(WIDE, WIDTH), labels(WIDE, TOKENS)]
    sent = [("all_reduce", TOKENS), ("all_reduce", 2 * TOKENS)]
    assert run(getattr(products, name), given, [R, S0, R], ranks=3) == ([R], sent, [])


def test_an_attention_keeps_its_heads_sharded(products):
    given = [leaf(3, 9, 4), leaf(3, 9, 4), leaf(3, 9, 5)]
    assert run(products.sigmoid_attention, given, [S0, S0, S0]) == ([S0], [], [])
