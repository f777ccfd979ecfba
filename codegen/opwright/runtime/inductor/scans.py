"""The nodes of compiler/forms/scan.py in torch's own ops."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from opwright.runtime.adapters.compiler_internals import always_holds
from opwright.runtime.own_ops.stored_value import stored

# A dynamic size with no stated maximum is taken to be at most 2**32.
_MOST_ROUNDS = 32

#: What a run of steps does to a state: one tensor, or for `scan` a factor and a term.
_Run = tuple[Tensor, ...]
_Join = Callable[[_Run, _Run], _Run]


def _extreme(reaches: Callable[[Tensor, Tensor], Tensor]) -> _Join:
    return lambda x, y: (torch.where(reaches(y[0], x[0]) | (y[0] != y[0]), y[0], x[0]),)


def _linear(earlier: _Run, later: _Run) -> _Run:
    """The product of many factors may overflow while the state is still zero."""
    factor = torch.where((earlier[1] == 0) & (later[0].abs() == math.inf), 0, later[0])
    return earlier[0] * later[0], factor * earlier[1] + later[1]


#: For each form: the first state, and how two adjacent runs join.
_RULES: dict[str, tuple[float, _Join]] = {
    "cumprod": (1, lambda x, y: (x[0] * y[0],)),
    "cummax": (-math.inf, _extreme(torch.ge)),
    "cummin": (math.inf, _extreme(torch.le)),
    "scan": (0, _linear),
}
#: The forms that ATen has, but ONNX lacks.
_IN_ATEN: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cumprod": torch.cumprod,
    "cummax": lambda x, dim: x.cummax(dim)[0],
    "cummin": lambda x, dim: x.cummin(dim)[0],
}


def _shifted(x: Tensor, distance: int, positions: Tensor, dim: int) -> Tensor:
    return x.index_select(dim, (positions.reshape(-1) - distance).clamp(min=0))


def _in_rounds(form: str, runs: _Run, positions: Tensor, dim: int, *, is_packaged: bool) -> Tensor:
    """Return the state after each step but the last. A round doubles the length of each run."""
    if form == "scan":  # an infinite first factor makes a NaN, as in the kernels
        runs = runs[0], torch.where(positions == 0, runs[0] * 0 + runs[1], runs[1])
    if is_packaged:  # Inductor never stores a value that reads no memory, as a fixed factor does
        positions = positions.clamp(max=1).cumsum(dim)
    for distance in (2**number for number in range(_MOST_ROUNDS)):
        if always_holds(runs[0].shape[dim] <= distance + 1):
            break
        earlier = tuple(_shifted(each, distance, positions, dim) for each in runs)
        pairs = zip(_RULES[form][1](earlier, runs), runs, strict=True)
        runs = tuple(torch.where(positions >= distance, new, old) for new, old in pairs)
        if is_packaged:  # or Inductor would inline each round twice into the next
            runs = tuple(map(stored, runs))
    return runs[-1]


def running(
    form: str, terms: _Run, positions: Tensor, dim: int, *, reverse: bool, is_packaged: bool
) -> Tensor:
    """`positions` counts along `dim`. As in the kernels, a state of floats is a float64."""
    dtype = terms[0].dtype
    terms = tuple(each.double() if each.is_floating_point() else each for each in terms)
    terms = tuple(each.flip(dim) for each in terms) if reverse else terms
    if form == "cumsum":
        states = terms[0].cumsum(dim)
    else:
        if is_packaged and form in _IN_ATEN:
            after = _IN_ATEN[form](terms[0], dim)
        else:
            after = _in_rounds(form, terms, positions, dim, is_packaged=is_packaged)
        first = _RULES[form][0]
        first = first if dtype.is_floating_point else max(-(2**63), min(first, 2**63 - 1))
        states = torch.where(positions > 0, _shifted(after, 1, positions, dim), first)
    return (states.flip(dim) if reverse else states).to(dtype)
