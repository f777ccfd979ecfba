"""Turns the cut of a formula with matrix products into steps, with a private op for each kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from opwright.axes.model import Axes
from opwright.base.block_table import Blocks, InLoops, Step, Value
from opwright.base.names import LONGEST_NAME, unused_name
from opwright.compiler.blocks.cut import Cut, blas_products, cut
from opwright.compiler.blocks.order import Order, leaves_of
from opwright.compiler.forms.leaves import ATTRIBUTE, INPUT
from opwright.compiler.forms.reductions import Reduction
from opwright.compiler.ir.expr import Expr, Kind, leaf_names, postorder, substitute
from opwright.compiler.kernel import FormulaKernel, Tuning
from opwright.compiler.loops.nesting import nestings_of
from opwright.compiler.loops.schedule import schedule_of
from opwright.compiler.passes.indices import used_indices
from opwright.diagnostics import MistakeError
from opwright.spec.link.stage_ops import StageMaker, Stored, final_outputs, pattern_of, word_for
from opwright.spec.model import InferMeta, Op
from opwright.spec.syntax.signature import MAX_ARGUMENTS


@dataclass(frozen=True, slots=True)
class Blocked:
    by_kind: Mapping[Kind, Blocks]
    #: Those that its steps run.
    ops: Sequence[Op]


def _needs(value: Expr) -> tuple[str, ...]:
    return tuple(leaf.name for leaf in leaves_of(value))


def _with_a_dim_for_each_axis(op: Op) -> Op:
    assert op.formula
    frame = op.formula.frame
    inputs = tuple(pattern_of(axes, keeps_order=True) for axes in frame.inputs.values())
    return replace(op, infer_meta=InferMeta(Axes(inputs, ()), sizes=frame.counts))


class _Steps:
    """`names` has those of the library's ops, and gains the new ones."""

    def __init__(self, op: Op, kind: Kind, found: Cut, names: set[str]) -> None:
        assert op.formula
        self._op, self._kind, self._cut, self._names = op, kind, found, names
        self._program, self._frame = op.formula.programs[kind], op.formula.frame
        self._taken = {*op.passable, *op.outputs_by_name, *found.leaves.parts, *found.leaves.facts}
        self._stored: dict[str, Stored] = {}
        self._order = Order(found, self._frame)
        self.values: dict[str, Value] = {}
        self.ops: list[Op] = []
        self.checks = tuple(self._fresh("check") for _ in found.checks)

        roots = [*found.outputs, *found.checks, *(p.local for p in found.leaves.parts.values())]
        leaves = {node.name: node for node in postorder(roots) if node.op is INPUT}
        for name, part in found.leaves.parts.items():
            word = word_for(part.kind, self._program)
            self._add(name, part.local, leaves[name].over, word)
            over = self._frame.ordered(part.over)
            self.values[name] = replace(self.values[name], over=over, merge=part.merge)
        for name, check in zip(self.checks, found.checks, strict=True):
            self._add(name, check, (), "int64")
            self.values[name] = replace(self.values[name], over=self._frame.ordered(check.over))
        for output in final_outputs(op, self._program, found.outputs):
            self._add(output.name, output.value, output.pattern.axes, output.word)

    def _fresh(self, wanted: str) -> str:
        self._taken.add(name := unused_name(wanted, self._taken))
        return name

    def _add(self, name: str, value: Expr, axes: Sequence[str], word: str | None) -> None:
        value = self._order.add(name, value, axes, is_check=name in self.checks)
        self._stored[name] = Stored(name, value, pattern_of(axes, keeps_order=True), word)
        self.values[name] = Value(tuple(axes), word or "", _needs(value))

    def _kernel(self, gives: Sequence[Stored], axes: tuple[str, ...]) -> Step:
        op, values = self._op, [each.value for each in gives]
        takes = [each for name, each in self._stored.items() if name in leaf_names(values, INPUT)]
        given = (self._frame.inputs[each.name] for each in op.tensors if not each.optional)
        known = {axis for each in given for axis in each}
        sized = tuple(a for a in self._frame.order if a not in known and not a.isdigit())
        models = [Stored(self._fresh("sized"), values[0], pattern_of([a]), None) for a in sized]
        read = leaf_names(values, ATTRIBUTE)
        facts = {name: fact for name, fact in self._cut.leaves.facts.items() if name in read}
        name = self._op_name(len(op.arguments) + len(takes) + len(models) + len(facts) + len(gives))
        kinds = dict.fromkeys(facts, Kind.INTEGER)
        maker = StageMaker(_with_a_dim_for_each_axis(op), self._kind, kinds, self._cut.names)
        made = maker.stage(name, [*takes, *models], gives)
        assert made.formula
        kernel = replace(made.formula, tuning=Tuning.ONE)
        if gives[0].name in self.checks:  # only a formula that has a text checks its indices
            written = replace(kernel.formulas[self._kind], text="The check of an index.")
            kernel = replace(kernel, formulas={self._kind: written})
        self.ops.append(replace(made, kernel=kernel))
        old, new = (tuple(each.name for each in side) for side in (takes, gives))
        reuses = tuple(self._reused(kernel, new, old, axes))
        return Step("kernel", old, new, axes, name, sized, (*facts.values(),), reuses)

    def _op_name(self, arguments: int) -> str:
        numbered = (f"_block{number}_{self._op.name}" for number in count(1))
        self._names.add(name := next(each for each in numbered if each not in self._names))
        if arguments > MAX_ARGUMENTS or len(name) > LONGEST_NAME:
            message = "the steps between these products would pass the limits of an op"
            hint = "split the formula over several ops, or shorten the op's name"
            raise MistakeError("limit", message, self._op.span, hint)
        return name

    def in_loops(self, product: Step) -> InLoops:
        """An operand that is only unpacked from the op's tensors then needs no memory."""
        stored, parts = self._stored[product.gives[0]], self._cut.leaves.parts
        unpacked = {
            leaf: parts[leaf.name].local
            for leaf in stored.value.args
            if leaf.name in parts and self.values.keys().isdisjoint(self.values[leaf.name].needs)
            if not any(isinstance(n.op, Reduction) for n in postorder([parts[leaf.name].local]))
            if not parts[leaf.name].over
        }
        value = substitute(stored.value, unpacked)
        step = self._kernel([replace(stored, value=value)], product.axes)
        return InLoops(replace(step, reuses=()), _needs(value))

    def _reused(
        self, kernel: FormulaKernel, gives: Sequence[str], takes: Sequence[str], axes: Sequence[str]
    ) -> Iterator[tuple[str, str]]:
        """Pair each result with an operand that it may overwrite, and that no later step reads.

        An earlier step with a further axis runs again for each of its blocks, so it counts too.
        """
        done = {*gives}
        copies = {name for name, place in self._order.places.items() if place.kind == "copy"}
        for name in reversed(self.values):
            if name in done:
                done.update({*self.values[name].needs} - copies)
        spans = {name: {*each.axes, *each.over} for name, each in self.values.items()}
        done = {n for n in done & spans.keys() if spans[n] <= {*axes}}
        read = {n for name, each in self.values.items() if name not in done for n in each.needs}
        free = [name for name in takes if name not in read and {*self.values[name].axes} == {*axes}]
        nestings = (each for device in kernel.dtypes for each in nestings_of(kernel, device))
        schedules = [schedule_of(kernel, self._kind, each) for each in nestings if free]
        for name in gives:
            for old in (each for each in free if each in self.values[name].needs):
                if all(each.may_overwrite(name, old) for each in schedules):
                    free.remove(old)
                    yield name, old
                    break

    def steps(self) -> Iterator[Step]:
        for place, gives in self._order.steps():
            value, axes = self._stored[gives[0]].value, place.axes
            if place.kind == "kernel":
                yield self._kernel([self._stored[name] for name in gives], axes)
            elif place.kind == "product":
                yield Step("product", tuple(each.name for each in value.args), (*gives,), axes)
            else:
                yield Step("copy", (value.name,), (*gives,), axes)


