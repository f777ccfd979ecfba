"""The things that a kernel's loops do: store an output, add to a reduction, or check an index."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from opwright.compiler.forms.gather import LOAD, SCATTER_ADD
from opwright.compiler.forms.reductions import Accumulating, is_source
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.loops.elements import Elements
from opwright.compiler.passes.indices import UsedIndex, used_indices
from opwright.compiler.passes.lower import Program


@dataclass(frozen=True, eq=False)
class Step:
    #: The axes that it is done along, the outermost first.
    domain: tuple[str, ...]
    values: tuple[Expr, ...]

    @cached_property
    def nodes(self) -> list[Expr]:
        """All that it computes itself."""
        return postorder(self.values, lambda node: node.uniform or is_source(node))

    @cached_property
    def loads(self) -> list[Expr]:
        return [node for node in self.nodes if node.op is LOAD]


@dataclass(frozen=True, eq=False)
class Store(Step):
    output: str
    #: For each value, its position along the axes that have no loop.
    positions: tuple[Mapping[str, int], ...]


@dataclass(frozen=True, eq=False)
class Reduce(Step):
    node: Expr

    @property
    def op(self) -> Accumulating:
        assert isinstance(self.node.op, Accumulating)
        return self.node.op

    @property
    def is_scatter(self) -> bool:
        return self.node.op is SCATTER_ADD

    @property
    def kept(self) -> frozenset[str]:
        """The loops of which each turn gives a result of its own."""
        return self.node.axes.difference(self.node.over)


@dataclass(frozen=True, eq=False)
class Check(Step):
    """Its values are whether an index is wrong, and that index."""

    index: UsedIndex


def _stores(program: Program, frame: Frame, elements: Elements) -> Iterator[Step]:
    for (name, axes), value in zip(frame.outputs.items(), program.outputs, strict=True):
        parts = list(elements.unrolled([elements.of(value)], axes))
        domain = frame.ordered(axis for axis in axes if axis not in frame.counts)
        yield Store(domain, tuple(v for _, (v,) in parts), name, tuple(at for at, _ in parts))


def _checks(program: Program, frame: Frame, elements: Elements) -> Iterator[Step]:
    for used in used_indices(program):
        values = [elements.of(used.is_wrong), elements.of(used.position)]
        axes = frame.ordered(values[0].axes | values[1].axes)
        for _, pair in elements.unrolled(values, axes):
            yield Check(frame.ordered(pair[0].axes | pair[1].axes), tuple(pair), used)


def steps_of(program: Program, elements: Elements, *, checks_indices: bool) -> list[Step]:
    """Each one comes after the reductions that it reads."""
    frame = program.typer.frame
    ends = [
        *(_checks(program, frame, elements) if checks_indices else ()),
        *_stores(program, frame, elements),
    ]
    steps: list[Step] = []
    for node in postorder(value for step in ends for value in step.values):
        if is_source(node) and node.args:
            spread = node.over[node.op is SCATTER_ADD :]
            domain = frame.ordered(set(spread).union(*(arg.axes for arg in node.args)))
            steps.append(Reduce(domain, node.args, node))
    return steps + ends
