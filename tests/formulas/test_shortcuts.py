"""The CPU's shortcuts: a branch that no lane takes, a number for an exponent, and `1 + erf`."""

import math

import pytest
import torch

import opwright
from opwright.runtime.library import build_all
from support.floats import EDGES, assert_same_bits, assert_within_ulps, spread_floats
from support.projects import entry, run_cli, write_project
from support.tensors import assert_same, gradients

pytestmark = pytest.mark.xdist_group("shortcuts")

ROWS = 'infer_meta : {axes : "m n, m n -> m n"}'
#: Each has conditions that nest, that share a value, or that read what another branch has found.
CHOICES = """\
e = exp(y)
elu = where(x > 0, x, expm1(x))
nested = where(x > 0, x, log1p(e) * where(sin(y) > 0, e / cos(y), tanh(x)))
again = where((x <= 0) & (y > 0), erf(nested), elu) + where(x > 0, 1, e)"""
SIDES = "expm1(x), exp(y), log1p(exp(y)), sin(y), cos(y), tanh(x), erf(y)"


def outputs(*names):
    return ", ".join(f"Tensor({name})" for name in names)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    def op(name, expr, args="Tensor x, Tensor y", **options):
        return entry(expr, args, name=name, dtypes="float32", **options)

    entries = [
        op("choices", CHOICES, output=outputs("elu", "nested", "again")),
        op("choices_in_rows", f"{CHOICES}\nagain + 0 * index(n)", more=ROWS),
        op("sides", SIDES, output=outputs(*"abcdefg")),
        op("either", "where(x > 0, exp(x), sin(y))", more="backward : auto"),
        op("power", "x ** p", "Tensor x, float p"),
        op("normal", "1 + erf(x)", "Tensor x"),
    ]
    folder = write_project(tmp_path_factory.mktemp("shortcuts"), "".join(entries))
    loaded = opwright.load(folder, "shortcuts")
    build_all("shortcuts", "cpu")
    return loaded


def runs_of_signs():
    """Rows in which a sign is common, rare or absent, with a length that leaves a tail."""
    shares = torch.tensor([0, 0.02, 0.1, 0.5, 0.9, 0.98, 1])[:, None]
    torch.manual_seed(0)
    x, y = torch.rand(2, 7, 10_003) * 6 + 0.01
    x = torch.where(torch.rand_like(x) < shares, x, -x)
    y = torch.where(torch.rand_like(x) < shares.roll(3), y, -y)
    x[:, 500 : 500 + len(EDGES)] = EDGES
    return x, y


def test_skipping_a_branch_changes_no_bit(library):
    x, y = runs_of_signs()
    expm1, e, log1p, sin, cos, tanh, _ = library.sides(x, y)
    elu = torch.where(x > 0, x, expm1)
    nested = torch.where(x > 0, x, log1p * torch.where(sin > 0, e / cos, tanh))
    erf = library.sides(x, nested)[-1]
    again = torch.where((x <= 0) & (y > 0), erf, elu) + torch.where(x > 0, 1, e)
    for found, expected in zip(library.choices(x, y), (elu, nested, again), strict=True):
        assert_same_bits(found, expected)
    assert_same_bits(library.choices_in_rows(x, y), again + 0)


@pytest.mark.parametrize("wanted", ["x", "y", "xy"])
def test_each_gradient_alone_gets_its_branch(library, wanted):
    x, y = (each[:, :500].clone() for each in runs_of_signs())
    inputs = x.requires_grad_("x" in wanted), y.requires_grad_("y" in wanted)
    expected = gradients(lambda x, y: torch.where(x > 0, x.exp(), y.sin()), *inputs)
    assert_same(gradients(library.either, *inputs), expected)


@pytest.mark.parametrize("more", ["", ROWS], ids=["elementwise", "rows"])
@pytest.mark.parametrize(
    ("expr", "skipped", "computed"),
    [
        ("where(x > 0, x, expm1(x))", ["expm1"], []),
        ("where(x > 0, exp(y), 0) * where(x > 0, exp(y), x)", ["exp"], []),
        ("where(x > 0, sin(y), cos(y)) + cos(y)", ["sin"], ["cos"]),
        ("where(exp(x) > 2, exp(x), y * y)", [], ["exp"]),
        ("where(x > 0, 7 // cast(exp(y), int64) * sin(x), 0)", ["sin"], ["exp"]),
    ],
)
def test_what_stands_behind_a_test_of_the_lanes(capsys, tmp_path, more, expr, skipped, computed):
    spec = entry(f"{expr} + {'index(n)' if more else 'y'}", "Tensor x, Tensor y", more=more)
    assert run_cli(capsys, "generate", write_project(tmp_path, spec), "--package", "p")[0] == 0
    (path,) = tmp_path.rglob("cpu/f.cpp" if more else "f.h")
    inside, outside, is_inside = "", "", False
    for line in path.read_text().splitlines():
        is_inside = "if (any_lane(" in line or (is_inside and line.strip() != "}")
        inside, outside = (inside + line, outside) if is_inside else (inside, outside + line)
    for name in (*skipped, *computed):
        call = f"math::{name}("
        assert (call in inside, call in outside) == (name in skipped, name in computed)


@pytest.mark.parametrize(
    "p",
    [0, 1, 2, 3, 4, 5, 6, 7, -1, -2, -3, -64, 65, 0.5, -0.5, 1.5, -2.5, 2.25, math.inf, math.nan],
)
def test_a_number_for_an_exponent(library, p):
    x, ulps = torch.cat([EDGES, spread_floats()]), 4 if p in (5, 6, -3) else 2
    assert_within_ulps(library.power(x, p), x.double() ** torch.tensor([p]).double(), ulps)


def test_one_plus_erf_is_as_close_as_that_sum_in_floats(library):
    x = torch.cat([EDGES, spread_floats()])
    found = library.normal(x)
    assert_same(found.double(), torch.erfc(-x.double()), rtol=0, atol=2**-22)
    assert found[x == 0].eq(1).all()
    assert found[x < -8].eq(0).all()  # or gelu would grow again
    assert found[x > 5].eq(2).all()
