"""Each collective op, against what one process works out from all the ranks' tensors."""

import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import opwright
import opwright_ops as ops
from opwright.distributed import register_ring, ring
from ranks.rings import ACROSS, PAIR, WORLD, Wrapped, everyones, gloo_calls
from support.nested import results_and_gradients
from support.tensors import assert_same

SUMMED = [torch.float32, torch.float64, torch.int32, torch.int64, torch.float16, torch.bfloat16]
OTHERS = [torch.int8, torch.uint8, torch.int16, torch.bool]


def cases(ring_id):
    """Each op, its result from everyone's x, and its gradient from everyone's cotangent."""
    rank, count = ring(ring_id).rank(), ring(ring_id).size()

    def total(every):
        return every.sum(0).to(every.dtype)

    def gather(every):
        return torch.cat(list(every))

    def scatter(every):
        return total(every).tensor_split(count)[rank]

    def concat(every):
        return torch.cat(list(every), -1)

    def split(every):
        return every[rank].tensor_split(count, -1)[rank]

    def own(every):
        return every[rank]

    return [
        (partial(ops.mp_allreduce_sum, ring_id=ring_id), total, own),
        (partial(ops.c_identity, ring_id=ring_id), own, total),
        (partial(ops.all_reduce, ring_id=ring_id), total, total),
        (partial(ops.all_gather, ring_id=ring_id), gather, scatter),
        (partial(ops.reduce_scatter, ring_id=ring_id, nranks=count), scatter, gather),
        (partial(ops.c_split, ring_id=ring_id, rank=rank, nranks=count), split, concat),
        (partial(ops.c_concat, ring_id=ring_id), concat, split),
    ]


def assert_right(ring_id, function, forward, backward):
    every, x = everyones(ring_id, 4, 3, 8)
    out = function(x.requires_grad_())
    assert_same(out, forward(every))
    cotangents, cotangent = everyones(ring_id, *out.shape)
    assert_same(torch.autograd.grad(out, x, cotangent)[0], backward(cotangents))


def check_values_and_gradients(_):
    for ring_id in (WORLD, PAIR, ACROSS):
        for case in cases(ring_id):
            assert_right(ring_id, *case)
        average = partial(torch.mean, dim=0)
        assert_right(ring_id, lambda x, r=ring_id: ops.all_reduce(x, r, 4), average, average)


def check_dtypes_strides_and_empty_tensors(_):
    for function, forward, _ in cases(PAIR):
        takes_all = function.func is not ops.mp_allreduce_sum
        for dtype in SUMMED + [*OTHERS, torch.complex64] * takes_all:
            every, x = everyones(PAIR, 6, 8, dtype=dtype)
            for view in (
                lambda t: t[..., ::2].mT,
                lambda t: t[..., :0, :],
                lambda t: t[..., 2:, :],
            ):
                assert_same(function(view(x)), forward(view(every)))
            assert_same(x, every[ring(PAIR).rank()])
    every, x = everyones(PAIR, dtype=torch.float8_e4m3fn)
    assert_same(ops.all_gather(x, PAIR).float(), every.float())
    assert ops.all_reduce(torch.ones(3, dtype=torch.bool)).view(torch.uint8).tolist() == [1] * 3


def check_reductions(_):
    for dtype in SUMMED + OTHERS:
        every, x = everyones(WORLD, 40, dtype=dtype)
        for kind, reduce in enumerate((torch.sum, torch.amax, torch.amin, torch.prod)):
            assert_same(ops.all_reduce(x, WORLD, kind), reduce(every, 0).to(dtype))
    assert ops.all_reduce(torch.tensor(6e4).half(), WORLD, 4).item() == 6e4
    with pytest.raises(NotImplementedError, match="only a sum and an average"):
        ops.all_reduce(torch.ones((), requires_grad=True), WORLD, 1).backward()


