"""The nodes of compiler/forms/scan.py in torch's own ops, which lack most of them in ONNX."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.adapters.compiler_internals import always_holds

# A dynamic size with no stated maximum is taken to be at most 2**32.
_MOST_ROUNDS = 32

#: What a run of steps does to a state: one tensor, or for `scan` a factor and a term.
_Run = tuple[Tensor, ...]


def _extreme(reaches: Callable[[Tensor, Tensor], Tensor]) -> Callable[[_Run, _Run], _Run]:
    return lambda x, y: (torch.where(reaches(y[0], x[0]) | (y[0] != y[0]), y[0], x[0]),)


def _linear(earlier: _Run, later: _Run) -> _Run:
    """The product of many factors may overflow while the state is still zero."""
    factor = torch.where((earlier[1] == 0) & (later[0].abs() == math.inf), 0, later[0])
    return earlier[0] * later[0], factor * earlier[1] + later[1]


#: For each form: the first state, and how two adjacent runs join.
_RULES: dict[str, tuple[float, Callable[[_Run, _Run], _Run]]] = {
    "cumprod": (1, lambda x, y: (x[0] * y[0],)),
    "cummax": (-math.inf, _extreme(torch.ge)),
    "cummin": (math.inf, _extreme(torch.le)),
    "scan": (0, _linear),
}


def _states_before(form: str, runs: _Run, positions: Tensor, dim: int) -> Tensor:
    """Each round joins each run with an earlier one of the same length."""
    first: Any
    (first, join), size = _RULES[form], runs[0].shape[dim]

    if form == "scan":  # an infinite factor makes a NaN of the first state, as in the kernels
        runs = runs[0], torch.where(positions == 0, runs[0] * 0 + runs[1], runs[1])

    def earlier(x: Tensor, distance: int) -> Tensor:
        return x.index_select(dim, (positions.reshape(-1) - distance).clamp(min=0))

    for distance in (2**number for number in range(_MOST_ROUNDS)):
        if always_holds(size <= distance + 1):
            break
        joined = join(tuple(earlier(each, distance) for each in runs), runs)
        pairs = zip(joined, runs, strict=True)
        runs = tuple(torch.where(positions >= distance, new, old) for new, old in pairs)
    if not runs[-1].is_floating_point():
        first = max(-(2**63), min(first, 2**63 - 1))
    return torch.where(positions > 0, earlier(runs[-1], 1), first)


def running(form: str, terms: _Run, positions: Tensor, dim: int, *, reverse: bool) -> Tensor:
    """`positions` counts along `dim`. As in the kernels, a state of floats is a float64."""
    dtype = terms[0].dtype
    terms = tuple(each.double() if each.is_floating_point() else each for each in terms)
    terms = tuple(each.flip(dim) for each in terms) if reverse else terms
    found = (
        terms[0].cumsum(dim) if form == "cumsum" else _states_before(form, terms, positions, dim)
    )
    return (found.flip(dim) if reverse else found).to(dtype)
