"""The ops of examples/kernelbench against their twins in plain torch."""

import re
from dataclasses import replace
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
ENTRIES = {
    level: yaml.safe_load((FOLDER / "specs" / f"{level}_ops.yaml").read_text()) for level in NUMBERS
}


def public_ops(level):
    return [entry["op"] for entry in ENTRIES[level] if entry.get("public", True)]


def load(package, entries, names):
    project = open_project(FOLDER, package=package)
    project = replace(project, text=yaml.safe_dump(entries, sort_keys=False))
    generated = project.generate(FOLDER, Selection(tuple(names), ("cpu",), ("float32",)))
    assert not generated.warnings
    return import_files(package, generated.files)


def test_each_problem_has_a_formula_and_a_twin():
    relu = [entry for entry in ENTRIES["level1"] if entry["op"] == "p19_relu"]
    library = load("kernelbench_twins", relu, ())
    for level, numbers in NUMBERS.items():
        names = public_ops(level)
        assert [int(re.match(r"p(\d+)_", name)[1]) for name in names] == numbers
        assert import_module(f"{library.__name__}.{level}").PROBLEMS.keys() == {*names}


def is_likely_to_run(kernel, kernels):
    """The others compile at their first call, which costs more."""
    if re.search("_stage|_double_grad|_exact", kernel):
        return False
    if block := re.fullmatch(r"_block\d+_(.*)", kernel):
        return f"_reading_{block[1]}" not in kernels
    forward = re.sub("^_reading_|^_saving_|_grad$", "", kernel)
    has_products = f"_block1_{forward}_double_grad" in kernels
    return not (has_products or kernel.startswith("_reading_"))


@pytest.fixture(scope="module")
def library(request):
    """Only the ops of the selected tests, since all of them take minutes to build."""
    tests = (each for each in request.session.items if each.path == request.path)
    names = {each.callspec.params["name"] for each in tests if hasattr(each, "callspec")}
    entries = (entry for level in ENTRIES.values() for entry in level)
    needed = [each for each in entries if each["op"] in names or not each.get("public", True)]
    library = load("kernelbench_ops", needed, sorted(names))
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
@pytest.mark.parametrize("name", ["p66_dropout_softmax"])
def test_the_dropout_drops_a_fifth(library, name):
    """The twin takes its mask from the op, so it cannot tell."""
    torch.manual_seed(0)
    shares = getattr(library, name)(torch.zeros(100, 37), torch.zeros(96, 37), torch.ones(96))
    assert (shares < 1 / 96).float().mean().item() == pytest.approx(0.2, abs=0.02)
