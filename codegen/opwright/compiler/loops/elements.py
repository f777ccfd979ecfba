"""Rewrites a tensor formula as what is computed at one point of its loops.

Afterwards `take` and `unstack` have sunk into the `load` of each tensor, and the only other nodes
that name axes are `index`, `stack`, and the reductions, whose results are read by a `load` too.
"""

from collections.abc import Iterator, Sequence
from itertools import product, takewhile
from math import inf

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.deviations import in_one_pass
from opwright.compiler.forms.gather import LOAD, TAKE
from opwright.compiler.forms.leaves import INDEX, INPUT, TRUE, constant, index, size
from opwright.compiler.forms.powers import POWERS, exponent_in
from opwright.compiler.forms.reductions import SUM, Reducer, Reduction, is_computed, is_source
from opwright.compiler.forms.stack import STACK
from opwright.compiler.ir.expr import Expr, postorder, substitute
from opwright.compiler.loops.masks import Masks
from opwright.compiler.loops.nesting import Nesting, bundle_of, lane_group
from opwright.compiler.loops.scatters import Scattering
from opwright.compiler.passes.affine import affine_in
from opwright.compiler.passes.lower import Program


class TooLargeError(Exception):
    """Each `take` of a computed value copies that value's graph, so a chain of them may explode."""


def _is_mask(node: Expr, axis: str) -> bool:
    if node.op not in fn.COMPARISONS or not is_computed(node):
        return False
    return all(affine_in(each, axis) for each in node.args if axis in each.axes)


