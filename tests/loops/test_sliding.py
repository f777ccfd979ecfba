"""Windows that slide along a tensor, with any stride, padding and dilation."""

from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import opwright
from opwright.compiler.ir.expr import Kind
from opwright.compiler.loops.nesting import nestings_of
from opwright.compiler.loops.schedule import schedule_of
from opwright.project import open_project
from opwright.runtime.library import kernel_sources
from opwright.runtime.planning.nestings import NestingPicker
from support.nested import assert_exact_gradients, assert_rounds_from_float64
from support.on_host import load_emulated
from support.projects import run_cli, write_project

pytestmark = [pytest.mark.xdist_group("sliding"), pytest.mark.slow]

SPEC = """
- op : pool
  args : (Tensor x, int width, int stride, int padding, int dilation)
  output : Tensor(out)
  infer_meta :
    axes : "c h w -> c i j"
    sizes :
      r : width
      s : width
      i : "(h + 2 * padding - dilation * (width - 1) - 1) // stride + 1"
      j : "(w + 2 * padding - dilation * (width - 1) - 1) // stride + 1"
  kernel :
    expr : |
      rows = take(x, index(i) * stride + index(r) * dilation - padding, over=h, fill=-inf)
      window = take(rows, index(j) * stride + index(s) * dilation - padding, over=w, fill=-inf)
      out = max(window, over=(r, s))
    dtypes : [float32]
  backward : auto

- op : strided
  doc : Its window's axis comes last in the alphabet, and only its step is not 1.
  args : (Tensor x, Tensor taps, int count, int step, int first)
  output : Tensor(out)
  infer_meta :
    axes : "c t, c w -> c o"
    sizes : {o : count}
  kernel :
    expr : sum(take(x, index(o) * step + index(w) + first, over=t, fill=0) * taps, over=w)
    dtypes : [float32]
  backward : auto

- op : moving_max
  args : (Tensor x, int w)
  output : Tensor(out)
  infer_meta :
    axes : "t -> o"
    sizes : {o : "t - w + 1"}
  kernel :
    expr : max(take(x, index(o) + index(w), over=t), over=w)
    dtypes : [float32]
  backward : auto

- op : box
  doc : Its takes come in the other order, and a fill that is not 0 must count for each row.
  args : (Tensor x, int height, int width, int stride, int padding)
  output : Tensor(average), Tensor(total)
  infer_meta :
    axes : "c h w -> c i j, c i j"
    sizes :
      r : height
      s : width
      i : "(h + 2 * padding - height) // stride + 1"
      j : "(w + 2 * padding - width) // stride + 1"
  kernel :
    expr : |
      down = index(i) * stride + index(r) - padding
      across = index(j) * stride + index(s) - padding
      average = mean(take(take(x * x, across, over=w, fill=0), down, over=h, fill=0), over=(r, s))
      total = sum(take(take(x, across, over=w, fill=1), down, over=h, fill=1), over=(r, s))
    dtypes : [float32]

- op : framed
  doc : Its padding counts, and its loops come in another order than those of `box`.
  args : (Tensor x, int a, int e)
  output : Tensor(largest), Tensor(total)
  infer_meta :
    axes : "c h w -> c i j, i j"
    sizes : {i : "h + 5 - a", j : "w + 5 - e"}
  kernel :
    expr : |
      rows = take(x, index(i) + index(a) - 2, over=h, fill=1)
      window = take(rows, index(j) + index(e) - 2, over=w, fill=1)
      largest = max(window, over=(a, e))
      total = sum(window, over=(c, a, e))
    dtypes : [float32]

- op : slide
  args : (Tensor x, int count, int step, int first)
  output : Tensor(out)
  infer_meta :
    axes : "c t -> c o"
    sizes : {o : count}
  kernel :
    expr : take(x, step * index(o) + first, over=t, fill=-1)
    dtypes : [float64, bfloat16, int8, int64]

- op : resumed
  args : (Tensor x, Tensor start, Tensor taps)
  output : Tensor(out)
  infer_meta :
    axes : "c t, c past, w -> c t"
    sizes : {past : "w - 1", p : "t + w - 1"}
  kernel :
    expr : |
      before = take(start, index(p), over=past, fill=0)
      padded = before + take(x, index(p) - size(past), over=t, fill=0)
      out = tanh(sum(take(padded, index(t) + index(w), over=p) * taps, over=w))
    dtypes : [float32]
  backward : auto
"""


@pytest.fixture(scope="module", params=["native", "cuda_on_host"])
def sliding(request, tmp_path_factory):
    load = opwright.load if request.param == "native" else load_emulated
    return load(write_project(tmp_path_factory.mktemp("sliding"), SPEC), f"sliding_{request.param}")


@pytest.mark.parametrize("width", [1, 3, 6, 7, 9])
def test_a_pool_of_any_shape(sliding, width):
    for stride, dilation, columns in product([1, 2, 3], [1, 2], [17, 40, 131]):
        around = torch.full([2, 19, columns + 40], torch.nan)
        x = around[..., 20:-20].normal_()
        shape = width, stride, width // 2, dilation
        assert torch.equal(sliding.pool(x, *shape), functional.max_pool2d(x, *shape))


