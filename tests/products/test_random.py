"""Compiled random formulas with products, in blocks, against the evaluator of their text."""

import os
import random

import pytest
import torch

import opwright
from opwright.project import open_project
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from opwright.testing.evaluator.formulas import evaluate
from support.nested import tensors_in
from support.on_host import load_emulated
from support.projects import write_project
from support.random_formulas import PARTS, REST, Operand
from support.random_products import RandomProducts
from support.tensors import assert_same

pytestmark = [pytest.mark.usefixtures("in_tiny_blocks"), pytest.mark.long]
SEED = os.environ.get("SWEEP_SEED", "0")


def as_leaf(value):
    if not isinstance(value, Operand):
        return value
    is_float = value.storage.is_floating_point()
    return value.view(value.storage.double() if is_float else value.storage).requires_grad_(
        is_float
    )


def two_orders(results, leaves):
    found = outputs = tensors_in(results)
    for _ in range(2):
        total = sum(x.sin().sum() for x in (*outputs, *leaves) if x.requires_grad)
        outputs = torch.autograd.grad(total, leaves, create_graph=True)
        found = [*found, *outputs]
    return found


@pytest.mark.parametrize("load", [opwright.load, load_emulated], ids=["cpu", "emulator"])
@pytest.mark.parametrize("number", [0, 3, 4])
def test_values_and_both_orders(tmp_path, load, number):
    formula, rng = RandomProducts(f"{SEED} compiled {number}", number), random.Random(number)
    folder = write_project(tmp_path, formula.entry("f", "float64", "backward : auto"))
    op = open_project(folder).read()[0].ops[-1]
    assert op.formula.has_products
    library = load(folder, package := f"random_products_{load.__name__}_{number}")
    sources = kernel_sources(package, "cpu")
    compile_kernels([s for s in sources if s.op.startswith("_block") and "_stage" not in s.op])
    sizes = {axis: rng.choice([5, 9, 18]) for axis in formula.named}
    arguments = formula.arguments(rng, {**sizes, REST: [2, 3], PARTS: formula.parts})
    given = {name: as_leaf(each) for name, each in arguments.items()}
    leaves = [each for each in given.values() if getattr(each, "requires_grad", False)]
    expected = two_orders(evaluate(op, given, {}).outputs, leaves)
    assert_same(two_orders(library.f(**given), leaves), expected, rtol=1e-9, atol=1e-9)
