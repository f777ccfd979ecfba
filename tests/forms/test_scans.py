"""Running reductions and linear scans, compiled, against plain torch."""

import math
from functools import cache

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import opwright
from support import scans as plain
from support.nested import assert_rounds_from_float64, results_and_gradients, tensors_in
from support.on_host import load_emulated
from support.random_sharding import preferring_stages
from support.routes import by_inductor, by_onnx, by_package
from support.scans import CASES, FOLDER, tied
from support.tensors import assert_same, saved_tensors
from support.traffic import run

pytestmark = [pytest.mark.xdist_group("scans"), pytest.mark.usefixtures("on_device")]
slow, long = pytest.mark.slow, pytest.mark.long
R, S0, S1 = Replicate(), Shard(0), Shard(1)


@cache
def _library(*, is_emulated):
    if is_emulated:
        return load_emulated(FOLDER, "emulated_scans")
    return opwright.load(FOLDER, package="scans")


@pytest.fixture
def ops():
    return _library(is_emulated=False)


@pytest.fixture(params=["cpu", pytest.param("emulator", marks=long)])
def kernels(request):
    return _library(is_emulated=request.param == "emulator")


@pytest.mark.parametrize(
    "name", [n if n in ("along_rows", "returns") else pytest.param(n, marks=slow) for n in CASES]
)
def test_values_and_gradients(kernels, name):
    """The lengths give a GPU every kind of team, and the CPU every kind of tail."""
    reference, arguments = CASES[name]
    for length in (1, 2, 7, 16, 37, 130, 515, *((2500, 2501) if name == "along_rows" else ())):
        given = arguments(length)
        assert_rounds_from_float64(getattr(kernels, name), reference, given, given[0].dtype)


def test_empty_axes(kernels):
    for shape in ((0, 5), (5, 0)):
        found = results_and_gradients(kernels.along_rows, [tied(*shape)])
        assert [each.shape for each in found] == [shape] * 6


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gradient_of_a_product_at_zeros(kernels, reverse):
    x = tied(4, 21).detach()
    x[0, 9] = x[1, 3] = x[1, 17] = x[2, 0] = x[3, 20] = 0
    pair = kernels.along_rows, CASES["along_rows"][0]
    given = [x.requires_grad_(), reverse]
    assert_same(*(results_and_gradients(lambda *own, f=f: f(*own)[1], given) for f in pair))


def test_the_latest_of_equal_extremes_gets_the_gradient(kernels):
    x = torch.tensor([2.0, 1, 2, 1, 2], requires_grad=True)
    found = [torch.autograd.grad(kernels.along_rows(x)[at].sum(), x)[0].tolist() for at in (2, 3)]
    assert found == [[2, 0, 2, 0, 1], [1, 2, 0, 2, 0]]


def test_infinities_nan_and_huge_values(kernels):
    x = tied(6, 29).detach()
    x[0, :10], x[1, 11], x[2, 13], x[3, 12] = -math.inf, math.inf, math.nan, -math.inf
    x[4, 8:12], x[5, 3], x[5, 20] = torch.tensor([1e-30, 1e30, 1e30, 1e-30]), 3000, -3000
    for reverse in (False, True):
        assert_same(list(kernels.along_rows(x, reverse)), plain.running(x, reverse=reverse))


@slow
def test_large_factors_leave_a_state_of_zero_alone(kernels):
    a, b = torch.full([1, 600], 1e30), torch.zeros(1, 600)
    b[0, -1] = 1
    assert_same(kernels.recurrence(a, b, torch.zeros(1)), b)


@slow
def test_a_million_steps(kernels):
    steps = torch.arange(1, 10**6 + 1, dtype=torch.float64)
    x = torch.stack([torch.full_like(steps, 0.1), 1 + torch.randn_like(steps) / 1e4]).float()
    found, expected = kernels.along_rows(x), plain.running(x.double())
    assert_same([each.double() for each in found], expected, rtol=1e-6, atol=1e-7)

    gamma = 1 - 2.0**-20
    expected, ones = (1 - gamma**steps) / (1 - gamma), torch.ones(10**6)
    found = kernels.recurrence(ones * gamma, ones, torch.zeros([]))
    assert_same(found.double(), expected, rtol=1e-6, atol=0)
    found = kernels.returns(ones[:, None], gamma)
    assert_same(found[:, 0].flip(0).double(), expected, rtol=1e-6, atol=0)


