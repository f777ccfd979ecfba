"""A backward that reads the forward's reductions, or the sum that it has returned."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opwright
from support.nested import assert_rounds_from_float64, results_and_gradients
from support.projects import write_project
from support.tensors import assert_same, leaf, saved_tensors

pytestmark = pytest.mark.xdist_group("saved_values")

LONG = 600
SPEC = """
- op : norm
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta : {axes : "... n, n -> ... n"}
  kernel :
    expr : |
      centred = x - mean(x, over=n)
      out = centred * rsqrt(mean(centred * centred, over=n) + 1e-5) * weight
    dtypes : [float64]
  backward : auto

- op : loss
  args : (Tensor x, Tensor label, bool normalises = true, float cap = 0.0)
  output : Tensor(out)
  infer_meta : {axes : "b s n, b s -> b s", dtypes : {label : int32, out : accumulate}}
  kernel :
    expr : |
      z = x if cap == 0 else cap * tanh(x / cap)
      own = take(z, label, over=n)
      out = where(label < 0, 0, logsumexp(z, over=n) - own if normalises else -own)
    dtypes : [bfloat16, float32]
  backward : auto

- op : add_norm
  args : (Tensor x, Tensor residual)
  output : Tensor(out), Tensor(total)
  infer_meta : {axes : "... n, ... n -> ... n, ... n"}
  kernel :
    expr : |
      total = x + residual
      out = total * rsqrt(mean(total * total, over=n))
    dtypes : [bfloat16, float64]
  inplace : (x -> out), (residual -> total)
  backward : auto
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return opwright.load(write_project(tmp_path_factory.mktemp("saved"), SPEC), "saved_values")


def plain_norm(x, weight):
    return functional.layer_norm(x, weight.shape) * weight


def plain_loss(x, label, normalises=True, cap=0.0):
    x = cap * (x / cap).tanh() if cap else x
    logs = x.log_softmax(-1) if normalises else x
    return functional.nll_loss(logs.transpose(1, 2), label.long(), reduction="none")


def plain_add_norm(x, residual):
    total = x + residual
    return total * (total * total).mean(-1, keepdim=True).rsqrt(), total


def ops_run(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {each.name.partition("::")[2] for each in profile.events() if "saved_" in each.name}


@pytest.mark.parametrize(("length", "count"), [(LONG, 2), (256, 2), (255, 0)])
def test_only_long_rows_save_their_reductions(library, length, count):
    x, weight = leaf(2, 3, length), leaf(length)
    saved = saved_tensors(partial(library.norm, x, weight))
    assert [each.shape for each in saved[2:]] == [(2, 3)] * count
    backward = "_reading_norm_grad" if count else "norm_grad"
    assert ops_run(library.norm(x, weight).sum().backward) == {backward}


@pytest.mark.parametrize("shape", [(LONG,), (2, 3, LONG), (0, LONG)])
def test_a_norm_is_as_in_torch(library, shape):
    arguments = leaf(*shape), leaf(LONG)
    assert_same(*(results_and_gradients(f, arguments) for f in (library.norm, plain_norm)))
    assert torch.equal(library.norm(*arguments), library.norm(*(x.detach() for x in arguments)))


@pytest.mark.slow
def test_a_transposed_norm_saves_too(library):
    arguments = leaf(LONG, 37).T, leaf(LONG)
    assert len(saved_tensors(partial(library.norm, *arguments))) == 4
    assert_same(*(results_and_gradients(f, arguments) for f in (library.norm, plain_norm)))
    assert torch.equal(library.norm(*arguments), library.norm(*(x.detach() for x in arguments)))


@pytest.mark.parametrize("options", [(True, 0.0), (False, 0.0), (True, 3.0)])
@pytest.mark.parametrize(("dtype", "centre"), [(torch.float32, 1e6), (torch.bfloat16, 0)])
def test_a_log_sum_keeps_its_digits(library, dtype, centre, options):
    x = (torch.randn(2, 3, LONG) + centre).to(dtype).requires_grad_()
    label = torch.tensor([[0, 5, -100], [LONG - 1, 7, 8]], dtype=torch.int32)
    saved = saved_tensors(partial(library.loss, x, label, *options))
    assert [each.dtype for each in saved[2:]] == [torch.float32] * 2
    assert_rounds_from_float64(library.loss, plain_loss, (x, label, *options), dtype)


@pytest.mark.slow
def test_the_reductions_are_no_constants_to_a_second_order(library):
    def second(function, x, weight):
        first = torch.autograd.grad(function(x, weight).sin().sum(), (x, weight), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), (x, weight))

    arguments = leaf(3, LONG), leaf(LONG)
    assert_same(*(second(f, *arguments) for f in (library.norm, plain_norm)))


