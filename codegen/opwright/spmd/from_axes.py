"""The rule that `infer_meta.axes` implies."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from operator import not_
from typing import Any

from opwright.axes.binding import BoundAxes
from opwright.axes.model import ELLIPSIS, Decided, Pattern, Size
from opwright.axes.sizes import Sizes, Term
from opwright.axes.syntax import parse_axes
from opwright.shapes.plan import Input
from opwright.spmd.rule import Dims, Layout, Rule, numbered
from opwright.spmd.specs import TensorSpec


@dataclass(frozen=True, slots=True)
class FromAxes:
    """A hand-written op. The fields after `arguments` are keys of its `infer_meta`."""

    axes: str
    #: The spec's names for the arguments.
    arguments: tuple[str, ...]
    sum_over: tuple[str, ...] = ()
    replicate: tuple[str, ...] = ()
    addends: tuple[str, ...] = ()
    split: tuple[str, ...] = ()
    multipliers: tuple[str, ...] = ()
    sizes: tuple[tuple[str, Term], ...] = ()

    def bind(self, arguments: Mapping[str, Any], tensors: Sequence[str]) -> BoundAxes:
        return bind(self.axes, self.arguments, arguments, tensors, dict(self.sizes))


def _described(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_described(name, item) for item in value]
    return Input(name, value.shape, "") if isinstance(value, TensorSpec) else value


def bind(
    axes: str,
    names: Sequence[str],
    arguments: Mapping[str, Any],
    tensors: Sequence[str],
    sizes: Sizes,
) -> BoundAxes:
    """`names` are the spec's names for the keys of `arguments`, of which `tensors` are some."""
    own = dict(zip(arguments, names, strict=False))
    named = {name: _described(name, arguments[key]) for key, name in own.items()}
    return BoundAxes(parse_axes(axes), [own[each] for each in tensors], named, sizes)


def axis_of(dim: str) -> str:
    return ELLIPSIS if dim.startswith(ELLIPSIS) else dim


class NamedDims:
    """A name for each dim of a call. A product whose slow factor is `splittable` has its name."""

    def __init__(self, bound: BoundAxes, splittable: Collection[str]) -> None:
        self.bound = bound
        # Counted from the end, as broadcasting aligns them.
        self.leading = numbered(len(bound.leading), ELLIPSIS)[::-1]
        self.sizes = {**bound.sizes, **dict(zip(self.leading, bound.leading, strict=True))}
        every = (item for items in (*bound.inputs.values(), *bound.outputs) for item in items)
        products = [each for each in every if isinstance(each, Size) and each.names != [str(each)]]
        fast = {axis for each in products for axis in each.fast_axes}
        slow = {each.axes[0] for each in products if each.axes}.intersection(splittable) - fast
        #: Each shard of a product must hold whole steps of the slow factor.
        self.divides = {axis: self.sizes[axis] for axis in slow if axis in self.sizes}
        self.whole = {name for each in products for name in (str(each), *each.names)} - slow
        self.shapes = list(map(bound.shape, bound.outputs))
        self.inputs = [
            self._layout(items, bound.arguments[name]) for name, items in bound.inputs.items()
        ]
        self.outputs: list[Layout] = [
            None if shape is None else self._dims(items, shape)
            for items, shape in zip(bound.outputs, self.shapes, strict=True)
        ]

    def _name(self, item: Size | str) -> str:
        is_split = isinstance(item, Size) and item.axes and item.axes[0] in self.divides
        return Pattern((item,)).axes[0] if is_split else str(item)

    def _dims(self, items: Decided, shape: Sequence[int]) -> Dims:
        rest = self.leading[len(self.leading) - (len(shape) - len(items) + 1) :]
        names = [n for item in items for n in (rest if item == ELLIPSIS else [self._name(item)])]
        return tuple(
            None if name in rest and size != self.sizes[name] else name
            for name, size in zip(names, shape, strict=True)
        )

    def _layout(self, items: Decided, value: Any) -> Layout:
        if isinstance(value, list):
            return [self._dims(items, each.shape) for each in value]
        return self._dims(items, value.shape) if isinstance(value, Input) else None

    def of(self, axes: Collection[str]) -> list[str]:
        """Return the names of the dims that these axes stand for."""
        return [name for name in self.sizes if axis_of(name) in axes]

    def rule(
        self, split: Collection[str], summed: Collection[str] = (), addends: Collection[str] = ()
    ) -> Rule:
        """A size that an attribute fixes would be wrong for a part, so that axis stays whole."""
        fixed = {name for name, value in self.bound.arguments.items() if isinstance(value, int)}
        return Rule(
            self.inputs,
            self.outputs,
            dict.fromkeys(self.of(summed), "sum"),
            replicated=self.whole | fixed | (self.sizes.keys() - self.of(split)),
            addends=[list(self.bound.inputs).index(name) for name in addends],
            shapes={index: shape for index, shape in enumerate(self.shapes) if shape is not None},
            sizes=self.sizes,
            divides=self.divides,
        )


