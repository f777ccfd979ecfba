"""`scan` and the running forms, one step after the other."""

from collections.abc import Callable

import torch
from torch import Tensor

from opwright.testing.tensors import is_inexact


def _stepwise(step: Callable[..., Tensor], state: Tensor, *terms: Tensor) -> Tensor:
    """Return the state after each step along the first dim."""
    states = []
    for own in zip(*(each.unbind() for each in terms), strict=True):
        states.append(state := step(state, *own))
    return torch.stack(states) if states else step(state, *terms)


def _widened(x: Tensor) -> Tensor:
    return x if is_inexact(x.dtype) else x.long()


def _logcumsumexp(x: Tensor) -> Tensor:
    """torch's own has a second derivative that is NaN where the incoming gradient is zero."""
    x = x if is_inexact(x.dtype) else x.double()
    return torch.cat([x[:1], _stepwise(torch.logaddexp, x[0], x[1:])]) if len(x) else x


def _scan(a: Tensor, b: Tensor, start: Tensor) -> Tensor:
    a, b, start = (_widened(each) for each in torch.broadcast_tensors(a, b, start))
    return _stepwise(lambda h, a, b: a * h + b, start[0] if len(start) else start, a, b)


#: Each runs forward along the first dim.
RUNNING: dict[str, Callable[..., Tensor]] = {
    "cumsum": lambda x: x.cumsum(0),
    "cumprod": lambda x: _stepwise(torch.mul, _widened(x.new_ones(())), _widened(x)),
    "cummax": lambda x: x.cummax(0).values,
    "cummin": lambda x: x.cummin(0).values,
    "logcumsumexp": _logcumsumexp,
    "scan": _scan,
}


def running(name: str, terms: list[Tensor], dim: int, *, reverse: bool) -> Tensor:
    flipped = [0] if reverse else []
    found = RUNNING[name](*(each.movedim(dim, 0).flip(flipped) for each in terms))
    return found.flip(flipped).movedim(0, dim)
