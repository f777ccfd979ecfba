"""The ways to nest a formula's loops. None depends on the order of the op's arguments."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, combinations, pairwise, product, takewhile

from opwright.axes.model import ELLIPSIS
from opwright.compiler.forms.contract import DOT
from opwright.compiler.forms.deviations import spared_pass
from opwright.compiler.forms.functions import MULTIPLY, NOT_EQUAL
from opwright.compiler.forms.gather import SCATTERS, TAKE
from opwright.compiler.forms.leaves import INPUT, SIZE, constant
from opwright.compiler.forms.put import PUT
from opwright.compiler.forms.reductions import SUM, Accumulating, Reduction
from opwright.compiler.forms.scan import scans_in, wide_scans
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr, leaf_names, postorder
from opwright.compiler.ir.primitive import Role, axes_with
from opwright.compiler.kernel import FormulaKernel, Tuning
from opwright.compiler.loops.factors import Factors, mergeable, with_one_axis
from opwright.compiler.loops.pools import pooling_rows_first, with_rows_first
from opwright.compiler.passes.affine import longest_axes, stepped_in
from opwright.compiler.passes.lower import Program

_OTHER_LANES = 3
# A short axis is unrolled for up to 4 positions, and for exactly 8. Each may cost so much.
_UNROLLED = {(1, 4): 120, (8, 8): 60}
# A last axis that no output has is also unrolled for exactly 4, if its loads take most of the time.
_UNROLLED_LAST = {**_UNROLLED, (4, 4): 8}
# A window takes a pass for each position that is not unrolled, so more sizes gain. The usual
# width of 7 is a sixth faster with no tests for the positions that it lacks.
_UNROLLED_WINDOW = {(1, 4): 120, (7, 7): 60, (5, 8): 60}
# The rows of each side of a product that meet in registers, and how much their terms may cost.
_BUNDLES, _BUNDLED_COST = ((1, 4), (4, 2), (4, 1)), 40


def bundle_of(axis: str) -> str:
    """Return the axis along which the bundles of `axis` are counted."""
    return f"{axis} bundle"


@dataclass(frozen=True)
class Nesting:
    #: All axes, the outermost first.
    order: tuple[str, ...]
    #: The axes that get no loop, since the code is repeated for each of so many positions.
    counts: Mapping[str, int] = field(hash=False)
    #: The one of those that is unrolled only here, and its least size. The positions that it lacks
    #: repeat its last one.
    short: str = ""
    least: int = 0
    #: The factors of a dim that it walks as one axis.
    factors: Factors | None = None
    #: Whether loops are tiled, and bounded by masks. A GPU's are not.
    is_tuned: bool = False
    #: Those of `counts` that may have any size. A loop takes a bundle of their positions in each
    #: turn, and the last bundle repeats the last position.
    bundles: tuple[str, ...] = ()
    #: The axes along which it finds a variance in the pass for the mean. That pays on long rows.
    long: tuple[str, ...] = ()
    #: Whether a pool that slides along the lane first reduces its other axes, on whole rows.
    pools_rows: bool = False
    on_gpu: bool = False
    #: Whether another kernel must compute some of its values to the same bits.
    is_pinned: bool = False

    @property
    def lane(self) -> str:
        """The axis that vectors run along, in the steps that have it."""
        return next((axis for axis in reversed(self.order) if axis not in self.counts), "")

    @property
    def saves(self) -> bool:
        """Whether it can store reductions for the backward. Short rows would not gain by that."""
        return (self.is_tuned or self.on_gpu) and not (self.short or self.factors or self.is_pinned)

    def kernel_for(self, kernel: FormulaKernel) -> FormulaKernel:
        if kernel.saving and self.saves:
            kernel = kernel.saving
        if self.pools_rows:
            return pooling_rows_first(kernel, self.lane)
        return with_one_axis(kernel, self.factors) if self.factors else kernel

    def may_lack(self, axis: str, position: int) -> bool:
        return (
            position > 0 if axis in self.bundles else axis == self.short and position >= self.least
        )

    def interlaced(self, axes: Sequence[str], lane: str) -> int:
        """Return the size of a last axis after the lane, if shuffles can sort its positions out."""
        count = self.counts.get(axes[-1], 0) if (*axes[-2:-1],) == (lane,) else 0
        return count if count in (2, 4, 8) and not self.may_lack(axes[-1], count - 1) else 0

    def rank(self, axis: str) -> tuple[int, str]:
        """An axis that the compiler has made, such as "n hit t", comes right after `n`."""
        own, _, rest = axis.partition(" ")
        return self.order.index(own), rest

    def ordered(self, axes: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(axes), key=self.rank))

    def loops(self, axes: Iterable[str]) -> tuple[str, ...]:
        return self.ordered(axis for axis in axes if axis not in self.counts)


def _patterns(program: Program) -> list[tuple[str, ...]]:
    frame, read = program.typer.frame, leaf_names(program.outputs, INPUT)
    return [*(axes for name, axes in frame.inputs.items() if name in read), *frame.outputs.values()]


def _takes(program: Program) -> list[Expr]:
    return [node for node in postorder(program.outputs) if node.op in (TAKE, *SCATTERS)]


def _indexed(program: Program) -> set[str]:
    placed = (node.over for node in postorder(program.outputs) if node.op in (PUT, TOP))
    return {node.over[0] for node in _takes(program)}.union(*placed)


def _padded(program: Program) -> set[str]:
    """Return the axes that an index walks, though no tensor has them, as that of a padded row."""
    return _indexed(program).difference(*_patterns(program))


def _around_windows(program: Program) -> Iterator[tuple[str, str]]:
    """Yield pairs of an outer and an inner axis, so that a window's scatter runs along rows."""
    frame, last = program.typer.frame, {axes[-1] for axes in _patterns(program) if axes}
    slides = [
        (long, node.args[1].axes.intersection(node.over[1:]) - {long}, node.over[0] in last)
        for node in _takes(program)
        if node.op is not TAKE
        and len(found := longest_axes(node.args[1], node.over[1:], frame)) == 1
        for long in found
    ]
    windows = set[str]().union(*(own for _, own, _ in slides))
    for long, own, is_along_rows in (each for each in slides if each[1]):
        yield from product(windows - {long}, [long]) if is_along_rows else product([long], own)