def _has(items: Decided, axis: str) -> bool:
    return axis in Pattern(items).axes


def _unlisted_tensors(line: FromAxes, bound: BoundAxes, axis: str) -> list[str]:
    """Return the tensors that lack a summed axis, and of which the spec says nothing."""
    return [
        name
        for name, items in bound.inputs.items()
        if bound.arguments[name] not in (None, [])
        and not (_has(items, axis) or name in (*line.addends, *line.multipliers))
    ]


def doubts(line: FromAxes, bound: BoundAxes) -> Iterator[tuple[str, str]]:
    """Yield each axis that the spec says too little about to split it, and what it should say."""
    outputs = [items for items in bound.outputs if bound.shape(items) is not None]
    for axis in (each for each in (ELLIPSIS, *bound.sizes) if each not in line.replicate):
        is_kept, is_summed = any(_has(each, axis) for each in outputs), axis in line.sum_over
        addends = [name for name in line.addends if bound.arguments[name] is not None]
        if is_summed and (names := ", ".join(_unlisted_tensors(line, bound, axis))):
            choice = f"`addends : {names}` for what is added to the sum, or `multipliers : {names}`"
            yield axis, f"add {choice} for what scales it"
        elif is_summed and is_kept and addends:  # all ranks but one get zeros for an addend
            yield axis, f"add `replicate : {axis}`, since an output keeps that axis"
        elif is_kept and axis not in line.split:
            choice = f"`split : {axis}` if the kernel can take parts of that axis one by one"
            yield axis, f"add {choice}, or else `replicate : {axis}`"


def declarations(line: FromAxes, bound: BoundAxes, axis: str) -> Iterator[FromAxes]:
    """Yield each way to end the doubt about an axis, as a line that splits no other."""
    others = tuple(each for each in (ELLIPSIS, *bound.sizes) if each != axis)
    names = _unlisted_tensors(line, bound, axis) if axis in line.sum_over else []
    is_kept = any(_has(items, axis) for items in bound.outputs)
    for adds in product((True, False), repeat=len(names)):
        yield replace(
            line,
            replicate=others,
            split=(*line.split, *[axis] * (is_kept and axis not in line.split)),
            addends=(*line.addends, *compress(names, adds)),
            multipliers=(*line.multipliers, *compress(names, map(not_, adds))),
        )


def axes_rule(line: FromAxes, bound: BoundAxes, *, trusting: bool = False) -> Rule:
    """If `trusting`, it splits the axes in doubt too. That is only good for placing the results."""
    split = {ELLIPSIS, *bound.sizes}.difference(line.replicate)
    if not trusting:
        split -= {axis for axis, _ in doubts(line, bound)}
    return NamedDims(bound, line.split).rule(split, line.sum_over, line.addends)
