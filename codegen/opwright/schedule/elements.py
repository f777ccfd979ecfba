"""Rewrites a tensor formula as what is computed at one point of its loops.

Afterwards `take` and `unstack` have sunk into the `load` of each tensor, and the only other nodes
that name axes are `index`, `stack`, and the reductions, whose results are read by a `load` too.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import product
from math import inf, prod

from opwright.formula.expr import REDUCTIONS, Expr, along, call, constant, postorder, size
from opwright.formula.lower import Program

_JOINED_BY = {
    "sum": "add",
    "mean": "add",
    "centre": "add",
    "amax": "maximum",
    "amin": "minimum",
    "peak": "maximum",
}


def is_source(node: Expr) -> bool:
    """Whether its elements are read from memory, or from an accumulator."""
    return node.op in REDUCTIONS or node.op in ("tensor", "put")


def _load(source: Expr) -> Expr:
    return along("load", source, over=())


class TooLargeError(Exception):
    """Each `take` of a computed value copies that value's graph, so a chain of them may explode."""


class Elements:
    """It gives up once it has copied `most_copies` nodes."""

    def __init__(self, program: Program, most_copies: float = inf) -> None:
        assert program.typer.frame
        self._copies_left = most_copies
        self._typed = program.typer.lower
        self._frame = program.typer.frame
        self._counts = self._frame.counts
        self._written_names = program.names
        self._new: dict[Expr, Expr] = {}
        #: The names that the author gave to the new nodes.
        self.names: dict[Expr, str] = {}

    def of(self, root: Expr) -> Expr:
        for node in postorder([root], self._new.__contains__):
            new = self._new[node] = self._typed(self._node(node, [self._new[a] for a in node.args]))
            if node in self._written_names and new.args:
                self.names.setdefault(new, self._written_names[node])
        return self._new[root]

    def unrolled(
        self, values: Sequence[Expr], axes: Sequence[str]
    ) -> Iterator[tuple[dict[str, int], list[Expr]]]:
        """Yield each position along those of `axes` that have no loop, with the values there."""
        fixed = [axis for axis in axes if axis in self._counts]
        for positions in product(*(range(self._counts[axis]) for axis in fixed)):
            found = list(values)
            for axis, position in zip(fixed, positions, strict=True):
                found = [self._at(each, axis, constant(position)) for each in found]
            yield dict(zip(fixed, positions, strict=True)), found

    def _at(self, root: Expr, axis: str, position: Expr) -> Expr:
        """A reduction is made anew for each position along a fixed axis, and else read there."""
        is_fixed = axis in self._counts

        def stays(node: Expr) -> bool:
            is_stored = is_source(node) and (node.op == "tensor" or not is_fixed)
            return is_stored or axis not in node.axes

        new: dict[Expr, Expr] = {}
        nodes = postorder([root], stays)
        self._copies_left -= len(nodes)
        if self._copies_left < 0:
            raise TooLargeError
        for node in nodes:
            args = [new.get(arg, arg) for arg in node.args]
            if node.op == "index":
                moved = position
            elif node.op == "stack" and node.over == (axis,):
                moved = args[int(position.value.real)]
            elif node.op == "load" and axis in args[0].axes and axis not in node.over:
                moved = along("load", *args, position, over=(*node.over, axis))
            else:
                moved = node.with_args(args)
            new[node] = self._typed(moved)
            if node in self.names and new[node].args:
                self.names.setdefault(new[node], self.names[node])
        return new.get(root, root)

    def _clamped(self, position: Expr, axis: str) -> Expr:
        """An index that `where` leaves unused may be anything, but it is still read."""
        last = call("subtract", size(axis), constant(1))
        return self._typed(call("maximum", call("minimum", position, last), constant(0)))

    def _parts(self, value: Expr, axis: str) -> list[Expr]:
        return [part for _, (part,) in self.unrolled([value], [axis])]

    def _take(self, value: Expr, position: Expr, axis: str) -> Expr:
        if axis not in self._counts:
            return self._at(value, axis, self._clamped(position, axis))
        chosen, *others = self._parts(value, axis)
        for number, part in enumerate(others, 1):
            chosen = call("where", call("equal", position, constant(number)), part, chosen)
        return chosen

    def _put(self, value: Expr, position: Expr, axis: str, spread: Sequence[str]) -> Expr:
        if axis in self._counts:
            tests = (call("equal", position, constant(n)) for n in range(self._counts[axis]))
            parts = (self._typed(call("where", test, value, constant(0.0))) for test in tests)
            return along(
                "stack", *(self._reduce("sum", each, spread) for each in parts), over=[axis]
            )
        over = (axis, *(each for each in spread if each not in self._counts))
        pairs = self.unrolled([value, self._clamped(position, axis)], spread)
        return reduce(
            partial(call, "add"), (_load(along("put", *pair, over=over)) for _, pair in pairs)
        )

    def _best_of_few(self, op: str, value: Expr, axis: str) -> Expr:
        (best, *others), found = self._parts(value, axis), constant(0)
        for number, part in enumerate(others, 1):
            beats = call("greater" if op == "argmax" else "less", part, best)
            is_first_nan = call("greater", call("isnan", part), call("isnan", best))
            wins = call("bitwise_or", beats, is_first_nan)
            best, found = (
                call("where", wins, part, best),
                call("where", wins, constant(number), found),
            )
        return call("to_long", found)

    def _reduce(self, op: str, value: Expr, axes: Sequence[str]) -> Expr:
        if op in ("argmax", "argmin") and axes[0] in self._counts:
            return self._best_of_few(op, value, axes[0])
        if op in _JOINED_BY:
            parts = [part for _, (part,) in self.unrolled([value], axes)]
            value = reduce(partial(call, _JOINED_BY[op]), parts)
            if op in ("mean", "centre") and len(parts) > 1:
                value = call("divide", value, constant(prod(self._counts.get(a, 1) for a in axes)))
        over = set(axes) - self._counts.keys()
        loops = [a for a in self._frame.ordered(value.axes | over) if a not in self._counts]
        # The innermost loops reduce in registers, and the others then add to an array.
        innermost: set[str] = set()
        while loops and loops[-1] in over:
            innermost.add(loops.pop())
        for group in filter(None, (innermost, over - innermost)):
            value = _load(along(op, value, over=group))
        return value

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        op, over = node.op, node.over
        if op == "tensor":
            return _load(node)
        if op == "detach":
            return args[0]
        if op == "unstack":
            return self._at(args[0], over[0], constant(node.value))
        if op == "take":
            return self._take(args[0], args[1], over[0])
        if op == "put":
            return self._put(args[0], args[1], over[0], over[1:])
        if op == "share":
            power = self._typed(call("exp", *args))
            return call("multiply", power, call("reciprocal", self._reduce("sum", power, over)))
        if op in ("any", "all"):
            found = args[0] if op == "any" else call("bitwise_not", *args)
            top = self._reduce("amax", self._typed(call("float", found)), over)
            return call("greater" if op == "any" else "less_equal", top, constant(0.0))
        return self._reduce(op, args[0], over) if op in REDUCTIONS else node.with_args(args)