def _precedences(program: Program, *, finds_lane: bool) -> Counter[tuple[str, str]]:
    """Return how much it matters that the first axis of each pair lies outside the second."""
    weights, frame = Counter[tuple[str, str]](), program.typer.frame
    # An index walks a tensor along the axes of that index.
    walks = {(node.over[0], axis) for node in _takes(program) for axis in node.args[1].axes}
    for pattern in ([a for a in each if a not in frame.counts] for each in _patterns(program)):
        weight = 4 ** len(pattern) * len(frame.order)
        for outer, inner in combinations(pattern, 2):
            weights[outer, inner] += weight
            weights.update({(by, inner): weight for axis, by in walks if axis == outer})
            weights.update({(outer, by): weight for axis, by in walks if axis == inner})
        for last in pattern[-1:] * finds_lane:
            weights.update({(a, last): len(pattern) for a in frame.order if a not in pattern})
    weights.update(dict.fromkeys(_around_windows(program), len(frame.order)))
    return weights


def _order(program: Program, inner: Sequence[str] = ()) -> list[str]:
    """Return the axes other than `inner`, as they lie in contiguous tensors."""
    frame, weights = program.typer.frame, _precedences(program, finds_lane=not inner)
    kept = {axis for axes in frame.outputs.values() for axis in axes}
    waiting, order, padded = set(frame.order) - set(inner), list[str](), _padded(program)

    def objections(axis: str) -> tuple[int, bool, bool, bool, str]:
        against = sum(weights[other, axis] for other in waiting - {axis})
        return against, axis != ELLIPSIS, axis not in kept, axis in padded, axis

    while waiting:
        order.append(min(waiting, key=objections))
        waiting.remove(order[-1])
    return order


