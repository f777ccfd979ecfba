"""The things that a kernel's loops do: store an output, add to a reduction, or check an index."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from opwright.compiler.forms.gather import LOAD, SCATTERS
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.forms.reductions import Accumulating, Reducer, is_source
from opwright.compiler.forms.scan import Running, is_repeated
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr, dependents, postorder
from opwright.compiler.loops.elements import Elements
from opwright.compiler.loops.masks import Bound, is_bounded_in
from opwright.compiler.loops.nesting import bundle_of
from opwright.compiler.loops.overwrites import puts_on_top, writes_of
from opwright.compiler.passes.indices import UsedIndex, used_indices
from opwright.compiler.passes.lower import Program

# In additions. A later pass can compute so much again.
_CHEAP_STORE = 10


@dataclass(frozen=True, eq=False)
class Step:
    #: The axes that it is done along, the outermost first.
    domain: tuple[str, ...]
    values: tuple[Expr, ...]
    #: It is not done outside these.
    bounds: tuple[Bound, ...] = field(default=(), kw_only=True)
    #: It waits for all steps with a lower number.
    turn: int = field(default=0, kw_only=True)
    #: The loops that must take their turns in order, since a later one overwrites an earlier one.
    ordered: frozenset[str] = field(default=frozenset(), kw_only=True)
    #: The reductions that it does not read, but must wait for as if it did.
    after: frozenset[Expr] = field(default=frozenset(), kw_only=True)

    @property
    def roots(self) -> list[Expr]:
        return [*(each.limit for each in self.bounds), *self.values]

    @cached_property
    def nodes(self) -> list[Expr]:
        """All that it computes itself."""
        return postorder(self.roots, lambda node: node.uniform or is_source(node))

    @cached_property
    def loads(self) -> list[Expr]:
        return [node for node in self.nodes if node.op is LOAD]

    def bounds_on(self, axis: str) -> tuple[Bound, ...]:
        return tuple(each for each in self.bounds if each.axis == axis)


@dataclass(frozen=True, eq=False)
class Store(Step):
    output: str
    #: For each value, its position along the axes that have no loop, or within their bundles.
    positions: tuple[Mapping[str, int], ...]
    #: The argument that it only copies, for a `put` to change. In place, it is skipped.
    copies: str = ""


@dataclass(frozen=True, eq=False)
class Overwrite(Store):
    """Its values are what it stores, the position along `axis`, and 1 or 0 for whether it does."""

    axis: str = field(kw_only=True)
    #: Whether its innermost loop stores one line of memory, or else is skipped by its bounds.
    is_by_lines: bool = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class Reduce(Step):
    node: Expr

    @property
    def op(self) -> Accumulating:
        assert isinstance(self.node.op, Accumulating)
        return self.node.op

    @property
    def is_scatter(self) -> bool:
        return self.node.op in SCATTERS

    @property
    def is_serial(self) -> bool:
        """Whether its terms decide where they go, so that threads cannot share them."""
        return self.op.makes_axis

    @property
    def is_scan(self) -> bool:
        """Whether each of its turns gives a result, which the same turn may read."""
        return isinstance(self.node.op, Running)

    @cached_property
    def kept(self) -> frozenset[str]:
        """The loops of which each turn gives a result of its own."""
        return frozenset(self.domain).difference(self.node.over)


@dataclass(frozen=True, eq=False)
class Check(Step):
    """Its values are whether an index is wrong, and that index."""

    index: UsedIndex


def _stores(name: str, axes: tuple[str, ...], value: Expr, elements: Elements) -> Iterator[Store]:
    parts = list(elements.unrolled([elements.of(value)], axes))
    bundles = (bundle_of(axis) for axis in axes if axis in elements.nesting.bundles)
    domain, positions = elements.nesting.loops([*axes, *bundles]), tuple(at for at, _ in parts)
    for tests, values in elements.masks.pieces([each for _, (each,) in parts]):
        yield Store(domain, tuple(values), name, positions, bounds=elements.masks.bounds(tests))


def _results(program: Program, elements: Elements) -> Iterator[Step]:
    outputs = zip(program.typer.frame.outputs.items(), program.outputs, strict=True)
    for (name, axes), value in outputs:
        target, puts = puts_on_top(value, elements)
        is_copy = bool(puts) and target.op is INPUT and target.over == axes
        for store in _stores(name, axes, target, elements):
            yield replace(store, copies=target.name) if is_copy else store
        for turn, node in enumerate(puts, 1):
            for each in writes_of(node, axes, elements):
                yield Overwrite(
                    each.domain,
                    each.values,
                    name,
                    (each.fixed,),
                    bounds=each.bounds,
                    turn=turn,
                    ordered=frozenset(node.over[1:]),
                    axis=node.over[0],
                    is_by_lines=each.is_by_lines,
                )


def _checks(program: Program, elements: Elements) -> Iterator[Step]:
    ordered = elements.nesting.ordered
    for used in used_indices(program):
        values = [elements.of(used.is_wrong), elements.of(used.position)]
        for _, pair in elements.unrolled(values, ordered(values[0].axes | values[1].axes)):
            yield Check(ordered(pair[0].axes | pair[1].axes), tuple(pair), used)


def _reduce(node: Expr, elements: Elements) -> Reduce:
    assert isinstance(node.op, Accumulating)
    spread = node.over[node.op.makes_axis :]
    domain = elements.nesting.ordered(set(spread).union(*(arg.axes for arg in node.args)))
    if node.op is TOP:  # it holds one row at a time
        domain = tuple(sorted(domain, key=spread.__contains__))
    term, bounds = elements.masks.peeled(node, domain)
    return Reduce(domain, (term, *node.args[1:]), node, bounds=bounds)


def _where_read(step: Reduce, earlier: list[Step], later: list[Step]) -> Reduce:
    """Return it with the bounds that all its readers have."""
    known = {each.node for each in earlier if isinstance(each, Reduce)}

    def applies(bound: Bound, load: Expr) -> bool:
        parts = postorder([bound.limit], is_source)
        sources = {each.args[0] for each in parts if each.op is LOAD and each.args[0].args}
        return (
            bound.limit.axes | {bound.axis} <= step.kept.difference(load.over)
            and is_bounded_in(bound, step.domain, step.node.over)
            and sources <= known
        )

    first, *others = (
        [bound for bound in reader.bounds if applies(bound, load)]
        for reader in later
        for load in reader.loads
        if load.args[0] is step.node
    )
    shared = [each for each in first if all(each in bounds for bounds in others)]
    return replace(step, bounds=(*dict.fromkeys([*shared, *step.bounds]),)) if shared else step


def _postponed(reductions: Sequence[Reduce], ends: Sequence[Step]) -> list[Reduce]:
    """Let a repeated scan wait for what all its readers wait for, so that it runs beside them."""
    late = dependents(postorder(s.node for s in reductions), is_repeated)
    early = [step for step in reductions if step.node not in late]
    complete, later = {step.node for step in early if not step.is_scan}, list[Reduce]()
    for step in reversed([each for each in reductions if each.node in late]):
        awaited = (
            {*postorder(each.roots), *each.after}
            for each in (*later, *ends)
            if any(load.args[0] is step.node for load in each.loads)
        )
        after = complete.intersection(*awaited) if is_repeated(step.node) else ()
        later.insert(0, replace(step, after=frozenset(after)))
    return [*early, *later]


def _with_last_reader(step: Step, ends: Sequence[Step]) -> Step:
    """Let a cheap store wait for the others that read its tensors, so that it can overwrite one."""

    def sources(each: Step) -> set[Expr]:
        return {load.args[0] for load in each.loads}

    tensors = {n for n in sources(step) if n.op is INPUT and n.axes.issuperset(step.domain)}
    if type(step) is not Store or step.copies or step.bounds or tensors != sources(step):
        return step
    if not tensors or sum(node.op.cost for node in step.nodes) > _CHEAP_STORE:
        return step
    alike = (e for e in ends if type(e) is Store and (e.domain, e.bounds) == (step.domain, ()))
    others = (e for e in alike if tensors <= sources(e) and not any(n.over for n in e.loads))
    awaited = {node for each in others for node in sources(each) if node.op is not INPUT}
    return replace(step, after=frozenset(n for n in awaited if isinstance(n.op, Reducer)))


def steps_of(program: Program, elements: Elements, *, checks_indices: bool) -> list[Step]:
    """Each one comes after the reductions that it reads."""
    ends = [*(_checks(program, elements) if checks_indices else ()), *_results(program, elements)]
    if checks_indices:  # a derived kernel overwrites nothing
        ends = [_with_last_reader(step, ends) for step in ends]
    nodes = postorder(root for step in ends for root in step.roots)
    reductions = [_reduce(node, elements) for node in nodes if is_source(node) and node.args]
    steps = [*_postponed(reductions, ends), *ends]
    for at in reversed(range(len(steps)) if any(step.bounds for step in steps) else ()):
        if isinstance(step := steps[at], Reduce) and not (step.is_serial or step.is_scan):
            steps[at] = _where_read(step, steps[:at], steps[at:])
    return steps


def scans_among(steps: Iterable[Step]) -> list[Reduce]:
    return [step for step in steps if isinstance(step, Reduce) and step.is_scan]


def direction_of(step: Step, axis: str) -> str:
    """Return how a step needs the loop along `axis` to run, or "" if any way will do."""
    if not isinstance(step, Reduce):
        return "" if type(step) in (Store, Check) else "with no scan"
    if step.is_scan:
        return "" if axis in step.kept else "backward" if step.node.value else "forward"
    is_inside = axis in step.kept and axis != step.domain[-1] and not step.is_serial
    return "" if is_inside or isinstance(step.op, Reducer) else "with no scan"