@slow
@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bfloat16])
def test_other_dtypes(kernels, dtype):
    x = torch.randint(-50, 4, (3, 700)).to(dtype)
    x[0, :2] = 2**55 + 1 if dtype == torch.int64 else 101
    if dtype.is_floating_point:
        x = tied(3, 700, dtype=dtype).detach()
    wide = x.double() if dtype.is_floating_point else x
    sums = [wide.cumsum(1), wide.cumprod(1)]
    sums = [each.to(dtype) if dtype.is_floating_point else each for each in sums]
    expected = *sums, x.cummax(1)[0], (x > 2).cumsum(1), (x > 2).cummax(1)[0]
    assert_same(kernels.exact(x), expected)


@slow
def test_strides_broadcasts_and_writing_in_place(kernels):
    a, b, start = torch.rand(37, 3).T, torch.randn(2, 3, 74)[..., ::2], torch.randn(2, 1)
    expected = plain.recurrence(a, b, start)
    assert_same(kernels.recurrence(a, b, start), expected)
    kernels.recurrence_(a, b, start)
    assert_same(b, expected)


@slow
def test_top_p_sampling(kernels):
    logits = torch.randn(4, 333, dtype=torch.float64) * 3
    p, token = logits.softmax(-1).sort(descending=True)
    is_dropped = torch.zeros_like(logits, dtype=torch.bool).scatter(1, token, p.cumsum(1) - p > 0.9)
    assert_same(kernels.top_p(logits, 0.9), logits.masked_fill(is_dropped, -math.inf))


@slow
def test_bits_do_not_depend_on_the_threads(ops):
    calls = [
        (ops.along_rows, [tied(40, 3001)]),
        (ops.returns, [torch.randn(9, 70_001, requires_grad=True), 0.9]),
        (ops.selective_scan, plain.selective_arguments(200, 70, 16, batch=5)),
        (ops.selective_scan, plain.selective_arguments(900, 70, 16, batch=1)),
    ]
    found, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append([results_and_gradients(*each) for each in calls])
    finally:
        torch.set_num_threads(before)
    assert_same(*found, rtol=0, atol=0)


@slow
def test_no_states_are_saved_for_the_backward(ops):
    given = plain.selective_arguments(40)
    assert sum(map(torch.numel, saved_tensors(lambda: ops.selective_scan(*given)))) == sum(
        map(torch.numel, given)
    )


@long
@pytest.mark.parametrize("name", ["along_columns", "recurrence"])
def test_second_order_forward_mode_and_vmap(ops, name):
    op, (x, *others) = getattr(ops, name), [each.double() for each in CASES[name][1](5)]
    x = (x + torch.rand_like(x) / 8).detach()
    x[1, 2] = 0
    given = [each.detach().requires_grad_() for each in (x, *others)]
    assert torch.autograd.gradcheck(op, given, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(op, given, fast_mode=True)
    found = torch.vmap(lambda x: op(x, *others))(torch.stack([x, x / 2]))
    assert_same([each[1] for each in tensors_in(found)], tensors_in(op(x / 2, *others)))


@long
@pytest.mark.parametrize("length", [2, 100])
def test_ranks_exchange_one_carry_each(ops, length):
    """At the length 2, the last rank has no steps."""
    given = plain.recurrence_arguments(length, torch.float64)
    with preferring_stages():
        places, forward, backward = run(ops.recurrence, given, [S1, S1, R], ranks=3)
    assert (places, forward) == ([S1], [("all_gather_into_tensor", 2 * 3)])
    assert sum(count for _, count in backward) <= 4 * 3


@long
def test_every_running_form_on_shards(ops):
    x = tied(200, 2, dtype=torch.float64).detach()
    x[90, 0] = 0
    places, forward, backward = run(ops.along_columns, [x.requires_grad_()], [S0], ranks=3)
    assert places == [S0] * 5
    assert sum(count for _, count in (*forward, *backward)) < 30 * 2
    assert run(ops.along_columns, [x], [S1]) == ([S1] * 5, [], [])


@long
@pytest.mark.parametrize("route", [by_inductor, by_onnx, by_package])
def test_exports(ops, route):
    def function(x, *others):
        return *ops.along_rows(x, True), *ops.exact(x.long()), ops.recurrence(*others)

    x = tied(3, 7).detach()
    x[0, -2:], x[1, 1] = -3, 0
    given = [x, *(each.detach() for each in plain.recurrence_arguments(11))]
    assert_same(route(function, given)(*given), list(function(*given)))


@long
@pytest.mark.parametrize("route", [by_onnx, by_package])
def test_an_exported_scan_serves_every_length(ops, route):
    exported = route(lambda x: [ops.returns(x, 0.5)], [torch.randn(7, 3)], [[0]])
    for x in (torch.randn(2, 3), torch.randn(1000, 3)):
        assert_same(exported(x), [ops.returns(x, 0.5)])
