"""Integer tensors in a tensor formula: unpacked, inverted, scaled, and counted."""

import pytest
import torch

import opwright
from opwright.runtime.library import build_all
from support.nested import decomposed, results_and_gradients
from support.projects import entry, run_cli, write_project
from support.tensors import assert_same, leaf

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("tensor_integers")]


def formula(name, expr, axes, listed, kernel="float32", output="Tensor(out)"):
    more = f'infer_meta : {{axes : "{axes}", dtypes : {{{listed}}}}}\nbackward : auto'
    return entry(expr, "Tensor q, Tensor s", name=name, output=output, dtypes=kernel, more=more)


SPECS = [
    formula(
        "unpack",
        "stack((q & 15) - 8, (q >> 4) - 8, over=two) * s",
        "... d, ... -> ... d*two",
        "q : [uint8]",
    ),
    formula("inverted", "(~q + ~(q & 15)) * s", "n, n -> n", "q : [uint8]"),
    formula("scaled", "q * s", "... n, ... -> ... n", "s : [float32]", "int8"),
    """
- op : halved
  args : (Tensor x)
  output : Tensor(out)
  kernel : {expr : {integer : x // 2, default : x / 2}, dtypes : [int64, float32]}
""",
    entry(
        "max(s, over=n)",
        "Tensor s",
        name="top",
        dtypes="float32",
        more='infer_meta : {axes : "n -> n"}',
    ),
    formula("calling", "halved(q) + halved(s) + sum(top(s), over=n)", "n, n -> n", "q : [int64]"),
    entry(
        "q + s",
        "Tensor q, Tensor s",
        name="shifted",
        dtypes="int32",
        more='infer_meta : {axes : "... n, n -> ... n"}',
    ),
    formula("either", "where(q == 2**24 + 1, s, 0)", "n, n -> n", "q : [int64, s]"),
    formula(
        "counted",
        "count = sum(q > 0, over=n)\ntotal = sum(s, over=n)",
        "n, n -> (), ()",
        "q : [int64]",
        output="Tensor(count), Tensor(total)",
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("integers"), "".join(SPECS))


@pytest.fixture(scope="module")
def library(folder, device):
    loaded = opwright.load(folder, "tensor_integers")
    build_all("tensor_integers", device)
    return loaded


def test_arithmetic_is_wide_but_an_inversion_is_not(library):
    q, one = torch.tensor([0x90, 255], dtype=torch.uint8), torch.ones(2)
    assert library.unpack(q, one[0]).tolist() == [-8, 1, 7, 7]
    assert library.inverted(q, one).tolist() == [111 + 255, 0 + 240]
    assert_same(decomposed(library.inverted, q, one), library.inverted(q, one))


def test_a_long_row_of_narrower_integers_is_converted_whole(library):
    q = torch.randint(-1000, 1000, (4, 100_003), dtype=torch.int32)
    s = torch.randint(-128, 128, (100_003,), dtype=torch.int8)
    assert torch.equal(library.shifted(q, s), q + s)


def test_the_scale_of_an_integer_kernel_has_a_gradient(library):
    arguments = [torch.randint(-128, 128, (3, 37), dtype=torch.int8), leaf(3, dtype=torch.float32)]
    expected = results_and_gradients(lambda q, s: q * s[:, None], arguments)
    assert_same(results_and_gradients(library.scaled, arguments), expected)


def test_a_called_formula_follows_its_own_operands_and_axes(library):
    arguments = [torch.tensor([1, 3]), torch.tensor([1.0, 5.0], requires_grad=True)]
    expected = results_and_gradients(lambda q, s: q // 2 + s / 2 + 2 * s.max(), arguments)
    assert_same(results_and_gradients(library.calling, arguments), expected)


def test_integers_stay_exact_in_a_tensor_that_may_hold_floats(library):
    assert library.either(torch.tensor([2**24, 2**24 + 1]), torch.ones(2)).tolist() == [0, 1]


@pytest.mark.usefixtures("library")
@pytest.mark.slow
def test_opwright_test_passes_them(capsys, folder, device):
    status, printed, _ = run_cli(
        capsys, "test", folder, "--package=tensor_integers", f"--devices={device}"
    )
    assert status == 0, printed
