"""The bundled ops give torch's values, dtypes and layouts."""

import itertools
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.bundled import CASES, each_case
from support.layers import LAYERS
from support.projects import ROOT
from support.tensors import (
    COMMON_DTYPES,
    FLOATS,
    RARE_DTYPES,
    SPECIAL,
    allocations,
    assert_same,
    gradients,
    operands,
    random,
    shapes,
)

pytestmark = pytest.mark.usefixtures("on_device")


def on_cpu_or_none(reference, *inputs):
    """torch's CPU result, moved to the inputs' device, or None if torch refuses the inputs."""
    device = next(x.device for x in inputs if isinstance(x, torch.Tensor))
    try:
        return reference(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in inputs)).to(
            device
        )
    except (RuntimeError, TypeError):
        return None


def test_every_bundled_op_has_a_case(ops):
    names = {name for name in ops.__all__ if not name.endswith(("_", "_grad"))}
    on_ranks = re.findall(r"ops\.(\w+)", (ROOT / "tests" / "ranks" / "collectives.py").read_text())
    assert names == {*(case.name for case in (*CASES, *LAYERS)), *names.intersection(on_ranks)}


@each_case()
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_takes_every_dtype_that_torch_takes(ops, case):
    taken = 0
    for dtype in COMMON_DTYPES + RARE_DTYPES:
        inputs = case.inputs(dtype, shape=(67,))
        expected = on_cpu_or_none(case.reference, *inputs)
        if expected is not None:
            assert_same(case.ours(ops)(*inputs), expected, msg=lambda text, d=dtype: f"{d}: {text}")
            taken += 1
    assert taken >= 4


@each_case(lambda case: case.arity == 2)
@pytest.mark.parametrize("shapes", [((5,), (5,)), ((5,), ()), ((), (5,)), ((), ())], ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_promotes_as_torch_does(ops, case, shapes):
    for dtypes in itertools.product(COMMON_DTYPES, repeat=2):
        pairs = zip(shapes, dtypes, strict=True)
        inputs = [*case.inputs(shape=(5,))[:-2], *(random(*pair, positive=True) for pair in pairs)]
        # Beside a half tensor, torch rounds a wider 0-d operand in some ops only. Make it exact.
        inputs = [
            (x * 8).round() / 8 if x.is_floating_point() and not x.dim() else x for x in inputs
        ]
        if {torch.float16, torch.bfloat16} & set(dtypes) and any(
            dtype.is_complex for dtype in dtypes
        ):
            inputs = [x.real.round() + 1j if x.is_complex() and not x.dim() else x for x in inputs]
        expected = on_cpu_or_none(case.reference, *inputs)
        if expected is not None:
            assert_same(
                case.ours(ops)(*inputs), expected, msg=lambda text, d=dtypes: f"{d}: {text}"
            )


@each_case(lambda case: case.arity == 2)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_takes_python_numbers(ops, case):
    for dtype, number in itertools.product(COMMON_DTYPES, [True, 2, 2.5, 1 + 2j]):
        *condition, tensor, _ = case.inputs(dtype, shape=(5,))
        for inputs in ([*condition, tensor, number], [*condition, number, tensor]):
            expected = on_cpu_or_none(case.reference, *inputs)
            if expected is not None and (dtype, type(number)) != (torch.bool, bool):
                assert_same(case.ours(ops)(*inputs), expected)


def test_takes_numbers_of_other_types(ops):
    x = torch.arange(3, dtype=torch.int32)
    assert_same(ops.multiply(x, np.float32(2.5)), x * 2.5)
    assert_same(ops.add(np.int64(2), x), x + 2)
    assert_same(ops.where(x > 0, 1.5, 0), torch.where(x > 0, 1.5, 0))
    assert_same(ops.equal(x.long() + 2**62, 2**62 + 1), x == 1)
    assert_same(torch.ops.opwright_ops.divide(3, x + 1), 3 / (x + 1))
    assert_same(ops.scale(x, np.float64(0.5)), x * 0.5)


def test_integers_follow_the_default_dtype(ops):
    torch.set_default_dtype(torch.float64)
    try:
        x = torch.arange(4)
        assert_same(ops.cos(x), torch.cos(x))
        assert_same(ops.multiply(x, 0.1), x * 0.1)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_compute_in_float32(ops, samples, dtype):
    x, y = random((999,), dtype), random((999,), dtype)
    exact = samples.swish_gate(x.float(), y.float(), 1.7)
    assert torch.equal(samples.swish_gate(x, y, 1.7), exact.to(dtype))
    # A number keeps its precision and range in arithmetic, but is rounded for a comparison.
    assert_same(ops.divide(x * 1000, 1e5), (x * 1000) / 1e5)
    assert ops.equal(torch.tensor([0.1], dtype=dtype), 0.1).item()


@each_case(lambda case: case.dtype.is_floating_point)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_special_values(ops, case, dtype):
    # torch's own float32 gelu gives NaN at infinity, so its float64 results are the reference.
    rows = torch.tensor(list(itertools.product(SPECIAL, repeat=case.arity)), dtype=torch.float64)
    wide = [*case.inputs(shape=(len(rows),))[: case.target], *rows.T]
    for tensor in wide[case.target :]:
        tensor.requires_grad_(case.differentiable)
    narrow = [x.to(dtype) if x.is_floating_point() else x for x in wide]
    if case.differentiable:
        results = gradients(case.ours(ops), *narrow), gradients(case.reference, *wide)
    else:
        results = [case.ours(ops)(*narrow)], [case.reference(*wide)]
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        # Gradients see a cotangent, and perhaps a result, that were rounded to `dtype`.
        tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 1e-5} if index else {}
        assert_same(actual, expected.to(actual.dtype), **tolerance)


