"""Matches the tensors of a call with named axes, and reads off the shapes of its results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opwright.axes.syntax import ABSENT, ELLIPSIS, Axes, Choice, Item, Pattern, Size, Test
from opwright.shapes.plan import (
    Input,
    Meta,
    Plan,
    Shape,
    ShapeError,
    broadcast,
    check_axis,
    same_shape,
)
from opwright.shapes.symbolic import expect, known


def _is_integer(value: object) -> bool:
    """An axis may share its name with an argument that is not one."""
    return type(value) is int or type(value).__name__ == "SymInt"


class _Matcher:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        #: The size of each axis, and where it was found.
        self._sizes: dict[str, tuple[int, object]] = {}
        self._dims: list[tuple[Size, int, Input]] = []
        self.ellipses: list[tuple[Shape, Input]] = []

    def _holds(self, test: Test) -> bool:
        value = self._arguments[test.argument]
        is_equal = value is None if test.value is None else bool(value == test.value)
        return is_equal != test.negated

    def decide(self, items: Sequence[Item]) -> Iterator[Size | str]:
        for item in items:
            if isinstance(item, Choice):
                yield from self.decide(item.then if self._holds(item.test) else item.otherwise)
                continue
            for name in item.names if isinstance(item, Size) else ():
                if _is_integer(self._arguments.get(name)):
                    self._sizes[name] = (self._arguments[name], "the attributes")
            yield item

    def match(self, tensor: Input, items: Sequence[Size | str]) -> None:
        sizes = [item for item in items if isinstance(item, Size)]
        shape, spare = tensor.shape, len(tensor.shape) - len(sizes)
        if ABSENT in items:
            raise ShapeError(f"`{tensor.name}` must be None for these arguments")
        if spare < 0 or (spare and ELLIPSIS not in items):
            count = f"{'at least ' * (ELLIPSIS in items)}{len(sizes)}"
            raise ShapeError(f"{tensor} must have {count} dim(s): `{' '.join(map(str, items))}`")
        if ELLIPSIS in items:
            start = items.index(ELLIPSIS)
            self.ellipses.append((shape[start : start + spare], tensor))
            shape = shape[:start] + shape[start + spare :]
        self._dims += [(size, found, tensor) for size, found in zip(sizes, shape, strict=True)]

    def _unknown(self, size: Size) -> list[str]:
        return [name for name in size.names if name not in self._sizes]

    def _known_product(self, size: Size) -> int:
        numbers = [factor for factor in size.factors if isinstance(factor, int)]
        return math.prod(numbers + [self._sizes[n][0] for n in size.names if n in self._sizes])

    def _bind(self, size: Size, found: int, tensor: Input) -> None:
        unknown, product = self._unknown(size), self._known_product(size)
        if not unknown:
            origin = self._sizes[size.names[0]][1] if size.names else "the spec"
            check_axis(str(size), (product, origin), (found, tensor))
        elif len(unknown) > 1 or known(product <= 0):
            raise ShapeError(f"axis `{size}` of {tensor} cannot be split into its factors")
        elif expect(found % product == 0):
            self._sizes[unknown[0]] = (found // product, tensor)
        else:
            message = f"axis `{size}` has size {found} in {tensor}"
            raise ShapeError(f"{message}, which is not a multiple of {product}")

    def solve(self) -> None:
        while self._dims:
            dim = min(self._dims, key=lambda d: (len(self._unknown(d[0])) > 1, len(d[0].factors)))
            self._dims = [other for other in self._dims if other is not dim]
            self._bind(*dim)

    def shape(self, items: Sequence[Size | str], ellipsis: Shape) -> Shape | None:
        """None for a result that is absent, or that takes a size from an absent tensor."""
        shape: list[int] = []
        for item in items:
            if item == ABSENT or (isinstance(item, Size) and self._unknown(item)):
                return None
            if not isinstance(item, Size):
                shape += ellipsis
            elif expect((size := self._known_product(item)) >= 0):
                shape.append(size)
            else:
                raise ShapeError(f"axis `{item}` cannot have size {size}")
        return tuple(shape)


def decided(pattern: Pattern, arguments: Mapping[str, Any]) -> list[Size | str]:
    """Its items, once the arguments have made each choice."""
    return list(_Matcher(arguments).decide(pattern.items))


def match_axes(
    axes: Axes,
    tensors: Sequence[str],
    arguments: Mapping[str, Any],
    counts: Sequence[int | None],
    dtype: str,
) -> Plan:
    """`counts` has the length of each output that is a list."""
    matcher = _Matcher(arguments)
    tails: dict[str, int | None] = {}  # how many dims follow a leading `...`
    # The runtime expands single tensors, at the front. Others must have all of `...` already.
    exact: set[str] = set()
    separable = True
    for name, pattern in zip(tensors, axes.inputs, strict=False):
        value, items = arguments[name], list(matcher.decide(pattern.items))
        is_list = isinstance(value, list)
        for tensor in value if is_list else [value] * (value is not None):
            matcher.match(tensor, items)
            if is_list or items[:1] != [ELLIPSIS]:
                exact.add(tensor.name)
        if value is not None and items[:1] == [ELLIPSIS]:
            tails[name] = None if is_list else len(items) - 1
        separable &= ELLIPSIS not in items[1:]
    matcher.solve()
    ellipsis = broadcast(matcher.ellipses)
    for dims, tensor in matcher.ellipses:
        if tensor.name in exact and not same_shape(dims, ellipsis):
            raise ShapeError(f"`...` is {list(ellipsis)}, but {list(dims)} in {tensor}")

    def result(pattern: Pattern, count: int | None) -> Meta | list[Meta] | None:
        items = list(matcher.decide(pattern.items))
        if (shape := matcher.shape(items, ellipsis)) is None:
            return None
        meta = Meta(shape, dtype, batched=separable and items[:1] == [ELLIPSIS])
        return meta if count is None else [meta] * count

    def expanded(name: str, tail: int | None) -> Shape | None:
        if tail is None:
            return None
        shape: Shape = arguments[name].shape
        return ellipsis + shape[len(shape) - tail :]

    leading = {name: expanded(name, tail) for name, tail in tails.items()}
    return Plan(list(map(result, axes.outputs, counts)), leading)
