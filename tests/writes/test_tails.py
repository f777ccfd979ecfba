"""The tail of a dim such as `d+tail`, in a tensor that an op writes."""

import math

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import opwright
from support.projects import assert_one_mistake, write_project
from support.tensors import assert_same
from support.threaded_mesh import on_threads, spread

SPECS = """
    - op : scale_into
      args : (Tensor out, Tensor x, Tensor scale, Tensor padded)
      mutates : out, padded
      infer_meta :
        axes : "... d+tail, ... d+tail, d, ... d+padding ->"
      kernel :
        expr : |
          out = x * scale
          padded = out
        dtypes : [float32]

    - op : crossed
      args : (Tensor x, Tensor y, Tensor scale)
      output : Tensor(first), Tensor(second)
      inplace : (y -> first), (x -> second)
      infer_meta :
        axes : "m d+tail, m d+rest, d -> m d+tail, m d+rest"
      kernel :
        expr : |
          first = y * scale
          second = x * scale
        dtypes : [float32]
"""
SCALE = torch.tensor([2.0, 3.0])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return opwright.load(write_project(tmp_path_factory.mktemp("tails"), SPECS), package="tails")


def joined(front, tail):
    return torch.cat([front[..., :2] * SCALE, tail[..., 2:]], -1)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        torch.func.functionalize,
        lambda f: torch.vmap(f, (0, 0, None, 0), None),
        lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
        pytest.param(torch.compile, marks=pytest.mark.long),
    ],
)
def test_a_buffer_gets_the_tail_that_has_its_name(library, transform):
    x, out, padded = torch.randn(3, 5), torch.full((3, 5), math.nan), torch.ones(3, 4)
    transform(library.scale_into)(out, x, SCALE, padded)
    assert_same((out, padded), (joined(x, x), joined(x, torch.ones(3, 4))))


@pytest.mark.parametrize("dim", [0, 1])
def test_on_shards(library, dim):
    x = torch.randn(3, 5)

    def on_rank(mesh):
        wholes = torch.full((3, 5), math.nan), x, torch.ones(3, 4)
        out, given, padded = (spread(each, mesh, [Shard(dim)]) for each in wholes)
        library.scale_into(out, given, spread(SCALE, mesh, [Replicate()]), padded)
        return out.full_tensor()

    assert_same(on_threads((2,), on_rank), [joined(x, x)] * 2)


def test_in_place_and_with_out(library):
    x, y = torch.randn(3, 5), torch.randn(3, 5)
    expected = joined(y, x), joined(x, y)
    buffers = tuple(torch.full((3, 5), math.nan) for _ in range(2))
    library.crossed(x, y, SCALE, out=buffers)
    assert_same(buffers, expected)
    library.crossed_(x, y, SCALE)
    assert_same((y, x), expected)


@pytest.mark.parametrize(
    ("axes", "expr"),
    [("«m d+tail, m d+tail, m d+tail", "x + y"), ("«m d+tail, d+tail, m d", "x + y")],
)
def test_a_tail_with_no_clear_source_is_refused(capsys, tmp_path, axes, expr):
    spec = f"""\
- op : f
  args : (Tensor out, Tensor x, Tensor y, int d)
  mutates : out
  infer_meta :
    axes : "{axes} ->"
  kernel :
    expr : out = {expr}
"""
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": spec}, "bad-axes", "`+out_tail`")
