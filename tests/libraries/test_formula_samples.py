"""`opwright test` finds inputs for formulas whose arguments are not all plain floats."""

import pytest
import torch

import opwright
from opwright.project import open_project
from opwright.spec.link.selection import Selection
from opwright.testing.plan import checks_of
from opwright.testing.session import Session
from support.projects import write_files

pytestmark = pytest.mark.xdist_group("formula_samples")

UNPACK = """
- op : {}
  args : (Tensor q)
  output : Tensor(out)
  infer_meta : {{axes : "... n -> ... n*pair", dtypes : {{q : uint8}}}}
  kernel :
    expr : stack(q & 15, q >> 4, over=pair) - 8
    dtypes : [{}]
"""
SPECS = """
- op : low_bits
  args : (Tensor q)
  output : Tensor(out)
  infer_meta : {axes : "n -> n", split : n, dtypes : {q : uint8}}
  kernel : {python : "kernels:low_bits", dtypes : [uint8]}
  reference : kernels:low_bits

- op : attention
  args : (Tensor q, Tensor k, Tensor v, Tensor length)
  output : Tensor(out)
  infer_meta :
    axes : "b d, b s d, b s e, b -> b e"
    dtypes : {length : [int32, int64]}
  kernel :
    expr : |
      z = where(index(s) < length, sum(q * k, over=d), -inf)
      out = sum(exp(z - logsumexp(z, over=s)) * v, over=s)
    dtypes : [float32]
  backward : auto
"""
UNPACKERS = {"by_default": "float32", "by_own": "uint8", "by_wider": "int32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {
        "specs/ops.yaml": SPECS + "".join(UNPACK.format(*each) for each in UNPACKERS.items()),
        "python/kernels.py": "def low_bits(q): return q & 15",
    }
    return write_files(tmp_path_factory.mktemp("formula_samples"), files)


@pytest.fixture(scope="module")
def run(folder):
    project = open_project(folder, package="sampled")
    session, planned = Session(project), checks_of(project.read()[0], Selection((), ("cpu",), ()))
    return lambda op: {each.name: session.run(each) for each in planned if each.op == op}


@pytest.mark.parametrize("op", [*UNPACKERS, "low_bits", "attention"])
def test_every_check_runs_and_passes(run, op):
    results = run(op)
    assert len(results) >= 7
    assert not {name: each.message for name, each in results.items() if each.status != "passed"}


@pytest.mark.parametrize("op", UNPACKERS)
def test_an_op_whose_tensors_are_all_listed_can_be_called(folder, op):
    unpack = getattr(opwright.load(folder, "sampled"), op)
    assert unpack(torch.tensor([0xF1], dtype=torch.uint8)).tolist() == [-7, 7]