def _with_scans_inside(program: Program, order: Sequence[str]) -> list[str]:
    """A wide scan runs inside its other axes, so that a kernel stores at most one row of states."""
    scanned = {node.over[0] for node in wide_scans(program.outputs, program.typer.frame)}
    return sorted(order, key=scanned.__contains__)


def _sliding_along(program: Program, axis: str) -> tuple[set[str], set[str]]:
    """Return the axes along which a window slides over `axis`, and the axes of that window."""
    frame = program.typer.frame
    positions = [n.args[1] for n in _takes(program) if n.op is TAKE and n.over[0] == axis]
    found = {own for at in positions for own in at.axes if stepped_in(at, own)} - {*frame.counts}
    kept = {own for axes in frame.outputs.values() for own in axes}
    return found & kept, found - kept


def plain_nesting(program: Program) -> Nesting:
    """No loop runs along an axis that only a window reads, so the window's own takes its place."""
    frame, order = program.typer.frame, _order(program)
    looped = {a for axes in frame.outputs.values() for a in axes}
    looped.update(*(node.over for node in _reductions(program)))
    last = (axes[-1] for axes in frame.outputs.values() if axes)
    read = {axes[-1] for axes in _patterns(program) if axes} - looped | _padded(program)
    if lanes := [a for a in last if any(a in _sliding_along(program, own)[0] for own in read)]:
        order = [*_order(program, lanes[:1]), lanes[0]]
    return Nesting(tuple(_with_scans_inside(program, order)), frame.counts)


def _window_axes(program: Program, lane: str) -> set[str]:
    """Return the axes of the windows that slide with the lane."""
    windows = (_sliding_along(program, axis) for axis in _indexed(program))
    return set[str]().union(*(own for along, own in windows if lane in along))


def _reductions(program: Program) -> list[Expr]:
    return [node for node in postorder(program.outputs) if isinstance(node.op, Reduction)]


def joinable_axes(program: Program, nesting: Nesting) -> dict[str, str]:
    """Map each axis that nothing tells apart from the next one to that one.

    Where their dims are adjacent in memory, the inner loop can do the work of both.
    """
    frame, nodes = program.typer.frame, postorder(program.outputs)
    patterns = [*frame.inputs.values(), *frame.outputs.values()]
    groups = [*patterns, *(node.over for node in _reductions(program))]
    placed = (node.over for node in nodes if axes_with(Role.INDEXED, node))
    free = set(frame.order).difference(nesting.counts, *placed) - {ELLIPSIS}
    return {
        outer: inner
        for outer, inner in pairwise(frame.order)
        if {outer, inner} <= free
        and all((outer in each) == (inner in each) for each in groups)
        and all((outer, inner) in pairwise(each) for each in patterns if outer in each)
    }


def row_axes(program: Program, *, of_maps: bool = True) -> set[str]:
    """Return the axes whose sizes must not decide on a nesting, since that may change a row's bits.

    Those that lie last in an input are part of a row, as far as its memory goes, and so is a plane
    that a window slides over. An output that accumulates nothing has the same bits in every
    nesting, and counts only with `of_maps`.
    """
    frame, found = program.typer.frame, set[str]()
    for axes, root in zip(frame.outputs.values(), program.outputs, strict=True):
        nodes = postorder([root])
        if of_maps or any(isinstance(node.op, Reduction | Accumulating) for node in nodes):
            found |= set(axes).difference(*(axes_with(Role.REDUCED, node) for node in nodes))
    last = {axes[-1] for axes in frame.inputs.values() if len(axes) > 1}
    is_indexed = _indexed(program).__contains__
    planes = (takewhile(is_indexed, axes[::-1]) for axes in frame.inputs.values() if len(axes) > 1)
    last = last.union(*(_sliding_along(program, axis)[0] for axis in chain(*planes)))
    joins = joinable_axes(program, Nesting(frame.order, frame.counts))
    for outer, inner in reversed(joins.items()):
        last |= {outer} if inner in last else set()
    return found - last


