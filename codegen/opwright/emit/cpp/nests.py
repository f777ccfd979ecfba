"""Walks the loops of a tensor formula. A subclass for each device says how one of them is run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from opwright.emit.cpp.accumulators import Accumulator
from opwright.emit.cpp.blocks import Block, Context
from opwright.emit.cpp.passes import StepWriter
from opwright.emit.cpp.spelling import Namer
from opwright.formula.expr import Expr, postorder
from opwright.schedule.elements import is_source
from opwright.schedule.loops import Loop, Path, steps_in
from opwright.schedule.steps import Step


class NestWriter(ABC):
    """`wants` has a flag for each output, if a call may want only some of them."""

    def __init__(
        self,
        context: Context,
        namer: Namer,
        wants: Mapping[str, str],
        accumulators: Mapping[Step, Accumulator],
    ) -> None:
        self._context = context
        self._schedule = context.schedule
        self._namer = namer
        self._wants = wants
        self._accumulators = accumulators
        #: What it adds to the formula's struct.
        self.members: list[str] = []
        # The members are named first, so that no local variable hides one.
        for step in self._schedule.steps:
            for node in (*step.values, *(arg for each in step.nodes for arg in each.args)):
                if node.uniform:
                    context.uniforms.operand(node)
            for demand in (self._schedule.demand(step), *map(self._schedule.demand, step.nodes)):
                for condition, _ in self._schedule.in_order(demand):
                    context.uniforms.reserve_name(condition)

    @abstractmethod
    def functions(self) -> list[str]:
        """The lines of `run`, and of the member functions that it needs."""

    @abstractmethod
    def _innermost(self, loop: Loop, block: Block, path: Path) -> None: ...

    @abstractmethod
    def _outer(self, loop: Loop, block: Block, path: Path) -> None: ...

    def _kept_for(self, loop: Loop) -> Mapping[Expr, Loop]:
        """The values that this pass reads from an earlier one."""
        return {}

    def _condition(self, part: Step | Loop, path: Path) -> str:
        """What must hold for `part` to be needed, if that is more than the loops around it ask."""
        serves = self._schedule.serves[part]
        around = self._schedule.serves[path[-1]] if path else self._wants.keys()
        is_asked = bool(self._wants) and "" not in serves and serves != around
        flags = [flag for name, flag in self._wants.items() if is_asked and name in serves]
        wanted, guard = " || ".join(flags), self._context.guard(part, path)
        if wanted and guard:
            return f"({wanted}) && {guard}" if len(flags) > 1 else f"{wanted} && {guard}"
        return wanted or guard

    def _writer(self, outer: Block, inner: Block, path: Path) -> StepWriter:
        return StepWriter(outer, inner, self._accumulators, lambda s: self._condition(s, path))

    def _serial(self, loop: Loop, block: Block, inner: Block) -> None:
        turn, size = inner.loops[loop.axis], self._context.sizes[loop.axis]
        block.enclose(f"for (int64_t {turn} = 0; {turn} < {size}; ++{turn}) {{", inner)

    def _hoist(self, loop: Loop, block: Block) -> None:
        """Compute before the loop what is the same in all its turns."""
        found: list[Expr] = []
        skipped = self._kept_for(loop)

        def stops(node: Expr) -> bool:
            is_outside = node.uniform or is_source(node) or node in skipped
            if not is_outside and node.axes <= block.loops.keys():
                found.append(node)
                return True
            return is_outside

        postorder((value for step in loop.steps for value in step.values), stops)
        block.bind(found)

    def _loop(self, loop: Loop, block: Block, path: Path) -> None:
        condition = self._condition(loop, path)
        if not condition:
            self._hoist(loop, block)  # the next pass may need the same
        # A pass has a scope of its own, so that each can call its lines by their tensors' names.
        has_scope = bool(condition) or (
            loop.is_innermost and len((path[-1] if path else self._schedule).body) > 1
        )
        scope = block.inner() if has_scope else block
        self._hoist(loop, scope)
        (self._innermost if loop.is_innermost else self._outer)(loop, scope, path)
        if has_scope:
            block.enclose(f"if ({condition}) {{" if condition else "{", scope)

    def _run(self, part: Step | Loop, block: Block, path: Path) -> None:
        if isinstance(part, Loop):
            self._loop(part, block, path)
        else:
            self._writer(block, block, path).write([part], {}, {})

    def _part(self, part: Step | Loop, block: Block, path: Path) -> None:
        """`part`, between the start and the end of the reductions that it completes."""
        own = {s: self._accumulators[s] for s in steps_in(part) if s in self._accumulators}
        started = [each for each in own.values() if each.start == path and not each.is_scatter]
        for step, each in own.items():
            if each.home == path:
                each.allocate(block, self._condition(step, path))
            if each in started:
                each.begin(block, self._condition(step, path))
        self._run(part, block, path)
        for each in started:
            each.finish(block)

    def _body(self, body: Sequence[Step | Loop], block: Block, path: Path) -> None:
        for part in body:
            self._part(part, block, path)
