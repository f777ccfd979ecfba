"""The rules of primitives, the interpreter's power to find a wrong plan, and the printer."""

from dataclasses import replace

import pytest
import torch

from opwright.compiler.forms.reductions import SUM, Reducer
from opwright.compiler.ir.expr import Kind
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.loops.cpu import CpuPlanner
from opwright.compiler.loops.interpreter import interpret
from opwright.compiler.loops.nest import Finish, For, Threads
from opwright.compiler.loops.schedule import schedule_of
from opwright.compiler.passes.shards import Leaves
from opwright.project import open_project
from opwright.spec.link.stages import Stager
from support.interpreted import Interpreted, TwoRanks, array_of, assert_agree, operands
from support.projects import entry, run_cli, write_project

RULES = (
    *("axes", "parse", "infer", "vjp", "uses", "linear_in"),
    *("axis_role", "on_shards", "lower", "to_torch"),
)
SIZES = {"m": 4, "n": 3}
X = torch.arange(12.0).reshape(4, 3) ** 2


def formula(folder, expr, axes):
    return write_project(folder, entry(expr, more=f'infer_meta : {{axes : "{axes}"}}'))


def op_of(folder, expr, axes):
    return open_project(formula(folder, expr, axes), package="core").read()[0].ops[0]


@pytest.mark.parametrize("lacking", RULES)
def test_a_form_that_lacks_a_rule_cannot_be_made(lacking):
    assert type("Whole", (Primitive,), dict.fromkeys(RULES, Primitive.never))()
    rules = {name: Primitive.never for name in RULES if name != lacking}
    with pytest.raises(TypeError, match=lacking):
        type("Cumsum", (Primitive,), rules)()


def test_a_reduction_that_lacks_its_gradient_cannot_be_made():
    with pytest.raises(TypeError, match="transpose"):
        Reducer("total", 0.0, SUM.combine, "sum", accumulators=SUM.accumulators, word="total")


def as_planned(body):
    return body


def finished_too_late(body):
    return tuple(sorted(body, key=lambda each: isinstance(each, Finish)))


def with_a_shared_argmax(body):
    shared = Threads({}, private=())
    return tuple(replace(each, threads=shared) if isinstance(each, For) else each for each in body)


@pytest.mark.parametrize("fault", [as_planned, finished_too_late, with_a_shared_argmax])
def test_the_interpreter_shows_a_planted_fault(tmp_path, fault):
    class Planted(CpuPlanner):
        def plan(self):
            return fault(super().plan())

    op = op_of(tmp_path, "x - argmax(floor(x / 1000), over=m) - sum(x, over=m)", "m n -> m n")
    found = Interpreted(Planted).run(op, SIZES, {"x": array_of(X, "mn", SIZES)}, {"out"})
    assert (found["out"] == array_of(X - X.sum(0), "mn", SIZES)) == (fault is as_planned)


@pytest.mark.parametrize(("term", "tables"), [("sin(tanh(log1p(x)))", 1), ("sin(x)", 0)])
def test_a_dear_value_is_kept_between_passes_over_columns(tmp_path, term, tables):
    op = op_of(tmp_path, f"v = {term}\nv - sum(v, over=m)", "b m n -> b m n")
    planner = CpuPlanner(schedule_of(op.formula, Kind.FLOATING), has_mask=False)
    kept = [node for each in planner.schedule.kept.values() for node in each]
    assert len(kept) == tables
    x, sizes = torch.stack([X, X + 1]).double() / 100, SIZES | {"b": 2}
    v = x.log1p().tanh().sin() if tables else x.sin()
    found = interpret(planner, operands(sizes, {"x": array_of(x, "bmn", sizes)}, {"out"}))
    assert_agree(found, {"out": array_of(v - v.sum(1, keepdim=True), "bmn", sizes)})


def test_a_sum_of_a_sharded_sum_along_the_same_axis(tmp_path):
    op = op_of(
        tmp_path, "total = sum(x, over=n)\nsum(where(x > 0, total, total), over=n)", "m n -> m"
    )
    stager = Stager(op, Kind.FLOATING, Leaves({"x", "out"}), set())
    staging, ranks = stager.staging({"n"}), TwoRanks(Interpreted(CpuPlanner), SIZES, "n", cut=1)
    found = ranks.run(
        op, staging, {each.name: each for each in stager.ops}, {"x": array_of(X, "mn", SIZES)}
    )
    assert_agree(found, {"out": array_of(3 * X.sum(1), "m", SIZES)})


def test_explain_shows_each_step(capsys, tmp_path):
    folder = formula(tmp_path, "mu = mean(x, over=n)\nx - mu", "m n -> m n")
    printed = run_cli(capsys, "explain", "f", folder, "--package=core", "--ir")[1]
    steps = dict(part.split("\n", 1) for part in printed.split("\n\n") if part.startswith("f, "))
    assert list(steps) == [
        "f, as parsed:",
        "f, typed for floating operands:",
        "f, as loops for cpu:",
        "f, as loops for cuda:",
    ]
    assert steps["f, as parsed:"].splitlines() == [
        "  mu%1 = mean(x, over=n) : [m]",
        "  out%2 = subtract(x, mu%1) : [m n]",
        "  out = out%2",
    ]
    assert steps["f, as loops for cpu:"].splitlines() == [
        "  for m, on threads:",
        "    begin %1 []",
        "    for n, in vectors, on threads:",
        "      %2 = load(x)",
        "      mean into %1 <- %2",
        "    finish %1",
        "    mu%3 = load(%1)",
        "    for n, in vectors, on threads:",
        "      %2 = load(x)",
        "      out%4 = subtract(%2, mu%3)",
        "      store out <- out%4",
    ]
