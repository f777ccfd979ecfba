"""The bundled layers on rows of every length and layout. `make test-asan` runs these too."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import layers
from support.nested import assert_rounds_from_float64
from support.on_host import emulated_library
from support.tensors import FLOATS, assert_same, gradients, leaf, random

pytestmark = pytest.mark.usefixtures("on_device")

DTYPES = st.sampled_from(FLOATS)
LENGTHS = st.sampled_from([0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 48, 64, 100, 4100])
OUTER = st.lists(st.sampled_from([1, 2, 3, 0, 5]), max_size=2)
examples = settings(max_examples=80)


def pytest_generate_tests(metafunc):
    on_cpu = metafunc.config.getoption("--device") == "cpu"
    metafunc.parametrize(
        "kernels",
        ["native", *[pytest.param("cuda_on_host", marks=pytest.mark.long)] * on_cpu],
        indirect=True,
    )


@pytest.fixture(scope="module")
def kernels(request, ops):
    return ops if request.param == "native" else emulated_library()


@st.composite
def tensors(draw, shape, dtype):
    """Contiguous, at an odd offset, transposed or with gaps. Each ends where its storage does."""
    torch.manual_seed(draw(st.integers(0, 100)))
    layout = draw(st.sampled_from(["contiguous", "offset", "transposed", "gaps"]))
    if layout == "transposed":
        order = draw(st.permutations(range(len(shape))))
        x = random([shape[dim] for dim in order], dtype).permute(
            [*map(order.index, range(len(shape)))]
        )
    elif layout == "gaps":
        x = random((*shape, 2), dtype)[..., 1]
    else:
        start = int(layout == "offset")
        x = random((math.prod(shape) + start,), dtype)[start:].view(shape)
    return x.requires_grad_()


def weight_dtypes(dtype):
    return st.sampled_from([dtype, torch.promote_types(dtype, torch.float32)])


@examples
@given(data=st.data(), outer=OUTER, size=LENGTHS, dtype=DTYPES)
def test_rms_norm(kernels, data, outer, size, dtype):
    inputs = [
        data.draw(tensors((*outer, size), dtype)),
        data.draw(tensors((size,), data.draw(weight_dtypes(dtype)))),
    ]
    assert_rounds_from_float64(kernels.rms_norm, layers.rms_norm, inputs, dtype)


@examples
@given(data=st.data(), outer=OUTER, size=LENGTHS, dtype=DTYPES)
def test_layer_norm(kernels, data, outer, size, dtype):
    weights = [
        data.draw(st.none() | tensors((size,), data.draw(weight_dtypes(dtype)))) for _ in range(2)
    ]
    inputs = [data.draw(tensors((*outer, size), dtype)), *weights, 1e-2, len(outer)]
    assert_rounds_from_float64(kernels.layer_norm, layers.layer_norm, inputs, dtype)


@examples
@given(data=st.data(), outer=OUTER, size=LENGTHS, dtype=DTYPES)
def test_softmax(kernels, data, outer, size, dtype):
    shape = data.draw(st.permutations([*outer, size]))
    inputs = [data.draw(tensors(shape, dtype)), data.draw(st.integers(-len(shape), len(outer)))]
    assert_rounds_from_float64(kernels.softmax, torch.softmax, inputs, dtype)


@examples
@given(data=st.data(), outer=OUTER, size=LENGTHS, dtype=DTYPES, halves=st.booleans())
def test_swiglu(kernels, data, outer, size, dtype, halves):
    shapes = [(*outer, 2 * size)] if halves else [(*outer, size)] * 2
    inputs = [data.draw(tensors(shape, dtype)) for shape in shapes]
    assert_rounds_from_float64(kernels.swiglu, layers.swiglu, inputs, dtype)


@settings(max_examples=150)
@given(
    data=st.data(),
    half=st.sampled_from([1, 3, 8, 16, 20, 32, 64]),
    dtype=DTYPES,
    pairs=st.booleans(),
    time_major=st.booleans(),
)
def test_rotary(kernels, data, half, dtype, pairs, time_major):
    draw = data.draw
    batch, seq = (draw(st.sampled_from([1, 2, 3, 0])) for _ in range(2))
    token = (seq, batch) if time_major else (batch, seq)
    q, k, v = (tensors((*token, heads, 2 * half), dtype) for heads in (3, 1, 2))
    rotated = [draw(q), draw(st.none() | k), draw(st.none() | v)]
    ids, table, positions = None, [None, None], seq
    if draw(st.booleans()):
        positions, rows = 9, draw(st.sampled_from([1, batch]))
        ids = torch.randint(
            9, (seq, rows), dtype=draw(st.sampled_from([torch.int32, torch.int64]))
        ).T
    if draw(st.booleans()):
        shape = draw(st.sampled_from([(positions, 2 * half), (1, positions, 1, 2 * half)]))
        table = [draw(tensors(shape, draw(weight_dtypes(dtype)))).detach() for _ in range(2)]
    inputs = [*rotated, *table, ids, pairs, time_major, 500.0]
    assert_rounds_from_float64(
        kernels.fused_rotary_position_embedding, layers.rotary, inputs, dtype
    )


def test_many_rows_on_several_threads(kernels):
    x, scale, bias = leaf(2100, 70), leaf(70), leaf(70)
    assert_same(gradients(kernels.rms_norm, x, scale), gradients(layers.rms_norm, x, scale))
    assert_same(
        gradients(kernels.layer_norm, x, scale, bias), gradients(layers.layer_norm, x, scale, bias)
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softmax_of_special_values(kernels, dtype):
    inf, nan = math.inf, math.nan
    rows = [[0, -inf, 1], [-inf] * 3, [inf, 0, 1], [nan, 0, 1], [0, 1, nan], [6e4, -6e4, 6e4]]
    x = torch.tensor(rows, dtype=dtype)
    assert_same(kernels.softmax(x), x.softmax(-1))
    assert_same(kernels.softmax(x.T, 0), x.T.softmax(0))


def test_small_shares_keep_their_digits(kernels):
    x = -torch.linspace(0, 120, 100001)
    pairs = torch.stack([torch.zeros_like(x), x], -1)
    expected = pairs.double().softmax(-1)
    assert_same(kernels.softmax(pairs.T, 0).T.double(), expected, rtol=4e-7, atol=2e-45)


def test_half_rows_are_summed_in_float32(kernels):
    x = torch.full((2, 8192), 300.0, dtype=torch.float16)  # each square alone overflows float16
    assert_same(kernels.rms_norm(x, torch.ones_like(x[0])), torch.ones_like(x))
    assert_same(kernels.softmax(x.bfloat16()), torch.full_like(x, 1 / 8192).bfloat16())


def test_layer_norm_far_from_zero(kernels):
    x = torch.randn(3, 512) + 1000
    assert_same(kernels.layer_norm(x).double(), layers.layer_norm(x.double()), rtol=0, atol=1e-3)


def test_angles_at_far_positions(kernels):
    inputs = [torch.randn(1, 2, 1, 64), None, None, None, None, torch.tensor([[131071, 10**6]])]
    assert_same(kernels.fused_rotary_position_embedding(*inputs)[0], layers.rotary(*inputs)[0])