def check_in_place_forms(_):
    for function in (ops.mp_allreduce_sum_, ops.all_reduce_):
        every, x = everyones(PAIR, 4, 6)
        expected = x.clone()
        expected[:, ::2] = every.sum(0)[:, ::2]
        assert function(view := x[:, ::2], PAIR) is view
        assert_same(x, expected)
    writers = (ops.mp_allreduce_sum_, ops.c_identity_, ops.all_reduce_)
    for writer, (_, forward, backward) in zip(writers, cases(PAIR), strict=False):
        assert_right(PAIR, lambda x, f=writer: f(x.clone(), PAIR), forward, backward)


def check_transforms(_):
    for function, forward, backward in cases(PAIR):
        module = Wrapped(function)
        exported = torch.export.export(module, (torch.zeros(4, 3, 8).double(),))
        torch.export.save(exported, file := io.BytesIO())
        for transformed in (
            torch.export.load(file).module(),
            torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True),
            partial(checkpoint, function, use_reentrant=False),
            partial(checkpoint, function, use_reentrant=True),
        ):
            if getattr(transformed, "keywords", {}).get("use_reentrant"):
                every, x = everyones(PAIR, 4, 8)
                transformed(x.requires_grad_()).sum().backward()
                assert_same(x.grad, backward(torch.ones(2, *forward(every).shape).double()))
            else:
                assert_right(PAIR, transformed, forward, backward)
        torch.compiler.reset()
        every, x = everyones(PAIR, 3, 4, 8)
        assert_same(torch.vmap(function)(x), torch.stack([forward(e) for e in every.unbind(1)]))


def check_compiled_calls_are_neither_dropped_merged_nor_repeated(_):
    def region(x, weight):
        hidden = ops.c_identity(x, PAIR).sin()
        return ops.mp_allreduce_sum_(hidden @ weight, PAIR).cos()

    def plain(x, weight):
        ops.all_reduce(x, PAIR)
        return (
            region(x, weight) * ops.mp_allreduce_sum(x, PAIR)
            + ops.mp_allreduce_sum(x, PAIR) * 2
            + ops.sin(x)
        )

    def recomputed(x, weight):
        return checkpoint(region, x, weight, use_reentrant=False) * x

    inputs = [everyones(PAIR, 4, 4)[1].requires_grad_() for _ in range(2)]
    for function, counts in ((plain, (4, 1)), (recomputed, (1, 2))):
        expected = function(*inputs)
        expected = (expected, *torch.autograd.grad(expected.sum(), inputs))
        for backend in ("aot_eager", "inductor"):
            compiled = torch.compile(function, backend=backend, fullgraph=True)
            compiled(*inputs).sum().backward()
            out, forward = gloo_calls(partial(compiled, *inputs))
            grads, backward = gloo_calls(partial(torch.autograd.grad, out.sum(), inputs))
            assert_same((out, *grads), expected)
            assert (forward, backward) == counts, (function, backend)


def check_inductor_keeps_the_order_of_calls_whatever_the_shards(_):
    def branches(x, a, b, c, d):
        u, v = (ops.c_identity(x, PAIR) @ a).tanh(), (ops.c_identity(x * 2, PAIR) @ c).tanh()
        return ops.mp_allreduce_sum(u @ b, PAIR).sin() + 2 * ops.mp_allreduce_sum(v @ d, PAIR)

    uneven = 64 + ring(PAIR).rank()
    shapes = [(64, 16), (16, 64), (64, 16), (16, uneven), (uneven, 16)]
    inputs = [(torch.randn(shape).double() / 4).requires_grad_() for shape in shapes]
    compiled = torch.compile(branches, fullgraph=True)
    assert_same(*(results_and_gradients(each, inputs) for each in (compiled, branches)))


def check_a_ring_can_be_given_another_size(_):
    for source in (PAIR, WORLD, PAIR):
        register_ring(7, ring(source))
        torch.compiler.reset()
        gather = torch.compile(ops.all_gather, fullgraph=True)
        assert len(gather(torch.ones(1), 7)) == len(ops.all_gather(torch.ones(1), 7))
        assert len(ops.all_gather(torch.ones(1), 7)) == ring(source).size()


