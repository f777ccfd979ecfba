"""`opwright.trace`."""

import importlib
import re
import shutil

import pytest
import torch

import opwright
from support.projects import ROOT, run_cli, write_project
from support.tensors import assert_same

pytestmark = pytest.mark.xdist_group("tools")

SPECS = ROOT / "tests" / "fixtures" / "tools" / "specs" / "ops.yaml"


@pytest.fixture
def steps(tools):
    return tools.steps


def marked(trace):
    """Return the name in the first row that has a mark, and the text that is underlined."""
    printed = str(trace)
    line, marks = re.search(r"\| (.*)\n *\| ( *\^+)", printed).groups()
    return re.search(r"(\S+) .*<--", printed)[1], line[marks.index("^") : len(marks)]


def halves(*rows, requires_grad=False):
    return torch.tensor(rows, dtype=torch.float16, requires_grad=requires_grad)


def test_each_name_has_its_value_in_the_order_of_the_text(tools):
    x, weight = torch.randn(1, 3, 8), torch.randn(8)
    trace = opwright.trace(tools.norm, x, bias=None, weight=weight, eps=0.5)
    assert list(trace) == ["centred", "normal", "out"]
    assert_same(trace["centred"], x - x.mean(-1, keepdim=True))
    assert_same(trace["out"], torch.layer_norm(x, [8], weight, eps=0.5))
    assert re.search(r"normal +\.\.\. n +\[1, 3, 8\] +float32 +-\S+ to \S+\n", str(trace))
    assert "not finite" not in str(trace)
    assert trace.gradients is None


def test_a_value_has_a_dim_for_each_of_its_axes(steps):
    trace = opwright.trace(steps, halves([1, 1]), halves([3, 4]))
    assert trace["size"].tolist() == [25]
    assert (trace["size"].dtype, trace["out"].dtype) == (torch.float32, torch.float16)


def test_it_points_to_the_part_of_the_line(tools):
    trace = opwright.trace(tools.norm, torch.zeros(2, 4), torch.ones(4), None, 0.0)
    assert marked(trace) == ("normal", "rsqrt(mean(centred * centred, over=n) + eps)")
    assert "ops.yaml:10:26" in str(trace)


def test_an_overflow_of_the_results_dtype_shows(steps):
    trace = opwright.trace(steps, halves([1, 1]), halves([6e4, 6e4]))
    assert marked(trace) == ("out", "out = safe + sqrt(size)")


def test_a_nan_after_a_mask_gets_a_mark_too(tools):
    printed = str(opwright.trace(tools.masked, torch.zeros(3)))
    assert re.search(r"seen .*<-- first value that is not finite\n *out .*<-- first NaN", printed)


def test_an_argument_may_be_the_cause(steps):
    printed = str(opwright.trace(steps, halves([1, 1]), halves([1, torch.nan])))
    assert "is in `y`, at [0, 1]. The op was given it." in printed


def test_the_backward_blames_no_branch_that_was_not_taken(steps):
    x, y = halves([0, 2], requires_grad=True), halves([0, 0], requires_grad=True)
    trace = opwright.trace(steps, x, y)
    assert list(trace.gradients) == ["size_grad", "safe_grad", "x_grad", "y_grad"]
    assert marked(trace) == ("size_grad", "sqrt(size)")
    assert trace.backward(halves([1, 4]))["x_grad"].tolist() == [[0, 2]]
    assert x.grad is None


def test_a_gradient_of_zero_that_meets_an_infinite_slope(steps):
    trace = opwright.trace(steps, halves([1, 2]), halves([0, 0], requires_grad=True))
    assert marked(trace.backward(halves([0, 0]))) == ("size_grad", "sqrt(size)")


def test_a_backward_entry_is_traced_by_its_own_text(ops):
    x = torch.tensor([1.0, 0.0], requires_grad=True)
    trace = opwright.trace(torch.ops.opwright_ops.divide, x, torch.tensor([1e-45, 1.0]))
    assert list(trace.gradients) == ["x_grad"]
    assert "backward.yaml:" in str(trace.gradients)


def test_nothing_is_written(tools):
    x = torch.full((2, 4), 3.0)
    assert_same(opwright.trace(tools.norm_, x, torch.ones(4))["out"], torch.zeros(2, 4))
    trace = opwright.trace(tools.write_rows, x, torch.ones(1, 4), torch.tensor([1]))
    assert trace["cache"].tolist() == [[3] * 4, [1] * 4]
    assert x.eq(3).all()


def test_scatters_topk_and_scans(tools):
    x, group = torch.tensor([1.0, 2, 4, 8]), torch.tensor([0, 2, 0, 1])
    trace = opwright.trace(tools.ranked_totals, x, group, 3)
    found = {name: value.tolist() for name, value in trace.items()}
    assert found == {"totals": [5, 8, 2], "best": [8, 5], "position": [1, 0], "out": [8, 13]}


def test_it_shows_the_random_numbers_of_the_next_call(tools):
    x, weight = torch.randn(6, 3), torch.randn(5, 3)
    trace = opwright.trace(tools.noisy_product, x, weight)
    assert_same(trace["out"], out := tools.noisy_product(x, weight))
    assert_same(trace["kept"], out != 0)
    assert str(trace).startswith("`noisy_product`\n")
    assert "key" not in str(trace)


def test_a_nan_that_a_quantiser_turns_into_a_number(tools):
    x = torch.tensor([[12.0, -3, 1, 0]])
    assert opwright.trace(tools.quantise, x)["packed"].tolist() == [[6, -1.5, 0.5, 0]]
    printed = str(opwright.trace(tools.quantise, 0 * x))
    assert re.search(r"converted to torch.int8.*\n.*\n.*\n.*q = cast", printed)
    assert re.search(r"`packed` would have a NaN.*\n.*\n.*\n.*packed = x / scale", printed)


def test_a_generated_package_needs_the_specs_that_it_came_from(capsys, monkeypatch, tmp_path):
    specs = SPECS.read_text()
    flags = "--package=tool_ops_too", "--ops=masked"
    run_cli(capsys, "generate", write_project(tmp_path, specs), *flags)
    monkeypatch.syspath_prepend(tmp_path / "generated")
    masked, x = importlib.import_module("tool_ops_too").masked, torch.ones(2)
    write_project(tmp_path, specs.replace("seen - seen", "seen + 1"))
    with pytest.raises(opwright.OpwrightError, match="run `opwright generate`"):
        opwright.trace(masked, x)
    # A wheel has them inside the package.
    inside = tmp_path / "generated" / "tool_ops_too" / "_specs"
    shutil.move(write_project(tmp_path, specs) / "specs", inside)
    assert list(opwright.trace(masked, x)) == ["seen", "out"]


def test_misuse(ops, tools):
    x = torch.ones(2, 2)
    for message, op, *arguments in [
        ("not an op of an Opwright library", torch.relu, x),
        ("has no formula", ops.matmul, x, x),
        ("Trace its forward op", torch.ops.tool_ops.norm_grad, x),
        ("missing the argument `weight`", tools.norm, x),
    ]:
        with pytest.raises((opwright.OpwrightError, TypeError), match=message):
            opwright.trace(op, *arguments)
