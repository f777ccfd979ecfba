"""How often the kernels between products walk a block. test_values.py runs the same formulas."""

import pytest

from opwright.compiler.forms.functions import DIVIDE
from opwright.compiler.forms.reductions import PEAK, SOFTMAX
from opwright.compiler.ir.expr import Kind, postorder
from opwright.project import open_project
from opwright.spec.link.block_ops import blocked_formulas
from support.products import FOLDER
from support.projects import entry, write_project


def kernels_of(name, folder=FOLDER):
    """Return each step that is a kernel, with the nodes of its formula."""
    ops = [op for op in open_project(folder).read()[0].ops if op.name == name]
    blocked = blocked_formulas(ops)[name]
    formulas = {op.name: op.formula.programs[Kind.FLOATING].outputs for op in blocked.ops}
    steps = blocked.by_kind[Kind.FLOATING].steps
    return [(step, postorder(formulas[step.op])) for step in steps if step.kind == "kernel"]


def normalising_kernels(*op):
    return sum(any(node.op in (PEAK, SOFTMAX) for node in nodes) for _, nodes in kernels_of(*op))


@pytest.mark.parametrize("name", ["mean_loss", "preference_loss", "focal_loss", "expected_reward"])
def test_only_one_kernel_of_a_gradient_normalises_the_logits(name):
    assert normalising_kernels(f"{name}_grad") == 1


@pytest.mark.parametrize(("form", "kernels"), [("max", 1), ("cumsum", 3)])
def test_a_shift_is_stored_only_if_each_kernel_has_the_same_logits(tmp_path, form, kernels):
    """Each kernel adds up in an order of its own."""
    z = f"dot(a, b, over=k) * {form}(sum(a, over=k), over=t)"
    expr = f"sigmoid(sum(logsumexp({z}, over=v), over=(s, t)))"
    more = 'infer_meta : {axes : "s t k, v k -> ()"}\nbackward : auto'
    write_project(tmp_path, entry(expr, "Tensor a, Tensor b", more=more))
    assert normalising_kernels("f_grad", tmp_path) == kernels


def test_the_walk_of_a_gradient_only_reads_the_factors_of_its_row():
    _, nodes = kernels_of("focal_loss_grad")[-1]
    assert [node.axes for node in nodes if node.op.cost > DIVIDE.cost] == [{"b", "t", "v"}]


def test_a_kernel_that_stores_the_mean_of_a_row_also_sums_what_needs_it():
    steps = [step for step, _ in kernels_of("normed_twice_grad") if "dot" in step.takes]
    assert [len(step.gives) for step in steps] == [1, 2, 1]


def test_one_kernel_reads_the_saved_layer_for_all_three_operands():
    (step,) = (step for step, _ in kernels_of("saving_mlp_grad") if {*step.axes} == {"...", "h"})
    assert len(step.gives) == 3