def check_a_split_vocabulary(_):
    table, logits = torch.randn(9, 3).double(), torch.randn(2, 5, 9).double() * 30
    ids, cotangent = torch.randint(0, 9, (2, 5)), torch.randn(2, 5, 9).double()
    ids[0, 0], label = 8, ids.masked_fill(torch.rand(2, 5) < 0.3, -100)
    logits[1, 1, : label[1, 1].clamp(0)] = -torch.inf
    start, stop = [0, 4, 4, 5, 9][dist.get_rank() :][:2]  # one rank has nothing

    def whole(table, logits):
        loss = F.cross_entropy(logits.mT, label, reduction="none").unsqueeze(-1)
        return F.embedding(ids, table), loss, logits.softmax(-1)

    def part(table, logits):
        softmax, loss = ops.c_softmax_with_cross_entropy(logits, label)
        return ops.mp_allreduce_sum(ops.c_embedding(table, ids, start, 9)), loss, softmax

    def results(function, inputs, weights):
        rows, loss, softmax = function(*(inputs := [x.clone().requires_grad_() for x in inputs]))
        total = rows.sin().sum() + loss.sum() + (softmax * weights).sum()
        return rows, loss, softmax, *torch.autograd.grad(total, inputs)

    rows, loss, softmax, table_grad, logits_grad = results(whole, (table, logits), cotangent)
    mine = slice(start, stop)
    for function in (part, torch.compile(part, backend="aot_eager", fullgraph=True)):
        assert_same(
            results(function, (table[mine], logits[..., mine]), cotangent[..., mine]),
            (rows, loss, softmax[..., mine], table_grad[mine], logits_grad[..., mine]),
        )
    for bad in (9, -1):
        with pytest.raises(IndexError, match="out of range"):
            ops.c_embedding(table[mine], torch.tensor([bad]), start, 9)
        with pytest.raises(RuntimeError, match="out of bounds"):
            ops.c_softmax_with_cross_entropy(logits[0, :1, mine], torch.tensor([bad]))


def check_legacy_names(_):
    every, x = everyones(PAIR, 5)
    for op_type, kernel in (("mp_allreduce_sum",) * 2, ("c_allreduce_sum", "all_reduce")):
        attrs = {"ring_id": PAIR, "use_calc_stream": True, "use_model_parallel": True}
        assert ops.legacy.signature(op_type).kernel == kernel
        assert_same(ops.legacy.run(op_type, {"X": [x]}, attrs)["Out"], [every.sum(0)])
    with pytest.warns(UserWarning, match="ignores `use_model_parallel`"):
        ops.legacy.run("c_allreduce_sum", {"X": [x.requires_grad_()]}, attrs)


def check_bad_collective_calls(meshes):
    x = torch.ones(4, 3)
    register_ring(5, dist.new_group([0]))
    register_ring(6, gone := dist.new_group())
    dist.destroy_process_group(gone)
    rings = {6: "was destroyed", 9: "ring 9 is unknown"}
    rings |= {5: "is not a member of ring 5"} if dist.get_rank() else {}
    for ring_id, message in rings.items():
        for function, _, _ in cases(PAIR):
            with pytest.raises(opwright.RingError, match=message):
                function(torch.ones(4, 4), ring_id=ring_id)
    for call, message in (
        (lambda: ops.all_gather(x, PAIR, 3), "`nranks` is 3, but ring 1 has 2"),
        (lambda: ops.c_concat(x, 2, 2, PAIR), "`rank` is 2, but this is rank"),
        (lambda: ops.c_split(x, ring_id=PAIR), "has no 2 equal parts"),
        (lambda: ops.all_reduce(x, PAIR, 5), "`reduce_type` is 5"),
        (lambda: ops.all_reduce(x, PAIR, dist.ReduceOp.MAX), "`reduce_type` takes a plain int"),
        (lambda: ops.all_reduce(x.int(), PAIR, 4), "an average cannot have"),
        (lambda: ops.mp_allreduce_sum(x.short()), "no cpu kernel for int16"),
        (lambda: ops.all_reduce(distribute_tensor(x, meshes[0], [Shard(0)])), "own tensor"),
    ):
        with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
            call()
