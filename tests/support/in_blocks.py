"""Runs the plan of a call with products as csrc/products/blocks.cpp does, but on the interpreter.

An array maps each whole position to its number. So a step that reads what no block has left for it
fails with a `KeyError`.
"""

import operator
from itertools import product
from math import prod

from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.expr import Kind, leaf_names
from opwright.runtime.planning.blocks import Call, plan_blocks
from opwright.spec.link.block_ops import blocked_formulas
from support.interpreted import MERGES


class InBlocks:
    def __init__(self, interpreted, op, sizes, arguments, wanted):
        self._interpreted, self._op, self._arguments = interpreted, op, arguments
        frame, blocked = op.formula.frame, blocked_formulas([op])[op.name]
        self._sizes = [sizes[axis] for axis in frame.order]
        call = Call(
            {**frame.outputs, **frame.inputs},
            wanted,
            {each.name: arguments[each.name] for each in op.arguments},
            {axis: sizes[axis] for axis in frame.order},
            "float64",
            is_on_cpu=True,
        )
        steps = {each.name: each for each in blocked.ops}
        #: None if the wanted outputs need no product.
        self.plan = plan_blocks(blocked.by_kind[Kind.FLOATING], call, steps)
        self._wanted, self._arrays = wanted, {}

    def _keys(self, use, ranges):
        """Yield each position of a block: in the order of `use`, and in that of its slot."""
        for at in product(*(ranges[axis] for axis in use.axes)):
            position = dict(zip(use.axes, at, strict=True))
            own = tuple(position[axis] for axis in self.plan.slots[use.slot].axes)
            yield tuple(position[axis] - ranges[axis].start for axis in use.axes), own

    def _read(self, use, ranges):
        if use is None or use.slot < 0 or self._arrays[use.slot] is None:
            return None
        return {at: self._arrays[use.slot][own] for at, own in self._keys(use, ranges)}

    def _write(self, result, block, ranges):
        use = result.use
        if use.slot not in self._arrays or not self.plan.slots[use.slot].is_whole:
            everywhere = self._keys(use, [range(size) for size in self._sizes])
            starts_at_zero = result.over and result.merge in ("sum", "mean")
            self._arrays[use.slot] = {own: 0 for _, own in everywhere if starts_at_zero}
        array, merge = self._arrays[use.slot], MERGES.get(result.merge, operator.add)
        over = [axis for axis in range(len(ranges)) if result.over >> axis & 1]
        share = prod(len(ranges[axis]) / self._sizes[axis] for axis in over)
        for at, own in self._keys(use, ranges):
            part = block[at] * share if result.merge == "mean" else block[at]
            array[own] = merge(array[own], part) if over and own in array else part

    def _product(self, run, ranges):
        target = run.gives[0].use
        operands = [(each.axes, self._read(each, ranges)) for each in run.takes]
        axes = sorted({*target.axes, *(axis for each in run.takes for axis in each.axes)})
        block = {}
        for at in product(*(range(len(ranges[axis])) for axis in axes)):
            position = dict(zip(axes, at, strict=True))
            factors = (x[tuple(map(position.get, own))] if x else 0 for own, x in operands)
            key = tuple(map(position.get, target.axes))
            block[key] = block.get(key, 0) + prod(factors)
        return [block]

    def _kernel(self, run, ranges, due):
        frame, first = self._op.formula.frame, len(self._op.outputs)
        given = dict(self._arguments)
        for slot, name in enumerate(frame.inputs, first):
            use = type(run.gives[due[0]].use)(slot, self.plan.slots[slot].axes)
            given[name] = self._read(use, ranges)
        names = [each.name for each in run.op.arguments[len(self._op.arguments) :]]
        # An operand of a result that is not due may still hold an earlier block.
        results = run.op.formula.formulas[Kind.FLOATING].outputs
        needed = leaf_names([results[at] for at in due], INPUT)
        takes = zip(names, run.takes, strict=False)
        more = [self._read(use, ranges) if name in needed else None for name, use in takes]
        more += (ranges[a].start if is_start else self._sizes[a] for is_start, a in run.facts)
        sizes = dict(zip(frame.order, map(len, ranges), strict=True))
        wanted = [run.op.outputs[at].name for at in due]
        given |= zip(names, more, strict=True)
        given |= {self._op.arguments[at].name: len(ranges[axis]) for at, axis in self.plan.sized}
        found = self._interpreted.run(run.op, sizes, given, wanted)
        return [found.get(each.name) for each in run.op.outputs]

    def _step(self, run, ranges, last):
        started = sum(1 << axis for axis, each in enumerate(ranges) if each.start)
        due = []
        for at, result in enumerate(run.gives):
            if result and not started & ~result.along:
                place = [each for axis, each in enumerate(ranges) if result.own >> axis & 1]
                due += [at] * (last.get((id(run), at)) != place)
                last[id(run), at] = place
        if run.is_trimmed and self.plan.triangle:
            (row, column, offset), ranges = self.plan.triangle, list(ranges)
            ranges[column] = range(min(max(ranges[row].stop + offset, 1), self._sizes[column]))
        if due:
            is_kernel = run.kind == "kernel"  # a copy is a product of one operand
            blocks = self._kernel(run, ranges, due) if is_kernel else self._product(run, ranges)
            for at in due:
                self._write(run.gives[at], blocks[at], ranges)

    def run(self):
        frame, plan = self._op.formula.frame, self.plan
        inputs = map(self._arguments.get, frame.inputs)
        self._arrays = dict(enumerate(inputs, len(frame.outputs)))
        for loops, runs in plan.passes:
            last = {}
            for starts in product(*(range(0, self._sizes[a], plan.block[a]) for a in loops)):
                ranges = [range(size) for size in self._sizes]
                for axis, start in zip(loops, starts, strict=True):
                    ranges[axis] = ranges[axis][start : start + plan.block[axis]]
                for run in runs:
                    self._step(run, ranges, last)
        return {name: self._arrays[[*frame.outputs].index(name)] for name in self._wanted}
