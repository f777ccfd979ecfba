"""Compiled and exported formulas give what their kernels give, on hard values and at any size."""

import math

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from support.hard_values import assert_within_ulps, hard_pairs, hard_values
from support.nested import decomposed
from support.routes import by_inductor, by_onnx, by_package

pytestmark = [pytest.mark.xdist_group("onnx"), pytest.mark.slow]

EXPORTS = [by_onnx, pytest.param(by_package, marks=pytest.mark.long)]
ROUTES = [*EXPORTS, pytest.param(by_inductor, marks=pytest.mark.long)]
DOUBLE = pytest.param(torch.float64, marks=pytest.mark.long)


def assert_as_the_kernel(route, function, inputs, ulps=16):
    assert_within_ulps(route(function, inputs)(*inputs), function(*inputs), ulps)


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE], ids=str)
@pytest.mark.parametrize("route", EXPORTS)
def test_functions_of_floats(hard, route, dtype):
    assert_as_the_kernel(route, hard.of_floats, hard_pairs(dtype))


@pytest.mark.parametrize(
    ("route", "dtype"),
    [
        (by_onnx, torch.float32),
        (by_inductor, torch.float32),
        pytest.param(by_inductor, torch.float64, marks=pytest.mark.long),
        pytest.param(by_package, torch.float32, marks=pytest.mark.long),
    ],
)
def test_functions_that_overflow_or_cancel(hard, route, dtype):
    assert_as_the_kernel(route, hard.of_singles, hard_pairs(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_onnx_keeps_constants_near_zero_and_one(hard, dtype):
    tiny, factor = (1e-20, 1 + 2e-6) if dtype == torch.float32 else (1e-300, 1 + 1e-12)
    constant = torch.tensor(tiny, dtype=dtype)

    def function(x, zero):
        return [y for each in (x, zero) for y in hard.with_constants(each, constant, tiny, factor)]

    inputs = hard_values(dtype), torch.zeros((), dtype=dtype)
    assert_as_the_kernel(by_onnx, function, inputs, ulps=0)


def test_onnx_keeps_the_epsilon_of_a_norm_and_the_nan_of_a_maximum(hard, ops):
    """The bundled norm has a `reference`, and the bundled maximum is an `invoke`."""

    def function(x, y):
        return hard.rms_norm(x, x[0] + 1, 1e-8), ops.rms_norm(x, x[0] + 1, 1e-8), ops.max(y, [0])

    inputs = torch.zeros(2, 3), torch.tensor([1, math.nan, 2])
    expected = [torch.zeros(2, 3), torch.zeros(2, 3), torch.tensor(math.nan)]
    assert_within_ulps(by_onnx(function, inputs)(*inputs), expected)


@pytest.mark.parametrize(
    "dtype",
    [torch.int64, *(pytest.param(d, marks=pytest.mark.long) for d in (torch.uint8, torch.int16))],
    ids=str,
)
@pytest.mark.parametrize("route", EXPORTS)
def test_functions_of_integers(hard, route, dtype):
    assert_as_the_kernel(route, hard.of_integers, hard_pairs(dtype))


@pytest.mark.parametrize("route", ROUTES)
def test_reductions(hard, route):
    x, i = (hard_values(dtype) for dtype in (torch.float32, torch.int64))
    x, generator = x[(x.abs() < 1e38) | ~x.isfinite()], torch.Generator().manual_seed(0)
    inputs = [v[torch.randint(len(v), (400, 3), generator=generator)] for v in (x, i)]
    inputs[0] = torch.where(inputs[0].isfinite(), inputs[0].abs(), inputs[0])  # no sum cancels
    assert_as_the_kernel(route, hard.reductions, inputs)


@pytest.mark.parametrize("route", ROUTES)
def test_a_long_mean(hard, route):
    x = torch.full((1, 10**6), 0.1)
    inputs = x, x.long()
    assert_within_ulps(route(hard.reductions, inputs)(*inputs)[4:5], [torch.tensor([0.1])])


@pytest.mark.parametrize("route", ROUTES)
def test_dynamic_sizes_are_not_frozen(hard, route):
    def function(x):
        return hard.of_sizes(x, x.shape[0] * 2)

    run = route(function, [torch.ones(3, 4)], dynamic=[[0, 1]])
    for x in (torch.ones(3, 4), torch.ones(5, 16), torch.ones(2, 7)):
        assert_within_ulps(run(x), function(x))


def assert_fails_where_the_kernel_does(run, function, right, wrong):
    for inputs in right:
        assert_within_ulps(run(*inputs), function(*inputs))
    for inputs in wrong:
        with pytest.raises((RuntimeError, OverflowError)):
            function(*inputs)
        assert_run_fails(run, *inputs)


def assert_run_fails(run, *inputs):
    with pytest.raises(
        (InvalidArgument, RuntimeError),
        match=r"out of data bounds|depends on a dynamic size|do not fit its",
    ):
        run(*inputs)


@pytest.mark.parametrize("route", EXPORTS)
def test_an_integer_from_a_dynamic_size_must_fit(hard, route):
    def function(x, y, z):
        return (
            hard.at_least(x, x.shape[0]),
            hard.larger(x, y.shape[0]),
            hard.times_a_remainder(z, 9),
        )

    def inputs(first=3, second=4, third=5):
        return torch.ones(first, dtype=torch.uint8), torch.ones(second), torch.ones(third)

    run = route(function, inputs(), dynamic=[[0]] * 3)
    right, wrong = [inputs(), inputs(255, 255, 127)], [inputs(first=256), inputs(second=256)]
    assert_fails_where_the_kernel_does(run, function, right, wrong)
    assert_run_fails(run, *inputs(third=130))


@pytest.mark.parametrize("route", EXPORTS)
def test_an_export_checks_each_require(hard, route):
    def function(x, weight):
        return [hard.demanding(x, weight, x.shape[0], x.shape[0] ** 0.5)]

    def inputs(rows, n):
        return torch.ones(rows, n), torch.ones(n, 2)

    run = route(function, inputs(4, 3), dynamic=[[0, 1], [0]])
    right = [inputs(4, 3), inputs(12, 6), inputs(2, 10)]
    wrong = [inputs(4, 9), inputs(4, 6), inputs(14, 3)]
    assert_fails_where_the_kernel_does(run, function, right, wrong)


def test_onnx_checks_the_shapes_of_a_call(hard, ops):
    """ONNX's own operators would broadcast a weight of one element."""
    for op in (hard.rms_norm, ops.rms_norm):

        def function(x, weight, op=op):
            return [op(x, weight)]

        run = by_onnx(function, [torch.rand(3, 4), torch.rand(4)], dynamic=[[1], [0]])
        right = [(torch.rand(3, 7), torch.rand(7)), (torch.rand(3, 1), torch.rand(1))]
        assert_fails_where_the_kernel_does(run, function, right, [(right[0][0], torch.rand(1))])


def test_onnx_refuses_to_freeze_a_float_of_a_dynamic_size(hard):
    def function(x):
        return [hard.times(x, x.shape[0] ** -0.5)]

    assert_as_the_kernel(by_onnx, function, [torch.ones(4)])
    with pytest.raises(torch.onnx.OnnxExporterError, match="`factor` depends on a dynamic size"):
        by_onnx(function, [torch.ones(4)], dynamic=[[0]])
    with pytest.raises(RuntimeError, match="`factor` depends on a dynamic size"):
        by_package(function, [torch.ones(4)], dynamic=[[0]])


@pytest.mark.parametrize("length", [4, 5])
@pytest.mark.parametrize("route", EXPORTS)
def test_a_tail_may_have_another_length_than_in_the_example(hard, route, length):
    def function(x, scale):
        return [hard.scale_front(x, scale)]

    scale = torch.rand(4)
    run = route(function, [torch.rand(3, length), scale], dynamic=[[1], []])
    for x in (torch.rand(3, 4), torch.rand(3, 5), torch.rand(3, 9)):
        assert_within_ulps(run(x, scale), function(x, scale))


def test_onnx_overflows_an_8_bit_float_as_the_kernel_does(hard):
    def function(x):
        buffer = torch.empty_like(x, dtype=torch.float8_e5m2)
        return [each.float() for each in (*hard.to_bytes(x, buffer), buffer)]

    edges = torch.tensor([240, 247, 248, 249, 448, 464, 465, 480, 57344, 61439, 61440, 61441, 1e5])
    x = torch.cat([hard_values(torch.float32), edges, -edges])
    assert_as_the_kernel(by_onnx, function, [x], ulps=0)


@pytest.mark.parametrize("route", EXPORTS)
def test_vmap_is_exported(hard, route):
    function = torch.vmap(lambda x, weight: [hard.rms_norm(x, weight)])
    assert_as_the_kernel(route, function, [torch.rand(2, 3, 4), torch.rand(2, 4)])


def test_a_compiled_maximum_finds_its_ties(hard):
    """At this shape, Inductor's two loops over the last column round the sigmoid differently."""
    compiled, generator = torch.compile(hard.top), torch.Generator().manual_seed(0)
    for _ in range(40):
        x = torch.randn(33, 7, generator=generator).T.requires_grad_()
        found, expected = (torch.autograd.grad(f(x).sum(), x) for f in (compiled, hard.top))
        torch.testing.assert_close(found, expected)


def test_a_traced_gradient_adds_up_a_repeated_index(hard):
    def gradient(table, i):
        out = hard.look_up(table, i)
        return torch.autograd.grad(out, table, torch.full_like(out, 0.1))

    inputs = torch.zeros(2, requires_grad=True), torch.ones(10**6, dtype=torch.int64)
    assert_within_ulps(decomposed(gradient, *inputs), [torch.tensor([0, 1e5])])


def test_a_tangent_ignores_the_operand_that_lost_and_does_not_overflow_early(hard):
    x = torch.full([32], 100.0)
    _, tangent = torch.func.jvp(hard.capped, (x,), (torch.ones(32),))
    assert_within_ulps([tangent], [torch.full([32], math.cosh(89))])
