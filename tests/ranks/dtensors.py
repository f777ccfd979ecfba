"""Ops on DTensors, against one process."""

import random
import warnings
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.debug import CommDebugMode

import opwright
import opwright_ops as ops
from ranks.placing import P, R, compare, overwriting, place, sweep
from support.bundled import CASES
from support.layers import LAYERS
from support.projects import ROOT
from support.tensors import assert_same, leaf

own = opwright.load(ROOT / "tests" / "fixtures" / "sharded")


def broadcasting(case):
    inputs = case.inputs(shape=(3, 5), requires_grad=True)
    return [
        *inputs[:-1],
        case.inputs(shape=random.choice([(3, 5), (5,), (3, 1), (2, 1, 1)]), requires_grad=True)[-1],
    ]


def collectives(function):
    with CommDebugMode() as mode:
        result = function()
    return result, {str(op).split(".")[-1]: count for op, count in mode.get_comm_counts().items()}


def check_a_wrong_rule_is_caught(meshes):
    with pytest.raises(AssertionError, match="not close"):
        sweep(own.wrongly_running_sum, lambda: [leaf(4, 6)], meshes)


def check_attributes_and_numbers_that_change(meshes):
    for flag in (False, True, False):
        on_rows = partial(place, placements=[Shard(0)])
        compare(partial(ops.matmul, transpose_x=flag), [leaf(4, 4), leaf(4, 4)], meshes[0], on_rows)
        compare(partial(ops.softmax, axis=int(flag)), [leaf(4, 4)], meshes[0], on_rows)
        as_sums = partial(place, placements=[P])
        compare(partial(ops.scale, scale=2.0, bias=float(flag)), [leaf(3)], meshes[0], as_sums)
    sweep(
        lambda x: (ops.add(x, 2), ops.divide(3.0, x), ops.multiply(x, torch.tensor(0.5))),
        lambda: [leaf(3, 2)],
        meshes,
    )


def check_agreeing_inputs_move_nothing(meshes):
    for case in CASES:
        for placements in ([Shard(0), Shard(1)], [R, Shard(0)]):
            inputs = [
                place(x, meshes[1], placements)
                for x in case.inputs(shape=(5, 3), requires_grad=True)
            ]
            grad = place(torch.ones(5, 3).double(), meshes[1], placements)
            out, moved = collectives(partial(case.ours(ops), *inputs))
            if out.requires_grad:
                wanted = [x for x in inputs if x.requires_grad]
                moved |= collectives(partial(torch.autograd.grad, out, wanted, grad))[1]
            assert (moved, list(out.placements)) == ({}, placements), case


def check_resharding(meshes):
    mesh = meshes[0]
    for shape, dim in (((4, 6), 0), ((4, 6), 1), ((5, 3), 0), ((5, 3), 1)):
        x, y = torch.randn(2, *shape)
        inputs = place(x, mesh, [P]), place(y, mesh, [Shard(dim)])
        out, moved = collectives(partial(ops.multiply, *inputs))
        assert (moved, out.placements) == ({"reduce_scatter_tensor": 1}, (Shard(dim),))
        assert_same(out.full_tensor(), x * y)
        assert_same(ops.equal(inputs[1], inputs[1]).redistribute(mesh, [R]).to_local(), y == y)
    big = torch.arange(6).view(2, 3) + 2**60
    for other in (R, P):
        out, moved = collectives(partial(ops.add, place(big, mesh, [P]), place(big, mesh, [other])))
        assert (moved, out.placements) == ({} if other == P else {"all_reduce": 1}, (other,))
        assert_same(out.full_tensor(), 2 * big)
    assert_same(ops.sum(place(big, mesh, [Shard(1)]), [1]).full_tensor(), big.sum(1))


def check_a_row_parallel_layer_moves_nothing(meshes):
    x, y, bias = (
        place(leaf(*shape), meshes[0], [at])
        for shape, at in (((3, 4), Shard(1)), ((4, 5), Shard(0)), ((5,), R))
    )
    (out, _), moved = collectives(partial(ops.fused_gemm_epilogue, x, y, bias))
    assert (moved, out.placements) == ({}, (P,))
    assert (
        collectives(partial(out.backward, place(torch.ones(3, 5).double(), meshes[0], [R])))[1]
        == {}
    )


def check_an_op_with_no_rule_warns_once(meshes):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sweep(own.flipped, lambda: [leaf(3, 2)], meshes)
    assert [str(each.message).split(" has no sharding rule")[0] for each in caught] == [
        "sharded_ops::flipped"
    ]


def check_second_order(meshes):
    def gradient(x, y):
        out = ops.softmax(ops.matmul(ops.divide(x, ops.exp(x)), y), 0)
        return torch.autograd.grad(ops.mean(ops.cos(out)), (x, y), create_graph=True)

    for mesh in meshes * 3:
        compare(gradient, [leaf(4, 3), leaf(3, 2)], mesh)


def check_backward_ops_called_directly(meshes):
    def constants(*shapes):
        return lambda: [leaf(*shape).detach() for shape in shapes]

    sweep(ops.rms_norm_grad, constants((3, 2, 4), (4,), (3, 2), (3, 2, 4)), meshes)
    sweep(ops.matmul_grad, constants((2, 3, 4), (4, 5), (2, 3, 5)), meshes)
    sweep(ops.swiglu_grad, constants((3, 4), (3, 4), (3, 4)), meshes)
    sweep(partial(own.project_grad, transposed=False), constants((3, 4), (4, 5), (3, 5)), meshes)


