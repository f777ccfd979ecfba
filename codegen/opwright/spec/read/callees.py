"""Shows an op to the parser: as the scope of its own formula, or as a callee of another's."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from opwright.base.types import Family
from opwright.compiler.forms.leaves import attribute, tensor
from opwright.compiler.ir.expr import Expr, Kind
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import RefusedError
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.passes.types import Typer
from opwright.compiler.syntax.scope import Callee, Entry, Formula, Scope, Source
from opwright.compiler.syntax.totals import TOTAL
from opwright.diagnostics import MistakeError, Text
from opwright.spec.link.backward_shapes import counterparts
from opwright.spec.model import Argument, Backward, Op, Operand, Reference, Symbol
from opwright.spec.read.siblings import Siblings, linked

# The kind of a Scalar is that of its value.
_ATTRIBUTE_KINDS = {
    Family.BOOL: Kind.BOOL,
    Family.INTEGER: Kind.INTEGER,
    Family.FLOAT: Kind.FLOATING,
}


def _leaf(argument: Argument, frame: Frame) -> Expr | None:
    if argument.is_tensor:
        return tensor(argument.name, frame.inputs[argument.name])
    family = argument.type.single
    return attribute(argument.name) if family and family.is_number else None


def scope_of(op: Op, frame: Frame) -> Scope:
    singles = {each.name: family for each in op.arguments if (family := each.type.single)}
    return Scope(
        {each.name: _leaf(each, frame) for each in op.declared_arguments},
        frozenset(each.name for each in op.arguments if each.optional),
        frame,
        {name: _ATTRIBUTE_KINDS.get(each) for name, each in singles.items() if each.is_number},
        frozenset(name for name, family in singles.items() if family is Family.STRING),
        {a.name: a.default for a in op.arguments if isinstance(a.default, int | float | str)},
        op.mutates,
        {each.name: each.choices for each in op.arguments if each.choices},
        data_types={
            each.name: (isinstance(each.default, Symbol) and each.default.name) or ""
            for each in op.arguments
            if each.name in op.data_types
        },
        lists=frozenset(a.name for a in (op.over_lists or op).tensors if a.type.is_list),
    )


def _formula_for(
    callee: FormulaKernel,
    formulas: Mapping[Kind, Formula],
    caller: Typer,
    tensors: Mapping[str, Expr],
) -> Formula:
    """As in a call of the op itself, the operands select among its cases."""
    operands = [value for name, value in tensors.items() if name not in callee.unpromoted]
    kind = caller.kind
    if len({*map(id, formulas.values())}) > 1:
        with suppress(RefusedError):  # that is reported when the caller is typed
            kind = max((caller.kind_of(caller.lower(each)) for each in operands), default=kind)
    while kind not in callee.programs and kind in callee.promotes_to:
        kind = callee.promotes_to[kind]
    return formulas.get(kind) or next(iter(formulas.values()))


def has_entry(op: Op) -> bool:
    return op.backward_name is not None and op.backward_name.value != "auto"


def _constant(value: Operand) -> Source:
    return "constant", value if isinstance(value, int | float | str) else None


def _sources(op: Op, backward: Backward) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for argument, origin in backward.sources:
        if origin.of == "default":
            sources[argument.name] = _constant(argument.default)
        else:
            which = op.arguments[origin.index].name if origin.of == "input" else origin.index
            sources[argument.name] = origin.of, which
    return sources


def _forward_axes(op: Op, backward: Backward) -> dict[str, str]:
    """A backward entry may have `axes` of its own, with other names for the same dims."""
    frames = [each.formula.frame for each in (op, backward.op) if each.formula]
    if len(frames) < 2 or not all(each.has_axes for each in frames):
        return {}
    ours, theirs = ({**frame.inputs, **frame.outputs} for frame in frames)
    pairs = counterparts(op, backward).items()
    return {a: b for own, other in pairs for a, b in zip(theirs[own], ours[other], strict=False)}


class Callees:
    """Finds the ops that one formula calls.

    `expanding` is None unless the formula is parsed for its gradients. It then has the backward
    entries that are being inlined, since an entry may call its own forward.
    """

    def __init__(self, siblings: Siblings, typer: Typer, expanding: tuple[str, ...] | None) -> None:
        self._siblings, self._typer, self._expanding = siblings, typer, expanding
        self.called: list[Op] = []

    def _invoked(self, entry: Op, sources: Mapping[str, Source]) -> tuple[Op, dict[str, Source]]:
        """Return the op that a backward entry invokes, if that is a formula, or else the entry."""
        call = entry.invoke
        target = self._siblings.named(call.target.value) if call and call.is_library_op else None
        if not (call and target and target.formula) or target.mutates or target.takes_key:
            return entry, dict(sources)
        given = dict(zip(target.passable, call.arguments, strict=False))
        given.update((name.value, operand) for name, operand in call.keywords)
        if any(isinstance(each, Reference) and each.name not in sources for each in given.values()):
            return entry, dict(sources)
        return target, {
            name: sources[each.name] if isinstance(each, Reference) else _constant(each)
            for name, each in given.items()
        }

    def _entry(self, op: Op, expanding: tuple[str, ...]) -> Entry | None:
        assert op.backward_name
        written = self._siblings.named(name := op.backward_name.value)
        if name in expanding or not (written and written.forward):
            return None
        if not (backward := linked(op, written)):
            return None
        constant_in = frozenset(op.arguments[index].name for index in backward.constant_in)
        formula, sources = self._invoked(backward.op, _sources(op, backward))
        if not formula.formula:
            return Entry(None, constant_in=constant_in)
        return Entry(
            self._callee(formula, (*expanding, name)),
            sources,
            [op.arguments[each.input].name for each in backward.gradients],
            constant_in,
            _forward_axes(op, backward),
        )

    def _callee(self, op: Op, expanding: tuple[str, ...] | None) -> Callee:
        kernel = op.formula
        assert kernel
        formulas, entry = kernel.formulas, None
        if expanding is not None:
            formulas = kernel.with_rules(expanding) if kernel.with_rules else formulas
            entry = self._entry(op, expanding) if has_entry(op) else None
        formula_for = partial(_formula_for, kernel, formulas, self._typer)
        scope = scope_of(op, kernel.frame)
        if op.is_backward:  # its forward has checked them
            scope = replace(scope, choices={})
        return Callee(op.name, scope, formula_for, op.visible_outputs, entry)

    def find(self, name: Text) -> Callee | None:
        if not (op := self._siblings.formula(name)):
            return None
        if op.mutates:
            message = f"`{name.value}` writes to its arguments, so a formula cannot call it"
            hint = "move what both need into a formula with outputs"
            raise MistakeError("formula-call", message, name.span, hint)
        if op.formula and op.formula.nodes(TOTAL):
            message = f"`{name.value}` reduces over its lists, so a formula cannot call it"
            raise MistakeError("formula-call", message, name.span, "write that total out here")
        self.called.append(op)
        return self._callee(op, self._expanding)
