"""Puts the values of a cut into steps, so that few kernels walk the same block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opwright.compiler.blocks.cut import Cut
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.expr import Expr, postorder, substitute
from opwright.compiler.ir.frame import Frame

# The turns within one depth.
_EARLY, _CHECK, _USUAL = range(3)


@dataclass(frozen=True, slots=True, order=True)
class Place:
    """Values in one place share a kernel."""

    depth: int
    turn: int
    kind: str
    #: All that the step runs along.
    axes: tuple[str, ...]


def leaves_of(value: Expr) -> list[Expr]:
    return [node for node in postorder([value]) if node.op is INPUT]


def _span(value: Expr) -> frozenset[str]:
    return frozenset[str]().union(*(n.axes.union(n.over) for n in postorder([value])))


class Order:
    """Each value is added after those that it needs."""

    def __init__(self, found: Cut, frame: Frame) -> None:
        self._cut, self._frame = found, frame
        self._values: dict[str, Expr] = {}
        self.places: dict[str, Place] = {}

    def _depth(self, value: Expr, turn: int) -> int:
        """Waiting for an early value would part a loss from the kernel of its gradient."""
        at_hand = () if turn == _EARLY else self._cut.early
        needs = (each.name for each in leaves_of(value) if each.name in self.places)
        return max((self.places[n].depth + (n not in at_hand) for n in needs), default=0)

    def add(self, name: str, value: Expr, axes: Sequence[str], *, is_check: bool) -> Expr:
        """Return `value`, with the early values of its own kernel in place of their leaves."""
        depth = self._depth(value, turn := _CHECK if is_check else _USUAL)
        is_copy = value.op is INPUT and value.name in self._cut.leaves.parts
        kind = "product" if name in self._cut.products else "copy" if is_copy else "kernel"
        early = {
            leaf: self._values[leaf.name]
            for leaf in leaves_of(value)
            if leaf.name in self._cut.early and self.places[leaf.name].depth == depth
        }
        # A kernel that reduces a row has it at hand for the next walk.
        walks_on = any(n.op is not TAKE and _span(n) == _span(value) for n in early.values())
        if name in self._cut.early or (walks_on and kind == "kernel" and not is_check):
            value, turn = substitute(value, early), _EARLY
        self._values[name] = value
        self.places[name] = Place(depth, turn, kind, self._frame.ordered(_span(value).union(axes)))
        return value

    def _readers(self, name: str) -> set[str]:
        found = {name}
        for each, value in self._values.items():
            if any(leaf.name in found for leaf in leaves_of(value)):
                found.add(each)
        return found - {name}

    def _postponed(self, name: str) -> int:
        """Return the depth of the first kernel that walks a tensor of this value's anyway."""
        own, value = self.places[name], self._values[name]
        depth = self._depth(value, own.turn)
        alike = {n for n, each in self.places.items() if each.axes == own.axes and n != name}
        if (own.turn, own.kind) != (_USUAL, "kernel") or not alike.isdisjoint(self._readers(name)):
            return depth
        walked = {leaf for leaf in leaves_of(value) if leaf.axes == {*own.axes}}
        others = (self.places[n] for n in alike if walked.intersection(leaves_of(self._values[n])))
        depths = (each.depth for each in others if replace(each, depth=own.depth) == own)
        return min((each for each in depths if each >= depth), default=depth)

    def steps(self) -> Iterator[tuple[Place, list[str]]]:
        """Call it once all values are added, since a later one can postpone an earlier one."""
        groups: dict[tuple[Place, str], list[str]] = {}
        for name in self.places:
            place = self.places[name] = replace(self.places[name], depth=self._postponed(name))
            groups.setdefault((place, name * (place.kind != "kernel")), []).append(name)
        return ((place, names) for (place, _), names in sorted(groups.items()))