def lane_group(program: Program, nesting: Nesting, lane: str) -> tuple[str, ...]:
    """Return the axes that may join the lane, and then the lane itself."""
    group = [lane] * bool(lane)
    for outer, inner in reversed(joinable_axes(program, nesting).items()):
        group[:0] = [outer] * ([inner] == group[:1])
    return tuple(group)


def _counted(node: Expr) -> list[str]:
    """Return the axes of a product of sizes. Any other factor is an empty name."""
    if node.op is MULTIPLY and node.uniform:
        return [axis for each in node.args for axis in _counted(each)]
    return [node.name if node.op is SIZE else ""]


def is_symmetric(program: Program, nesting: Nesting, group: tuple[str, ...]) -> bool:
    """Whether the axes of a lane's `group` may swap their sizes and strides, if none is empty."""

    def survives_a_swap(node: Expr) -> bool:
        if node.op is NOT_EQUAL and node.args[0].op is SIZE and node.args[1] is constant(0):
            return True
        return sorted(axis for axis in _counted(node) if axis in ("", *group)) == sorted(group)

    apart = {n.name for n in postorder(program.outputs, survives_a_swap) if n.op is SIZE}
    return lane_group(program, nesting, nesting.lane) == group and apart.isdisjoint(group)


def _along(program: Program, nesting: Nesting, lane: str) -> Nesting:
    """The axes that join the lane run outside any that is reduced, so that the sums stay narrow."""
    group = lane_group(program, nesting, lane)
    order = _order(program, group)
    reduced = {a for node in _reductions(program) if lane not in node.over for a in node.over}
    at = min((at for at, axis in enumerate(order) if axis in reduced), default=len(order))
    outer = _with_scans_inside(program, [*order[:at], *group[:-1], *order[at:]])
    return replace(nesting, order=(*outer, lane), is_tuned=True)


def _along_dim(kernel: FormulaKernel, factors: Factors) -> Nesting:
    program = with_one_axis(kernel, factors).programs[max(kernel.programs)]
    return _along(program, replace(plain_nesting(program), factors=factors), factors.whole)


def _short_reduction(program: Program, usual: Nesting) -> list[str]:
    """Return the axis of a reduction whose terms need never leave the registers, if it is short."""
    nodes = postorder(program.outputs)
    alone = {node.over[0] for node in _reductions(program) if len(node.over) == 1}
    windows = (set(n.over[1:]) - {n.over[0]} for n in _takes(program) if n.over[0] in n.over[1:])
    alone = alone.union(*(each for each in windows if len(each) == 1))
    alone |= _window_axes(program, usual.lane) & {a for n in _reductions(program) for a in n.over}
    alone -= {node.over[0] for node in scans_in(nodes)}
    alone = alone.difference(*(node.axes for node in wide_scans(nodes, program.typer.frame)))
    alone = alone.difference(*(node.axes for node in nodes if node.op is PUT))
    axes = usual.loops(alone - _indexed(program) - row_axes(program) - {ELLIPSIS})
    return sorted(axes, key=lambda each: (each != usual.lane, usual.rank(each)))[-1:]


def _short_columns(program: Program, usual: Nesting) -> list[str]:
    """Return the lane, if a formula only reduces the axis before it, as in `n xyz -> xyz`."""
    frame, nodes, loops = program.typer.frame, postorder(program.outputs), usual.loops(usual.order)
    reduced = {axis for node in _reductions(program) for axis in node.over}
    is_plain = (
        [axis in reduced for axis in loops[-2:]] == [True, False]
        and (usual.lane != ELLIPSIS and loops in frame.inputs.values())
        and all(reduced.isdisjoint(axes) for axes in frame.outputs.values())
        and not (_indexed(program) or scans_in(nodes))
    )
    return [usual.lane] if is_plain else []


