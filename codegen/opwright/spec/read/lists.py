"""A formula over lists is read as the formula of one position: its item op."""

from dataclasses import replace
from typing import TypeVar

from opwright.base.types import Type
from opwright.diagnostics import MistakeError
from opwright.spec.model import Argument, Op, Output, Part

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
    for output in (each for each in op.outputs if not each.type.is_list):
        name_ = op.inplace[output.name] if output not in op.declared_outputs else output.name
        message = f"each position of the lists gives a value for `{name_}`"
        raise MistakeError("formula-type", message, output.span, "make it a `Tensor[]`")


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
