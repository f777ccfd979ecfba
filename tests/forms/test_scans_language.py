"""What `check` says of scans and their other spellings, and what their loops store."""

import pytest

from compiler.test_interpreted import check_all
from opwright.compiler.ir.expr import Kind
from opwright.compiler.loops.nesting import nestings_of
from opwright.compiler.loops.schedule import schedule_of
from opwright.project import open_project
from opwright.spec.link.stages import Stager
from support.projects import assert_one_mistake, entry, problems, run_cli, write_project
from support.random_scans import RandomScans

ARGS, ROWS = "Tensor x, Tensor y", 'infer_meta : {axes : "b t, b t -> b t"}'
PAIRS = 'infer_meta : {axes : "b s, b t -> b t"}'
BEFORE = "index(s) <= index(t)"


@pytest.mark.parametrize(
    ("expr", "code", "hint"),
    [
        ("cumsum(x, «-1)", "formula-syntax", "write `cumsum(x, over=t)`"),
        ("«x.cumsum(-1)", "formula-syntax", "write `cumsum(x, over=t)`"),
        ("«x.cumprod_(1)", "formula-syntax", "write `cumprod(x, over=t)`"),
        ("«torch.logcumsumexp(x, dim=0)", "formula-syntax", "write `logcumsumexp(x, over=b)`"),
        ("«x.flip(-1).cumsum(-1).flip(-1)", "formula-syntax", "`reverse=true`"),
        ("«x.cummax(-1).values", "formula-syntax", "write `best = cummax(v, over=n)`"),
        ("«cummin(x, over=t)[0]", "formula-syntax", "`cummin` gives only the values"),
        ("v, i = «cummax(x, over=t)\nv", "formula-syntax", "where(v == best, index(n), 0)"),
        ("«associative_scan(x, y)", "unknown-function", "write `scan(a, b, over=t)`"),
        ("scan(x, y, «-1)", "formula-syntax", "write `scan(a, b, over=t)`"),
        ("scan(x, y, over=t, «init=0)", "formula-syntax", "only `start=` and `reverse=`"),
        ("scan(x, y, over=t, «start=x)", "formula-axes", "cannot have the axis `t`"),
        ("cumsum(x, over=«(b, t))", "formula-syntax", "takes one axis"),
        ("cumsum(x, over=t, «reverse=y > 0)", "formula-type", "cannot depend on a tensor"),
        ("cumsum(sum(x, over=t), over=«t)", "formula-axes", "does not have the axis `t`"),
    ],
)
def test_a_misuse_is_explained(capsys, tmp_path, expr, code, hint):
    files = {"specs/ops.yaml": entry(expr, ARGS, more=ROWS)}
    assert_one_mistake(capsys, tmp_path, files, code, hint)


@pytest.mark.parametrize(
    ("expr", "form"),
    [
        (f"sum(where({BEFORE}, x, 0), over=s)", "cumsum(v"),
        ("sum(x * (index(t) - index(s) > 0), over=s)", "cumsum(v"),
        (f"dot({BEFORE}, x, over=s)", "cumsum(v"),
        (
            f"sum(where({BEFORE}, take(y, index(s), over=t), 0), over=s) * sum(x, over=s)",
            "cumsum(v",
        ),
        (f"prod(where({BEFORE}, x, 1), over=s)", "cumprod(v"),
        (f"max(where({BEFORE}, x, -inf), over=s)", "cummax(v"),
        (f"logsumexp(where({BEFORE}, x, -inf), over=s)", "logcumsumexp(v"),
        (f"sum(where({BEFORE}, 0.9 ** (index(t) - index(s)) * x, 0), over=s)", "scan(decay, v"),
        (f"sum(where({BEFORE}, sigmoid(x * y), 0), over=s)", None),
        (f"sum(where(({BEFORE}) & (index(s) > index(t) - 4), x, 0), over=s)", None),
        (f"sum(where({BEFORE}, x * (index(t) - index(s)) ** 2, 0), over=s)", None),
        ("sum(where(abs(index(s) - index(t)) <= 4, x, 0), over=s)", None),
    ],
)
def test_a_masked_reduction_is_shown_its_running_form(capsys, tmp_path, expr, form):
    found = problems(capsys, write_project(tmp_path, entry(f"y + {expr}", ARGS, more=PAIRS)))
    assert [each["code"] for each in found] == (["formula-quadratic"] if form else [])
    assert all(f"write `{form}, over=t)`" in each["message"] for each in found)


def test_the_names_stay_free_for_temporaries_and_ops(capsys, tmp_path):
    expr = "cumsum = scan(x)\ncumsum(cumsum, over=t) + scan(x, y, over=t)"
    specs = entry(expr, ARGS, more=ROWS) + entry("2 * x", name="scan")
    assert problems(capsys, write_project(tmp_path, specs)) == []


def test_explain_shows_the_direction_of_a_loop(capsys, tmp_path):
    write_project(tmp_path, entry("scan(x, y, over=t, reverse=true)", ARGS, more=ROWS))
    status, out, _ = run_cli(capsys, "explain", "f", tmp_path, "--ir")
    assert status == 0
    assert "advances" in out and "backward, in vectors" in out


@pytest.mark.parametrize("product", ["sum(h * C, over=n)", "dot(h, C, over=n)"])
@pytest.mark.parametrize(
    "result", ["y", "y * rsqrt(mean(y * y, over=d))", "y / sum(C * cumsum(B, over=t), over=n)"]
)
def test_states_that_are_reduced_at_once_are_never_whole(tmp_path, product, result):
    expr = f"h = scan(exp(u * A), u * B, over=t)\ny = {product}\n{result}"
    more = 'infer_meta : {axes : "t d, d n, t n, t n -> t d"}\nbackward : auto'
    write_project(tmp_path, entry(expr, "Tensor u, Tensor A, Tensor B, Tensor C", more=more))
    ops = {op.name: op.formula for op in open_project(tmp_path).read()[0].ops}
    for kernel in (ops["f"], ops["f_grad"]):
        for nesting in (*nestings_of(kernel, "cpu"), *nestings_of(kernel, "cuda")):
            schedule = schedule_of(kernel, Kind.FLOATING, nesting)
            assert not nesting.short
            assert all(len(schedule.held_axes(each)) < 3 for each in schedule.producers.values())


def test_a_call_may_leave_whole_the_axis_that_its_stages_could_shard(tmp_path, monkeypatch):
    staging = Stager.staging
    monkeypatch.setattr(Stager, "staging", lambda own, _: staging(own, {*own.splittable_axes()}))
    check_all({n: RandomScans(f"whole {n}", n, most=1) for n in range(10)}, tmp_path)
