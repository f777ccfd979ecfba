"""Tensors of every dtype and layout, and ways to compare results with torch's."""

import math

import torch
from hypothesis import strategies as st

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEXES = [torch.complex64, torch.complex128]
COMMON_DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEXES]
RARE_DTYPES = [
    *(torch.uint16, torch.uint32, torch.uint64, torch.complex32),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz),
    torch.float8_e8m0fnu,
    *([torch.bcomplex32] if hasattr(torch, "bcomplex32") else []),
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, math.inf, -math.inf, math.nan]


def random(shape, dtype, *, positive=False):
    """Small values, none of them near zero."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_complex:
        parts = [random(shape, torch.float64, positive=positive) for _ in range(2)]
        return torch.complex(*parts).to(dtype)
    size = torch.rand(shape) * 2 + 0.5 if dtype.is_floating_point else torch.randint(1, 5, shape)
    signed = dtype.is_signed and not positive
    return (size * (torch.randint(0, 2, shape) * 2 - 1) if signed else size).to(dtype)


def leaf(*shape, dtype=torch.float64, positive=False):
    return random(shape, dtype, positive=positive).requires_grad_()


def assert_same(actual, expected, **options):
    """Equal in dtype and shape, and in value to torch's default tolerance for that dtype."""
    if isinstance(expected, torch.Tensor) and expected.dtype in RARE_DTYPES:
        assert actual.dtype == expected.dtype
        if expected.is_complex():
            actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
        else:
            actual, expected = actual.double(), expected.double()
    torch.testing.assert_close(actual, expected, equal_nan=True, **options)


def gradients(function, *inputs):
    """The result, and the gradient of each input that wants one, for a fixed cotangent."""
    inputs = [
        x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x
        for x in inputs
    ]
    out = function(*inputs)
    weights = torch.linspace(0.5, 2, out.numel(), device=out.device).reshape(out.shape)
    cotangent = weights * (1 + 0.5j) if out.is_complex() else weights
    wanted = [x for x in inputs if getattr(x, "requires_grad", False)]
    return out, *torch.autograd.grad(out, wanted, cotangent.to(out.dtype), materialize_grads=True)


@st.composite
def shapes(draw):
    """Rows that are empty, short, longer than a vector, and longer than a staging buffer."""
    outer = draw(st.lists(st.sampled_from([1, 2, 3, 5, 0, 2, 3]), max_size=3))
    inner = draw(st.sampled_from([[], [1], [3], [16], [37], [600]]))
    return tuple(draw(st.permutations(outer + inner)))


@st.composite
def operands(draw, shape, dtypes, *, positive=False):
    """A tensor that broadcasts to `shape`: permuted, sliced, expanded or at an odd offset."""
    own = shape[draw(st.sampled_from([0, 0, 0, *range(len(shape) + 1)])) :]
    own = [draw(st.sampled_from([size, size, size, 1])) for size in own]
    order = draw(st.permutations(range(len(own))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 0])) for _ in own]
    strides, extent = [0] * len(own), 1
    for dim in order:
        strides[dim] = extent * steps[dim]
        extent *= max(own[dim] * steps[dim], 1)
    offset = draw(st.sampled_from([0, 0, 1]))
    torch.manual_seed(draw(st.integers(0, 100)))
    storage = random((extent + offset,), draw(st.sampled_from(dtypes)), positive=positive)
    return storage.as_strided(own, strides, offset)


def allocations(function):
    """The size in bytes of each CPU tensor that `function` allocates."""
    function()  # compiles
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        function()
    events = profile.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.nbytes() > 0]


def saved_tensors(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function()
    return saved