def _unrolled(program: Program, usual: Nesting) -> Iterator[Nesting]:
    """Yield the nestings that repeat their code for each position of a short axis."""
    if len(usual.loops(usual.order)) < 2:
        return
    kept = {axis for axes in program.typer.frame.outputs.values() for axis in axes}
    for axis in (*_short_reduction(program, usual), *_short_columns(program, usual)):
        cost = sum(node.op.cost for node in postorder(program.outputs) if axis in node.axes)
        limits = _UNROLLED_LAST if axis == usual.lane and axis not in kept else _UNROLLED
        limits = _UNROLLED_WINDOW if axis in _window_axes(program, usual.lane) else limits
        for least, count in (sizes for sizes, most in limits.items() if cost <= most):
            nesting = replace(usual, counts={**usual.counts, axis: count}, short=axis, least=least)
            yield _along(program, nesting, nesting.lane)


def _bundled(program: Program, nesting: Nesting) -> list[Nesting]:
    """Let a product of lines share each load among several sums, if that is all a formula does.

    These nestings add the same terms in the same order, so the number of rows may pick one.
    """
    nodes, reductions = postorder(program.outputs), _reductions(program)
    if [node.op for node in reductions] not in ([SUM], [DOT]):
        return [nesting]
    (total,) = reductions
    sides = [n for n in postorder([total]) if n.op is INPUT and nesting.lane in n.axes]
    free = nesting.loops(axis for each in sides for axis in total.axes - each.axes)[-2:]
    is_plain = (
        nesting.lane in total.over
        and len(free) == 2
        and not any(each.axes >= {*free} for each in sides)
        and nesting.rank(free[1]) < min(map(nesting.rank, nesting.loops(total.over)))
        and not any(nesting.loops(axes_with(Role.INDEXED, node)) for node in nodes)
        and sum(node.op.cost for node in nodes if node.axes) <= _BUNDLED_COST
    )
    bundles = ({a: n for a, n in zip(free, each, strict=True) if n > 1} for each in _BUNDLES)
    found = (replace(nesting, counts={**nesting.counts, **own}, bundles=(*own,)) for own in bundles)
    return list(found) if is_plain else [nesting]


def _for_long_rows(program: Program, usual: Nesting) -> list[Nesting]:
    axes = spared_pass(program.outputs)
    is_row = axes and {*usual.order[-len(axes) :]} == {*axes}
    is_free = {*axes}.isdisjoint({*usual.counts, *row_axes(program)})
    return [replace(usual, long=axes)] if is_row and is_free else []


def nestings_of(kernel: FormulaKernel, device: str) -> list[Nesting]:
    """Return those among which a call picks, by its strides. The usual one is first."""
    program = kernel.programs[max(kernel.programs)]
    on_gpu = device != "cpu"
    if kernel.tuning is Tuning.NONE:
        return [Nesting(kernel.frame.order, kernel.frame.counts, on_gpu=on_gpu, is_pinned=True)]
    plain = plain_nesting(program)
    if on_gpu or not plain.lane:
        return [replace(plain, on_gpu=on_gpu)]
    pooled = with_rows_first(program, plain.lane)
    dense = replace(plain, pools_rows=pooled.outputs != program.outputs)
    usual = _along(pooled, dense, plain.lane)
    if kernel.tuning is Tuning.ONE:
        return [usual]
    wide = {axis for axes in _patterns(program) if len(axes) > 1 for axis in axes}
    wide |= _window_axes(program, plain.lane)
    others = wide - _indexed(program) - joinable_axes(program, plain).keys() - {plain.lane}
    merged = {each.inner: each for each in mergeable(kernel)}
    lanes = plain.loops(others - {each.outer for each in merged.values()})[::-1][:_OTHER_LANES]
    turned = (
        [_along_dim(kernel, merged[a])]
        if a in merged
        else _bundled(program, _along(program, plain, a))
        for a in lanes
    )
    by_size = *_unrolled(pooled, dense), *_for_long_rows(pooled, usual)
    return [*_bundled(pooled, usual), *chain(*turned), *by_size]
