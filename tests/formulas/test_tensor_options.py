"""Dims with a tail, and the parts of a formula that a kernel skips or computes only once."""

from functools import partial
from itertools import product

import pytest
import torch

import opwright
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from support.nested import decomposed, results_and_gradients
from support.tensors import assert_same, leaf

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("options")]

SPECS = """
- op : swap_front
  args : (Tensor x, Tensor scale)
  output : Tensor(out)
  infer_meta :
    axes : "... half*d+tail, ... d -> ... half*d+tail"
  kernel :
    expr : |
      a, b = unstack(x, over=half)
      out = stack(b * b * scale, a, over=half)
    dtypes : [float64]
  inplace : (x -> out)
  backward : auto

- op : optional_steps
  args : (Tensor x, Tensor shift, float cap, bool centres = false)
  output : Tensor(out)
  optional : shift, cap
  infer_meta :
    axes : "... n, n -> ... n"
  kernel :
    expr : |
      z = x if cap is None else cap * tanh(x / cap)
      power = exp(z)
      centre = mean(power, over=n)
      wave = where((z > 0) & (shift is not None), sin(sum(z * shift, over=n)), 0)
      out = (power - centre if centres else z) * max(z, over=n) + wave
    dtypes : [float64]
  backward : auto

- op : turn_heads
  args : (Tensor x, Tensor table, Tensor position, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "... h d, p d, ..., d -> ... h d"
    dtypes : {table : [x, accumulate], weight : [x, accumulate], position : int64}
  kernel :
    expr : x * cos(take(table, position, over=p)) * rsqrt(mean(x * x, over=d)) + weight
    dtypes : [bfloat16, float64]
  backward : auto
"""


@pytest.fixture(scope="module")
def library(device):
    library = opwright.load(text=SPECS, package="options")
    wanted = ("swap_front_double_grad", *(n + s for n in library.__all__ for s in ("", "_grad")))
    compile_kernels([each for each in kernel_sources("options", device) if each.op in wanted])
    return library


def swap_front(x, scale):
    a, b, tail = x.tensor_split([scale.shape[-1], 2 * scale.shape[-1]], -1)
    front = b * b * scale
    return torch.cat([front, a.expand_as(front), tail.expand(*front.shape[:-1], -1)], -1)


@pytest.mark.parametrize("tail", [0, 1, 21])
def test_a_tail_passes_through(library, tail):
    ours, inputs = library.swap_front, [leaf(3, 38 + tail), leaf(2, 1, 19)]
    assert_same(*(results_and_gradients(f, inputs) for f in (ours, swap_front)))
    x, scale = (each.detach() for each in inputs)
    assert_same(decomposed(ours, x, scale), expected := swap_front(x, scale))
    assert_same(torch.vmap(ours, (None, 0))(x, scale), expected)
    assert_same(library.swap_front_(x.clone(), scale[0]), expected[0])
    assert_same(ours(x, scale, out=torch.zeros_like(expected)), expected)


def test_the_derivatives_of_a_tail(library):
    inputs = [leaf(2, 7), leaf(2)]
    assert torch.autograd.gradgradcheck(library.swap_front, inputs)
    assert_same(*(torch.func.jacfwd(f)(*inputs) for f in (library.swap_front, swap_front)))


def test_a_dim_that_is_shorter_than_its_front_is_refused(library):
    with pytest.raises(RuntimeError, match=r"`half\*d\+tail` has size 5 .* needs at least 6"):
        library.swap_front(leaf(5), leaf(3))


@pytest.mark.parametrize(("shifts", "cap", "centres"), list(product([0, 1], [None, 1.5], [0, 1])))
def test_each_set_of_options_gets_all_that_it_needs(library, shifts, cap, centres):
    def plain(x, shift=None):
        z = x if cap is None else cap * (x / cap).tanh()
        wave = 0 if shift is None else (z * shift).sum(-1, True).sin() * (z > 0)
        return (z.exp() - z.exp().mean(-1, True) if centres else z) * z.amax(-1, True) + wave

    ours = partial(library.optional_steps, cap=cap, centres=bool(centres))
    inputs = [leaf(3, 37), leaf(37)][: 1 + shifts]
    assert_same(*(results_and_gradients(f, inputs) for f in (ours, plain)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("heads", "width"), [(0, 37), (3, 37), (1, 4100)])
def test_the_heads_of_a_token_share_its_line(library, dtype, heads, width):
    """The table is too large for a copy in another dtype, and the weight is not."""
    position = torch.tensor([499, 0, 499])

    def plain(*inputs):
        x, table, weight = (each.double() for each in inputs)
        turned = x * table[position, None].cos() * (x * x).mean(-1, True).rsqrt()
        return (turned + weight).to(dtype)

    def ours(x, table, weight):
        return library.turn_heads(x, table, position, weight)

    shapes = (3, heads, width), (500, width), (width,)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    assert_same(*(results_and_gradients(f, inputs) for f in (ours, plain)))
