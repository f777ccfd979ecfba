"""Ops that write to their arguments."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

from support.tensors import allocations, assert_same, leaf
from support.threaded_mesh import on_threads, spread

SLOTS = torch.tensor([5, 0, 2])
WRITERS = ["write_rows", "python_rows", "invoked_rows"]


def norm(x, residual, weight):
    return torch.rms_norm(x + residual, weight.shape, weight, 1e-6), x + residual


def rotated(x, table):
    (c, s), (a, b) = table[:, None].chunk(2, -1), x.chunk(2, -1)
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def test_the_op_keeps_its_name_and_its_schema_marks_what_it_writes(serving):
    assert str(torch.ops.serving.add_rms_norm.default._schema) == (
        "serving::add_rms_norm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, "
        "float eps=9.9999999999999995e-07) -> ()"
    )
    assert not hasattr(serving, "add_rms_norm_")


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("layout", [torch.clone, lambda x: x.T.contiguous().T])
def test_a_kernel_writes_and_moves_the_version(serving, name, layout):
    for function in (getattr(serving, name), getattr(torch.ops.serving, name)):
        cache, rows = layout(torch.randn(8, 4)), torch.randn(3, 4)
        expected, versions = cache.index_copy(0, SLOTS, rows), (cache._version, rows._version)
        assert function(cache, rows, SLOTS) is None
        assert_same(cache, expected)
        assert cache._version > versions[0]
        assert rows._version == versions[1]
    torch.library.opcheck(function, (cache, rows, SLOTS))


def test_later_lines_of_a_formula_read_the_new_value(serving):
    x, residual, weight = torch.randn(3, 40), torch.randn(3, 40), torch.randn(40)
    expected = norm(x, residual, weight)
    serving.add_rms_norm(x, residual, weight)
    assert_same((x, residual), expected)
    assert allocations(lambda: serving.add_rms_norm(x, residual, weight)) == []
    torch.library.opcheck(torch.ops.serving.add_rms_norm, (x, residual, weight))


def test_outputs_stand_beside_writes(serving):
    x, out = torch.randn(3, 40), torch.empty(3, 40, dtype=torch.int8)
    scale = serving.quantize(out, x)
    assert_same(scale, x.abs().amax(-1) / 127)
    assert_same(out, (x / scale[:, None]).round().to(torch.int8))
    state, others = torch.zeros(3, 40), [torch.zeros(3, 40), torch.zeros(2, 3, 40)]
    assert_same(serving.swap(state, x, others), torch.zeros(3, 40))
    assert all((each == x).all() for each in (state, *others))
    assert_same(serving.swap(state, -x), x)
    torch.library.opcheck(torch.ops.serving.swap, (state, x, others))


def test_a_buffer_of_8_bit_floats_takes_no_part_in_promotion(serving):
    x, out = torch.randn(40), torch.empty(40, dtype=torch.float8_e4m3fn)
    serving.scale_into(out, x)
    assert_same(out, (2 * x).to(out.dtype))


def test_parts_of_one_projection_are_written_where_they_lie(serving):
    qkv, table, position = torch.randn(3, 5, 8), torch.randn(9, 8), torch.tensor([7, 0, 4])
    query, key, value = qkv.split([3, 1, 1], 1)
    expected = [rotated(query, table[position]), rotated(key, table[position]), value.clone()]
    serving.rotate(position, query, key, table)
    assert_same(qkv, torch.cat(expected, 1))
    serving.rotate(position, query, None, table)
    assert_same(query, rotated(expected[0], table[position]))
    assert allocations(lambda: serving.rotate(position, query, key, table)) == []


def test_a_written_argument_neither_broadcasts_nor_drops_a_fraction(serving):
    with pytest.raises(RuntimeError, match="`total` has shape"):
        serving.accumulate(torch.ones(4), torch.ones(3, 4))
    with pytest.raises(RuntimeError, match="can't be cast to the dtype of `total`"):
        serving.accumulate(torch.ones(4, dtype=torch.int64), torch.ones(4))


def test_a_written_argument_of_a_narrower_dtype_still_gets_its_values(serving):
    cache, rows = torch.zeros(8, 4, dtype=torch.bfloat16), torch.randn(3, 4)
    serving.write_rows(cache, rows, SLOTS, 2.0)
    assert_same(cache[SLOTS], (2 * rows).bfloat16())


def test_a_written_0_d_tensor_keeps_its_digits(serving):
    x = torch.tensor([3.0, -1.0], dtype=torch.bfloat16)

    def on_rank(mesh):
        serving.track_scale(spread(x, mesh, [Shard(0)]), scale := spread(zero, mesh, [Replicate()]))
        return scale.to_local()

    zero, expected = torch.zeros(()), torch.tensor(3 / 448)
    compiled = torch.compile(serving.track_scale, backend="aot_eager", fullgraph=True)
    for function in (serving.track_scale, compiled):
        function(x, scale := zero.clone())
        assert_same(scale, expected)
    torch.vmap(serving.track_scale, out_dims=None)(x[None], scales := torch.zeros(1))
    assert_same([scales[0], *on_threads((2,), on_rank)], [expected] * 3)


def test_a_python_kernel_that_writes_gets_its_tensors_as_they_are(serving):
    state, x = torch.tensor(1000.25), torch.ones((), dtype=torch.bfloat16)
    assert_same(serving.swap(state, x, [torch.ones(2, dtype=x.dtype)]), torch.tensor(1000.25))
    cache, wide, two = torch.zeros(4096, 4).bfloat16(), torch.ones(1), torch.tensor([2.0])
    assert max(allocations(lambda: serving.swap(wide, two, [cache]))) < cache.nbytes
    assert (cache == 2).all()


def test_a_trace_refuses_two_writes_to_one_element(serving):
    def step(shared, offset):
        ones = [torch.ones(4)]
        serving.adamw([shared[:4]], ones, [shared[offset : offset + 4]], [torch.zeros(4)], 1)

    with pytest.raises(RuntimeError, match=r"`param\[0\]`, which overlaps `m\[0\]`"):
        torch.func.functionalize(step)(torch.zeros(8), 3)
    traced, eager = torch.zeros(8), torch.zeros(8)
    torch.func.functionalize(step)(traced, 4), step(eager, 4)
    assert_same(traced, eager)


def test_a_kernel_that_returns_what_it_should_write_is_refused(serving):
    with pytest.raises(TypeError, match="returned a new tensor"):
        serving.forgetful_rows(torch.zeros(8, 4), torch.ones(3, 4), SLOTS)


@pytest.mark.parametrize("name", WRITERS)
def test_nothing_is_written_if_a_gradient_or_an_overlap_forbids_it(serving, name):
    function, rows = getattr(serving, name), torch.ones(3, 4)
    cache = torch.randn(8, 4, requires_grad=True)
    before = cache.detach().clone()
    for target, source, message in (
        (cache, rows, "requires grad"),
        (cache[:], rows, "requires grad"),
        (cache.detach(), cache.detach()[1:4], "overlaps `rows`"),
        (cache.detach()[:1].expand(8, 4), rows, "single memory location"),
        (cache.detach().flatten().unfold(0, 4, 2), rows, "single memory location"),
    ):
        with pytest.raises(RuntimeError, match=f"serving::{name}: .*{message}"):
            function(target, source, SLOTS)
        assert torch.equal(cache, before)
    with torch.no_grad():
        function(cache, rows, SLOTS)
    assert_same(cache[SLOTS], rows)


def test_the_same_view_may_be_read_and_written_but_not_written_twice(serving):
    x, order = torch.randn(3, 4), torch.tensor([1, 2, 0])
    expected = x.index_copy(0, order, x)
    serving.write_rows(x, x, order)
    assert_same(x, expected)
    serving.accumulate(x, x)
    assert_same(x, 2 * expected)
    with pytest.raises(RuntimeError, match="overlaps"):
        serving.add_rms_norm(x, x, torch.ones(4))


VIEWS = st.tuples(st.integers(0, 12), st.integers(1, 3), st.integers(0, 4), st.booleans())


@given(VIEWS, VIEWS)
def test_exactly_the_views_that_share_an_element_are_refused(serving, first, second):
    def view(base, offset, step, gap, transposed):
        strides = [3 * step + gap, step]
        return base.as_strided((3, 3), strides[::-1] if transposed else strides, offset)

    places, base = torch.arange(64), torch.randn(64)
    shares = torch.isin(*(view(places, *each).flatten() for each in (first, second))).any()
    total, x = view(base, *first), view(base, *second)
    if shares and not torch.equal(view(places, *first), view(places, *second)):
        with pytest.raises(RuntimeError, match="overlaps"):
            serving.accumulate(total, x)
    else:
        expected = total + x
        serving.accumulate(total, x)
        assert_same(total, expected)


def test_a_backward_that_saved_the_argument_notices_the_write(serving):
    weight, cache = leaf(8, 4, dtype=torch.float32), torch.randn(8, 4)
    loss = (weight * cache).sum()
    serving.write_rows(cache, torch.ones(3, 4), SLOTS)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("take", [lambda x: x, lambda x: x[1:]])
def test_no_gradient_is_silently_lost_in_a_write(serving, take):
    rows, cache = leaf(3, 4, dtype=torch.float32), torch.zeros(8, 4)
    for _ in range(2):  # a loop that forgot `no_grad` goes on
        serving.write_rows(take(cache), rows, SLOTS)
    assert_same(take(cache)[SLOTS], rows)
    with pytest.raises(RuntimeError, match="no gradient flows through a write"):
        torch.autograd.grad(cache.sum() + rows.sum(), rows)


@pytest.mark.parametrize("name", ["write_rows", "accumulate"])
def test_compiled_code_refuses_that_gradient_only_when_it_is_needed(serving, name):
    def step(rows):
        cache = torch.zeros(8, 4)
        serving.accumulate(cache[:3], rows) if name == "accumulate" else serving.write_rows(
            cache, rows, SLOTS
        )
        return cache.sum(), rows.sum()

    rows, compiled = leaf(3, 4, dtype=torch.float32), torch.compile(step, backend="aot_eager")
    through, beside = compiled(rows)
    assert_same(through, beside)
    assert_same(torch.autograd.grad(beside, rows)[0], torch.ones(3, 4))
    with pytest.raises(RuntimeError, match="no gradient flows through a write"):
        sum(compiled(rows)).backward()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_state_gets_no_history_and_the_backward_sees_its_old_value(serving, backend):
    function = torch.compile(serving.centre, backend=backend) if backend else serving.centre
    x, running = leaf(5), torch.ones(5, dtype=torch.float64)
    for _ in range(2):
        old = running.clone()
        assert_same(torch.autograd.grad(function(x, running).sum(), x)[0], 2 * (x - old))
        assert_same(running, 0.9 * old + 0.1 * x.detach())
        assert not running.requires_grad


@pytest.mark.parametrize("name", WRITERS)
def test_vmap_and_functionalize(serving, name):
    function, caches, rows = getattr(serving, name), torch.randn(2, 8, 4), torch.randn(2, 3, 4)
    expected = caches.index_copy(1, SLOTS, rows)
    cache = caches[0].clone()
    torch.func.functionalize(function)(cache, rows[0], SLOTS)
    assert_same(cache, expected[0])
    torch.vmap(lambda c, r: function(c, r, SLOTS) or r)(caches, rows)
    assert_same(caches, expected)


@pytest.mark.parametrize("name", ["write_rows", "python_rows", "with_rows_", "with_python_rows_"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_write_costs_what_it_writes(serving, name, compiled):
    def step(caches, rows):
        getattr(serving, name)(caches[:, 1], rows, SLOTS)

    function = torch.compile(step, fullgraph=True) if compiled else step
    caches, rows = torch.zeros(512, 2, 4), torch.randn(3, 4)
    assert sum(allocations(lambda: function(caches, rows))) <= rows.nbytes
    assert_same(caches[SLOTS, 1], rows)
    assert caches.count_nonzero() == rows.numel()


@pytest.mark.parametrize("name", ["write_rows", "with_python_rows_"])
def test_inductor_keeps_the_copies_that_a_write_needs(serving, name):
    write, backwards = getattr(serving, name), torch.arange(7, -1, -1)

    def step(caches, own):
        write(copy := caches[1].clone(), caches[0, :3], SLOTS)
        write(own, own.clone(), backwards)
        write(doubled := 2 * own, doubled.clone()[2:5], SLOTS)
        return copy, doubled, caches, own

    inputs = torch.randn(2, 8, 4), torch.randn(8, 4)
    expected = step(*(each.clone() for each in inputs))
    assert_same(torch.compile(step, fullgraph=True)(*inputs), expected)


class Step(torch.nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("cache", torch.zeros(4096, 4))

    def forward(self, rows, slots):
        self.write(self.cache, rows, slots)
        return self.cache[slots] * 2


@pytest.mark.parametrize("name", [*WRITERS, "with_rows_"])
def test_an_exported_program_writes(serving, name):
    rows = torch.randn(3, 4)
    program = torch.export.export(Step(getattr(serving, name)), (rows, SLOTS))
    for each in (program, program.run_decompositions()):
        assert_same((module := each.module())(rows, SLOTS), 2 * rows)
        assert_same(module.cache[SLOTS], rows)


@pytest.mark.long
@pytest.mark.parametrize("name", ["write_rows", "python_rows", "with_rows_", "with_python_rows_"])
def test_aot_inductor_makes_no_copy(serving, name, tmp_path):
    rows = torch.randn(3, 4)
    program = torch.export.export(Step(getattr(serving, name)), (rows, SLOTS))
    path = str(tmp_path / "step.pt2")
    step = torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(program, package_path=path)
    )
    assert_same(step(rows, SLOTS), 2 * rows)
    assert max(allocations(lambda: step(rows, SLOTS))) <= rows.nbytes


@pytest.mark.long
def test_inductor_compiles_formulas_that_write(serving):
    def step(x, residual, weight, cache):
        serving.add_rms_norm(x, residual, weight)
        serving.accumulate(cache[5:8], x, 2.0)

    x, residual, weight = torch.randn(3, 40), torch.randn(3, 40), torch.randn(40)
    cache, expected = torch.zeros(512, 40), norm(x, residual, weight)
    (compiled := torch.compile(step, fullgraph=True))(x, residual, weight, cache)
    assert_same((x, residual, cache[5:8]), (*expected, 2 * expected[0]))
    assert max(allocations(lambda: compiled(x, residual, weight, cache)), default=0) <= x.nbytes


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_op_with_no_result_is_never_dropped(serving, backend):
    def twice(x):
        serving.log_sum(x)
        serving.log_sum(x)

    assert serving.log_sum(torch.ones(2)) is None
    (sums := sys.modules["serving._python.caches"].sums).clear()
    torch.compile(twice, backend=backend, fullgraph=True)(torch.ones(3))
    assert sums == [3, 3]


@pytest.mark.filterwarnings("ignore:.*(has no sharding rule|runs on the whole axis)")
@pytest.mark.parametrize("name", ["write_rows", "python_rows"])
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()])
def test_a_written_dtensor_keeps_its_placements(serving, name, placement):
    whole, rows = torch.randn(8, 4), torch.randn(3, 4)

    def on_rank(mesh):
        cache = spread(whole, mesh, [placement])
        given = spread(rows, mesh, [Shard(1)]), spread(SLOTS, mesh, [Replicate()])
        version, address = cache._version, cache.to_local().data_ptr()
        getattr(serving, name)(cache, *given)
        assert (cache.placements, cache.to_local().data_ptr()) == ((placement,), address)
        assert cache._version > version
        return cache.full_tensor()

    for found in on_threads((2,), on_rank):
        assert_same(found, whole.index_copy(0, SLOTS, rows))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_formula_writes_and_returns_on_shards(serving, dim):
    x, plain = torch.randn(4, 40), torch.empty(4, 40, dtype=torch.int8)
    expected = serving.quantize(plain, x)

    def on_rank(mesh):
        out, given = (spread(each, mesh, [Shard(dim)]) for each in (torch.zeros_like(plain), x))
        with CommDebugMode() as sent:
            scale = serving.quantize(out, given)
        assert (out.placements, sent.get_total_counts()) == ((Shard(dim),), dim)
        return out.full_tensor(), scale.full_tensor()

    for found in on_threads((2,), on_rank):
        assert_same(found, (plain, expected))
