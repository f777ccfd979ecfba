"""Checks each `invoke` of a library op against that op, and fills in its defaults."""

from collections.abc import Container, Mapping
from dataclasses import replace

from opwright.base.types import Family
from opwright.diagnostics import MistakeError, Reporter, suggest
from opwright.spec.model import Argument, HandWritten, Invocation, Op, Operand, Reference
from opwright.spec.syntax.calls import check_operands, type_of
from opwright.spec.syntax.fields import check_known
from opwright.spec.syntax.signature import format_arguments, format_outputs


def _converts(given: Family, wanted: Family) -> bool:
    """False only where no value could."""
    if given is Family.STRING:
        return not wanted.is_number
    if given is Family.FLOAT:
        return wanted in (Family.FLOAT, Family.NUMBER)
    return wanted.is_number or given not in (Family.BOOL, Family.INTEGER)


def _check_type(operand: Operand, wanted: Argument, op: Op, call: Invocation, target: Op) -> None:
    given, _ = type_of(operand, op)
    if operand is None:
        fits = wanted.optional
    elif given.family is Family.TENSOR:
        fits = given == wanted.type
    elif wanted.is_tensor:
        fits = target.is_elementwise and not given.is_list  # a Python number
    else:
        fits = _converts(given.family, wanted.type.family)
    if not fits:
        span = operand.span if isinstance(operand, Reference) else call.target.span
        shown = "None" if operand is None else f"a `{given}`"
        message = f"`{target.name}` takes `{wanted.type} {wanted.name}`, but would get {shown}"
        related = (wanted.span, "declared here")
        raise MistakeError("bad-invoke", message, span, "check the order", related)


def _bind(op: Op, call: Invocation, target: Op) -> tuple[Operand, ...]:
    def mismatch(message: str) -> MistakeError:
        hint = f"it takes {format_arguments(target.arguments)}"
        related = (target.span, "declared here")
        return MistakeError("bad-invoke", message, call.target.span, hint, related)

    if len(call.arguments) > len(target.arguments):
        raise mismatch(f"`{target.name}` would get {len(call.arguments)} arguments")
    names = [argument.name for argument in target.arguments]
    given = dict(zip(names, call.arguments, strict=False))
    for name, operand in call.keywords:
        if check_known(name, names, f"an argument of `{target.name}`") in given:
            raise mismatch(f"`{name.value}` is given twice")
        given[name.value] = operand
    for argument in target.arguments:
        if argument.name in given:
            _check_type(given[argument.name], argument, op, call, target)
        elif argument.default is None and not argument.optional:
            raise mismatch(f"`{target.name}` needs `{argument.name}`")
    for name_ in target.mutates:
        passed = given.get(name_)
        if passed is not None and not (isinstance(passed, Reference) and passed.name in op.mutates):
            message = f"`{target.name}` writes to `{name_}`"
            hint = "pass an argument of this op, and list that under `mutates`"
            raise MistakeError("bad-invoke", message, call.target.span, hint)
    operands = (given.get(argument.name, argument.default) for argument in target.arguments)
    return (*operands, *[-1] * bool(target.output_mask))


def _results(op: Op, call: Invocation, target: Op) -> tuple[int, ...] | None:
    ours = [output.type for output in op.declared_outputs]
    if ours == [output.type for output in target.declared_outputs]:
        return None
    if ours == [target.outputs[index].type for index in target.visible_outputs]:
        return target.visible_outputs
    listed = format_outputs(target.declared_outputs) or "nothing"
    message = f"`{op.name}` does not have the outputs of `{target.name}`"
    raise MistakeError("bad-invoke", message, call.target.span, f"that op gives {listed}")


def _invoked_ops(op: Op, entries: Mapping[str, Op]) -> dict[str, Op]:
    """Return the ops that the `invoke` of `op` leads to, in order, and stop at a cycle."""
    found: dict[str, Op] = {}
    while op.invoke and (name := op.invoke.target.value) in entries and name not in found:
        op = found[name] = entries[name]
    return found


def resolve_invoke(
    op: Op, entries: Mapping[str, Op], unread: Container[str], reporter: Reporter
) -> Op:
    """An op whose target cannot be used is left with no kernel."""
    call = op.invoke
    if not (call and call.is_library_op):
        return op
    name = call.target
    if name.value in entries:
        with reporter.attempt():
            target = entries[name.value]
            check_operands([*call.arguments, *(value for _, value in call.keywords)], op)
            if op.name in (invoked := _invoked_ops(op, entries)):
                message = f"`{op.name}` would invoke itself"
                hint = "end the chain at an op with a kernel"
                raise MistakeError("bad-invoke", message, name.span, hint)
            bound = Invocation(name, _bind(op, call, target), results=_results(op, call, target))
            assert op.hand_written
            *_, last = invoked.values()
            if last.is_runnable and not (last.invoke and last.invoke.is_library_op):
                return replace(op, kernel=replace(op.hand_written, invoke=bound))
    elif name.value not in unread:
        nearest = suggest(name.value, entries, f"for one of torch's, write `aten::{name.value}`")
        reporter.missing("unknown-op", f"`{name.value}` is not an op", name.span, nearest)
    return replace(op, kernel=HandWritten())
