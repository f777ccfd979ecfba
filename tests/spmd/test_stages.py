"""What a tensor formula sends between its stages, and its edge cases on shards."""

import math
from functools import partial

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

from support.projects import ROOT, entry, problems, run_cli, write_project
from support.tensors import leaf
from support.threaded_mesh import on_threads, spread
from support.traffic import run

pytestmark = pytest.mark.xdist_group("ranks")  # which compile the same kernels

FOLDER = ROOT / "tests" / "fixtures" / "staged"
R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
ROWS, WIDTH = 6, 50


def per_row(*counts):
    return [("all_reduce", count * ROWS) for count in counts]


def labels():
    return torch.tensor([0, WIDTH - 1, -100, 24, 25, 7])


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_norm_and_a_loss_send_a_few_numbers_for_each_row(staged, ranks):
    x, weight = leaf(ROWS, WIDTH), leaf(WIDTH)
    on_shards = partial(run, ranks=ranks)
    assert on_shards(staged.rms_norm, [x, weight], [S1, S0]) == ([S1], per_row(1), per_row(1))
    assert on_shards(staged.rms_norm, [x, weight], [S1, R]) == ([S1], per_row(1), per_row(1))
    assert on_shards(staged.layer_norm, [x], [S1]) == ([S1], per_row(1, 1), per_row(2))
    assert on_shards(staged.cross_entropy, [x, labels()], [S1, R]) == ([R], per_row(1, 2), [])
    assert on_shards(staged.causal_softmax, [x], [S1]) == ([S1], per_row(1, 1), per_row(1))


def test_a_carried_axis_sends_nothing_and_keeps_its_global_positions(staged):
    x, weight = leaf(7, WIDTH), leaf(WIDTH)
    assert run(staged.rms_norm, [x, weight], [S0, R]) == ([S0], [], [])
    assert run(staged.causal_softmax, [x], [S0]) == ([S0], [], [])


def test_a_final_sum_is_left_partial_and_an_addend_counts_once(staged):
    assert run(staged.biased_mean, [leaf(3, 5), leaf(3)], [S1, R]) == ([P], [], [])
    assert run(staged.lookup, [leaf(5, 3), torch.tensor([4, 0, 4])], [S0, R]) == ([P], [], [])


def test_a_product_is_split_along_its_slow_factor_if_the_shards_hold_whole_steps(staged):
    by_groups = partial(staged.group_shares, groups=4)
    assert run(by_groups, [leaf(3, 12)], [S1]) == ([S1], [], [])
    assert run(by_groups, [leaf(3, 12)], [S1], ranks=3)[0] == [R]


def test_the_plan_that_sends_least_wins(staged):
    inputs = [leaf(100, 4), leaf(4)]
    assert run(staged.rms_norm, inputs, [R, S0])[:2] == ([R], [("all_gather_into_tensor", 2)])


@pytest.mark.parametrize("key", ["split : n", "multipliers : x"])
def test_a_formula_takes_no_keys_of_a_hand_written_op(capsys, tmp_path, key):
    more = f'infer_meta : {{axes : "m n -> m n", {key}}}'
    found = problems(capsys, write_project(tmp_path, entry("x - mean(x, over=n)", more=more)))
    assert [each["code"] for each in found] == ["conflicting-keys"]


def test_a_selection_narrows_the_stages_too(capsys, tmp_path):
    assert run_cli(capsys, "generate", FOLDER, "--out", tmp_path, "--dtypes=float32")[0] == 0
    found = {path.stem[len("_stage1_") :] for path in tmp_path.rglob("_stage*.cpp")}
    assert found == {"layer_norm", "layer_norm_grad", "cross_entropy", "cross_entropy_grad"}


def test_a_rank_with_an_empty_shard(staged):
    x = leaf(1, 40)  # of 9 ranks, 8 have 5 elements
    for function, inputs in (
        (staged.layer_norm, [x]),
        (staged.extremes, [x]),
        (staged.cross_entropy, [x, torch.tensor([39])]),
    ):
        sent = run(function, inputs, [S1, R][: len(inputs)], ranks=9)[1]
        assert {name for name, _ in sent} == {"all_reduce"}


def test_extremes_keep_nans_ties_and_infinities(staged):
    x = torch.zeros(5, WIDTH, dtype=torch.float64) - 3
    x[0, 40], x[1, 3], x[2, [10, 30]], x[3], x[4, 49] = math.nan, math.nan, 2, -math.inf, -7
    places, sent, _ = run(staged.extremes, [x.requires_grad_()], [S1])
    assert (places, [name for name, _ in sent]) == ([R] * 4, ["all_reduce"] * 2)


def test_constant_and_offset_rows_keep_their_digits(staged):
    x = torch.full((ROWS, 767), 1000.1)
    run(staged.layer_norm, [x], [S1], ranks=3, rtol=0, atol=0)
    run(staged.cross_entropy, [x + torch.randn(767), labels()], [S1, R], rtol=0, atol=2e-6)


def test_an_index_out_of_range_raises_on_every_rank(staged):
    def on_rank(mesh):
        with pytest.raises(IndexError, match=r"`label` is 50, .* axis `v` of size 50"):
            staged.cross_entropy(spread(x, mesh, [S1]), spread(labels() + 1, mesh, [R]), -99)

    x = leaf(ROWS, WIDTH)
    on_threads((2,), on_rank)


def test_in_place_and_second_order(staged):
    def gradient(x, weight):
        return torch.autograd.grad((staged.rms_norm(x, weight) ** 2).sum(), x, create_graph=True)

    x, weight = leaf(ROWS, WIDTH), leaf(WIDTH)
    for inputs in ([x, weight], [x.detach(), weight.detach()]):
        found = run(lambda x, weight: staged.rms_norm_(x.clone(), weight), inputs, [S1, S0])
        assert found[:2] == ([S1], per_row(1))
    run(gradient, [x, weight], [S1, S0])


def test_explain_shows_the_stages_and_what_they_send(capsys):
    call = ["--mesh=2", "--arg=logits=512x49152:S1", "--arg=label=512"]
    printed = run_cli(capsys, "explain", "cross_entropy", FOLDER, *call)[1]
    backward = ["on shards cross_entropy_grad", "has max, sum2 from the forward", "stage 3 gives"]
    assert "\n          ".join(backward) in printed
    assert printed.splitlines()[-7:] == [
        "stage 1 gives max [...], sum [...]",
        "  all-reduce of max on mesh dim 0: 2048 bytes",
        "stage 2 gives sum2 [...]",
        "  all-reduce of sum, sum2 on mesh dim 0: 4096 bytes",
        "stage 3 gives the results",
        "loss [512]: R",
        "Each of the 2 ranks sends 6144 bytes, at 4 an element.",
    ]
