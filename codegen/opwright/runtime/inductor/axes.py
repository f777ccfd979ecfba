"""What a traced tensor formula uses for the forms that name axes.

Each value has one dim for each axis of the formula, of size 1 where it lacks that axis.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from opwright.axes.model import ELLIPSIS, Decided, Pattern
from opwright.runtime.adapters.compiler_internals import always_holds
from opwright.runtime.inductor.numbers import UntraceableError
from opwright.runtime.inductor.positions import extremes_by, overwritten, ranked
from opwright.runtime.inductor.scans import running
from opwright.runtime.inductor.tracing import Tracing, Use
from opwright.runtime.own_ops.index_check import checked
from opwright.runtime.own_ops.stored_value import stored
from opwright.shapes.symbolic import known

#: The axis in front of all others, in the op that `vmap` calls.
BATCH = "<batch>"
# On the CPU, Inductor adds thousands of terms one by one. A sum of more than this is in float64.
MOST_TERMS = 2**15
# torch's other reductions take one dim.
_ALONG_SEVERAL = frozenset({"sum", "mean", "amax", "amin", "any", "all"})


class TracingAxes(Tracing):
    def __init__(
        self, plain: Tracing, sizes: Mapping[str, int], leading: Sequence[int], op: str
    ) -> None:
        vars(self).update(vars(plain), _int=torch.int64)
        self._sizes, self._leading, self._op = sizes, leading, op
        self._order = list(sizes)
        self._batch = (BATCH,) if BATCH in sizes else ()
        self._batch_shape = [sizes[axis] for axis in self._batch]
        self._checks: list[Tensor] = []

    def aligned(self, x: Tensor, items: Decided) -> Tensor:
        """An argument, with its dims split into axes."""
        axes = (*self._batch, *Pattern(items).axes)
        if items[:1] == (ELLIPSIS,) and self._leading:
            shape = (*self._batch_shape, *self._leading, *x.shape[x.dim() - len(items) + 1 :])
            while x.dim() < len(shape):
                x = x.unsqueeze(len(self._batch))
            x = x.expand(shape)
        return self._spread(x, axes)

    def _spread(self, x: Tensor, axes: Sequence[str]) -> Tensor:
        """`x` has the elements along `axes`, in that order."""
        split = x.reshape([self._sizes[axis] for axis in axes])
        moved = split.permute([axes.index(axis) for axis in self._order if axis in axes])
        return moved[tuple(slice(None) if axis in axes else None for axis in self._order)]

    def arranged(self, x: Tensor, items: Decided, shape: Sequence[int]) -> Tensor:
        """The reverse, for a result."""
        axes, shape = (*self._batch, *Pattern(items).axes), (*self._batch_shape, *shape)
        lacking = [dim for dim, axis in enumerate(self._order) if axis not in axes]
        return (
            self._along(x, axes).permute([*map(self._order.index, axes), *lacking]).reshape(shape)
        )

    def _along(self, x: Tensor, axes: Sequence[str]) -> Tensor:
        """`x`, repeated along those of the axes that it lacks."""
        x = x if x.dim() else x.reshape([1] * len(self._order))
        return x.expand([size if axis in axes else -1 for axis, size in self._sizes.items()])

    def size(self, axis: str) -> Any:
        return self.unfrozen(self._sizes[axis])

    def index(self, axis: str) -> Tensor:
        positions = torch.arange(self._sizes[axis], device=self._device)
        return positions[tuple(slice(None) if each == axis else None for each in self._order)]

    def reduce(self, function: str, x: Tensor, *axes: str) -> Tensor:
        if len(axes) > 1 and function not in _ALONG_SEVERAL:
            return self.reduce(function, self.reduce(function, x, axes[0]), *axes[1:])
        dims = tuple(map(self._order.index, axes))
        whole, dim = self._along(x, axes), dims if function in _ALONG_SEVERAL else dims[0]
        if function.endswith(("max", "min")) and any(
            always_holds(self._sizes[a] == 0) for a in axes
        ):
            # The plan has raised, unless only a branch that is not taken asks for it.
            zeros = whole.sum(dim, keepdim=True)
            return zeros.long() if function.startswith("arg") else zeros
        is_widened = (
            function in ("sum", "mean") and x.dtype == torch.float32 and self._is_long(axes)
        )
        result: Tensor = getattr(torch, function)(
            whole.double() if is_widened else whole, dim, keepdim=True
        )
        return result.float() if is_widened else result

    def _is_long(self, axes: Sequence[str]) -> bool:
        """Whether a sum along these axes may have too many terms for float32."""
        if not self._is_tuned:
            return False
        is_short = prod(self._sizes[axis] for axis in axes) <= MOST_TERMS
        return not (known if self.use is Use.FUSED else always_holds)(is_short)

    def dot(self, a: Tensor, b: Tensor, batch: str, rows: str, columns: str, terms: str) -> Tensor:
        """Each text has some axes. Only `a` has the rows, and only `b` the columns."""
        groups = [[*self._batch, *batch.split()], rows.split(), columns.split(), terms.split()]
        has_matmul = a.is_floating_point() or a.is_cpu or self.use is Use.ONNX
        if not (rows and columns and has_matmul):
            return self.reduce("sum", a * b, *groups[3])

        def matrices(x: Tensor, *which: int) -> Tensor:
            axes = [axis for at in which for axis in groups[at]]
            dims = [*map(self._order.index, dict.fromkeys([*axes, *self._order]))]
            sizes = (prod(self._sizes[axis] for axis in groups[at]) for at in which)
            return self._along(x, axes).permute(dims).reshape(*sizes)

        kept = [axis for group in groups[:3] for axis in group]
        result = torch.bmm(matrices(a, 0, 1, 3), matrices(b, 0, 3, 2))
        return self._spread(result, kept)

    def stored(self, x: Tensor) -> Tensor:
        """Otherwise Inductor computes it again in each loop, where the last bits may differ."""
        return stored(x) if self.use.is_inductor and x.is_floating_point() else x

    def centre(self, x: Tensor, *axes: str) -> Tensor:
        """A mean that is exact for equal values."""
        return self.reduce("mean", x.double(), *axes).to(x.dtype)

    def share(self, x: Tensor, *axes: str) -> Tensor:
        power = self.exp(self._along(x, axes))
        return power / self.reduce("sum", power, *axes)

    def running(self, form: str, axis: str, *terms: Tensor, reverse: bool) -> Tensor:
        if self.use is Use.FUSED:
            raise UntraceableError  # the kernel takes one pass, and stores no states
        terms = tuple(self._along(each, [axis]) for each in terms)
        dim, is_packaged = self._order.index(axis), self.use is Use.PACKAGED
        return running(form, terms, self.index(axis), dim, reverse=reverse, is_packaged=is_packaged)

    def unstack(self, x: Tensor, axis: str, position: int) -> Tensor:
        return self._along(x, [axis]).narrow(self._order.index(axis), position, 1)

    def stack(self, axis: str, *parts: Tensor) -> Tensor:
        alike = torch.broadcast_tensors(*(self._along(each, ()) for each in parts))
        if self._is_tuned and len(parts) == 2 and axis != self._order[-1]:
            # On the CPU, Inductor would write a `cat` to memory, and end the fused loop there.
            return torch.where(self.index(axis) == 0, alike[0], alike[1])
        return torch.cat(alike, self._order.index(axis))

    def check(self, is_wrong: Tensor, position: Tensor, axis: str, subject: str) -> None:
        """Each later `take` depends on this, so that Inductor keeps it."""
        if self.use is not Use.FUSED:  # it pushes the index out of range, for torch's own check
            return self._checks.append(is_wrong.any().long())
        if self._device.type != "cpu":
            raise UntraceableError  # the host would have to wait for the answer
        subject = f"{self._op}: {subject}"
        return self._checks.append(checked(is_wrong, position, subject, axis, self._sizes[axis]))

    def _clamped(self, position: Tensor, axis: str) -> Tensor:
        position, size = self._along(position, ()), self._sizes[axis]
        if self.use is Use.FUSED:
            return sum(self._checks, position).clamp(0, size - 1)
        return sum((each * size for each in self._checks), position.clamp(0, size - 1))

    def take(self, x: Tensor, position: Tensor, axis: str) -> Tensor:
        dim = self._order.index(axis)
        x, position = self._along(x, [axis]), self._clamped(position, axis)
        shape = list(torch.broadcast_shapes(x.narrow(dim, 0, 1).shape, position.shape))
        return x.expand([*shape[:dim], -1, *shape[dim + 1 :]]).gather(dim, position.expand(shape))

    def placed(self, position: Tensor) -> Tensor:
        if self.use is Use.FUSED:
            raise UntraceableError  # Inductor's scatters add in no fixed order
        return position

    def scatter(
        self, function: str, x: Tensor, position: Tensor, axis: str, *spread: str
    ) -> Tensor:
        x, position = torch.broadcast_tensors(self._along(x, spread), self._clamped(position, axis))
        if function != "sum":
            dims, size = tuple(map(self._order.index, spread)), self._sizes[axis]
            return extremes_by(function, x, position, dims, self._order.index(axis), size)
        places, shape = [], []
        for each, size in zip(self._order, x.shape, strict=True):
            is_kept = each not in spread and not known(size == 1)
            places.append(
                position if each == axis else self.index(each) if is_kept else self.long(0)
            )
            shape.append(self._sizes[each] if each == axis or is_kept else 1)
        # torch adds the terms one by one, and one position may get millions of them.
        terms = x.double() if x.is_floating_point() else x
        return terms.new_zeros(shape).index_put(tuple(places), terms, accumulate=True).to(x.dtype)

    def put(
        self, target: Tensor, x: Tensor, position: Tensor, counts: Tensor, axis: str, *spread: str
    ) -> Tensor:
        parts = self._along(x, spread), self._clamped(self.placed(position), axis), counts
        dims = tuple(map(self._order.index, spread))
        return overwritten(self._along(target, [axis]), parts, dims, self._order.index(axis))

    def top(self, x: Tensor, into: str, axis: str) -> Tensor:
        whole, dim = self._along(self.placed(x), [axis]), self._order.index(axis)
        best = ranked(whole, dim, self._sizes[into], is_onnx=self.use is Use.ONNX)
        return best.transpose(dim, self._order.index(into))
