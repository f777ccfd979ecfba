"""Indices as users first write them: with `//` and `%`, and one `take` inside another."""

from itertools import product

import pytest
import torch
from torch.nn import functional

import opwright
from opwright.compiler.ir.expr import Kind
from opwright.compiler.loops.nesting import nestings_of
from opwright.compiler.loops.schedule import schedule_of
from opwright.project import open_project
from opwright.runtime.planning.nestings import NestingPicker
from support.nested import assert_exact_gradients
from support.on_host import load_emulated
from support.projects import write_project

pytestmark = [pytest.mark.xdist_group("indices"), pytest.mark.slow]

SPEC = """
- op : divided
  args : (Tensor x, Tensor y, Tensor like)
  output : Tensor(quotient), Tensor(remainder)
  infer_meta :
    axes : "n, n, () -> n, n"
    dtypes : {x : int64, y : int64, quotient : int64, remainder : int64}
  kernel :
    expr : x // y, x % y
    dtypes : [float32, float64]

- op : resampled
  args : (Tensor x, int count, int up, int down, int first)
  output : Tensor(out)
  infer_meta :
    axes : "b n -> b m"
    sizes : {m : count}
  kernel :
    expr : take(x, (index(m) * up + first) // down % size(n), over=n)
    dtypes : [float32, float64]
  backward : auto

- op : looked_up
  args : (Tensor x, Tensor i, Tensor j, Tensor k)
  output : Tensor(out)
  infer_meta :
    axes : "p q r c, t, t, t -> t c"
    dtypes : &indices {i : int64, j : int64, k : int64}
  kernel :
    expr : take(take(take(x, i, over=p), j, over=q), k, over=r, fill=0)
    dtypes : [float32]
  backward : auto

- op : neighbours
  args : (Tensor x, Tensor i, Tensor j, Tensor k)
  output : Tensor(out)
  infer_meta :
    axes : "b h w, b t, t, b t -> b t"
    dtypes : *indices
  kernel :
    expr : |
      row = take(x, i, over=h)
      out = take(row, j, over=w) * 2 - take(row, k, over=w)
    dtypes : [float32]
  backward : auto

- op : weighted
  args : (Tensor x, Tensor i, Tensor j, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "h w, t, t, t -> t"
    dtypes : {i : int64, j : int64}
  kernel :
    expr : take(take(x, i, over=h, fill=1), j, over=w, fill=1) * weight
    dtypes : [float32]
  backward : auto

- op : confusion
  args : (Tensor a, Tensor b, int p, int q)
  output : Tensor(out)
  infer_meta :
    axes : "t, t -> p q"
  kernel :
    expr : sum(1, over=t, by=a, into=p, where=b == index(q))
    dtypes : [int64]

- op : median
  args : (Tensor x, int w = 5, int k = 3)
  output : Tensor(out)
  infer_meta :
    axes : "b t -> b t"
  kernel :
    expr : |
      best, at = topk(take(x, index(t) + index(w) - 2, over=t, fill=0), over=w, into=k)
      out = take(best, 2, over=k)
    dtypes : [float32]
  backward : auto
"""


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return opwright.load(write_project(tmp_path_factory.mktemp("indices"), SPEC), "indices")


@pytest.fixture(scope="module", params=["native", "cuda_on_host"])
def indices(request, tmp_path_factory):
    if request.param == "native":
        return request.getfixturevalue("native")
    return load_emulated(write_project(tmp_path_factory.mktemp("indices"), SPEC), "indices_on_host")