@given(data=st.data(), shape=shapes())
def test_any_layout_gives_torchs_values_and_strides(ops, data, shape):
    x, y = (data.draw(operands(shape, [torch.float32])) for _ in range(2))
    for actual, expected in ((ops.subtract(x, y), x - y), (ops.sin(x), torch.sin(x))):
        assert_same(actual, expected)
        if expected.numel():
            long_dims = [dim for dim, size in enumerate(expected.shape) if size > 1]
            assert [actual.stride(d) for d in long_dims] == [expected.stride(d) for d in long_dims]


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 5), (2, 3, 4, 5, 6)], ids=str)
def test_keeps_channels_last(ops, shape):
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    x = torch.randn(shape).contiguous(memory_format=layout)
    bias = torch.randn(3, *[1] * (len(shape) - 2))
    assert ops.cos(x).stride() == x.stride()
    assert_same(ops.add(x, bias), x + bias, check_stride=True)


def test_threads_split_strided_work_correctly(ops):
    x, y = torch.randn(701, 613).T, torch.randint(5, (613, 1))
    assert_same(ops.multiply(x, y), x * y)
    assert_same(ops.multiply(x.contiguous(), x), x * x)


def test_reads_lazy_conjugates_and_negations(ops):
    z = random((5,), torch.complex64)
    assert_same(ops.exp(z.conj()), torch.exp(z.conj()))
    assert_same(ops.exp(z.conj().imag), torch.exp(-z.imag))


def test_more_than_two_to_the_31_elements(ops):
    count = 2**31 + 70
    x = torch.zeros(count, dtype=torch.uint8)
    x[-3:] = torch.tensor([1, 2, 3], dtype=torch.uint8)
    ops.add_(x, 1)
    assert x[-4:].tolist() == [1, 2, 3, 4]
    # A broadcast operand forces the strided path, and each element is written exactly once.
    ops.add_(x.view(2, -1), torch.tensor([[10], [20]], dtype=torch.uint8))
    halves = x[: count // 2], x[count // 2 : -3]
    assert [[int(bound) for bound in half.aminmax()] for half in halves] == [[11, 11], [21, 21]]
    assert x[-3:].tolist() == [22, 23, 24]
    far_apart = x.as_strided((2,), (count - 1,))
    assert ops.bitwise_not(far_apart).tolist() == [244, 231]


def test_only_the_result_is_allocated(ops):
    with torch.device("cpu"):
        x, row = torch.randn(300, 200).T, torch.randint(9, (300,))
        assert allocations(lambda: ops.add(x, row)) == [x.nbytes]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda ops: ops.add(torch.ones(2, 3), torch.ones(4)),
            RuntimeError,
            r"add: .*\[2, 3\], \[4\]",
        ),
        (
            lambda ops: ops.relu(torch.ones(1) * 1j),
            NotImplementedError,
            "(?s)complex64.*dtypes.*int8",
        ),
        (lambda ops: ops.bitwise_and(torch.ones(1).int(), 0.5), NotImplementedError, "float32"),
        (lambda ops: ops.where(*torch.ones(3, 2)), RuntimeError, "`condition`.* must be bool"),
        (lambda ops: ops.add(torch.ones(2), torch.ones(2, device="meta")), RuntimeError, "device"),
        (lambda ops: ops.add(1, 2), TypeError, "`x`, `y`; pass a tensor"),
        (lambda ops: ops.add(torch.ones(1), "2"), RuntimeError, "argument 'y'"),
        (lambda ops: ops.add(torch.ones(1), 2**70), (RuntimeError, OverflowError), None),
        (lambda ops: ops.cos(None), RuntimeError, None),
        (lambda ops: ops.add(torch.ones(1), None), RuntimeError, "`y`|'y'"),
        (lambda ops: ops.cos(torch.ones(2).to_sparse()), NotImplementedError, "a sparse tensor"),
    ],
)
def test_bad_calls_raise(ops, call, error, message):
    with pytest.raises(error, match=message):
        call(ops)


def test_exp_is_within_two_ulps_over_its_whole_range(ops):
    x = torch.cat([torch.linspace(-110, 95, 2_000_003), torch.tensor([*SPECIAL, 3e38, -3e38])])
    assert_same(ops.exp(x), x.double().exp().float(), rtol=2.4e-7, atol=3e-45)
