"""The shape rule of a tensor formula, which also says where each axis lies in each tensor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import prod
from typing import Any

import torch

from opwright.axes.binding import BoundAxes
from opwright.axes.model import ELLIPSIS, Decided, Pattern, Size, axis_names
from opwright.base.op_table import Formula, Op, Saved
from opwright.runtime.calling.python_modules import PythonModules
from opwright.runtime.calling.values import kind_of
from opwright.runtime.planning.blocks import BlockPlan, Call, plan_blocks
from opwright.runtime.planning.dynamic_sizes import DynamicSizes
from opwright.runtime.planning.nestings import NestingPicker, Place, in_kernel_order
from opwright.runtime.planning.requirements import Facts
from opwright.runtime.planning.shape_rules import BoundPlan, ShapeRule
from opwright.shapes.plan import Input, Meta, Shape, ShapeError, accumulator, same_shape
from opwright.shapes.symbolic import expect

# The bytes of the saved reductions, as a share of those of their terms. A shorter row is still in
# the L1 cache when the backward walks it again, which costs less than another tensor does.
_MOST_SAVED = 1 / 128


@dataclass(frozen=True, slots=True)
class Placed:
    #: Of each axis, in the kernel's order, and of the dims that `...` stands for.
    sizes: Sequence[int]
    rest: Shape
    #: For each axis of each output, then of each input, and then of each reduction it can save.
    operands: Sequence[Sequence[Place]]
    #: For each output with a tail: its number, where the tail starts, and the position of the
    #: argument that it comes from, or else -1.
    tails: Sequence[tuple[int, int, int]]
    #: The nesting of the CPU's loops, and for each operand the axis that should be dense, or -1.
    nesting: int
    lines: Sequence[int]
    #: For each of those axes, whether the kernel takes elements that lie a few bytes apart.
    spaced: Sequence[bool]
    may_overwrite: bool
    #: The reductions that a call which records a gradient saves: all of them, or none.
    saved: Sequence[Meta] = ()
    #: If it is set, the call runs in blocks, and not by its own kernel.
    blocks: BlockPlan | None = None


def axis_sizes(bound: BoundAxes, axes: Sequence[str]) -> dict[str, int]:
    known = {**bound.sizes, ELLIPSIS: prod(bound.leading)}
    return {axis: int(axis) if axis.isdigit() else known[axis] for axis in axes}


def _places(items: Decided, shape: Shape | None, sizes: Mapping[str, int]) -> Iterator[Place]:
    dim, rest_dims = 0, 0 if shape is None else len(shape) - len(items) + 1
    for item in items:
        if isinstance(item, Size):
            factors = [sizes[axis] for axis in item.axes]
            yield from (
                Place(size, dim, prod(factors[at + 1 :]), -1) for at, size in enumerate(factors)
            )
        else:
            yield Place(sizes[ELLIPSIS], dim, 1, rest_dims)
        dim += 1 if isinstance(item, Size) else rest_dims


def _run(x: torch.Tensor, bound: BoundAxes, name: str) -> int | None:
    """Return how many positions of `...` lie at one stride in a tensor, unless all of them do."""
    items, count, first = bound.inputs[name], 1, 0
    if items[:1] != (ELLIPSIS,):
        return None
    end = x.dim() - len(items) + 1
    own = [x.stride(end - 1 - at) * (n > 1) for at, n in enumerate(bound.own_leading[name][::-1])]
    for size, stride in zip_longest(reversed(bound.leading), own, fillvalue=0):
        first = stride if count == 1 else first
        if size > 1 and stride != first * count:
            return count
        count *= size
    return None


def _with_saved(
    placed: Placed,
    saved: Sequence[Saved],
    sizes: Mapping[str, int],
    swaps: Mapping[str, str],
    dtype: str,
) -> Placed:
    """Add the operands of the reductions. Only a row's length decides whether they are saved."""
    metas, places, share = list[Meta](), list(placed.operands), 0.0
    for each in saved:
        shape = [size for a in each.axes for size in (placed.rest if a == ELLIPSIS else [sizes[a]])]
        items = tuple(axis if axis == ELLIPSIS else Size((axis,)) for axis in each.axes)
        places.append(in_kernel_order(each.axes, [*_places(items, tuple(shape), sizes)], swaps))
        own = accumulator(dtype) if each.dtype == "accumulate" else each.dtype
        metas.append(Meta(tuple(shape), own))
        row_bytes = prod(sizes[axis] for axis in each.over) * getattr(torch, dtype).itemsize
        share += getattr(torch, own).itemsize / max(row_bytes, 1)
    lines = [*placed.lines, *[-1] * len(saved)]  # so nothing asks whether they are `spaced`
    return replace(
        placed, operands=places, lines=lines, saved=metas if share <= _MOST_SAVED else ()
    )


