"""`bitcast`, 4-bit floats and `DataType` attributes, on tests/fixtures/bits."""

import math
from functools import partial

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import opwright
from support import float4
from support.deployment import Calling
from support.float4 import PACKED, bytes_of, random_packed, unpacked
from support.nested import results_and_gradients
from support.on_host import load_emulated
from support.products import tiny_blocks
from support.projects import ROOT, run_cli
from support.routes import by_inductor, by_onnx, by_package
from support.tensors import assert_same
from support.threaded_mesh import on_threads, spread

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("bits")]
FOLDER = ROOT / "tests" / "fixtures" / "bits"
slow, long = pytest.mark.slow, pytest.mark.long


@pytest.fixture(scope="module")
def compiled():
    return opwright.load(FOLDER, package="bits")


@pytest.fixture(scope="module", params=["compiled", pytest.param("emulated", marks=long)])
def ops(request, compiled):
    return compiled if request.param == "compiled" else load_emulated(FOLDER, "emulated_bits")


def every(dtype):
    """Each pattern of bits that is no NaN."""
    integers = {1: torch.int8, 2: torch.int16}[dtype.itemsize]
    x = torch.arange(256**dtype.itemsize).to(integers).view(dtype)
    return x.view(integers)[~x.float().isnan()].view(dtype)


def around_ties(dtype):
    points = torch.tensor([*float4.TIES, *float4.SIZES, 7, 1e30, 1e-40, math.inf], dtype=dtype)
    x = torch.cat([points, points.nextafter(points * 0 - 1), points.nextafter(points + 1)])
    x = x[~x.isnan()]
    return torch.cat([x, -x])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_bitcast_follows_the_dtype_of_its_tensor(ops, dtype):
    x = every(dtype)
    assert bytes_of(*ops.halves(x)) == bytes_of(x.view(torch.int16), -x)
    assert [each.dtype for each in ops.halves(x)] == [torch.int16, dtype]
    bits = x.view(torch.int16)
    assert_same(ops.halves(bits), (bits, bits ^ -0x8000))


@slow
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_bitcast_in_vectors(ops, dtype):
    small = every(dtype).repeat(2)[:259].reshape(7, 37)
    codes = torch.arange(259).to(torch.uint8).reshape(7, 37)
    x = torch.randint(-(2**31), 2**31, (7, 37), dtype=torch.int32).view(torch.float32).nan_to_num()
    x[0, :6] = torch.tensor([0, 2**-127, 1.5 * 2**-127, 1.5, math.inf, -3e38])
    *exact, value, power = ops.row_bits(x, small, codes)
    expected = x.view(torch.uint32), x.half().view(torch.int16), small.view(torch.int8)
    assert [each.dtype for each in exact] == [each.dtype for each in expected]
    assert bytes_of(*exact, power) == bytes_of(*expected, x.to(float4.E8M0))
    assert_same(value, codes.view(float4.E8M0).float(), rtol=0, atol=0)


@slow
def test_bits_have_no_gradient(compiled):
    x = torch.tensor([0.7, 255.99999999999997, 256, 3e-9], dtype=torch.float64, requires_grad=True)
    power = 2.0 ** (x.detach().frexp().exponent - 1).double()
    assert_same(
        results_and_gradients(compiled.mantissa, [x]),
        results_and_gradients(lambda x: x * x / power, [x]),
    )
    assert_same(torch.func.jvp(compiled.mantissa, (x,), (x,))[1], 2 * x * x / power)


