"""What every formula has, with axes or without: casts, `detach`, strings, and calls of others."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import opwright
from opwright.runtime.library import build_all
from support.nested import decomposed, results_and_gradients
from support.projects import entry, write_project
from support.tensors import SPECIAL, assert_same, leaf

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("casts")]

ROUNDED_TO = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "int32"]
AUTO, ROW = "backward : auto", 'infer_meta : {axes : "... n -> ... n, ... n"}'
SPECS = [
    *(
        entry(
            f"a = cast(x, {name})\nb = cast(x, {name}) * 1.0",
            name=f"to_{name}{suffix}",
            output="Tensor(a), Tensor(b)",
            dtypes="float32",
            more=more,
        )
        for name in ROUNDED_TO
        for suffix, more in (("", ""), ("_in_rows", ROW))
    ),
    entry(
        "cast(x * y, x.dtype) + y", "Tensor x, Tensor y", name="twice", dtypes="bfloat16", more=AUTO
    ),
    entry(
        "cast(x, float32)",
        name="widened",
        dtypes="float8_e4m3fn, float8_e5m2",
        more='infer_meta : {axes : "n -> n"}',
    ),
    entry("x + detach(round(x) - x)", name="straight", dtypes="float64", more=AUTO),
    entry(
        'gelu(x) if mode == "gelu" else logsigmoid(x) if mode != "none" else x',
        'Tensor x, str mode = "gelu"',
        name="activate",
        dtypes="float64",
        more=AUTO + '\nchoices : {mode : [gelu, none, other, ""]}',
    ),
    entry(
        'activate(x, kind) * activate(x * 2, mode="other")',
        "Tensor x, str kind",
        name="gate",
        dtypes="float64",
        more=AUTO,
    ),
    entry(
        "sum = x + index\nsum * size",
        "Tensor x, Tensor index, float size",
        name="shadows",
        dtypes="float64",
    ),
]


@pytest.fixture(scope="module")
def library(tmp_path_factory, device):
    loaded = opwright.load(write_project(tmp_path_factory.mktemp("casts"), "".join(SPECS)), "casts")
    build_all("casts", device)
    return loaded


def edges(dtype):
    """Every float16, the ties between them, and some that are larger."""
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    values = torch.cat([halves, halves * (1 + 2**-11), halves * (1 + 2**-8), halves * 3e20])
    if dtype.is_floating_point:
        return torch.cat([values, torch.tensor(SPECIAL)])
    return values[values.abs() < torch.iinfo(dtype).max]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cast_rounds_as_torch_does(library, compiled):
    def every(inputs):
        return {name: getattr(library, name)(x) for name, x in inputs.items()}

    dtypes = {f"to_{n}{s}": getattr(torch, n) for n in ROUNDED_TO for s in ("", "_in_rows")}
    inputs = {name: edges(dtype) for name, dtype in dtypes.items()}
    for name, found in (torch.compile(every, fullgraph=True) if compiled else every)(
        inputs
    ).items():
        expected = inputs[name].to(dtypes[name])
        assert_same(found[0], expected, rtol=0, atol=0, msg=name)
        assert_same(found[1], expected.float(), rtol=0, atol=0, msg=name)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_8_bit_float_is_read_as_torch_reads_it(library, dtype):
    x = torch.arange(256).to(torch.uint8).view(dtype)
    found = library.widened(x)
    assert_same(found, x.float(), rtol=0, atol=0)
    assert_same(found.signbit(), torch.arange(256) > 127)


def test_a_cast_to_the_dtype_of_an_argument(library):
    arguments = [leaf(1000, dtype=torch.bfloat16) for _ in range(2)]
    expected = results_and_gradients(lambda x, y: x * y + y, arguments)
    for op in (library.twice, torch.compile(library.twice, fullgraph=True)):
        found = results_and_gradients(op, arguments)
        assert_same(found[0], expected[0], rtol=0, atol=0)
        assert_same(found[1:], expected[1:], rtol=0.01, atol=0.01)


@pytest.mark.slow
def test_compiled_code_leaves_a_large_cast_to_the_kernel(library, device):
    small = edges(torch.bfloat16)
    for x, calls in ((small, device != "cpu"), (small.repeat(2), True)):
        found, (code,) = run_and_get_code(torch.compile(library.to_bfloat16, dynamic=False), x)
        assert ("= torch.ops.casts.to_bfloat16.default(" in code) == calls
        assert_same(found[1], x.bfloat16().float(), rtol=0, atol=0)


def test_detach(library):
    x = leaf(9)
    expected = results_and_gradients(lambda x: x + (x.round() - x).detach(), [x])
    assert_same(results_and_gradients(library.straight, [x]), expected)


@pytest.mark.parametrize(
    ("mode", "plain"),
    [("gelu", functional.gelu), ("", functional.logsigmoid), ("none", torch.clone)],
)
def test_strings_and_calls(library, mode, plain):
    x = torch.tensor([-800, -30, -2.5, 0, 0.5, 30, 800], dtype=torch.float64, requires_grad=True)
    for ours, theirs in (
        (lambda x: library.activate(x, mode), plain),
        (lambda x: library.gate(x, mode), lambda x: plain(x) * functional.logsigmoid(x * 2)),
    ):
        expected = results_and_gradients(theirs, [x])
        assert_same(results_and_gradients(ours, [x]), expected)
        assert_same(decomposed(ours, x), expected[0])
        assert torch.autograd.gradgradcheck(ours, [leaf(5)])


def test_the_names_of_forms_are_free_for_values(library):
    x, y = leaf(3), leaf(3)
    assert_same(library.shadows(x, y, 3.0), (x + y) * 3)
