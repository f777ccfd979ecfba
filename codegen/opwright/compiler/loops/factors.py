"""Rewrites a formula so that the two factors of a dim are one axis.

In a channels-last group norm, vectors can then run along all channels, however few a group has.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import INDEX, INPUT, index, size, tensor
from opwright.compiler.forms.reductions import Reducer
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.kernel import FormulaKernel, Tuning
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.types import Typer


class Factors(NamedTuple):
    outer: str
    inner: str

    @property
    def whole(self) -> str:
        return f"{self.outer}*{self.inner}"

    def merged(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        if self.inner not in axes:
            return axes
        return tuple(self.whole if a == self.inner else a for a in axes if a != self.outer)


def _may_merge(node: Expr, factors: Factors) -> bool:
    if node.op in (INPUT, INDEX) or {*factors}.isdisjoint(node.over):
        return True
    return (
        isinstance(node.op, Reducer)
        and factors.inner in node.over
        and {*factors} <= node.args[0].axes
    )


def mergeable(kernel: FormulaKernel) -> Iterator[Factors]:
    """Yield the dims in front of the last one, of which a reduction takes only the inner factor."""
    frame = kernel.frame
    nodes = postorder(root for each in kernel.programs.values() for root in each.outputs)
    dims = {dim for each in frame.dims.values() for dim in each[:-1] if len(dim) == 2}
    for factors in (Factors(*dim) for dim in sorted(dims) if frame.counts.keys().isdisjoint(dim)):
        tensors = (
            name
            for name, axes in {**frame.inputs, **frame.outputs}.items()
            if factors.inner in axes
        )
        if (
            all(factors in frame.dims.get(name, ()) for name in tensors)
            and all(_may_merge(node, factors) for node in nodes)
            and any(n.args and factors.inner in n.over and len(n.over) > 1 for n in nodes)
        ):
            yield factors


def _rewritten(program: Program, factors: Factors, typer: Typer) -> Program:
    (outer, inner), whole, new = factors, factors.whole, dict[Expr, Expr]()

    def spread(value: Expr) -> Expr:
        group = fn.FLOOR_DIVIDE(index(whole), size(inner))
        return TAKE(value, group, over=[outer]) if outer in value.axes else value

    for node in postorder(program.outputs):
        args = [spread(new[arg]) if inner in node.axes else new[arg] for arg in node.args]
        if node.op is INPUT:
            new[node] = tensor(node.name, factors.merged(node.over))
        elif node is index(inner):
            new[node] = fn.REMAINDER(index(whole), size(inner))
        elif not (isinstance(node.op, Reducer) and inner in node.over):
            new[node] = node.with_args(args)
        elif outer in node.over:
            new[node] = node.op(*args, over=factors.merged(node.over))
        else:
            others = set(node.over) - {inner}
            parts = node.op(*args, over=others) if others else args[0]
            position = fn.ADD(fn.MULTIPLY(index(outer), size(inner)), index(inner))
            new[node] = node.op(TAKE(parts, position, over=[whole]), over=[inner])
    pairs = zip(program.outputs, typer.frame.outputs.values(), strict=True)
    outputs = (
        typer.lower(spread(new[root]) if whole in axes else new[root]) for root, axes in pairs
    )
    names = {typer.lower(new[node]): name for node, name in program.names.items() if node in new}
    return Program(tuple(outputs), typer, names, program.stored)


def with_one_axis(kernel: FormulaKernel, factors: Factors) -> FormulaKernel:
    def merged(patterns: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return {name: factors.merged(axes) for name, axes in patterns.items()}

    old = kernel.frame
    unplaced = (*old.unplaced, *factors)
    frame = replace(old, inputs=merged(old.inputs), outputs=merged(old.outputs), unplaced=unplaced)
    programs = {
        kind: _rewritten(each, factors, Typer(kind, kernel.attributes, frame, each.typer.masks))
        for kind, each in kernel.programs.items()
    }
    return replace(kernel, programs=programs, frame=frame, tuning=Tuning.ONE)
