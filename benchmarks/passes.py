"""Verifies and times the forward and the backward pass of one function beside its peers."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from measure import in_turns
from opwright.runtime.adapters.plain_graphs import by_inductor

Function = Callable[..., Any]


def compiled(function: Function) -> Function:
    return by_inductor(function, fullgraph=True)


def outputs(function: Function, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    results = function(*inputs)
    return results if isinstance(results, tuple) else (results,)


def both_passes(
    function: Function, inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor]:
    results = outputs(function, inputs)
    return [*results, *torch.autograd.grad(results, inputs, grads)]


def verify(
    ours: Function,
    plain: Function,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    roundings: int = 1,
) -> None:
    """Against the plain code in float32, to a rounding or two at the size of the largest value."""
    wide = [each.detach().float().requires_grad_() for each in inputs]
    exact = both_passes(plain, wide, [grad.float() for grad in grads])
    for found, expected in zip(both_passes(ours, inputs, grads), exact, strict=True):
        allowed = roundings * max(torch.finfo(found.dtype).eps, 1e-5) * expected.abs().max().item()
        assert (found.float() - expected).abs().max() <= allowed


def timed(
    functions: Sequence[Function], inputs: Sequence[Tensor], grads: Sequence[Tensor], kept: int = 0
) -> Iterator[tuple[str, list[list[float]]]]:
    """The forward records a graph, as in training. The last `kept` results stay alive."""
    results = deque[object](maxlen=kept)

    def work(function: Function, *arguments: Any) -> Callable[[], None]:
        return lambda: results.append(function(*arguments))

    yield "forward", in_turns(*(work(function, *inputs) for function in functions))
    graphs = [outputs(function, inputs) for function in functions]
    differentiate = partial(torch.autograd.grad, retain_graph=True)
    yield "backward", in_turns(*(work(differentiate, each, inputs, grads) for each in graphs))
