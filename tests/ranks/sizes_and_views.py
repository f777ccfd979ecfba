"""Compiled calls whose whole shapes change, views that were resharded, and extremes with a NaN."""

import math
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Shard

import opwright
import opwright_ops as ops
from opwright.runtime.calling.values import map_tensors
from ranks.placing import compare, place
from ranks.rings import PAIR
from support.projects import ROOT
from support.tensors import assert_same, leaf

own = opwright.load(ROOT / "tests" / "fixtures" / "sharded")


def check_a_compiled_call_follows_the_whole_shape(meshes):
    def means(x):
        return own.over_size(2 * x), ops.mean(x, [0])

    for function in (own.over_size, means, own.numbered_rows):
        for dynamic in (None, False, True):
            torch.compiler.reset()
            compiled = torch.compile(function, backend="aot_eager", dynamic=dynamic, fullgraph=True)
            for rows in (4, 3, 5, 6, 4):  # rank 0 holds as many of 4 as of 3, and of 5 as of 6
                x = leaf(rows, 2).detach()
                found = compiled(place(x, meshes[0], [Shard(0)]))
                assert_same(map_tensors(DTensor.full_tensor, found), function(x))


def check_compiled_writes_to_a_resharded_view(meshes):
    def step(x):
        (view := flat(x)).add_(1)
        x.mul_(2)
        return view + 0

    def views(x):
        return ops.reshape(x, [8]), *ops.split(x * x, [1, 3], 1)

    on_columns, whole = partial(place, placements=[Shard(1)]), torch.arange(8.0).view(2, 4)
    x, compiled = on_columns(whole, meshes[0]), torch.compile(views, backend="aot_eager")
    found = torch.compile(step, backend="aot_eager", fullgraph=True)(x)
    assert_same((found.full_tensor(), x.full_tensor()), (step(whole), whole))
    with pytest.raises(RuntimeError, match="compiled function"):
        compiled(x)[0].add_(1)
    for function in (compiled, lambda x: torch.compile(ops.cos, backend="aot_eager")(views(x)[0])):
        compare(
            function,
            [leaf(2, 4)],
            meshes[0],
            lambda each, mesh: place(each, mesh, [Shard(each.dim() - 1)]),
        )


def flat(x):
    return ops.reshape(x, [8])


def compile_whole(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def columns(meshes):
    return place(torch.arange(8.0).view(2, 4), meshes[0], [Shard(1)])


WRITES = (
    lambda x: x.add_(100),
    lambda x: x.to_local().add_(100),
    lambda x: torch._foreach_add_([x], 100),
)


def check_a_collective_cannot_write_the_local_tensor_of_a_view(meshes):
    with pytest.raises(RuntimeError, match="clone the local tensor"):
        torch.distributed.all_reduce(flat(columns(meshes)).to_local())


def check_a_view_that_left_compiled_code_notices_writes(meshes):
    def of_a_result(x):
        return (doubled := x * 2), flat(doubled)

    makers = (
        lambda x: (x, compile_whole(flat)(x)),
        lambda x: (x, compile_whole(lambda x: flat(x).to_local())(x)),
        lambda x: (x, compile_whole(lambda view: view[1:])(compile_whole(flat)(x))),
        lambda x: (x, compile_whole(lambda local: local[1:])(flat(x).to_local())),
        compile_whole(of_a_result),
    )
    for make in makers:
        base, view = make(columns(meshes))
        assert (view + 0)[-1].item() == base.full_tensor()[-1, -1].item()
        with pytest.raises(RuntimeError, match=r"[Cc]lone the"):
            view.add_(1)
        base.add_(100)
        for read in (torch.neg, lambda view: view[1:] + 0, compile_whole(lambda view: view + 0)):
            with pytest.raises(RuntimeError, match="Take the view again"):
                read(view)


def check_compiled_code_that_writes_beside_a_view(meshes):
    for write in WRITES:

        def given(x, view, write=write):
            write(x)
            return view * 1

        x = columns(meshes)
        with pytest.raises(RuntimeError, match="wrote to the view's input"):
            compile_whole(given)(x, flat(x))
        compiled = compile_whole(given)
        assert_same(compiled(x, flat(columns(meshes))).full_tensor(), torch.arange(8.0))
        with pytest.raises(RuntimeError, match="wrote to the view's input"):
            compiled(x, flat(x))
        found = compile_whole(lambda x, given=given: given(x, flat(x)))(columns(meshes))
        assert_same(found.full_tensor(), torch.arange(8.0) + 100)


def check_compiled_code_only_reads_the_local_tensor_of_a_view(meshes):
    x = columns(meshes)
    writes = (
        lambda local: local[1:].add_(1),
        lambda local: torch.neg(torch.ones(8), out=local),
        lambda local: local.data.add_(1),
        lambda local: torch._foreach_add_([local], 1),
        lambda local: DTensor.from_local(local, meshes[0]).add_(1),
    )
    for make, finish in (
        (lambda x: x, lambda x: flat(x).to_local()),
        (flat, lambda view: view.to_local()),
        (lambda x: flat(x).to_local(), lambda local: local),
    ):
        found = compile_whole(lambda x, finish=finish: finish(x) * 2)(make(x))
        assert_same(found, torch.arange(8.0) * 2)
        for write in writes:
            with pytest.raises(RuntimeError, match=r"[Cc]lone the"):
                compile_whole(lambda x, finish=finish, write=write: write(finish(x)))(make(x))


def check_compiled_writes_that_overlap_only_at_a_later_call(meshes):
    compiled = torch.compile(lambda x, y: ops.add_(x, y) + y, backend="aot_eager", fullgraph=True)
    a, b = (place(torch.ones(6, 4), meshes[0], [Shard(1)]) for _ in range(2))
    assert_same(compiled(a[1:], b[:-1]).full_tensor(), torch.full((5, 4), 3.0))
    with pytest.raises(RuntimeError, match=r"aliased inputs|overlaps"):
        compiled(a[1:], a[:-1])


def check_extremes_keep_a_nan(meshes):
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        x = torch.tensor([[1, math.nan], [math.nan, 1], [-math.inf, -2], [3, 2]], dtype=dtype)
        for mesh, placements in zip(meshes, ([Shard(1)], [Shard(0), Shard(1)]), strict=True):
            for dims in ([1], [0, 1]):
                assert_same(ops.max(place(x, mesh, placements), dims).full_tensor(), x.amax(dims))
        mine, group = x[:, meshes[0].get_local_rank()], meshes[0]
        for code, kind, expected in ((1, "max", x.amax(1)), (2, "min", x.amin(1))):
            assert_same(ops.all_reduce(mine, PAIR, code), expected)
            assert_same(ops.all_reduce_(mine.clone(), PAIR, code), expected)
            parts = DTensor.from_local(mine, group, [Partial(kind)])
            assert_same(ops.concat([parts]).full_tensor(), expected)
