"""What users stored with a release still works: its specs, its settings and an exported program."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

import opwright
from opwright.distributed import simulated_world
from support.nested import decomposed
from support.projects import ROOT, problems
from support.tensors import assert_same, gradients, leaf

RELEASED = ROOT / "tests" / "fixtures" / "released"

pytestmark = pytest.mark.xdist_group("released")


@pytest.fixture(scope="module")
def library():
    return opwright.load(RELEASED)


def gate(x, bias, beta, n=2):
    return torch.where(x > beta, x.tanh() * (beta + n) ** 0.5, x * x) + bias


def test_its_specs_have_no_problems(capsys):
    assert problems(capsys, RELEASED) == []


def test_values_and_gradients(library):
    def ours(x, w):
        return library.weighted_sum(library.gate(library.tripled(x), w, 0.25), w)

    inputs = leaf(4, 3, dtype=torch.float32), leaf(3, dtype=torch.float32)
    expected = gradients(lambda x, w: (gate(3 * x, w, 0.25) * w).sum(-1), *inputs)
    assert_same(gradients(ours, *inputs), expected)
    assert library.gate(torch.tensor([3], dtype=torch.int32), 1, n=3).tolist() == [32]


def test_inductor_still_sees_its_formulas(library):
    x = leaf(5, dtype=torch.float32)
    found = decomposed(lambda x: gradients(lambda x: library.gate(x, None, 0.25, 3), x), x)
    assert_same(found, gradients(lambda x: gate(x, 0, 0.25, 3), x))


def test_legacy_names(library):
    x = torch.randn(3)
    found = library.legacy.run("old_gate", {"X": x}, {"threshold": 0.5})
    assert_same(found["Out"], [gate(x, 0, 0.5)])


def test_sharding_rules(library):
    with simulated_world(2):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        x, grad = (DTensor.from_local(torch.ones(s), mesh, [Shard(0)]) for s in ((2, 3), (2,)))
        weight = DTensor.from_local(torch.ones(3), mesh)
        assert library.weighted_sum(x, weight).placements == (Shard(0),)
        found = library.weighted_sum_grad(x, weight, grad)
        assert [each.placements for each in found] == [(Shard(0),), (Partial(),)]


def test_its_exported_program(library):
    program = torch.export.load(RELEASED / "program.pt2").module()
    x, weight = torch.randn(5, 3), torch.randn(3)
    assert_same(program(x, weight), (gate(3 * x, 0.5, 0.25) * weight).sum(-1))
