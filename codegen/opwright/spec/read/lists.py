"""A formula over lists is read as the formula of one position: its item op."""

from dataclasses import replace
from typing import TypeVar

from opwright.axes.model import ELLIPSIS, Axes, Pattern
from opwright.base.names import KEY
from opwright.base.types import Type
from opwright.compiler.forms.leaves import ATTRIBUTE, INPUT, SIZE
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.syntax.totals import TOTAL
from opwright.diagnostics import MistakeError
from opwright.spec.model import Argument, InferMeta, Op, Output, Part

_Part = TypeVar("_Part", Argument, Output)


def _single(part: _Part) -> _Part:
    if not part.type.is_sequence:
        return part
    single = replace(part, type=Type.of(part.type.family))
    return replace(single, default=None) if isinstance(single, Argument) else single


def _check(op: Op, first: Part) -> None:
    if op.is_backward:
        message, hint = "a backward formula cannot take lists", "give the forward `backward : auto`"
        raise MistakeError("formula-type", message, first.span, hint)
    if (name := op.backward_name) and name.value != "auto":
        message = "a formula over lists can only have `backward : auto`"
        raise MistakeError("bad-backward", message, name.span, "write `auto`")
    if not any(each.type.is_list and not each.optional for each in op.tensors):
        hint = "give the op a `Tensor[]` argument that is not optional"
        raise MistakeError("formula-type", "nothing gives this list a length", first.span, hint)


def implied_axes(entry: Op) -> InferMeta:
    """Return the axes of a formula that has a total and states none. A single tensor is 0-d."""
    inputs, outputs = (
        tuple(Pattern((ELLIPSIS,) if each.type.is_list else ()) for each in parts)
        for parts in (entry.tensors, entry.outputs)
    )
    return InferMeta(Axes(inputs, outputs))


def _varies(value: Expr, entry: Op) -> bool:
    """Whether it reads a list or an axis anywhere but inside a total."""
    lists = {each.name for each in entry.arguments if each.type.is_sequence}
    return any(
        node.over or node.op is SIZE or (node.op in (INPUT, ATTRIBUTE) and node.name in lists)
        for node in postorder([value], lambda node: node.op is TOTAL)
    )


def check_totals(entry: Op, kernel: FormulaKernel) -> None:
    """An output that is no list needs a total. It may also read attributes and 0-d tensors."""
    totals, span = kernel.nodes(TOTAL), kernel.formulas[max(kernel.programs)].span
    if totals and KEY in kernel.frame.inputs:
        message = "a formula with `over=list` cannot draw random numbers"
        raise MistakeError("formula-type", message, span, "draw them in another op")
    if totals and kernel.programs.keys() != {Kind.FLOATING}:
        message = "a formula with `over=list` can have kernels only for floats"
        hint = "list an integer tensor under `infer_meta.dtypes`, and not under `kernel.dtypes`"
        raise MistakeError("formula-type", message, span, hint)
    for at, output in ((at, o) for at, o in enumerate(entry.outputs) if not o.type.is_list):
        varies = any(_varies(each.outputs[at], entry) for each in kernel.formulas.values())
        is_written = output not in entry.declared_outputs
        if varies or not totals or kernel.frame.outputs[output.name]:
            name = entry.inplace[output.name] if is_written else output.name
            message = f"each position of the lists gives a value for `{name}`"
            hint = "make it a `Tensor[]`, or a 0-d total, as in `sum(v, over=list)`"
            raise MistakeError("formula-type", message, output.span, hint)
        if is_written:
            message = "a formula over lists can write only to lists"
            raise MistakeError("formula-type", message, output.span, "return this as an output")


def as_item(op: Op) -> Op:
    """An op with no list of tensors stays as it is."""
    parts: list[Part] = [*op.tensors, *op.outputs]
    if not (first := next((each for each in parts if each.type.is_list), None)):
        return op
    _check(op, first)
    return replace(
        op,
        arguments=tuple(map(_single, op.arguments)),
        outputs=tuple(map(_single, op.outputs)),
        testing=replace(op.testing, reference=None, samples=None),  # those take the lists
        flops=None,
        over_lists=op,
    )


def with_item(op: Op) -> Op:
    """Return the op that an entry declares, given what was read of it."""
    if not (entry := op.over_lists):
        return op
    item = replace(op, name=f"{op.name.rstrip('_')}_item", public=False)
    return replace(
        entry,
        outputs=tuple(replace(each, optional=False) for each in entry.outputs),
        item=item if op.formula else None,
        traits=op.traits,
        backward_name=None,
    )
