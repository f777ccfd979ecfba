"""A hand-written op is split only as far as its spec says, and its results are placed as before."""

import warnings

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.distributed.tensor import Partial, Replicate, Shard

import opwright
from opwright.runtime.adapters.torch_internals import Watching
from support.nested import tensors_in
from support.projects import ROOT, run_cli
from support.tensors import assert_same, leaf
from support.threaded_mesh import on_threads, spread

FOLDER = ROOT / "tests" / "fixtures" / "sharded"
R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


@pytest.fixture
def own(ops):
    return opwright.load(FOLDER, package="undeclared")  # anew, since an op warns only once


def on_two_ranks(function, inputs, placements):
    """Checks values and gradients. Returns the results' placements, and the warnings."""

    def run(*given):
        results = tensors_in(function(*given))
        if not given[0].requires_grad:
            return results, []
        return results, torch.autograd.grad(sum((each**2).sum() for each in results), given)

    def on_rank(mesh):
        results, grads = run(
            *(spread(x, mesh, [at]) for x, at in zip(inputs, placements, strict=True))
        )
        assert_same([each.full_tensor() for each in (*results, *grads)], expected)
        return [each.placements[0] for each in results]

    expected = [each for part in run(*inputs) for each in part]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = on_threads((2,), on_rank)[0]
    return found, [str(each.message) for each in caught if "undeclared::" in str(each.message)]


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize(
    ("name", "shapes", "placements", "results", "advice"),
    [
        ("undeclared_running_sum", [(1, 4)], [S1], [S1], "`split : n`"),
        ("undeclared_size", [(3, 5)], [S1], [S1], "`replicate : n`"),
        ("undeclared_bias", [(3, 4), (3,), (3,)], [S1, R, R], [P], "`addends : scale, bias`"),
        ("undeclared_shares", [(3, 4)], [S1], [S1, P], "`split : k`"),
        ("undeclared_pixels", [(3, 4)], [S1], [S1], "`split : ...`"),
        ("undeclared_scan", [(1, 4)], [S1], [S1], "`split : ...`"),
        ("undeclared_rows", [(3, 4)], [S0], [S0], "`split : ...`"),
        ("undeclared_rows", [(3, 4)], [S1], [S1], None),
        ("running_sum", [(3, 4)], [S0], [S0], None),
        ("running_sum", [(3, 4)], [S1], [R], None),
        ("scaled_sum", [(3, 5), (3,)], [S1, R], [P], None),
        ("swapped_pairs", [(3, 8)], [S1], [S1], None),
        ("swapped_pairs", [(3, 6)], [S1], [R], None),
    ],
)
def test_results_are_right_and_keep_their_placements(
    own, differentiable, name, shapes, placements, results, advice
):
    inputs = [leaf(*shape).detach().requires_grad_(differentiable) for shape in shapes]
    found, warned = on_two_ranks(getattr(own, name), inputs, placements)
    assert found == results
    assert [advice in each for each in warned] == [True] * bool(advice)
    assert on_two_ranks(getattr(own, name), inputs, placements) == (results, [])


@pytest.mark.parametrize("name", ["undeclared_rows", "whole_rows", "undeclared_shape_rule"])
def test_vmap_keeps_the_samples_of_a_kernel_that_mixes_rows_apart(own, name):
    def function(x):
        return getattr(own, name)(*[x] * (2 if name == "undeclared_shape_rule" else 1))

    x = leaf(2, 3, 4).detach()
    assert_same(torch.vmap(function)(x), x - x.mean(1, keepdim=True))
    assert torch.vmap(function)(x[:0]).shape == (0, 3, 4)
    if name == "undeclared_rows":
        assert_same(torch.func.jacrev(function)(x[0]), jacobian(function, x[0]))


def test_vmap_makes_one_call_only_if_the_spec_allows_it(own, ops):
    def count_calls(function):
        calls = []
        with Watching(lambda overload, _: calls.append(overload.namespace)):
            torch.vmap(function)(torch.randn(5, 3, 4))
        return len(calls) - calls.count("aten")

    weight = torch.randn(4, 2)
    assert count_calls(own.undeclared_rows) == 5
    for function in (
        lambda x: own.project(x, weight),
        lambda x: ops.swiglu_grad(x, x, x)[0],
        ops.swiglu,
        ops.softmax,
        ops.layer_norm,
    ):
        assert count_calls(function) == 1


def test_in_place_and_a_backward_op_that_is_called_directly(own):
    x = torch.randn(3, 4)
    assert on_two_ranks(lambda x: own.undeclared_running_sum_(x.clone()), [x], [S1])[0] == [S1]
    assert on_two_ranks(own.undeclared_size_grad, [x, x], [S1, S1])[0] == [S1]


def test_a_formula_does_not_speak_for_its_hand_written_backward(own):
    found, warned = on_two_ranks(own.undeclared_backward, [leaf(3, 4)], [S1])
    assert (found, ["add `axes` with `split`" in each for each in warned]) == ([S1], [True])
    x = leaf(3, 4).detach()
    assert on_two_ranks(own.undeclared_backward_grad, [x, x], [S1, S1]) == ([S1], [])


@pytest.mark.parametrize("placements", [[S1, S0], [S0, R], [R, R], [P, R]])
@pytest.mark.parametrize("shape", [(4,), (1, 4), (3, 4)])
def test_a_hand_written_backward_of_a_formula_that_broadcasts(own, shape, placements):
    on_two_ranks(own.broadcast_product, [leaf(3, 4), leaf(*shape)], placements)


def test_explain_says_why_an_axis_is_gathered(capsys):
    call = ["--mesh=2", "--arg=x=8x64:S1"]
    assert "add `split : n`" in run_cli(capsys, "explain", "undeclared_size", FOLDER, *call)[1]


@pytest.mark.slow
def test_the_test_command_tries_the_backward_of_a_split_op(capfd, ops):
    flags = ["--ops=wrongly_split_backward", "--devices=cpu", "--dtypes=float64"]
    assert "`wrongly_split_backward_grad` from x S1" in run_cli(capfd, "test", FOLDER, *flags)[1]


def test_the_test_command_says_which_axes_are_safe(capfd, ops):
    names = "undeclared_running_sum,undeclared_size,undeclared_bias,undeclared_shares,scaled_sum"
    printed = run_cli(capfd, "test", FOLDER, "--ops", names, "--devices=cpu", "--dtypes=float64")[1]
    assert printed.partition("Advice for `infer_meta`:\n")[2].partition("\n\n")[0].splitlines() == [
        "  undeclared_bias: axis `...` was safe to split in every sample: add `split : ...`",
        "  undeclared_bias: axis `k` was safe to split in every sample: "
        "add `addends : bias` and `multipliers : scale`",
        "  undeclared_running_sum: axis `...` was safe to split in every sample: add `split : ...`",
        "  undeclared_running_sum: axis `n` is not safe to split: add `replicate : n`",
        "  undeclared_shares: axis `...` was safe to split in every sample: add `split : ...`",
        "  undeclared_shares: axis `k` is not safe to split: add `replicate : k`",
        "  undeclared_size: axis `...` was safe to split in every sample: add `split : ...`",
        "  undeclared_size: axis `m` was safe to split in every sample: add `split : m`",
        "  undeclared_size: axis `n` is not safe to split: add `replicate : n`",
    ]