def test_a_call_checks_the_width_and_the_kind(compiled):
    with pytest.raises(RuntimeError, match="reads 32 bits of `x`, but its dtype is float64"):
        compiled.exponent(torch.ones(2, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="reads the bits of `x`, but its int32 would be conv"):
        compiled.exponent(torch.ones(2, dtype=torch.int32))
    with pytest.raises(NotImplementedError, match=r"unless `infer_meta\.dtypes` lists them"):
        compiled.nearest(random_packed(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_the_nearest_4_bit_float(ops, dtype):
    x = every(dtype) if dtype.itemsize == 2 else around_ties(dtype)
    expected = float4.values(float4.codes(x)).to(dtype)
    assert bytes_of(ops.nearest(x)) == bytes_of(expected)
    assert ops.nearest(torch.full([40], math.nan, dtype=dtype)).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_packing(ops, dtype):
    x = torch.stack([around_ties(dtype), around_ties(dtype).roll(1)])
    for given in (x, x.t().contiguous().t(), x[:, 3:9], x[:0], x[:, :0]):
        q, _ = ops.pack(given)
        assert q.dtype == PACKED and bytes_of(q) == bytes_of(float4.packed(given))
    assert bytes_of(ops.pack(torch.tensor([math.nan, -math.nan], dtype=dtype))[0]) == [[0x77]]
    with pytest.raises(
        RuntimeError, match=r"has size 3 in `x` of shape \[3\], which is not a mult"
    ):
        ops.pack(x[0, :3])


@slow
def test_the_gradient_passes_through_the_rounding(compiled):
    def twin(x):
        q = x + (unpacked(float4.packed(x.detach())) - x).detach()
        return ((q * 0.5 - x) ** 2 * torch.arange(38)).mean(-1)

    x = torch.randn(3, 38, dtype=torch.float64).mul(3).requires_grad_()
    assert not compiled.pack(x)[0].requires_grad
    error = lambda x: compiled.pack(x)[1]  # noqa: E731
    assert_same(results_and_gradients(error, [x]), results_and_gradients(twin, [x]))
    assert_same(torch.func.jvp(error, (x,), (x,)), torch.func.jvp(twin, (x,), (x,)))
    assert bytes_of(torch.vmap(compiled.pack)(x)[0]) == bytes_of(float4.packed(x))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float64, float4.E4M3, torch.int16], ids=str
)
def test_unpacking_to_a_chosen_dtype(ops, dtype):
    q, scale = random_packed(5, 57), torch.rand(5, 3) * 9
    for given in (q, q.t().contiguous().t()):
        expected = unpacked(q) * scale.repeat_interleave(38, -1)
        found = ops.unpack(given, scale, dtype)
        assert found.dtype == dtype and bytes_of(found) == bytes_of(expected.to(dtype))


@slow
def test_forms_along_the_packed_axis(ops):
    q, y = random_packed(4, 19), torch.randn(4, 19)
    out, best = ops.reverse_packed(q)
    assert bytes_of(out, best) == bytes_of(
        float4.packed(unpacked(q).flip(-1)), unpacked(q).argmax(-1)
    )
    old = unpacked(q)
    ops.turn_packed(q, y)
    new = torch.stack([old[:, 1::2] + y, -old[:, 0::2]], -1).flatten(-2)
    assert bytes_of(q) == bytes_of(float4.packed(new))


@long
@pytest.mark.parametrize("rows", [1, 40])
def test_a_product_with_packed_weights(compiled, rows):
    weight = random_packed(24, 32)
    given = [torch.randn(shape, requires_grad=True) for shape in ((rows, 64), (24, 4), (24,))]

    def twin(x, scale, bias):
        return x @ (unpacked(weight) * scale.repeat_interleave(16, -1)).t() + bias

    def ours(x, scale, bias):
        return compiled.packed_linear(x, weight, scale, bias)

    with tiny_blocks():
        found = results_and_gradients(ours, given)
    assert_same(found, results_and_gradients(twin, given), rtol=1e-4, atol=1e-4)
    bias_only = ours(given[0].detach(), given[1].detach(), given[2]).sum()
    assert_same(torch.autograd.grad(bias_only, given[2])[0], torch.full([24], float(rows)))


def test_the_caller_chooses_the_dtype(ops):
    x = torch.randn(50).bfloat16()
    exact = x.float() * x.float() * 3
    for dtype in (torch.float32, torch.float16, torch.float8_e5m2, torch.int32, torch.bool):
        found = ops.scaled(x, dtype=dtype)
        assert found.dtype == dtype and bytes_of(found) == bytes_of(exact.to(dtype))
    assert ops.scaled(x).dtype == torch.bfloat16
    assert ops.scaled(x.to("meta"), dtype="float16").dtype == torch.float16
    with pytest.raises(NotImplementedError, match="cannot be float4_e2m1fn_x2"):
        ops.scaled(x, dtype=PACKED)


@slow
def test_a_chosen_dtype_rounds_inside_a_formula(ops):
    x = torch.randn(3, 45)
    for dtype in (torch.bfloat16, torch.float16, float4.E4M3, torch.float8_e5m2fnuz):
        expected = x.to(dtype).float().square().sum(-1), x.argmax(-1).to(torch.int16)
        assert_same(ops.rounded_sum(x, dtype, torch.int16), expected)
    assert_same(ops.rounded_sum(x, torch.float64)[0], x.double().square().sum(-1))
    with pytest.raises(RuntimeError, match="`dtype`, so that must be a float of 8 bits or more"):
        ops.rounded_sum(x, torch.int8)


@long
def test_a_call_passes_a_dtype_on(compiled):
    x = torch.randn(40)
    expected = (x * x * 3).bfloat16().float() + (x * x * 5).half() + x * x * 3 + x * x * 3
    assert_same(compiled.calls(x, torch.bfloat16), (expected, x.bfloat16().view(torch.int16)))


@slow
def test_the_gradient_of_a_result_with_a_chosen_dtype(compiled):
    x = torch.randn(9, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled.scaled(x, dtype=torch.float16).sum(), x)
    assert_same(gradient, 6 * x)
    assert not compiled.scaled(x, dtype=torch.int32).requires_grad


@slow
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
def test_packed_tensors_stay_sharded(compiled, placement):
    q, scale = random_packed(4, 32), torch.rand(4, 4)

    def on_rank(mesh):
        out = compiled.unpack(spread(q, mesh, [placement]), spread(scale, mesh, [placement]))
        assert out.placements == (placement,)
        assert_same(out.full_tensor(), compiled.unpack(q, scale))
        again, error = compiled.pack(out)
        wanted, expected = compiled.pack(out.full_tensor())
        assert_same(error.full_tensor(), expected)
        assert again.placements == (placement,) and again.shape == wanted.shape
        assert bytes_of(again.to_local()) == bytes_of(spread(wanted, mesh, [placement]).to_local())

    on_threads((2,), on_rank)


def _unpacked_forms(ops, x):
    return *ops.halves(x.half()), ops.nearest(x), *ops.rounded_sum(x)


@long
def test_under_inductor(compiled):
    def function(x, q, scale):
        own, error = compiled.pack(x)
        wide = compiled.unpack(q, scale, torch.float16)
        return own.view(torch.uint8), error, wide, *_unpacked_forms(compiled, x)

    given = [torch.randn(3, 40) * 3, random_packed(3, 20), torch.rand(3, 2)]
    assert_same(by_inductor(function, given)(*given), list(function(*given)))


@long
def test_a_package_has_bits_and_refuses_packed_tensors_by_name(compiled):
    x, function = torch.randn(3, 40) * 3, partial(_unpacked_forms, compiled)
    assert_same(by_package(function, [x])(x), list(function(x)))
    with pytest.raises(Exception, match="float4_e2m1fn_x2 cannot be exported to AOTInductor"):
        by_package(compiled.pack, [x])


@long
def test_onnx_rounds_to_4_bits_and_refuses_bits_by_name(compiled):
    x = around_ties(torch.float32)
    function = lambda x: (compiled.nearest(x), compiled.scaled(x, dtype=torch.float16))  # noqa: E731
    assert_same(by_onnx(function, [x])(x), list(function(x)))
    for op, name in ((compiled.mantissa, "`bitcast`"), (compiled.pack, "float4_e2m1fn_x2")):
        with pytest.raises(Exception, match=f"{name} cannot be exported to ONNX"):
            torch.onnx.export(Calling(op), (x,), verbose=False)


@long
def test_it_passes_opwright_test(capsys):
    ops = "halves,pack,unpack,turn_packed,scaled,rounded_sum,row_bits"
    status, out, _ = run_cli(capsys, "test", FOLDER, "--ops", ops, "--devices", "cpu")
    assert status == 0, out
