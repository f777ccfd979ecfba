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

- op : blocks
  args : (Tensor x, str mode, str side = "left", int step = 1)
  output : Tensor(out)
  choices : {mode : [double, plain]}
  infer_meta : {axes : "... n -> ... n"}
  kernel :
    expr : |
      require(size(n) % 8 == 0, "a row has whole blocks")
      require(step < 2, "the step is too long")
      out = (2 * x if mode == "double" else x) + (step if side == "right" else 0)
    dtypes : [float32]

- op : given
  args : (Tensor x, int step)
  output : Tensor(out)
  kernel :
    expr : |
      require(step > 0, "step counts from 1")
      out = x / step
    dtypes : [float32]
  test : {samples : "kernels:steps"}

- op : picked
  args : (Tensor x, str mode)
  output : Tensor(out)
  choices : {mode : [right, wrong]}
  infer_meta : {axes : "n -> n", split : n}
  kernel : {python : "kernels:picked", dtypes : [float32]}
  reference : kernels:copy
"""
KERNELS = """
def low_bits(q): return q & 15
def steps(make): return [(make(3), 0), (make(3), 1)]
def picked(x, mode): return x + (mode == "wrong")
def copy(x, mode): return x + 0
"""
UNPACKERS = {"by_default": "float32", "by_own": "uint8", "by_wider": "int32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    files = {
        "specs/ops.yaml": SPECS + "".join(UNPACK.format(*each) for each in UNPACKERS.items()),
        "python/kernels.py": KERNELS,
    }
    return write_files(tmp_path_factory.mktemp("formula_samples"), files)


@pytest.fixture(scope="module")
def run(folder):
    project = open_project(folder, package="sampled")
    session, planned = Session(project), checks_of(project.read()[0], Selection((), ("cpu",), ()))
    return lambda op: {each.name: session.run(each) for each in planned if each.op == op}


@pytest.mark.parametrize("op", [*UNPACKERS, "low_bits", "attention", "blocks", "given"])
def test_every_check_runs_and_passes(run, op):
    results = run(op)
    assert len(results) >= 7
    assert not {name: each.message for name, each in results.items() if each.status != "passed"}


@pytest.mark.parametrize("op", UNPACKERS)
def test_an_op_whose_tensors_are_all_listed_can_be_called(folder, op):
    unpack = getattr(opwright.load(folder, "sampled"), op)
    assert unpack(torch.tensor([0xF1], dtype=torch.uint8)).tolist() == [-7, 7]


def test_each_choice_is_tried(run):
    assert "mode = 'wrong'" in run("picked")["values"].message
