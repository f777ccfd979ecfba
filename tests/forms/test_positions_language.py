"""What `check`, `explain` and `opwright test` say about scatters, `put` and `topk`."""

import pytest
import torch

import opwright
from support.positions import FOLDER
from support.projects import entry, problems, run_cli, write_project
from support.tensors import assert_same

pytestmark = pytest.mark.xdist_group("positions")


def spec(expr, axes="t, t, n -> n", name="f"):
    more = f'infer_meta : {{axes : "{axes}", dtypes : {{i : int64}}}}'
    return entry(expr, "Tensor v, Tensor i, Tensor c", name=name, dtypes="float32", more=more)


@pytest.mark.parametrize(
    ("expr", "code", "said"),
    [
        ("c[i] = v", "formula-syntax", "c = put(c, v, i, over=n)"),
        ("c[i] += v", "formula-syntax", "c + sum(v, over=t, by=i, into=n)"),
        ("index_add(c, 0, i, v)", "unknown-function", "by=i, into=n"),
        ("c.index_copy_(0, i, v)", "formula-syntax", "put(target"),
        ("c.scatter_add(0, i, v)", "formula-syntax", "by=i, into=n"),
        ("sum(v, over=t, by=i)", "formula-syntax", "write `sum(v, over=t, by=i, into=m)`"),
        ("c * rand()", "unknown-function", "write `uniform(over=n)`"),
        ("bincount(i)", "unknown-function", "sum(1, over=t, by=i, into=n)"),
        ("sort(c)", "unknown-function", "topk(v, over=n, into=n)"),
        ("topk(c, 8)", "formula-syntax", "best, position = topk("),
        ("a, b = topk(c, 8, dim=-1); a", "formula-syntax", "best, position = topk("),
        ("a, b = c.topk(8); a", "formula-syntax", "best, position = topk("),
        ("a, b = topk(c, over=n); a", "formula-syntax", "into="),
        ("a, b, d = topk(c, over=n, into=n); a", "formula-output", "gives 2 value(s)"),
        ("a, b = topk(c * v, over=n, into=t); a", "formula-axes", "has the axis `t` already"),
        ("sum(v, over=t, into=n)", "formula-syntax", "needs `by=`"),
        ("prod(v, over=t, by=i, into=n)", "formula-syntax", "prod(v, over="),
        ("sum(v, over=t, by=v, into=n)", "formula-type", "integer"),
        ("sum(v, over=t, by=i, into=n, where=c > 0)", "formula-axes", "`where=` has the axis `n`"),
        ("put(c, v, v, over=n)", "formula-type", "integer"),
        ("put(c, v, 0, over=n)", "formula-axes", "the values have the axis `t`"),
        ("sum(where(i == index(n), v, 0), over=t)", "formula-quadratic", "over=t, by=i, into=n)"),
        ("max(where(index(n) == i, v, -inf), over=t)", "formula-quadratic", "max(v, over=t, by=i"),
        ("c * sum(take(c, index(t), over=n) > c, over=t)", "formula-quadratic", "topk(v, over=n"),
    ],
)
def test_messages(capsys, tmp_path, expr, code, said):
    (found,) = problems(capsys, write_project(tmp_path, spec(expr)))
    assert found["code"] == code
    assert said in str(found)


@pytest.mark.parametrize(
    ("expr", "axes"),
    [
        ("sum(where(i == index(n), c, 0), over=n)", "t, t, n -> t"),
        ("sum(take(where(i == index(n), c - v, c), i, over=n), over=t)", "t, t, n -> ()"),
    ],
)
def test_a_one_hot_row_gets_no_warning(capsys, tmp_path, expr, axes):
    text = spec(expr, axes)
    assert problems(capsys, write_project(tmp_path, text)) == []


def test_a_library_s_own_names_keep_their_meaning(tmp_path):
    own = entry("a - b", "Tensor a, Tensor b", name="put", dtypes="float32")
    both = spec("topk = put(v, v * v); put(c, topk, i, over=n)")
    v, i, c = torch.randn(2), torch.tensor([3, 0]), torch.randn(5)
    found = opwright.load(write_project(tmp_path, own + both), "own_put").f(v, i, c)
    assert_same(found, c.index_copy(0, i, v - v * v))


@pytest.mark.parametrize(
    ("op", "said"),
    [("write_rows", "puts into new_cache"), ("router", "ranking over e"), ("segments", "scatter")],
)
def test_explain(capsys, op, said):
    assert said in str(run_cli(capsys, "explain", op, str(FOLDER), "--ir"))