def _blocked(op: Op, written: FormulaKernel | None, names: set[str]) -> Blocked:
    """`written` is the formula whose indices it must check, if there is one."""
    assert op.formula
    by_kind, ops = dict[Kind, Blocks](), list[Op]()
    for kind, program in op.formula.programs.items():
        dtypes = [each.name for each in op.all_dtypes if each.kind == kind]
        if not (dtypes and (products := blas_products(program, dtypes))):
            continue
        indices = used_indices(written.programs[kind]) if written else []
        attributes = dict.fromkeys(op.passable.keys() - op.tensors_by_name.keys())
        found = cut(program, products, indices, {**attributes, **op.formula.attributes})
        made = _Steps(op, kind, found, names)
        steps = (*made.steps(),)
        # The op's own kernel serves a few rows, unless one product must wait for another.
        is_chain = op.formula.chains_products and not op.is_backward
        loops = [made.in_loops(each) for each in steps if is_chain and each.kind == "product"]
        by_kind[kind] = Blocks(
            found.axes, made.values, steps, made.checks, found.triangle, (*loops,)
        )
        ops += made.ops
    return Blocked(by_kind, ops)


def blocked_formulas(ops: Sequence[Op]) -> dict[str, Blocked]:
    """Return the steps of each op that has a matrix product, by its name."""
    names = {name for op in ops for name in op.names}
    forwards = {
        op.backward.saver.name: op.formula for op in ops if op.backward and op.backward.saver
    }
    found = {
        op.name: _blocked(op, forwards.get(op.name) if op.derived_from else op.formula, names)
        for op in ops
        if op.formula and op.formula.has_products
    }
    return {name: each for name, each in found.items() if each.by_kind}
