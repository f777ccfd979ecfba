"""Formulas over lists."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

from support.on_host import load_emulated
from support.projects import entry, write_project
from support.tensors import allocations, assert_same, leaf
from support.threaded_mesh import on_threads, spread

SHAPES = [(5, 7), (3,), (), (0, 4), (300, 200), (2, 3, 37)]


def zeros(tensors):
    return [torch.zeros_like(each) for each in tensors]


def test_adamw_follows_torch_on_items_of_any_shape_dtype_and_layout(serving):
    ours = [torch.randn(shape, dtype=d) for shape in SHAPES for d in (torch.float32, torch.float64)]
    ours = [each.requires_grad_() for each in (*ours, torch.randn(40, 9).T)]
    theirs = [each.detach().clone().requires_grad_() for each in ours]
    optimizer, m, v = torch.optim.AdamW(theirs, lr=0.01), zeros(ours), zeros(ours)
    for step in range(1, 21):
        grads = [torch.randn(each.shape, dtype=each.dtype) for each in ours]
        for each, grad in zip(theirs, grads, strict=True):
            each.grad = grad
        optimizer.step()
        with torch.no_grad():
            serving.adamw(ours, grads, m, v, step, 0.01)
    assert_same(ours, theirs)
    assert {each._version for each in (*ours, *m, *v)} == {20}


def test_all_positions_are_checked_before_any_is_written(serving):
    params, ones = [torch.ones(3), torch.ones(4)], [torch.ones(3), torch.ones(4)]
    for grads, m, message in (
        (ones[:1], zeros(ones), "`param` has 2 item.* and `grad` has 1"),
        (ones[:1] * 2, zeros(ones), "(?s)do not broadcast.*at position 1 of"),
        (ones, [torch.zeros(3), params[1]], "overlaps"),
        (ones, [torch.zeros(3), torch.zeros(4, requires_grad=True)], "requires grad"),
    ):
        with pytest.raises(RuntimeError, match=message):
            serving.adamw(params, grads, m, zeros(ones), 1)
        assert_same(params, ones)
    assert serving.adamw([], [], [], [], 1) is None


def test_a_single_tensor_serves_every_position_and_a_list_of_numbers_one_each(serving):
    x, common, bias = [leaf(3), leaf(2, 2)], leaf(), [leaf(3), leaf(2)]

    def results(function, *given):
        out = function(x, common, [2.0, 3.0], *given)
        return out, torch.autograd.grad(sum((each**2).sum() for each in out), [*x, common])

    def plain(x, common, own, bias=(0, 0)):
        return [a * common * b + c for a, b, c in zip(x, own, bias, strict=True)]

    assert_same(results(serving.scale_each, bias), results(plain, bias))
    assert_same(results(serving.scale_each, []), results(plain))
    with torch.no_grad():
        expected = plain(x, common, [2.0, 3.0])
        assert_same(serving.scale_each(x, common, [2.0, 3.0]), expected)
        assert serving.scale_each_(x, common, [2.0, 3.0])[1] is x[1]
    assert_same(x, expected)


def test_an_item_that_another_position_writes_is_read_first(serving):
    x = [torch.full((3,), value, dtype=torch.float64) for value in (1, 10)]
    serving.scale_each_(x, torch.tensor(1.0), [1.0, 1.0], x[::-1])
    assert [each.tolist() for each in x] == [[11] * 3] * 2


def test_a_formula_with_axes_and_vmap(serving):
    x = [torch.randn(shape) for shape in SHAPES]
    assert_same(serving.squared_norms(x), [(each * each).sum() for each in x])
    x = [torch.randn(2, 5), torch.randn(2, 3, 4)]
    assert_same(torch.vmap(serving.squared_norms)(x), [(e * e).flatten(1).sum(1) for e in x])


def test_compiled_it_stays_one_call_with_no_copy(serving):
    def state():
        torch.manual_seed(0)
        params = [torch.randn(shape) for shape in SHAPES[:2]]
        return params, [torch.randn_like(each) for each in params], zeros(params), zeros(params)

    compiled, expected, found = torch.compile(serving.adamw, fullgraph=True), state(), state()
    serving.adamw(*expected, 1)
    compiled(*found, 1)
    assert_same(found, expected)
    assert allocations(lambda: compiled(*found, 1)) == []
    torch.library.opcheck(torch.ops.serving.adamw, (*found, 2))


@pytest.mark.parametrize(
    ("placements", "of_grads", "is_silent"),
    [
        ([Shard(0), Replicate()], None, True),
        ([_StridedShard(0, split_factor=2), Shard(0)], None, True),  # FSDP2 over tensor parallelism
        ([Shard(0), Replicate()], [Replicate(), Shard(0)], False),
    ],
)
def test_shards_are_updated_where_they_are(serving, placements, of_grads, is_silent):
    params = [torch.randn(8, 3), torch.randn(4)]
    grads, expected = [torch.randn_like(each) for each in params], [x.clone() for x in params]
    serving.adamw(expected, grads, zeros(params), zeros(params), 1)

    def on_rank(mesh):
        own, m, v = (
            [spread(x, mesh, placements) for x in e] for e in (params, *[zeros(params)] * 2)
        )
        given = [spread(each, mesh, of_grads or placements) for each in grads]
        with CommDebugMode() as sent:
            serving.adamw(own, given, m, v, 1)
        assert (sent.get_total_counts() == 0) == is_silent
        assert all(list(each.placements) == placements for each in own)
        return [each.full_tensor() for each in own]

    for found in on_threads((2, 2), on_rank):
        assert_same(found, expected)


def test_results_are_placed_like_their_items(serving):
    x = [torch.randn(5, 3, dtype=torch.float64), torch.randn(4, dtype=torch.float64)]

    def on_rank(mesh):
        parts = [spread(each, mesh, [Shard(0)]) for each in x]
        scaled = serving.scale_each(parts, torch.tensor(2.0), [1.0, 3.0])
        assert [each.placements for each in scaled] == [(Shard(0),)] * 2
        norms = serving.squared_norms([each.float() for each in parts])
        return [each.full_tensor() for each in (*scaled, *norms)]

    for found in on_threads((2,), on_rank):
        assert_same(found, [2 * x[0], 6 * x[1], *((e * e).sum().float() for e in x)])


def test_the_cuda_kernel_takes_many_items_in_a_launch(ops, tmp_path):
    spec = entry(
        "p -= rate * g", "Tensor[] p, Tensor[] g, Tensor rate", output="", dtypes="float32"
    )
    emulated = load_emulated(write_project(tmp_path, spec + "  mutates : p\n"), "emulated_lists")
    params = [torch.randn(size) for size in (*range(90), 2500)]
    params += [torch.randn(40)[1:], torch.randn(9, 5).T, torch.randn(9, 2)[:, 0]]
    grads, rate = [torch.randn(each.shape) for each in params], torch.tensor([0.5])
    expected = [p - rate * g for p, g in zip(params, grads, strict=True)]
    emulated.f(params, grads, rate)
    assert_same(params, expected)


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("dims", [(0, 0), (0, 1)])
def test_a_dtensor_that_another_position_writes_is_read_first(serving, dims, recorded):
    wholes = [leaf(2, 4).detach().requires_grad_(recorded) for _ in dims]

    def on_rank(mesh):
        pairs = zip(wholes, dims, strict=True)
        x, one = [spread(each, mesh, [Shard(dim)]).clone() for each, dim in pairs], torch.ones(())
        serving.scale_each_(x, one, [1.0, 1.0], [x[1], x[0][:]])
        with pytest.raises(RuntimeError, match="overlaps"), torch.no_grad():
            serving.scale_each_([x[0], x[0]], one, [1.0, 1.0], [x[1], x[1]])
        return [each.full_tensor() for each in x]

    for found in on_threads((2,), on_rank):
        assert_same(found, [sum(wholes)] * 2)
