"""Plans a call with matrix products as loops over blocks. csrc/products/ runs the plan."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch

from opwright.axes.model import ELLIPSIS
from opwright.base.block_table import Blocks, Step
from opwright.runtime.planning import block_sizes
from opwright.runtime.planning.block_sizes import Passes, Work, choose_blocks
from opwright.shapes.plan import Input, accumulator

# With fewer multiplications than this, the formula's own loops finish before a BLAS has started.
LEAST_WORK = 1 << 14
# Up to this many rows, memory decides, and those loops unpack a weight once for all of them.
FEW_ROWS = 16
# float64 keeps a sum of this many integers exact, since compiler/blocks/cut.py limits their size.
_MOST_INTEGER_TERMS = 1 << 23


class Slot(NamedTuple):
    """The memory of a tensor or a value. Axes go by their numbers, and sets of them as bits."""

    axes: Sequence[int]
    #: None for an operand of the op.
    dtype: str | None = None
    is_whole: bool = True
    #: Whether its rows may lie apart, which a BLAS prefers to a stride that is a power of two.
    is_padded: bool = False


class Use(NamedTuple):
    slot: int
    axes: Sequence[int]


class Result(NamedTuple):
    use: Use
    dtype: str
    #: The loops in which it is needed, those that it depends on, and those that merge its parts.
    along: int
    own: int
    over: int
    merge: str


class Run(NamedTuple):
    kind: str
    op: object
    #: None for what this call does not need.
    takes: Sequence[Use | None]
    gives: Sequence[Result | None]
    #: Whether each is the start of a block or else the size of the whole, and along which axis.
    facts: Sequence[tuple[bool, int]]
    #: Whether it runs only along the columns that its rows need.
    is_trimmed: bool


@dataclass(frozen=True, slots=True)
class BlockPlan:
    #: The size of a block along each axis.
    block: Sequence[int]
    #: The outputs, the inputs, and then the temporaries.
    slots: Sequence[Slot]
    #: The loops of each pass, the outermost first, and what runs in them.
    passes: Sequence[tuple[Sequence[int], Sequence[Run]]]
    #: The row axis, the column axis, and the offset of the last column that a row needs.
    triangle: tuple[int, int, int] | None
    #: The position of each attribute that is the size of an axis, and that axis.
    sized: Sequence[tuple[int, int]]
    #: The number of the axis `...` or -1. No block of it crosses a multiple of `run`.
    rest: int
    run: int


@dataclass(frozen=True, slots=True)
class Call:
    #: The axes of each output, and then of each input.
    operands: Mapping[str, Sequence[str]]
    wanted: Sequence[str]
    #: As a shape rule gets them.
    arguments: Mapping[str, Any]
    sizes: Mapping[str, int]
    dtype: str
    is_on_cpu: bool
    #: The inputs that have no gaps, and whose last dim is the fastest.
    contiguous: Container[str] = ()
    #: How many positions of `...` lie at one stride in every input, if not all do.
    run: int | None = None


class _Planner:
    def __init__(self, blocks: Blocks, call: Call, ops: Mapping[str, object]) -> None:
        self._blocks, self._call, self._ops = blocks, call, ops
        self._numbers = {axis: at for at, axis in enumerate(call.sizes)}
        needed = {*call.wanted, *blocks.checks}
        for name in reversed([*blocks.values]):
            needed.update(blocks.values[name].needs if name in needed else ())
        #: The values that are computed straight into the memory of an output.
        self._homes: dict[str, str] = {}
        for step in (each for each in blocks.steps if each.kind == "copy"):
            (source,), (output,) = step.takes, step.gives
            if output in needed and source not in self._homes and self._fits(source, output):
                self._homes[source] = output
                needed.remove(output)
        pairs = (pair for step in blocks.steps for pair in step.reuses)
        reuses = {new: old for new, old in pairs if new in needed and self._fits(old, new)}
        for new, old in reuses.items():
            readers = [
                name for name in needed & blocks.values.keys() if old in blocks.values[name].needs
            ]
            if new in call.wanted and readers == [new]:
                self._homes[old] = new
        self.work = Work(
            blocks,
            call.sizes,
            {**call.operands, **{name: each.axes for name, each in blocks.values.items()}},
            {n: getattr(torch, self._dtype(n)).itemsize for n in blocks.values if n in needed},
            frozenset(needed.intersection(call.wanted).union(self._homes)),
            reuses,
            torch.get_num_threads() if call.is_on_cpu else 1,
        )

    def _dtype(self, name: str) -> str:
        value, own = self._blocks.values.get(name), self._call.dtype
        word = value.dtype if value else name
        if isinstance(given := self._call.arguments.get(word), Input):
            return given.dtype
        is_own = not word or word in self._call.operands
        return own if is_own else accumulator(own) if word == "accumulate" else word

    def _fits(self, source: str, output: str) -> bool:
        value, target = self._blocks.values[source], self._blocks.values[output]
        is_alike = {*value.axes} == {*target.axes} and self._dtype(source) == self._dtype(output)
        return is_alike and value.merge != "mean"

    def _is_bound_by_memory(self, product: Step) -> bool:
        """Whether it has so few rows that generated loops are faster than a BLAS."""
        call, (_, rows, columns, _) = self._call, self.work.shape(product)
        larger = product.takes[rows < columns]
        converts = call.is_on_cpu and self._dtype(larger) != self._dtype(*product.gives)
        value = self._blocks.values.get(larger)
        is_unpacked = value is not None and self._blocks.values.keys().isdisjoint(value.needs)
        # The CPU's BLAS reads such a matrix at a fraction of the speed of memory.
        is_slow = call.is_on_cpu and larger in call.contiguous
        is_along_terms = self.work.axes[larger][-1] in self.work.groups(product)[-1]
        gains = converts or (is_along_terms and (is_unpacked or is_slow))
        return gains and min(rows, columns) <= FEW_ROWS

    def gains(self) -> bool:
        """Whether blocks serve this call better than the formula's own loops."""
        work = self.work
        if sum(prod(work.shape(each)) for each in work.products) < max(LEAST_WORK, 1):
            return False
        integers = (each for each in work.products if self._dtype(*each.gives) == "int64")
        if any(work.shape(each)[-1] > _MOST_INTEGER_TERMS for each in integers):
            return False
        is_few = not self._blocks.in_loops and all(map(self._is_bound_by_memory, work.products))
        return all(work.sizes.values()) and not is_few

    def with_few_rows_in_loops(self) -> Blocks:
        blocks, values = self._blocks, dict(self._blocks.values)
        few = {each.gives for each in self.work.products if self._is_bound_by_memory(each)}
        chosen = {each.step.gives: each for each in blocks.in_loops if each.step.gives in few}
        for (name,), each in chosen.items():
            values[name] = replace(values[name], needs=each.needs)
        steps = tuple(chosen[s.gives].step if s.gives in chosen else s for s in blocks.steps)
        return replace(blocks, values=values, steps=steps)

    def _bits(self, axes: Iterable[str]) -> int:
        return sum(1 << self._numbers[axis] for axis in set(axes))

    def _numbered(self, axes: Iterable[str]) -> list[int]:
        return [self._numbers[axis] for axis in axes]

    def _runs(self, passes: Passes, computed: set[str], slots: Sequence[str]) -> list[Run]:
        values, triangle = self._blocks.values, self._blocks.triangle
        own = {n: self._bits({*passes.axes} & {*values[n].axes, *values[n].over}) for n in computed}
        along = dict(own)
        for name in filter(computed.__contains__, reversed([*values])):
            for need in computed.intersection(values[name].needs) - passes.whole:
                along[need] |= along[name]

        def use(name: str) -> Use:
            home = name
            while home not in slots:
                home = self._homes.get(home) or passes.reuses[home]
            return Use(slots.index(home), self._numbered(self.work.axes[name]))

        def result(name: str) -> Result:
            over, merge = self._bits({*passes.axes} & {*values[name].over}), values[name].merge
            return Result(use(name), self._dtype(name), along[name], own[name], over, merge)

        runs = []
        for step in (each for each in self._blocks.steps if not computed.isdisjoint(each.gives)):
            needs = {
                need for name in computed.intersection(step.gives) for need in values[name].needs
            }
            takes = [use(name) if name in needs else None for name in step.takes]
            runs.append(
                Run(
                    step.kind,
                    self._ops.get(step.op),
                    [*takes, *(Use(-1, self._numbered([axis])) for axis in step.sized)],
                    [result(name) if name in computed else None for name in step.gives],
                    [(fact == "start", self._numbers[axis]) for fact, axis in step.facts],
                    bool(triangle and triangle.row in step.axes),
                )
            )
        return runs

    def _may_pad(self, axes: Sequence[str]) -> bool:
        """A product must not take its last two axes for one."""
        groups = (group for each in self.work.products for group in self.work.groups(each))
        return len(axes) > 1 and not any({*axes[-2:]} <= group for group in groups)

    def _run(self) -> int | None:
        """Blocks follow the runs of `...` if that is a batch of large products, to spare a copy."""
        work, run = self.work, self._call.run
        along = [each for each in work.products if ELLIPSIS in each.axes]
        if not (run and along and ELLIPSIS in self._blocks.axes):
            return None
        is_batch = all(ELLIPSIS in work.groups(each)[0] for each in along)
        terms = sum(prod(work.shape(each, {ELLIPSIS: run})) for each in along)
        return run if is_batch and terms >= 64 * LEAST_WORK else None

    def plan(self) -> BlockPlan:
        work, call, triangle = self.work, self._call, self._blocks.triangle
        limits, run = block_sizes.CPU if call.is_on_cpu else block_sizes.GPU, self._run()
        passes, block = choose_blocks(work, limits, {ELLIPSIS: run} if run else {})
        slots = {name: Slot(self._numbered(axes)) for name, axes in call.operands.items()}
        elsewhere = work.outputs.union(passes.reuses)
        for name in (each for each in work.itemsizes if each not in elsewhere):
            # A mean of equal terms must be exact, whatever weights its blocks get.
            is_mean = name in passes.merged and self._blocks.values[name].merge == "mean"
            dtype = "float64" if is_mean else self._dtype(name)
            axes, is_whole = self._numbered(work.axes[name]), name in passes.whole
            slots[name] = Slot(axes, dtype, is_whole, self._may_pad(work.axes[name]))
        loops = []
        for computed in passes.computed:
            runs = self._runs(passes, computed, [*slots])
            used = [each.own for run in runs for each in run.gives if each]
            turns = [at for at in self._numbered(block) if any(bits >> at & 1 for bits in used)]
            loops.append((turns, runs))
        trim = None
        if triangle and triangle.row in block:
            offset = triangle.offset + sum(call.sizes[axis] * n for axis, n in triangle.sizes)
            trim = self._numbers[triangle.row], self._numbers[triangle.column], offset
        sizes = [block.get(axis, size) for axis, size in call.sizes.items()]
        sized = [
            (position, self._numbers[name])
            for position, (name, value) in enumerate(call.arguments.items())
            if name in block and type(value) is int
        ]
        rest = self._numbers.get(ELLIPSIS, -1)
        return BlockPlan(sizes, [*slots.values()], loops, trim, sized, rest, run or 2**63 - 1)


def plan_blocks(blocks: Blocks, call: Call, ops: Mapping[str, object]) -> BlockPlan | None:
    """`ops` has the C++ runtime's entry for each op. None leaves the call to its own kernel."""
    planner = _Planner(blocks, call, ops)
    return _Planner(planner.with_few_rows_in_loops(), call, ops).plan() if planner.gains() else None