def check_a_view_follows_its_base(meshes):
    def through_views(x):
        base = ops.cos(x)
        ops.exp_(ops.transpose(ops.slice(base, [1], [1], [3]), [1, 0]))
        return base

    with torch.no_grad():
        compare(through_views, [leaf(4, 3)], meshes[0], partial(place, placements=[Shard(0)]))


def check_dropout(meshes):
    sweep(partial(ops.dropout, seed=3, fix_seed=True), lambda: [leaf(5, 6)], meshes)
    out = ops.dropout(place(torch.ones(64, 8), meshes[0], [Shard(0)]))
    assert (out.placements, set(out.full_tensor().flatten().tolist())) == ((Shard(0),), {0, 2})


def model(x, weight, bias):
    hidden = ops.rms_norm(ops.fused_gemm_epilogue(x, weight, bias)[0], bias)
    hidden = ops.transpose(
        ops.reshape(ops.swiglu(hidden, ops.cos_(hidden * 2)), [0, 2, -1]), [1, 0, 2]
    )
    return ops.sum(ops.softmax(hidden, 0), [1])


def check_compile_and_inference_mode(meshes):
    placements = {(4, 8): [Shard(0), Shard(1)], (8, 6): [R, Shard(0)]}

    def put(whole, mesh):
        return place(whole, mesh, placements.get(tuple(whole.shape), [R, R]))

    inputs = [leaf(4, 8), leaf(8, 6), leaf(6)]
    for backend in ("aot_eager", "inductor", "inductor"):  # the last finds the disk cache warm
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        compare(
            lambda *xs, f=compiled: (f if isinstance(xs[0], DTensor) else model)(*xs),
            inputs,
            meshes[1],
            put,
        )
    with torch.inference_mode():
        compare(model, [each.detach().clone() for each in inputs], meshes[1], put)


def check_a_changed_saved_tensor_is_noticed(meshes):
    for changed in ("input", "output"):
        x, y, bias = (place(leaf(*shape), meshes[0], [R]) for shape in ((4, 4), (4, 4), (4,)))
        out, biased = ops.fused_gemm_epilogue(x, y, bias, activation="relu")
        with torch.no_grad():
            (y if changed == "input" else biased).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def check_dims_of_size_one_and_zero(meshes):
    out, moved = collectives(partial(ops.cos, place(torch.ones(1, 4), meshes[0], [Shard(0)])))
    assert (moved, out.placements) == ({}, (Shard(0),))
    sweep(own.project, lambda: [leaf(1, 2, 1), leaf(1, 1)], meshes, rounds=6)
    sweep(ops.matmul, lambda: [leaf(1, 1, 3), leaf(2, 3, 1)], meshes, rounds=6)
    sweep(partial(ops.transpose, perm=[1, 0]), lambda: [leaf(1, 3)], meshes)
    compare(
        partial(ops.reshape, shape=[-1]),
        [leaf(0, 3)],
        meshes[0],
        partial(place, placements=[Shard(0)]),
    )

    def gradient(ids, weight):
        return torch.autograd.grad(
            ops.sum(ops.cos(ops.embedding(ids, weight))), weight, create_graph=True
        )

    def put(whole, mesh):
        return place(whole, mesh, [R if whole.is_floating_point() else Shard(1)] * 2)

    compare(gradient, [torch.tensor([[1, 2]]), leaf(5, 4)], meshes[1], put)


def check_bad_calls(meshes):
    x = place(torch.ones(4, 2), meshes[0], [Shard(0)])
    for call, message in (
        (lambda: ops.add(x, torch.ones(4, 2)), "mixed Tensor and DTensor"),
        (lambda: ops.add(x, place(torch.ones(4, 2), meshes[1], [R, R])), "different meshes"),
        (lambda: ops.matmul(x, x), "axis `k` has size 2"),
        (lambda: ops.add_(place(torch.ones(2), meshes[0], [R]), x), "does not fit"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()


def sweeps():
    for case in CASES:
        yield f"formulas {case}", partial(sweep, case.ours(ops), partial(broadcasting, case))
        if case.in_place:
            inputs = partial(case.inputs, shape=(3, 1, 5), requires_grad=True)
            yield (
                f"in-place {case}",
                partial(sweep, overwriting(case.ours(ops, "_"), case.target), inputs, rounds=2),
            )
    for layer in LAYERS:
        yield f"layers {layer}", partial(sweep, layer.ours(ops), layer.inputs)
    for function in (ops.softmax_, own.running_sum_):
        yield (
            f"in-place {function.__name__}",
            partial(sweep, overwriting(function, 0), lambda: [leaf(3, 4)]),
        )
    yield "own-rules axes", partial(sweep, own.project, lambda: [leaf(2, 3, 5), leaf(5, 3)])
    yield (
        "own-rules invoke",
        partial(sweep, own.project_transposed, lambda: [leaf(3, 5), leaf(3, 5)]),
    )
    yield (
        "own-rules addends",
        partial(sweep, own.affine, lambda: [leaf(3), leaf(2, 5), leaf(5, 3)], rounds=8),
    )
    yield "own-rules function", partial(sweep, own.numbered_rows, lambda: [leaf(5, 3)])