class Elements:
    """It gives up once it has copied `most_copies` nodes."""

    def __init__(self, program: Program, nesting: Nesting, most_copies: float = inf) -> None:
        self._copies_left = most_copies
        self.typed, self.kind_of = program.typer.lower, program.typer.kind_of
        self.nesting, self.counts, self.masks = nesting, nesting.counts, Masks(self)
        #: The size of each axis that a form has made for itself.
        self.extents: dict[str, Expr] = {}
        #: Those that count the terms of a position, if a position with none is still read.
        self.read_when_empty: set[str] = set()
        for axis in nesting.bundles:
            last = fn.ADD(size(axis), constant(self.counts[axis] - 1))
            count = fn.FLOOR_DIVIDE(last, constant(self.counts[axis]))
            self.extents[bundle_of(axis)] = self.typed(count)
        self._program, self.frame = program, program.typer.frame
        self._new: dict[Expr, Expr] = {}
        #: The names that the author gave to the new nodes.
        self.names: dict[Expr, str] = {}

    def _lowered(self, node: Expr) -> Expr:
        if node.over == self.nesting.long and (found := in_one_pass(node)):
            op, value = found
            return self.load(op(self._new[value], over=node.over))
        return node.op.lower(node, [self._new[arg] for arg in node.args], self)

    def of(self, root: Expr) -> Expr:
        for node in postorder([root], self._new.__contains__):
            new = self._new[node] = self.typed(self._lowered(node))
            if node in self._program.names and new.args:
                self.names.setdefault(new, self._program.names[node])
        return self._new[root]

    def renamed(self, old: Expr, new: Expr) -> Expr:
        """Return `new` typed, and let it have the name of `old`."""
        new = self.typed(new)
        if old in self.names and new.args:
            self.names.setdefault(new, self.names[old])
        return new

    def size(self, axis: str) -> Expr:
        return self.extents.get(axis) or size(axis)

    def first_joined(self, axis: str) -> str:
        """Return the outermost of the axes that may join this one. Only its loop never grows."""
        return lane_group(self._program, self.nesting, axis)[0]

    def fixed(self, axis: str, position: int) -> Expr:
        """Return a position along an axis that has no loop."""
        place = constant(position)
        if axis in self.nesting.bundles:
            first = fn.MULTIPLY(index(bundle_of(axis)), constant(self.counts[axis]))
            place = self.typed(fn.ADD(first, place) if position else first)
        return self.clamped(place, axis) if self.nesting.may_lack(axis, position) else place

    def exists(self, axes: Sequence[str]) -> list[Expr]:
        """Return, for each of `parts` along these axes, whether it is no mere repetition."""
        short = self.nesting.short
        positions = (at.get(short, -1) for at, _ in self.unrolled([], axes))
        tests = ((fn.LESS(constant(at), size(short)), at) for at in positions)
        return [
            self.typed(test if self.nesting.may_lack(short, at) else TRUE) for test, at in tests
        ]

    def unrolled(
        self, values: Sequence[Expr], axes: Sequence[str]
    ) -> Iterator[tuple[dict[str, int], list[Expr]]]:
        """Yield each position along those of `axes` that have no loop, with the values there."""
        fixed = [axis for axis in axes if axis in self.counts]
        for positions in product(*(range(self.counts[axis]) for axis in fixed)):
            found = list(values)
            for axis, position in zip(fixed, positions, strict=True):
                found = [self.at(each, axis, self.fixed(axis, position)) for each in found]
            yield dict(zip(fixed, positions, strict=True)), found

    def at(self, root: Expr, axis: str, position: Expr, unclamped: Expr | None = None) -> Expr:
        """Return `root` at one position along `axis`.

        A reduction is read there, unless the axis has no loop. It is then made anew. A mask on the
        axis may test the position `unclamped`, so that it can still bound a loop. So may a window,
        which has a clamp of its own, so that it can still slide.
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
            if unclamped and node.op is LOAD:
                for place, own in enumerate(node.over, 1):
                    if self._slides(node.args[place], own, axis):
                        moved = substitute(node.args[place], {index(axis): unclamped})
                        args[place] = self.typed(moved)
            if node.op is INDEX:
                moved = position
            elif unclamped and _is_mask(node, axis):
                moved = substitute(node, {index(axis): unclamped})
            elif node.op is STACK and node.over == (axis,):
                moved = args[int(position.value.real)]
            elif node.op is LOAD and axis in args[0].axes and axis not in node.over:
                moved = LOAD(*args, position, over=(*node.over, axis))
            else:
                moved = node.with_args(args)
            new[node] = self.renamed(node, moved)
        return new.get(root, root)

    def _slides(self, position: Expr, along: str, axis: str) -> bool:
        """Whether it is `clamped` for `along`, and follows from no more than `axis` and numbers."""
        if position.op is not fn.MAXIMUM or position.args[0].op is not fn.MINIMUM:
            return False
        bare = position.args[0].args[0]
        is_affine = is_computed(bare) and affine_in(bare, axis)
        return bool(is_affine) and position is self.clamped(bare, along)

    def when_at(self, root: Expr, axis: str, position: Expr) -> Expr:
        """Undo `at`, for the turns of a loop along `axis` that are at `position`."""
        new = {position: self.typed(index(axis))}
        for node in postorder([root], lambda each: each is position or is_source(each)):
            moved = node.with_args(new.get(arg, arg) for arg in node.args)
            if node.op is LOAD:
                places = dict(zip(node.over, moved.args[1:], strict=True))
                places = {a: at for a, at in places.items() if (a, at) != (axis, new[position])}
                moved = LOAD(node.args[0], *places.values(), over=tuple(places))
            new[node] = self.renamed(node, moved)
        return new.get(root, root)

    def scattered(self, node: Expr, value: Expr, position: Expr, summed: Sequence[str]) -> Expr:
        return Scattering(node, summed, self.kind_of(value), self).of(value, position)

    def is_taken(self, node: Expr, axis: str) -> bool:
        """Whether the formula reads `node` at positions along `axis`."""
        takes = (n for n in postorder(self._program.outputs) if n.op is TAKE and axis in n.over)
        return node in postorder(each.args[0] for each in takes)

    def clamped(self, position: Expr, axis: str) -> Expr:
        """An index that `where` leaves unused may be anything, but it is still read."""
        last = fn.SUBTRACT(self.size(axis), constant(1))
        return self.typed(fn.MAXIMUM(fn.MINIMUM(position, last), constant(0)))

    def parts(self, value: Expr, axes: Sequence[str]) -> list[Expr]:
        """Return `value` at each position along those of `axes` that have no loop."""
        return [part for _, (part,) in self.unrolled([value], axes)]

    def load(self, source: Expr) -> Expr:
        return self.typed(LOAD(source, over=()))

    def _innermost(self, term: Expr, over: set[str]) -> set[str]:
        """Return those of `over` whose loops lie inside all the other loops of a typed term."""
        return {*takewhile(over.__contains__, reversed(self.nesting.loops(term.axes | over)))}

    def in_turn(self, term: Expr, over: set[str]) -> list[set[str]]:
        """The innermost loops reduce in registers, and the others then add to an array."""
        innermost = self._innermost(self.typed(term), over)
        return [each for each in (innermost, over - innermost) if each]

    def accumulated(self, op: Reduction, value: Expr, axes: Sequence[str]) -> Expr:
        """Reduce `value` along those of `axes` that have a loop."""
        over, value = set(axes) - self.counts.keys(), self.typed(value)
        groups = self.in_turn(value, over)
        is_plain = op is SUM and self.nesting.on_gpu and groups == [self._innermost(value, over)]
        if is_plain and (exponent := exponent_in(value, over, self)):
            return self.load(POWERS(exponent, over=over))
        for group in groups:
            # Pieces of a mean divide by true sizes, but a loop may take over the turns of the next.
            if isinstance(op, Reducer) and not (op.averages and len(groups) > 1):
                value = self.masks.reduced(op, value, group) or self.load(op(value, over=group))
            else:
                value = self.load(op(value, over=group))
        return value