class TensorRule(ShapeRule):
    """`handles` has the C++ runtime's entry for each op. Only a rule that plans calls needs it."""

    def __init__(
        self,
        label: str,
        op: Op,
        overload: Any,
        modules: PythonModules,
        handles: Mapping[str, object] | None = None,
    ) -> None:
        assert isinstance(op.kernel, Formula)
        super().__init__(label, op, overload, modules)
        self._kernel, self._order = op.kernel, op.kernel.axes or ()
        self._picker = NestingPicker(op, self._names, self._tensors)
        self._is_batched = op.kernel.batched
        self._is_backward = op.is_backward
        self._has_mask, self._handles = bool(op.output_mask), handles or {}

    def bind(self, named: Mapping[str, Any]) -> BoundAxes:
        """Every axis gets a size. One that only absent tensors have is 1."""
        assert self._axes
        bound = BoundAxes(self._axes, self._tensors, named, self._shapes.sizes)
        needed = () if self._is_backward else axis_names(self._axes.outputs[: self._declared])
        for axis in (each for each in needed if each != ELLIPSIS and each not in bound.sizes):
            raise ShapeError(f"no tensor that was given has the axis `{axis}`")
        bound.fill_absent(axis_names(self._axes.patterns))
        for axis, size in axis_sizes(bound, self._order).items():
            if not expect(size >= 0):
                raise ShapeError(f"axis `{axis}` cannot have size {size}")
            if axis in self._shapes.filled and not expect(size > 0):
                raise ShapeError(f"axis `{axis}` is empty, and so has no largest or smallest value")
        return bound

    def bind_sample(self, arguments: Sequence[Any]) -> BoundAxes:
        """For the op that `vmap` calls, these are the axes of one sample."""
        named = self.described(arguments)
        for name, value in named.items():
            if self._is_batched and isinstance(value, Input):
                named[name] = replace(value, shape=value.shape[1:])
        return self.bind(named)

    def _check_requirements(self, bound: BoundAxes) -> None:
        names = dict(zip(self._shapes.arguments, self._names, strict=False))
        facts = Facts(
            {names[name]: value for name, value in bound.arguments.items()},
            axis_sizes(bound, self._order),
            {names[name]: dims for name, dims in bound.own_leading.items()},
        )
        for requirement in self._shapes.requirements:
            facts.check(requirement)

    def _placed(self, bound: BoundAxes, arguments: Sequence[Any], dtype: str) -> Placed | None:
        sizes = axis_sizes(bound, self._order)
        if not all(type(each) is int for each in (*sizes.values(), *bound.leading)):
            return None
        places = [[*_places(items, bound.shape(items), sizes)] for items in bound.outputs]
        for name, items in bound.inputs.items():
            places.append([*_places(items, getattr(bound.arguments[name], "shape", None), sizes)])
        if blocks := self._blocks(bound, arguments, sizes, dtype):
            tails, lines = self.tails(bound), [-1] * len(places)
            return Placed(
                [*sizes.values()], bound.leading, places, tails, 0, lines, (), False, (), blocks
            )
        nesting, own_sizes, own_places, lines, spaced, swaps = self._picker.pick(
            arguments, sizes, places
        )
        may_overwrite = not nesting or self._kernel.nestings[nesting].may_overwrite
        tails = self.tails(bound)
        placed = Placed(
            own_sizes, bound.leading, own_places, tails, nesting, lines, spaced, may_overwrite
        )
        if self._kernel.saved and (not nesting or self._kernel.nestings[nesting].saves):
            return _with_saved(placed, self._kernel.saved, sizes, swaps, dtype)
        return placed

    def _blocks(
        self, bound: BoundAxes, arguments: Sequence[Any], sizes: Mapping[str, int], dtype: str
    ) -> BlockPlan | None:
        variant = self._kernel.variants.get(kind_of(getattr(torch, dtype)))
        named = zip(self._shapes.arguments, arguments, strict=False)
        tensors = {name: each for name, each in named if isinstance(each, torch.Tensor)}
        if not (variant and variant.blocks) or any(each.is_meta for each in tensors.values()):
            return None
        outputs, mask = self._shapes.outputs, arguments[-1] if self._has_mask else -1
        operands = {**dict(zip(outputs, bound.outputs, strict=True)), **bound.inputs}
        call = Call(
            {name: Pattern(items).axes for name, items in operands.items()},
            [name for at, name in enumerate(outputs) if mask >> at & 1],
            bound.arguments,
            sizes,
            dtype,
            all(each.is_cpu for each in tensors.values()),
            {name for name, each in tensors.items() if each.is_contiguous()},
            min(filter(None, (_run(x, bound, name) for name, x in tensors.items())), default=None),
        )
        return plan_blocks(variant.blocks, call, self._handles)

    def tails(self, bound: BoundAxes) -> list[tuple[int, int, int]]:
        shapes, starts = self._shapes, map(bound.front, bound.outputs)
        sources = {output: shapes.arguments.index(name) for output, name in shapes.tails.items()}
        return [
            (at, start, sources.get(output, -1))
            for at, (output, start) in enumerate(zip(shapes.outputs, starts, strict=True))
            if start is not None
        ]

    def _plan(
        self, arguments: Sequence[Any], named: Mapping[str, Any], dtype: str, dynamic: DynamicSizes
    ) -> BoundPlan:
        batch: Shape = ()
        if self._is_batched:
            tensors = {name: each for name, each in named.items() if isinstance(each, Input)}
            batch = next(iter(tensors.values())).shape[:1]
            if not all(batch and same_shape(each.shape[:1], batch) for each in tensors.values()):
                raise ShapeError("each tensor must have the batch as its first dim")
            samples = {name: replace(each, shape=each.shape[1:]) for name, each in tensors.items()}
            named = {**named, **samples}
        self._check_requirements(bound := self.bind(named))
        plan = bound.plan([None] * len(bound.outputs), dtype)
        if batch:
            metas = [Meta(batch + x.shape, dtype) for x in plan.outputs if isinstance(x, Meta)]
            plan = replace(plan, outputs=metas, leading={})
        return replace(
            self._bind(plan, named, dtype, dynamic), placed=self._placed(bound, arguments, dtype)
        )
