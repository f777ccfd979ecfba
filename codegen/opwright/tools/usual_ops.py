"""The forms as one would write them in torch, to be timed beside a kernel.

An export must give the kernel's ties, sums and random numbers, at a cost that a peer need not pay.
"""

import torch
from torch import Tensor

from opwright.runtime.inductor.axes import TracingAxes

#: The nodes of these forms give the state before each step.
_FIRST_STATES = {"cumprod": 1.0, "cummax": -torch.inf, "cummin": torch.inf}


class UsualOps(TracingAxes):
    def random_uniform(self, key: Tensor, stream: Tensor, position: Tensor) -> Tensor:
        return torch.rand(position.shape, dtype=self._float, device=self._device)

    def running(self, form: str, axis: str, *terms: Tensor, reverse: bool) -> Tensor:
        if form not in ("cumsum", *_FIRST_STATES) or not terms[0].is_floating_point():
            return super().running(form, axis, *terms, reverse=reverse)
        x, dim = self._along(terms[0], [axis]), self._order.index(axis)
        found = getattr(torch, form)(x.flip(dim) if reverse else x, dim)
        states: Tensor = found if isinstance(found, Tensor) else found.values
        if form in _FIRST_STATES:
            first = torch.full_like(states.narrow(dim, 0, 1), _FIRST_STATES[form])
            states = torch.cat([first, states.narrow(dim, 0, x.shape[dim] - 1)], dim)
        return states.flip(dim) if reverse else states

    def top(self, x: Tensor, into: str, axis: str) -> Tensor:
        dim = self._order.index(axis)
        best = self._along(x, [axis]).topk(self._sizes[into], dim).indices
        return best.transpose(dim, self._order.index(into))

    def scatter(
        self, function: str, x: Tensor, position: Tensor, axis: str, *spread: str
    ) -> Tensor:
        if function != "sum" or len(spread) != 1:
            return super().scatter(function, x, position, axis, *spread)
        x, places = torch.broadcast_tensors(self._along(x, spread), self._clamped(position, axis))
        dim, into = self._order.index(spread[0]), self._order.index(axis)
        sums = x.new_zeros([*x.shape[:dim], self._sizes[axis], *x.shape[dim + 1 :]])
        return sums.scatter_add(dim, places, x).transpose(dim, into)
