"""Rewrites a tensor formula as what is computed at one point of its loops.

Afterwards `take` and `unstack` have sunk into the `load` of each tensor, and the only other nodes
that name axes are `index`, `stack`, and the reductions, whose results are read by a `load` too.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import inf

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import INDEX, INPUT, constant, size
from opwright.compiler.forms.reductions import Reduction, is_source
from opwright.compiler.forms.stack import STACK
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.passes.lower import Program


class TooLargeError(Exception):
    """Each `take` of a computed value copies that value's graph, so a chain of them may explode."""


class Elements:
    """It gives up once it has copied `most_copies` nodes."""

    def __init__(self, program: Program, most_copies: float = inf) -> None:
        self._copies_left = most_copies
        self.typed = program.typer.lower
        self._frame = program.typer.frame
        self.counts = self._frame.counts
        self._written_names = program.names
        self._new: dict[Expr, Expr] = {}
        #: The names that the author gave to the new nodes.
        self.names: dict[Expr, str] = {}

    def of(self, root: Expr) -> Expr:
        for node in postorder([root], self._new.__contains__):
            new = self._new[node] = self.typed(
                node.op.lower(node, [self._new[a] for a in node.args], self)
            )
            if node in self._written_names and new.args:
                self.names.setdefault(new, self._written_names[node])
        return self._new[root]

    def unrolled(
        self, values: Sequence[Expr], axes: Sequence[str]
    ) -> Iterator[tuple[dict[str, int], list[Expr]]]:
        """Yield each position along those of `axes` that have no loop, with the values there."""
        fixed = [axis for axis in axes if axis in self.counts]
        for positions in product(*(range(self.counts[axis]) for axis in fixed)):
            found = list(values)
            for axis, position in zip(fixed, positions, strict=True):
                found = [self.at(each, axis, constant(position)) for each in found]
            yield dict(zip(fixed, positions, strict=True)), found

    def at(self, root: Expr, axis: str, position: Expr) -> Expr:
        """Return `root` at one position along `axis`.

        A reduction is read there, unless the axis has no loop. It is then made anew.
        """
        is_fixed = axis in self.counts

        def stays(node: Expr) -> bool:
            is_stored = is_source(node) and (node.op is INPUT or not is_fixed)
            return is_stored or axis not in node.axes

        new: dict[Expr, Expr] = {}
        nodes = postorder([root], stays)
        self._copies_left -= len(nodes)
        if self._copies_left < 0:
            raise TooLargeError
        for node in nodes:
            args = [new.get(arg, arg) for arg in node.args]
            if node.op is INDEX:
                moved = position
            elif node.op is STACK and node.over == (axis,):
                moved = args[int(position.value.real)]
            elif node.op is LOAD and axis in args[0].axes and axis not in node.over:
                moved = LOAD(*args, position, over=(*node.over, axis))
            else:
                moved = node.with_args(args)
            new[node] = self.typed(moved)
            if node in self.names and new[node].args:
                self.names.setdefault(new[node], self.names[node])
        return new.get(root, root)

    def clamped(self, position: Expr, axis: str) -> Expr:
        """An index that `where` leaves unused may be anything, but it is still read."""
        last = fn.SUBTRACT(size(axis), constant(1))
        return self.typed(fn.MAXIMUM(fn.MINIMUM(position, last), constant(0)))

    def parts(self, value: Expr, axes: Sequence[str]) -> list[Expr]:
        """Return `value` at each position along those of `axes` that have no loop."""
        return [part for _, (part,) in self.unrolled([value], axes)]

    def load(self, source: Expr) -> Expr:
        return LOAD(source, over=())

    def accumulated(self, op: Reduction, value: Expr, axes: Sequence[str]) -> Expr:
        """Reduce `value` along those of `axes` that have a loop."""
        over = set(axes) - self.counts.keys()
        loops = [a for a in self._frame.ordered(value.axes | over) if a not in self.counts]
        # The innermost loops reduce in registers, and the others then add to an array.
        innermost: set[str] = set()
        while loops and loops[-1] in over:
            innermost.add(loops.pop())
        for group in filter(None, (innermost, over - innermost)):
            value = self.load(op(value, over=group))
        return value