def whole(*sizes, dtype=torch.float32):
    return torch.randint(-9, 10, sizes).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_division_is_exact_at_any_size(native, dtype):
    near = [2**bits + more for bits in (0, 2, 24, 31, 48, 49, 50, 52, 62) for more in (-1, 0, 1)]
    numbers = [*near, *(-each for each in near), 6, 7 * 2**46 - 1]
    for top, bottom in product(numbers, filter(None, numbers)):
        x, y = top + torch.arange(-8, 11), torch.full([19], bottom)
        quotient, remainder = native.divided(x, y, torch.ones((), dtype=dtype))
        assert torch.equal(quotient, x // y), (top, bottom)
        assert torch.equal(remainder, x % y), (top, bottom)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        native.divided(x, y * (torch.arange(19) != 3), torch.ones((), dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("up", [-1, 0, 1, 2, 9])
def test_positions_that_repeat_wrap_or_turn_round(native, dtype, up):
    for size, gap, down, first in product([3, 16, 70], [1, 2], [1, 2, 5, 32], [-77, 0, 3]):
        at = (torch.arange(131) * up + first) // down % size
        around = torch.full([3, (size + 40) * gap], torch.nan, dtype=dtype)[:, ::gap]
        assert_exact_gradients(
            lambda x, down=down, first=first: native.resampled(x, 131, up, down, first),
            lambda x, at=at: x[:, at],
            around[:, 20:-20].copy_(whole(3, size)),
        )


def _assert_looks_up(ops, columns):
    i, j, k = torch.randint(4, (300,)), torch.randint(5, (300,)), torch.randint(-2, 9, (300,))
    assert_exact_gradients(
        lambda x: ops.looked_up(x, i, j, k),
        lambda x: functional.pad(x, (0, 0, 2, 2))[i, j, k + 2],
        whole(4, 5, 7, columns),
    )


def test_the_gradient_of_nested_takes(indices):
    for columns in (1, 20):
        _assert_looks_up(indices, columns)
    i, j, k = torch.randint(6, (2, 90)), torch.randint(21, (90,)), torch.randint(21, (2, 90))
    b = torch.arange(2)[:, None]
    assert_exact_gradients(
        lambda x: indices.neighbours(x, i, j, k),
        lambda x: x[b, i, j] * 2 - x[b, i, k],
        whole(2, 6, 21),
    )


@pytest.mark.parametrize("shape", [(0, 100_000), (100_000, 0), (3, 4)])
def test_nested_takes_beyond_the_ends_of_a_table(indices, shape):
    i, j = torch.randint(-1, 5, (50,)), torch.randint(-1, 5, (50,)) * (1 + shape[1] // 5)

    def plain(x, weight):
        padded = functional.pad(x, (1, 1, 1, 1), value=1)
        return padded[i.clamp(max=shape[0]) + 1, j.clamp(-1, shape[1]) + 1] * weight

    found = lambda x, weight: indices.weighted(x, i, j, weight)  # noqa: E731
    assert_exact_gradients(found, plain, whole(*shape), whole(50))


@pytest.mark.parametrize("nesting", [1, 2, 3])
def test_that_gradient_in_each_order_of_loops(native, monkeypatch, nesting):
    def forced(picker, *_):
        return min(nesting, len(picker._kernel.nestings) - 1) * picker._is_backward, {}

    monkeypatch.setattr(NestingPicker, "_fastest", forced)
    _assert_looks_up(native, 1 + nesting)  # a new size asks the picker again


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_lookup_costs_a_whole_row_in_the_backward(tmp_path, device):
    project = open_project(write_project(tmp_path, SPEC), package="looked_up")
    ops = {op.name: op for op in project.generate(tmp_path).library.ops}
    for name, table in (("looked_up", "pqr"), ("neighbours", "hw")):
        kernel = ops[f"{name}_grad"].formula
        for nesting in nestings_of(kernel, device):
            domains = ({*s.domain} for s in schedule_of(kernel, Kind.FLOATING, nesting).steps)
            assert not any("t" in each and each & {*table} for each in domains), (name, nesting)


def test_a_count_by_two_indices(indices):
    a, b = torch.randint(7, (500,)), torch.randint(-1, 12, (500,))
    expected = (a * 13 + b + 1).bincount(minlength=91).view(7, 13)[:, 1:-1]
    assert torch.equal(indices.confusion(a, b, 7, 11), expected)


def test_a_median_filter(native):
    assert_exact_gradients(
        native.median,
        lambda x: functional.pad(x, (2, 2)).unfold(1, 5, 1).median(-1).values,
        torch.randperm(80).view(2, 40) + 1.0,
    )
