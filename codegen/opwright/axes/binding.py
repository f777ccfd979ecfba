"""Matches the tensors of a call with named axes. Shapes, vmap and sharding read the result."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opwright.axes.model import ABSENT, ELLIPSIS, Axes, Decided, Size
from opwright.axes.sizes import Sizes, derived_sizes, equations, names_in, size_text, size_value
from opwright.shapes.plan import (
    Input,
    Meta,
    Shape,
    ShapeError,
    ShapePlan,
    broadcast,
    check_axis,
    same_shape,
)
from opwright.shapes.symbolic import expect, known


def _is_integer(value: object) -> bool:
    """An axis may share its name with an argument that is not one."""
    return type(value) is int or type(value).__name__ == "SymInt"


class BoundAxes:
    """The axes of one call: each branch is chosen, and each factor has a size.

    `arguments` has an Input for each tensor, and the value of each attribute. `stated` has the
    sizes that the spec or its formula gives.
    """

    def __init__(
        self,
        axes: Axes,
        tensors: Sequence[str],
        arguments: Mapping[str, Any],
        stated: Sizes,
    ) -> None:
        self.arguments = arguments
        patterns = zip(tensors, axes.inputs, strict=False)
        self.inputs = {name: pattern.decided(arguments) for name, pattern in patterns}
        self.outputs = [pattern.decided(arguments) for pattern in axes.outputs]
        self.sizes = {name: value for name, value in arguments.items() if _is_integer(value)}
        self._origins: dict[str, object] = dict.fromkeys(self.sizes, "the attributes")
        self._stated, self._unsolved = stated, equations(stated)
        self._solve()
        self._dims: list[tuple[Size, int, Input]] = []
        self._tails: dict[str, tuple[int, object]] = {}
        self._ellipses: list[tuple[Shape, Input]] = []
        # The runtime expands single tensors, at the front. Others must have all of `...` already.
        exact: set[str] = set()
        for name, items in self.inputs.items():
            is_list = isinstance(value := arguments[name], list)
            for tensor in value if is_list else [value] * (value is not None):
                self._match(tensor, items)
                if is_list or items[:1] != (ELLIPSIS,):
                    exact.add(tensor.name)
        while self._dims:
            dim = min(self._dims, key=lambda each: self._turn(each[0]))
            self._dims = [other for other in self._dims if other is not dim]
            self._bind(*dim)
            self._solve()
        #: The dims that `...` stands for.
        self.leading = broadcast(self._ellipses)
        for dims, tensor in self._ellipses:
            if tensor.name in exact and not same_shape(dims, self.leading):
                raise ShapeError(f"`...` is {list(self.leading)}, but {list(dims)} in {tensor}")

    def _solve(self) -> None:
        """Apply each stated size whose names all have their values by now."""
        while ready := [each for each in self._unsolved if self.sizes.keys() >= names_in(each[1])]:
            self._unsolved.remove(ready[0])
            axis, term = ready[0]
            size = size_value(axis, term, self.sizes)
            origin = "the spec" if isinstance(term, int) else f"the spec, as `{size_text(term)}`"
            if axis in self.sizes:
                check_axis(axis, (size, origin), (self.sizes[axis], self._origins[axis]))
            else:
                self.sizes[axis], self._origins[axis] = size, origin

    def fill_absent(self, axes: Iterable[str]) -> None:
        """Give size 1 to each of these axes that only absent tensors have."""
        lacking = [axis for axis in axes if axis != ELLIPSIS and axis not in self.sizes]
        self.sizes.update((axis, 1) for axis in lacking if axis not in self._stated)
        self.sizes = derived_sizes(self._stated, self.sizes)
        self.sizes.update((axis, 1) for axis in lacking if axis not in self.sizes)

    def _match(self, tensor: Input, items: Decided) -> None:
        sizes = [item for item in items if isinstance(item, Size)]
        shape, spare = tensor.shape, len(tensor.shape) - len(sizes)
        if ABSENT in items:
            raise ShapeError(f"`{tensor.name}` must be None for these arguments")
        if spare < 0 or (spare and ELLIPSIS not in items):
            count = f"{'at least ' * (ELLIPSIS in items)}{len(sizes)}"
            pattern = " ".join(map(str, items)) or "()"
            raise ShapeError(f"{tensor} must have {count} dim(s): `{pattern}`")
        if ELLIPSIS in items:
            start = items.index(ELLIPSIS)
            self._ellipses.append((shape[start : start + spare], tensor))
            shape = shape[:start] + shape[start + spare :]
        self._dims += [(size, found, tensor) for size, found in zip(sizes, shape, strict=True)]

    def _unknown(self, size: Size) -> list[str]:
        return [name for name in size.names if name not in self.sizes]

    def _known_product(self, size: Size) -> int:
        return math.prod(f if isinstance(f, int) else self.sizes.get(f, 1) for f in size.factors)

    def _turn(self, size: Size) -> tuple[bool, bool, int]:
        """A dim is bound after those that may give the sizes of its factors."""
        return bool(size.tail), len(self._unknown(size)) > 1, len(size.factors)

    def _bind_tail(self, size: Size, found: int, tensor: Input) -> None:
        if unknown := self._unknown(size):
            raise ShapeError(f"nothing gives the size of `{unknown[0]}`, which {tensor} needs")
        if not expect((spare := found - self._known_product(size)) >= 0):
            least = self._known_product(size)
            raise ShapeError(
                f"axis `{size}` has size {found} in {tensor}, but needs at least {least}"
            )
        first = self._tails.setdefault(size.tail, (spare, tensor))
        check_axis(size.tail, first, (spare, tensor))

    def _bind(self, size: Size, found: int, tensor: Input) -> None:
        unknown, product = self._unknown(size), self._known_product(size)
        if size.tail:
            self._bind_tail(size, found, tensor)
        elif not unknown:
            origin = self._origins[size.names[0]] if size.names else "the spec"
            check_axis(str(size), (product, origin), (found, tensor))
        elif len(unknown) > 1 or known(product <= 0):
            raise ShapeError(f"axis `{size}` of {tensor} cannot be split into its factors")
        elif expect(found % product == 0):
            self.sizes[unknown[0]], self._origins[unknown[0]] = found // product, tensor
        else:
            message = f"axis `{size}` has size {found} in {tensor}"
            raise ShapeError(f"{message}, which is not a multiple of {product}")

    @property
    def own_leading(self) -> dict[str, Shape]:
        """The dims that `...` stands for in each tensor, before they broadcast."""
        return {tensor.name: dims for dims, tensor in self._ellipses}

    def front(self, items: Decided) -> int | None:
        """Return where the tail of the last dim starts, if it has one."""
        last = items[-1] if items else None
        return self._known_product(last) if isinstance(last, Size) and last.tail else None

    def shape(self, items: Decided) -> Shape | None:
        """None for a result that is absent, or that takes a size from an absent tensor."""
        shape: list[int] = []
        for item in items:
            if item == ABSENT or (isinstance(item, Size) and self._unknown(item)):
                return None
            if not isinstance(item, Size):
                shape += self.leading
            elif expect((size := self._known_product(item)) >= 0):
                shape.append(size + self._tails[item.tail][0] if item.tail in self._tails else size)
            else:
                raise ShapeError(f"axis `{item}` cannot have size {size}")
        return tuple(shape)

    def plan(self, counts: Sequence[int | None], dtype: str) -> ShapePlan:
        """`counts` has the length of each output that is a list."""
        # A batch can join `...` only if that is in front wherever it occurs.
        separable = not any(ELLIPSIS in items[1:] for items in self.inputs.values())

        def result(items: Decided, count: int | None) -> Meta | list[Meta] | None:
            if (shape := self.shape(items)) is None:
                return None
            meta = Meta(shape, dtype, batched=separable and items[:1] == (ELLIPSIS,))
            return meta if count is None else [meta] * count

        leading = {
            name: None if isinstance(self.arguments[name], list) else self.shape(items)
            for name, items in self.inputs.items()
            if self.arguments[name] is not None and items[:1] == (ELLIPSIS,)
        }
        return ShapePlan(list(map(result, self.outputs, counts)), leading)
