"""Whichever nesting a call picks, it gives the same values, and a row the same bits."""

from itertools import permutations, product

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from opwright.runtime.building import native
from opwright.runtime.planning.nestings import NestingPicker
from support.first_tries import PLAIN

pytestmark = [pytest.mark.xdist_group("tries"), pytest.mark.slow]


def laid_out(x, order):
    """Return `x` with its dims in this order in memory, the slowest first."""
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def layouts(x):
    if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
        return [x]
    every_second = x.repeat_interleave(2, -1)[..., ::2]
    padded = torch.cat([x, x], -1)[..., : x.shape[-1]]
    orders = permutations(range(x.dim()))
    return [*(laid_out(x, [*order]) for order in orders), every_second, padded]


def both_passes(function, arguments, grad, dtype):
    def is_float(x):
        return isinstance(x, torch.Tensor) and x.is_floating_point()

    given = [x.to(dtype).detach().requires_grad_() if is_float(x) else x for x in arguments]
    result = function(*given)
    return result, *torch.autograd.grad(result, [*filter(is_float, given)], grad.to(dtype))


def cases():
    generator = torch.Generator().manual_seed(0)

    def make(*sizes):
        return torch.randn(sizes, generator=generator)

    def integers(low, high, *sizes):
        return torch.randint(low, high, sizes, generator=generator)

    for rows, n in [(1, 5), (700, 3), (700, 4), (701, 8), (67, 6), (1100, 37), (9, 1030)]:
        yield "layer_norm", [make(rows, n), make(n)]
    for shape in [(2, 3, 5, 7), (2, 40, 30, 11), (3, 300, 1, 70), (1, 37, 3, 1)]:
        yield "channel_softmax", [make(*shape)]
    for shape, groups in [
        ((2, 12, 5, 7), 4),
        ((1, 70, 9, 30), 35),
        ((3, 64, 1, 3), 1),
        ((1, 3, 110, 101), 1),
    ]:
        yield "group_norm", [make(*shape) + 3, make(shape[1]), groups]
    for m, k, n in [(33, 100, 1), (5, 3, 200), (70, 300, 600), (130, 1100, 67), (4, 0, 9)]:
        yield "matmul", [make(m, k), make(k, n)]
    for a, b, c in [(5, 4, 700), (1, 70, 3), (40, 3, 30), (0, 2, 9), (3, 900, 70), (2, 70, 8)]:
        yield "pool", [make(a, b, c), make(b, c)]
    for m, n, t in [(300, 8, 8), (3, 1000, 77), (90, 30, 3)]:
        yield "shuffle", [make(m, n), integers(0, n, t)]
    for v, h, d, t in [(20, 3, 8, 30), (9, 40, 11, 4)]:
        yield "lookup", [make(v, h, d), integers(0, v, t)]
    for m, d, t, k in [(50, 70, 30, 2), (3, 2100, 200, 9), (400, 1, 20, 8), (5, 9, 0, 2)]:
        yield "combine", [make(m, d), integers(0, m, t, k), make(t, k)]
    for c, t, w in [(40, 75, 4), (3, 1500, 11), (70, 3, 5), (2, 16, 1)]:
        yield "convolve", [make(c, t), make(c, w)]
    for q, s, width in [(50, 70, 9), (70, 70, 2**63 - 1), (30, 3, 40), (300, 300, 270)]:
        yield "window_softmax", [make(q, s), width]
    for s, d, e in [(300, 16, 24), (3, 70, 2), (40, 2, 70)]:
        yield "attend", [make(5, d), make(5, s, d), make(5, s, e), integers(1, s + 3, 5)]
    for shape in [(3, 70, 33), (40, 2, 130)]:
        yield "planes", [make(*shape), make(shape[0])]
        yield "by_width", [make(*shape)]
    for shape in [(3, 70, 33), (5, 0, 9), (5, 9, 0)]:
        yield "shifted", [make(*shape), make(shape[0])]
    for b, s in [(40, 100), (100, 5), (1001, 4)]:
        yield "live_sum", [make(b, s), integers(-3, s + 3, b)]


CASES = [*cases()]


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=[name for name, _ in CASES])
def test_values_and_gradients_in_every_layout(tries, name, arguments):
    grad = torch.randn(PLAIN[name](*arguments).shape, generator=torch.Generator().manual_seed(1))
    expected = both_passes(PLAIN[name], arguments, grad, torch.float64)
    choices = [*map(layouts, arguments), layouts(grad)]
    for step, turn in ((step, turn) for step in (0, 1) for turn in range(max(map(len, choices)))):
        *given, own = (each[(turn + step * at) % len(each)] for at, each in enumerate(choices))
        found = both_passes(getattr(tries, name), given, own, torch.float32)
        for ours, exact in zip(found, expected, strict=True):
            scale = 1 + (exact.abs().max().item() if exact.numel() else 0)
            torch.testing.assert_close(ours.double(), exact, rtol=0, atol=2e-5 * scale)