@pytest.mark.slow
def test_nor_to_a_tangent_that_passes_through_the_backward(library):
    x, weight, tangent = leaf(3, LONG), leaf(LONG), leaf(3, LONG).detach()

    def product(function):
        with forward_ad.dual_level():
            out = function(forward_ad.make_dual(x, tangent), weight)
            return forward_ad.unpack_dual(torch.autograd.grad(out, x, tangent)[0]).tangent

    def in_steps(x, weight):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight

    assert_same(product(library.norm), product(in_steps))


@pytest.mark.parametrize("watches_forward", [False, True])
@pytest.mark.parametrize("watches_repetition", [False, True])
def test_a_checkpoint_may_repeat_a_call_under_another_mode(
    library, watches_forward, watches_repetition
):
    def contexts():
        watches = watches_forward, watches_repetition
        return [FlopCounterMode(display=False) if each else nullcontext() for each in watches]

    ours = partial(checkpoint, library.norm, use_reentrant=False, context_fn=contexts)
    arguments = leaf(3, LONG), leaf(LONG)
    assert_same(*(results_and_gradients(f, arguments) for f in (ours, plain_norm)))


@pytest.mark.parametrize("mode", [nullcontext, partial(FlopCounterMode, display=False)])
def test_hooks_may_copy_what_is_saved(library, mode):
    def ours(*arguments):
        with mode(), torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return library.norm(*arguments)

    arguments = leaf(3, LONG), leaf(LONG)
    assert_same(*(results_and_gradients(f, arguments) for f in (ours, plain_norm)))


def test_a_graph_is_kept_or_freed_as_usual(library):
    x = leaf(3, LONG)
    total = library.norm(x, leaf(LONG)).sin().sum()
    first = torch.autograd.grad(total, x, retain_graph=True)
    assert torch.equal(*first, *torch.autograd.grad(total, x))
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()


def test_an_add_and_norm_saves_only_its_sum(library):
    x, residual, results = leaf(3, 9), leaf(3, 9), []
    (saved,) = saved_tensors(lambda: results.extend(library.add_norm(x, residual)))
    out, total = results
    assert saved.data_ptr() == total.data_ptr()
    out, total = library.add_norm(x, residual)
    total += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_an_add_and_norm_is_as_in_torch(library):
    def in_place(x, residual):
        return library.add_norm_(x.clone(), residual.clone())

    arguments = leaf(3, 9), leaf(3, 9)
    expected = results_and_gradients(plain_add_norm, arguments)
    for function in (library.add_norm, in_place):
        assert_same(results_and_gradients(function, arguments), expected)
    arguments = leaf(3, 9), leaf(9)
    assert_same(*(results_and_gradients(f, arguments) for f in (library.add_norm, plain_add_norm)))


def test_a_rounded_sum_gives_a_gradient_as_good_as_that_of_torch(library):
    arguments = [torch.randn(64, LONG).bfloat16().requires_grad_() for _ in range(2)]
    exact = results_and_gradients(plain_add_norm, [each.double() for each in arguments])[-1]
    ours, theirs = (
        (results_and_gradients(f, arguments)[-1] - exact).norm()
        for f in (library.add_norm, plain_add_norm)
    )
    assert ours <= theirs


@pytest.mark.slow
def test_a_second_order_passes_through_the_saved_sum(library):
    assert torch.autograd.gradgradcheck(library.add_norm, (leaf(2, 5), leaf(5)))