@pytest.mark.parametrize("width", [2, 3, 6])
def test_the_gradient_of_a_pool(sliding, width):
    for stride, dilation, columns in product([1, 2, 3], [1, 2], [17, 131]):
        shape = {"width": width, "stride": stride, "padding": width // 2, "dilation": dilation}
        assert_exact_gradients(
            partial(sliding.pool, **shape),
            lambda x, shape=shape: functional.max_pool2d(x, *shape.values()),
            torch.randperm(2 * 19 * columns).view(2, 19, columns).float(),
        )


# Beyond 32 taps, the sums carry their errors.
@pytest.mark.parametrize("taps", [1, 5, 33])
@pytest.mark.parametrize("step", [-2, 0, 1, 2, 7, 2**40])
def test_the_gradient_of_a_window_with_any_step(sliding, taps, step):
    for size, first in product([3, 150], [-40, 0, 1, 120]):
        at = step * torch.arange(70)[:, None] + torch.arange(taps) + first

        def plain(x, weight, at=at, size=size):
            window = torch.where((at >= 0) & (at < size), x[:, at.clamp(0, size - 1)], 0)
            return (window * weight[:, None]).sum(-1)

        given = (torch.randint(-9, 10, (2, each)).float() for each in (size, taps))
        op = partial(sliding.strided, count=70, step=step, first=first)
        assert_exact_gradients(op, plain, *given)


def test_the_gradient_of_a_moving_maximum(sliding):
    plain = lambda x: functional.max_pool1d(x[None], 11, 1)[0]  # noqa: E731
    assert_exact_gradients(partial(sliding.moving_max, w=11), plain, torch.randperm(999).float())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_gradient_of_a_window_walks_its_row_for_each_position(tmp_path, device):
    project = open_project(write_project(tmp_path, SPEC), package="walked")
    ops = {op.name: op for op in project.generate(tmp_path).library.ops}
    for name, both in (("strided", "to"), ("moving_max", "to"), ("pool", "wj"), ("pool", "hi")):
        kernel = ops[f"{name}_grad"].formula
        for nesting in nestings_of(kernel, device):
            steps = schedule_of(kernel, Kind.FLOATING, nesting).steps
            assert not any({*both} <= {*step.domain} for step in steps), (name, nesting)


@pytest.mark.parametrize(("height", "width"), [(1, 3), (4, 2), (3, 7), (11, 11)])
def test_sums_over_a_window_with_padding(sliding, height, width):
    for stride, columns in product([1, 2, 11], [0, 1, 40, 131]):
        x = torch.randint(-9, 10, (2, 13, columns)).float()
        zeros, ones = (functional.pad(x, [6] * 4, value=fill) for fill in (0, 1))
        average, total = sliding.box(x, height, width, stride, 6)
        shape = (height, width), stride
        assert torch.equal(average, functional.avg_pool2d(zeros * zeros, *shape))
        assert torch.equal(total, functional.avg_pool2d(ones, *shape, divisor_override=1))


@pytest.mark.parametrize("nesting", range(4))
def test_a_padding_that_counts_in_each_order_of_loops(sliding, monkeypatch, nesting):
    monkeypatch.setattr(NestingPicker, "_fastest", lambda *_: (nesting, {}))
    for a, e in [(3, 3), (2, 11)]:
        x = torch.randint(-9, 3, (2, 7 + nesting, 20)).float()  # a new size asks the picker again
        window = functional.pad(x, [2] * 4, value=1).unfold(1, a, 1).unfold(2, e, 1)
        largest, total = sliding.framed(x, a, e)
        assert torch.equal(largest, window.amax((3, 4)))
        assert torch.equal(total, window.sum((0, 3, 4)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8, torch.int64])
def test_a_step_and_a_start_may_be_any_numbers(sliding, dtype):
    steps, firsts = [-2, 0, 1, 2, 5, 2**40, 2**63 - 1], [-(2**63), -40, -3, 0, 1, 90, 2**63 - 1]
    for size, gap, step, first in product([3, 64, 100], [1, 2], steps, firsts):
        x = torch.randint(100, (2, size * gap)).to(dtype)[:, ::gap]
        at = step * torch.arange(70) + first
        expected = torch.where((at >= 0) & (at < size), x[:, at.clamp(0, size - 1)], -1)
        assert torch.equal(sliding.slide(x, 70, step, first), expected), (size, gap, step, first)


# A GPU holds the sums of the last row in global memory, and those of the others in shared memory.
@pytest.mark.parametrize(("length", "width"), [(1, 4), (64, 1), (64, 11), (77, 4), (16_000, 3)])
def test_a_window_over_a_padded_row(sliding, length, width):
    def plain(x, start, taps):
        return functional.conv1d(torch.cat([start, x], 1)[:, None], taps[None, None])[:, 0].tanh()

    torch.manual_seed(0)
    inputs = [torch.randn(each).requires_grad_() for each in ([3, length], [3, width - 1], [width])]
    assert_rounds_from_float64(sliding.resumed, plain, inputs, torch.float32)


def test_a_pool_reduces_whole_rows_before_it_slides(capsys, tmp_path):
    _, text, _ = run_cli(
        capsys, "explain", "pool", write_project(tmp_path, SPEC), "--package=pools"
    )
    assert "pass 1 along w: reads x; adds to max over r" in text


def test_a_window_is_neither_gathered_nor_checked(sliding):
    sources = {each.op: each for each in kernel_sources(sliding.__name__, "cpu")}
    for name in ("pool", "slide", "resumed", "resumed_grad"):
        (text,) = (t for path, t in sources[name].files.items() if Path(path).stem == name)
        assert ".shifted(" in text
        assert ".gather(" not in text
        assert ("check_index" in text) == (name == "resumed")  # it has a `take` with no `fill`