@pytest.mark.parametrize(
    ("name", "shapes", "order", "lane", "short"),
    [
        ("layer_norm", [(63, 100), (100,)], [0, 1], "n", ""),
        ("layer_norm", [(63, 3), (3,)], [0, 1], "...", "n"),
        ("channel_softmax", [(3, 63, 9, 9)], [0, 1, 2, 3], "w", ""),
        ("channel_softmax", [(3, 63, 9, 9)], [0, 2, 3, 1], "c", ""),
        ("group_norm", [(3, 63, 9, 9), (63,)], [0, 2, 3, 1], "c", ""),
        ("layer_norm", [(63, 8), (8,)], [0, 1], "...", "n"),
        ("matmul", [(63, 100), (100, 1)], [0, 1], "k", ""),
        ("matmul", [(63, 100), (100, 1)], [1, 0], "m", ""),
        ("convolve", [(63, 100), (63, 4)], [0, 1], "t", "w"),
        ("pool", [(3, 99, 8), (99, 8)], [0, 1, 2], "b", "c"),
        ("layer_norm", [(63, 9), (9,)], [0, 1], "...", ""),
        ("matmul", [(3, 2**20), (2**20, 1)], [1, 0], "m", ""),
    ],
)
def test_the_vectors_run_along_memory(tries, monkeypatch, name, shapes, order, lane, short):
    picked, pick = [], NestingPicker.pick

    def recorded(picker, *call):
        loops = pick(picker, *call)
        picked.append(picker._kernel.nestings[loops.nesting])
        return loops

    monkeypatch.setattr(NestingPicker, "pick", recorded)
    first, *others = map(torch.ones, shapes)
    getattr(tries, name)(laid_out(first, order), *others)
    assert [(each.lanes[-1], each.short) for each in picked] == [(lane, short)]


def test_axes_that_nothing_tells_apart_are_walked_as_they_lie(tries, monkeypatch):
    swaps, pick = [], NestingPicker.pick
    monkeypatch.setattr(NestingPicker, "pick", lambda *a: swaps.append(own := pick(*a)) or own)
    x = laid_out(torch.randn(5, 600, 70), [0, 2, 1])
    torch.testing.assert_close(tries.planes(x, x[:, 0, 0]), PLAIN["planes"](x, x[:, 0, 0]))
    torch.testing.assert_close(tries.by_width(x), PLAIN["by_width"](x))
    assert [each.swaps for each in swaps] == [{"h": "w", "w": "h"}, {}]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_a_transposing_copy_of_any_size(tries, dtype):
    for rows, columns in product([2, 3, 4, 5, 8, 17, 32, 70, 300], repeat=2):
        x = torch.randint(100, (600, rows, columns)).to(dtype)[: 1 + 3000 // (rows * columns)]
        turned = laid_out(x, [0, 2, 1])
        assert torch.equal(tries.as_floats(turned, x), 129 * x.float()), (rows, columns)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_a_transposing_copy_with_one_narrow_side(tries, dtype):
    for shape, order in product(permutations([3, 37, 50]), permutations(range(3))):
        x = torch.randint(100, shape).to(dtype)
        turned = laid_out(x, order)
        for given in ((turned, x), (x, turned), (turned, turned)):
            assert torch.equal(tries.as_floats(*given), 129 * x.float()), (shape, order)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
@pytest.mark.parametrize("n", [3, 4, 6, 8, 9, 50, 1500])
def test_a_rows_bits_depend_on_no_other_row_and_no_thread(tries, order, n):
    x, grad = (laid_out(torch.randn(2500, n), order) for _ in range(2))
    weight, column, threads = torch.randn(n), torch.randn(n, 1), torch.get_num_threads()

    def results(rows):
        normed = both_passes(tries.layer_norm, [x[rows], weight], grad[rows], x.dtype)
        return *normed[:2], tries.matmul(x[rows], column)

    whole = results(slice(None))
    try:
        for count, rows in enumerate([slice(None), slice(1), slice(7, 10), slice(900, None)], 1):
            torch.set_num_threads(count)
            assert all(torch.equal(a, b[rows]) for a, b in zip(results(rows), whole, strict=True))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("shape", [(2, 5, 3, 4), (1, 5, 3, 4), (2, 5, 1, 4)])
def test_a_result_follows_a_channels_last_input_and_no_other(tries, shape):
    x = torch.randn(shape)
    for given in layouts(x):
        is_followed = given.is_contiguous(memory_format=torch.channels_last)
        result = tries.channel_softmax(given)
        form = torch.channels_last if is_followed else torch.contiguous_format
        assert result.is_contiguous(memory_format=form)
        with FakeTensorMode() as mode:
            assert tries.channel_softmax(mode.from_tensor(given)).stride() == result.stride()


def test_a_gradient_lies_as_its_tensor_does(tries):
    x = torch.randn(40, 30).T.requires_grad_()
    (gradient,) = torch.autograd.grad(tries.layer_norm(x, torch.ones(40)), x, torch.randn(30, 40))
    assert gradient.stride() == x.stride()


def test_a_nesting_is_compiled_at_its_first_use(tries, monkeypatch):
    native.load_second_part()
    loaded, load = [], native._load
    monkeypatch.setattr(native, "_load", lambda r, *more: loaded.append(r.title) or load(r, *more))
    for _ in range(2):
        tries.row_sum(torch.ones(30, 40).T)
    assert loaded == ["tries::row_sum in loop order 1 for cpu"]
