"""The CUDA kernels of tensor formulas on the emulator, beside their CPU kernels."""

import re

import pytest
import torch

from opwright.runtime.building.ahead import build_kernels
from opwright.runtime.calling.values import map_tensors
from opwright.runtime.library import kernel_sources
from support import tensor_ops as plain
from support.nested import results_and_gradients, tensors_in
from support.on_host import load_emulated
from support.projects import ROOT, run_python
from support.sums import ROWS, assert_as_accurate
from support.tensor_ops import NAMES, case
from support.tensors import assert_same, leaf

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.xdist_group("emulated_tensors"),
    pytest.mark.slow,
]
FOLDER = ROOT / "tests" / "fixtures" / "tensors"


@pytest.fixture(scope="module")
def emulated():
    library = load_emulated(FOLDER, "emulated_tensors")
    sources = kernel_sources("emulated_tensors", "cpu")
    build_kernels([each for each in sources if not re.search("^_stage|_double_grad$", each.op)])
    return library


def assert_alike(name, libraries, arguments, tolerance=1e-11):
    found, expected = (results_and_gradients(getattr(each, name), arguments) for each in libraries)
    assert_same(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.bfloat16, 0.01)])
def test_the_examples(emulated, tensor_ops, name, dtype, tolerance):
    assert_alike(name, (emulated, tensor_ops), case(name, dtype)[1], tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_transposed_and_unaligned_tensors(emulated, tensor_ops, name):
    def transposed(x):
        return x.detach().transpose(0, -1).contiguous().transpose(0, -1)

    def unaligned(x):
        return torch.cat([x.new_zeros(1), x.detach().flatten()])[1:].view(x.shape)

    for layout in (transposed, unaligned):
        arguments = map_tensors(
            lambda x, f=layout: f(x).requires_grad_(x.requires_grad), case(name)[1]
        )
        assert_alike(name, (emulated, tensor_ops), arguments)


#: A team of one thread, part of a warp, a warp and a block; many pieces; and many tiles.
SHAPES = [(9000, 2), (300, 13), (70, 64), (19, 1027), (2, 9001), (0, 5), (3, 0)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_kind_of_grid(emulated, tensor_ops, shape):
    x, weight, both = leaf(*shape), leaf(shape[1]), (emulated, tensor_ops)
    assert_alike("layer_norm", both, [x, weight, weight])
    assert_alike("layer_norm", both, [x, None, weight])
    assert_alike("batch_statistics", both, [x])
    assert_alike("silu_and_mul", both, [leaf(shape[0], 2 * shape[1])])
    if x.numel():
        assert_alike("row_extremes", both, [x.detach().round().requires_grad_()])
        assert_alike("lookup", both, [x, torch.randint(0, shape[0], (200,))])


def test_a_second_order_gradient(emulated):
    assert torch.autograd.gradgradcheck(emulated.rms_norm, [leaf(3, 5), leaf(5)], fast_mode=True)


def test_quantize(emulated):
    x = torch.randn(5, 3, 96) * 50
    assert_same(emulated.quantize(x, 32), plain.quantize(x, 32), rtol=0, atol=0)


def test_mixed_dtypes_and_leading_dims_that_broadcast(emulated, tensor_ops):
    both = (emulated, tensor_ops)
    assert_alike("kl_divergence", both, [leaf(3, 1, 37), leaf(5, 37, dtype=torch.float32)], 1e-6)
    x, _, *tables = case("rotate")[1]
    assert_alike("rotate", both, [x, torch.arange(3, dtype=torch.int32), *tables])


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "rotate"])
def test_in_place_and_vmap(emulated, tensor_ops, name):
    arguments = map_tensors(torch.Tensor.detach, case(name)[1])
    expected = tensors_in(getattr(tensor_ops, name)(*arguments))
    batch = torch.stack([arguments[0] * 2, arguments[0]])
    batched = torch.vmap(lambda x: getattr(emulated, name)(x, *arguments[1:]))(batch)
    assert_same([each[1] for each in tensors_in(batched)], expected)
    arguments[0] = arguments[0].transpose(0, 1).contiguous().transpose(0, 1)
    getattr(emulated, f"{name}_")(*arguments)
    assert_same(arguments[: len(expected)], expected)


@pytest.mark.long
@pytest.mark.parametrize("rows", ROWS)
def test_errors_are_within_a_few_times_torchs(emulated, rows):
    def uses(ops):
        return lambda x, w: [ops.layer_norm(x, w, w), ops.rms_norm(x, w), *ops.batch_statistics(x)]

    assert_as_accurate(uses(emulated), uses(plain), *ROWS[rows], torch.float32)


def test_bits_do_not_depend_on_the_order_of_threads_or_on_other_rows(emulated, monkeypatch):
    x, weight = leaf(100, 1027, dtype=torch.float32), leaf(1027, dtype=torch.float32)
    table, ids, found = leaf(7, 40, dtype=torch.bfloat16), torch.randint(0, 7, (500,)), []
    for seed in "123":
        monkeypatch.setenv("EMULATOR_SEED", seed)
        found += [
            results_and_gradients(emulated.layer_norm, [x, weight, weight])
            + results_and_gradients(emulated.lookup, [table, ids])
        ]
    assert_same(found[1:], found[:1] * 2, rtol=0, atol=0)
    assert_same(emulated.layer_norm(x[-1], weight, weight), found[0][0][-1], rtol=0, atol=0)


@pytest.mark.usefixtures("emulated")
def test_an_index_out_of_range_is_an_assertion():
    process = run_python(
        f"""
        import sys, torch
        sys.path.append({str(ROOT / "tests")!r})
        from support.on_host import load_emulated
        ops = load_emulated({str(FOLDER)!r}, "emulated_tensors")
        ops.cross_entropy(torch.ones(2, 3), torch.tensor([-100, 3]))
        """,
        PYTHONUNBUFFERED=1,
    )
    assert process.returncode < 0
    assert "an index is out of range" in process.stderr
    assert "`label` is 3, which is out of range for axis `v` of size 3" in process.stdout
