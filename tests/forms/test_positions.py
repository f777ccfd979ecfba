"""Reductions by position, `put` and `topk`, compiled, against plain torch."""

import math

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

import opwright
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from support.nested import results_and_gradients, tensors_in
from support.on_host import load_emulated
from support.positions import CASES, FOLDER, best, tied
from support.products import leaf
from support.routes import by_inductor, by_onnx, by_package
from support.tensors import allocations, assert_same
from support.traffic import run

pytestmark = pytest.mark.xdist_group("positions")
R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


def _built(library, *, has_gradients):
    sources = kernel_sources(library.__name__, "cpu")
    names = {*library.__all__, *(f"{name}_grad" for name in CASES if has_gradients)}
    compile_kernels([each for each in sources if each.op in names])
    return library


@pytest.fixture(scope="module")
def ops():
    return _built(opwright.load(FOLDER, package="positions"), has_gradients=True)


@pytest.fixture(scope="module")
def emulated():
    return _built(load_emulated(FOLDER, "emulated_positions"), has_gradients=True)


@pytest.fixture(params=["ops", pytest.param("emulated", marks=pytest.mark.slow)])
def kernels(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(kernels, name):
    reference, arguments = CASES[name]
    given = arguments()
    assert_same(*(results_and_gradients(f, given) for f in (getattr(kernels, name), reference)))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_a_position_with_no_term_gets_the_limit_of_the_dtype(kernels, dtype):
    x, limits = torch.tensor([200, 100, 7], dtype=dtype), torch.iinfo(dtype)
    total, high, low = kernels.integer_segments(x, torch.tensor([2, 2, 0]), 3)
    assert_same(total, torch.tensor([7, 0, 300]))
    assert_same(high, torch.tensor([7, limits.min, 200], dtype=dtype))
    assert_same(low, torch.tensor([7, limits.max, 100], dtype=dtype))


def test_a_nan_reaches_only_its_own_position(kernels):
    x = torch.tensor([[1.0], [math.nan], [2], [math.nan], [4]], dtype=torch.float64)
    for found in kernels.segments(x, torch.tensor([0, 0, 0, -1, 1]), 2):
        assert_same(found[:, 0], torch.tensor([math.nan, 4], dtype=torch.float64))


def test_a_position_with_no_term_is_right_where_it_is_taken(kernels):
    x = torch.zeros(1, 17, dtype=torch.float64)
    high, seen = kernels.neighbours(x, torch.tensor([1]), torch.tensor([2, 1, 0]), 3)
    assert_same(high, torch.cat([x - math.inf, x, x - math.inf]))
    assert_same(seen, torch.cat([x, x + 1, x]))


def test_a_segment_softmax_keeps_its_digits_far_from_zero(ops):
    x, i = torch.tensor([0, 1, 5, 2], dtype=torch.float64), torch.tensor([1, 1, 0, 1])
    assert_same(ops.segment_softmax(x + 2.0**45, i, 3), ops.segment_softmax(x, i, 3))


def test_no_terms_and_no_positions(kernels):
    for terms, size in ((0, 3), (2, 0)):
        given = leaf(terms, 2).detach(), torch.full([terms], -1), size
        expected = [torch.full([size, 2], x).double() for x in (0, math.nan, -math.inf, math.inf)]
        assert_same(list(kernels.segments(*given)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize(
    ("length", "k"),
    [(1, 1), (9, 0), (9, 9), (130, 8), (130, 70), (700, 200), (2500, 2500), (9000, 50)],
)
def test_topk_at_every_length(kernels, dtype, length, k):
    spread = torch.randn(3, length, dtype=torch.float64) * torch.tensor([[1e6], [2], [0]])
    x = spread.round().to(dtype)
    if dtype.is_floating_point and length > 8:
        x[1, [7, 2, 5, 3]] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf], dtype=dtype)
    assert_same(kernels.best(x, k), best(x, k), rtol=0, atol=0)


def test_topk_refuses_more_than_there_is(ops):
    with pytest.raises((ValueError, RuntimeError), match="cannot select more along `k`"):
        ops.best(torch.ones(2, 3), 4)


@pytest.mark.parametrize("rows", [(0,), (5,), (2, 3), (40, 9)])
def test_the_last_row_for_a_slot_wins(kernels, rows):
    memory, key = torch.randn(50, 2, 4, 100), torch.randn(*rows, 4, 100)
    slot, expected = torch.randint(-1, 50, rows), memory.clone()
    for at, row in zip(slot.flatten(), key.flatten(0, -3), strict=True):
        expected[at, 1] = row / 2 if at >= 0 else expected[at, 1]
    kernels.write_rows(memory[:, 1], key, slot, 2)
    assert torch.equal(memory, expected)


def test_a_write_along_a_stacked_axis(kernels):
    cache, key, slot = torch.zeros(2, 5, 22), torch.randn(2, 22), torch.tensor([4, 1])
    expected = cache.index_put((torch.arange(2), slot), torch.cat([-key[:, 11:], key[:, :11]], 1))
    kernels.write_rotated(cache, key, slot)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_write_touches_only_its_rows(ops, is_compiled):
    """Storing a number again would quieten a signalling NaN, or at least need a copy."""
    write = torch.compile(ops.write_rows, fullgraph=True) if is_compiled else ops.write_rows
    cache, key, slot = torch.zeros(4096, 4, 8), torch.ones(2, 4, 8), torch.tensor([7, 99])
    assert sum(allocations(lambda: write(cache, key, slot, 1.0))) < key.nbytes
    assert cache.sum() == key.numel()


def test_a_bad_index_raises_before_anything_is_written(ops):
    cache = torch.zeros(5, 1, 2)
    with pytest.raises(IndexError, match="`slot` is 5, which is out of range for axis `s`"):
        ops.write_rows(cache, torch.ones(3, 1, 2), torch.tensor([0, -7, 5]), 1)
    assert not cache.any()
    with pytest.raises(IndexError, match="`i` is -1, which is out of range for axis `n`"):
        ops.segment_softmax(leaf(2), torch.tensor([0, -1]), 3)


def test_in_place_gives_the_same(kernels):
    x, *others = (each.detach() for each in CASES["with_values"][1]())
    expected = kernels.with_values(x, *others)
    assert torch.equal(kernels.with_values_(x, *others), expected)


def test_bits_do_not_depend_on_the_threads(ops):
    x, i, before = leaf(20_000, 16).detach(), torch.randint(50, [20_000]), torch.get_num_threads()
    found = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            ops.write_rows(cache := torch.zeros(50, 2, 8), x.view(-1, 2, 8).float(), i, 1)
            found.append([cache, *ops.segments(x, i, 50), *ops.best(x.T, 9)])
    finally:
        torch.set_num_threads(before)
    assert_same(*found, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segment_softmax", "with_values", "router"])
def test_second_order_forward_mode_and_vmap(ops, name):
    reference, arguments = CASES[name]
    (x, *others), tangent = arguments(), arguments()[0]

    def derivatives(function):
        def of_x(x):
            return tensors_in(function(x, *others))[0]

        slope = torch.func.grad(lambda x: of_x(x).sin().sum())
        batch = torch.stack([x, tangent])
        rows = (
            torch.vmap(of_x)(batch)
            if function is not reference
            else torch.stack([*map(of_x, batch)])
        )
        return torch.func.jvp(of_x, (x,), (tangent,)), torch.func.vjp(slope, x)[1](tangent), rows

    assert_same(derivatives(getattr(ops, name)), derivatives(reference))


@pytest.mark.slow
def test_sharded_terms_give_a_partial_sum(ops):
    given = [leaf(3, 19), torch.randint(-1, 19, (3, 13))]
    penalties = lambda *own: ops.penalties(*own, 0.5, 0.25)  # noqa: E731
    assert run(penalties, given, [S1, R]) == ([S1], [], [])
    given = [torch.randint(200, [41], dtype=torch.int32), torch.randint(5, [41])]
    places, sent, _ = run(lambda *own: ops.integer_segments(*own, 5), given, [S0, S0], ranks=3)
    assert (places, sent) == ([P, R, R], [("all_reduce", 10)])


@pytest.mark.slow
def test_a_sharded_target_takes_its_own_positions(ops):
    given = [leaf(3, 90), *CASES["with_values"][1]()[1:]]
    given[2] = given[2] * 11
    assert run(ops.with_values, given, [S1, R, R, R])[:2] == ([S1], [])


@pytest.mark.slow
@pytest.mark.parametrize("length", [301, 80])
def test_topk_merges_the_candidates_of_the_ranks(ops, length):
    x = tied(2, length).detach().masked_fill(torch.rand(2, length) < 0.95, -math.inf)
    x[0, -1] = math.nan
    places, sent, _ = run(lambda x: ops.best(x, 7), [x.requires_grad_()], [S1], ranks=3)
    assert places[1] == R
    assert sent == [("all_gather_into_tensor", 2 * 2 * 7)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "route", [by_inductor, by_onnx, pytest.param(by_package, marks=pytest.mark.long)]
)
def test_exports_with_dynamic_sizes(ops, route):
    def function(x, y, i):
        written = x[:, None].float().clone()
        ops.write_rows(written, y[:, None].float(), i - 1, 2.0)
        segments = ops.segments(y, i - 1, 4)
        return *segments, ops.squares_after(x, y, i), *ops.best_rows(y, 3), written

    def arguments(rows):
        y = tied(rows, 5).detach()
        y[1, 3], y[2, 3] = math.inf, math.nan
        return leaf(6, 5).detach(), y, torch.randint(4, [rows])

    exported = route(function, arguments(7), [[], [0], [0]])
    for given in map(arguments, (7, 10)):
        assert_same(exported(*given), tensors_in(function(*given)))
