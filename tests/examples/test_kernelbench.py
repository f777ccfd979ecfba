"""The ops of examples/kernelbench against their twins in plain torch."""

import re
from importlib import import_module

import pytest
import torch
import yaml

from opwright.project import open_project
from opwright.project.loading import import_files
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from opwright.spec.link.selection import Selection
from support.nested import assert_rounds_from_float64
from support.projects import ROOT
from support.tensors import assert_same

pytestmark = pytest.mark.xdist_group("kernelbench")

FOLDER = ROOT / "examples" / "kernelbench"
NUMBERS = {
    "level1": [*range(1, 101)],
    "level2": [
        *(9, 12, 14, 18, 22, 28, 29, 30, 33, 37, 39, 40, 41, 45, 51, 53, 55, 56, 59),
        *(62, 63, 64, 66, 68, 70, 75, 76, 80, 81, 84, 86, 88, 94, 95, 97, 98, 99),
    ],
}


def public_ops(level):
    entries = yaml.safe_load((FOLDER / "specs" / f"{level}_ops.yaml").read_text())
    return [entry["op"] for entry in entries if entry.get("public", True)]


def generate(package, *names):
    project = open_project(FOLDER, package=package)
    return project.generate(FOLDER, Selection(names, ("cpu",), ("float32",)))


def test_each_problem_has_a_formula_and_a_twin():
    generated = generate("kernelbench_part", "p19_relu")
    assert not generated.warnings
    library = import_files("kernelbench_part", generated.files)
    for level, numbers in NUMBERS.items():
        names = public_ops(level)
        assert [int(re.match(r"p(\d+)_", name)[1]) for name in names] == numbers
        assert import_module(f"{library.__name__}.{level}").PROBLEMS.keys() == {*names}


def is_likely_to_run(kernel, kernels):
    """The others compile at their first call, which costs more."""
    if "_stage" in kernel or "_double_grad" in kernel or not re.search(r"p\d+_", kernel):
        return False
    if block := re.fullmatch(r"_block\d+_(.*)", kernel):
        return f"_reading_{block[1]}" not in kernels
    forward = kernel.removeprefix("_reading_").removesuffix("_grad")
    return f"_block1_{forward}_double_grad" not in kernels


@pytest.fixture(scope="module")
def library():
    library = import_files("kernelbench_ops", generate("kernelbench_ops").files)
    sources = kernel_sources(library.__name__, "cpu")
    kernels = {each.op for each in sources}
    compile_kernels([each for each in sources if is_likely_to_run(each.op, kernels)])
    return library


@pytest.mark.long
@pytest.mark.parametrize(
    ("level", "name"), [(level, name) for level in NUMBERS for name in public_ops(level)]
)
def test_values_and_gradients(library, level, name):
    problem = import_module(f"{library.__name__}.{level}").PROBLEMS[name]
    op, twin = problem.comparable(getattr(library, name))
    inputs = problem.inputs("cpu", is_small=True)
    found = op(*inputs)
    if not found.is_floating_point():
        assert_same(found, twin(*inputs))
        return
    trained = [each.requires_grad_(each.is_floating_point()) for each in inputs]
    assert_rounds_from_float64(op, twin, trained, torch.float32)
    assert_same(found, op(*trained))  # a call that records no gradient may run other kernels


@pytest.mark.long
def test_the_dropout_drops_a_fifth(library):
    """The twin takes its mask from the op, so it cannot tell."""
    torch.manual_seed(0)
    shares = library.p66_dropout_softmax(torch.zeros(100, 37), torch.zeros(96, 37), torch.ones(96))
    assert (shares < 1 / 96).float().mean().item() == pytest.approx(0.2, abs=0.02)
