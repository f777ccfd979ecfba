"""A call raises if it fails `choices` or a line of `require`, or if an index would add rows."""

import pytest
import torch

from opwright.distributed import simulated_world
from support.nested import decomposed
from support.tensors import assert_same

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("meanings")]


def test_a_formula_accepts_its_default_and_the_texts_that_it_tests(meanings):
    x = torch.ones(2)
    assert [meanings.scaled(x, mode)[0] for mode in ("single", "double")] == [1, 2]
    for call in (
        lambda: meanings.scaled(x, "Double"),
        lambda: meanings.scaled(x.to("meta"), "Double"),
        lambda: meanings.scaled(x, "Double", out=torch.empty(2)),
        lambda: torch.ops.meanings.scaled(x, "Double"),
        lambda: torch.vmap(lambda x: meanings.scaled(x, "Double"))(x),
        lambda: decomposed(lambda x: meanings.scaled(x, "Double"), x),
    ):
        with pytest.raises(ValueError, match=r"one of 'single', 'double' \(`mode` is 'Double'\)"):
            call()


def test_choices_hold_for_any_kind_of_op(meanings):
    x = torch.ones(1)
    assert [meanings.scaled_or_not(x, m) for m in ("none", "single", "double")] == [-1, 1, 2]
    assert meanings.named(x, "b") == 1
    for op in (meanings.scaled_or_not, meanings.named):
        with pytest.raises(ValueError, match="must be one of"):
            op(x, "")


@pytest.mark.parametrize(
    ("rates", "step", "message"),
    [([1.0, 1.0], 0, r"step counts from 1 \(`step` is 0\)"), ([1.0, -1.0], 1, "`rate >= 0` must")],
)
def test_nothing_is_written_if_a_requirement_fails(meanings, rates, step, message):
    parameters = [torch.ones(2), torch.ones(3)]
    with pytest.raises(ValueError, match=f"stepped: {message}"):
        meanings.stepped(parameters, rates, step)
    assert all((each == 1).all() for each in parameters)
    meanings.stepped(parameters, [1.0, 2.0], 2)
    assert [each[0] for each in parameters] == [0.5, 0]


def test_a_requirement_on_an_optional(meanings):
    x = torch.ones(1)
    assert (meanings.pulled(x, None), meanings.pulled(x, x, 0.5)) == (1, 1.5)
    with pytest.raises(ValueError, match="`beta` needs a `reference`"):
        meanings.pulled(x, None, 0.5)


def test_compiled_code_checks_a_float_that_changes(meanings):
    compiled, x = torch.compile(meanings.pulled, fullgraph=True), torch.ones(1)
    assert [compiled(x, x, beta) for beta in (0.125, 0.25, 0.5)] == [1.125, 1.25, 1.5]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x, x, 0.75) == 1.75
        with pytest.raises(ValueError, match="`beta` is a share"):
            compiled(x, x, 1.5)


def test_a_requirement_on_a_size(meanings):
    x = torch.ones(2, 3)
    assert_same(meanings.spread(x, 2), torch.full((2,), 3.0))
    assert_same(meanings.column_spread(x.T), torch.full((2,), 3.0))
    with pytest.raises(ValueError, match=r"too short \(`correction` is 3, and `n` has size 3\)"):
        meanings.spread(x, 3)
    with pytest.raises(ValueError, match=r"column_spread: a row is too short \(`r` has size 2\)"):
        meanings.column_spread(x)


def test_a_requirement_sees_the_whole_size_of_a_sharded_axis(meanings):
    from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

    with simulated_world(2):
        x = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Shard(0)])
        out = meanings.spread(x, 3)
        assert (out.placements, out.to_local()) == ((Partial(),), 2)
        with pytest.raises(ValueError, match="`n` has size 4"):
            meanings.spread(x, 4)


@pytest.mark.parametrize(("logits", "label"), [((4, 5), (4, 1)), ((5,), (4,)), ((1, 5), (4,))])
def test_an_index_may_not_add_rows(meanings, logits, label):
    with pytest.raises(RuntimeError, match=r"would add rows.*`label` has shape \[4"):
        meanings.chosen(torch.ones(logits), torch.zeros(label, dtype=torch.int64))


def test_an_index_may_be_broadcast_and_a_table_takes_any(meanings):
    logits, label = torch.rand(2, 4, 5), torch.tensor([0, 1, 2, 3])
    assert_same(meanings.chosen(logits, label), 2 * logits[:, range(4), label])
    by_label = torch.vmap(meanings.chosen, (None, 0))(logits[0, 0], label)
    assert_same(by_label, 2 * logits[0, 0, :4])
    assert meanings.picked(logits[0, 0], logits[0].T, label[:, None])[1].shape == (4, 1, 4)
