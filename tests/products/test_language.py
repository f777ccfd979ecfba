"""What `check`, `explain` and `opwright test` say about products."""

import pytest
import torch

import opwright
from opwright.project import open_project
from opwright.spec.link.selection import Selection
from opwright.testing.plan import checks_of
from opwright.testing.session import Session
from support.products import FOLDER
from support.projects import entry, problems, run_cli, write_project
from support.tensors import assert_same

pytestmark = pytest.mark.xdist_group("products")


def spec(expr, axes="m k, k n -> m n", name="f"):
    more = f'infer_meta : {{axes : "{axes}"}}'
    return entry(expr, "Tensor a, Tensor b", name=name, dtypes="float32", more=more)


@pytest.mark.parametrize(
    ("expr", "code", "hint"),
    [
        ("a @ b", "formula-syntax", "dot(a, b, over=k)"),
        ("matmul(a, b)", "unknown-function", "dot(a, b, over=k)"),
        ("dot(a, b)", "formula-syntax", "dot(a, b, over="),
        ("dot(a, over=k)", "formula-syntax", "dot(a, b, over="),
        ("dot(a, a, over=n)", "formula-axes", "it has the axes: m, k"),
        ("sum(a * b, over=k)", "slow-product", "dot(a, b, over=k)"),
        ("mean(2 * a * exp(b), over=k)", "slow-product", "divide by the size"),
    ],
)
def test_hints(capsys, tmp_path, expr, code, hint):
    (found,) = problems(capsys, write_project(tmp_path, spec(expr)))
    assert found["code"] == code
    assert hint in str(found)


@pytest.mark.parametrize(
    ("expr", "axes"),
    [("sum(a * b, over=k)", "m k, k -> m"), ("sum(a * b * (a + b), over=k)", "m k, k n -> m n")],
)
def test_a_sum_that_is_no_matrix_product_gets_no_warning(capsys, tmp_path, expr, axes):
    assert problems(capsys, write_project(tmp_path, spec(expr, axes))) == []


def test_a_library_s_own_dot_keeps_its_meaning(tmp_path):
    own = entry("a - b", "Tensor a, Tensor b", name="dot", dtypes="float32")
    both = spec("dot(dot(a, a * a), b, over=k)")
    a, b = torch.randn(3, 4), torch.randn(4, 5)
    found = opwright.load(write_project(tmp_path, own + both), "own_dot").f(a, b)
    assert_same(found, (a - a * a) @ b)


def test_explain_lists_the_steps(capsys):
    printed = str(run_cli(capsys, "explain", "sigmoid_attention", str(FOLDER)))
    assert "product of query and key gives dot [... q s]" in printed
    assert "a block of q skips what it hides along s" in printed


@pytest.mark.long
@pytest.mark.parametrize("op", ["mean_loss", "mlp", "grouped_attention", "int4_linear"])
def test_it_passes_opwright_test(op):
    project = open_project(FOLDER, package="tested_products")
    planned = checks_of(project.read()[0], Selection((), ("cpu",), ()))
    session = Session(project)
    results = {each.name: session.run(each) for each in planned if each.op == op}
    assert len(results) >= 7
    assert not {name: each.message for name, each in results.items() if each.status != "passed"}
