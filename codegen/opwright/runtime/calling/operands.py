"""Picks what a table passes on from the arguments of a call."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any

import torch

from opwright.base.names import TOTALS
from opwright.base.op_table import HandWritten, Invoke, Op, Ref
from opwright.errors import OpwrightError
from opwright.runtime.adapters import torch_internals
from opwright.runtime.calling.messages import raising_as
from opwright.runtime.calling.python_modules import Function, PythonModules
from opwright.runtime.calling.totals import run_with_totals

Picker = Callable[[Sequence[Any]], Any]

_PARTS: dict[str, Callable[[Any], Any]] = {
    "dtype": lambda tensor: tensor.dtype,
    "device": lambda tensor: tensor.device,
    "shape": lambda tensor: list(tensor.shape),
    "length": len,
}


def picker(operand: object, names: Sequence[str]) -> Picker:
    if not isinstance(operand, Ref):
        return lambda _: list(operand) if isinstance(operand, tuple) else operand
    whole = itemgetter(names.index(operand.name))
    if not operand.part:
        return whole
    return lambda arguments: _PARTS[operand.part](whole(arguments))


def pickers(operands: Sequence[object], names: Sequence[str]) -> Picker:
    each = [picker(operand, names) for operand in operands]
    return lambda arguments: [pick(arguments) for pick in each]


def _check_writes(label: str, call: Invoke, overload: Any, mutates: Sequence[str]) -> None:
    names = torch_internals.argument_names(overload)
    given = {**dict(zip(names, call.arguments, strict=False)), **call.keywords}
    for name in torch_internals.written_names(overload):
        if (passed := given.get(name)) not in (None, *map(Ref, mutates)):
            own = passed.name if isinstance(passed, Ref) else name
            hint = "List that under `mutates`, or name an overload that does not write."
            raise OpwrightError(f"{label} invokes {call.target}, which writes to `{own}`. {hint}")


def _registered_op(label: str, call: Invoke, mutates: Sequence[str]) -> Function:
    namespace, _, rest = call.target.partition("::")
    name, _, chosen = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if packet is None or (chosen and chosen not in packet.overloads()):
        lacks = f"torch {torch.__version__} lacks"
        cause = lacks if namespace == "aten" else "is not registered. Import its library first."
        raise OpwrightError(f"{label} invokes {call.target}, which {cause}")
    op: Function = getattr(packet, chosen) if chosen else packet
    overloads = [getattr(packet, each) for each in ([chosen] if chosen else packet.overloads())]
    if f"{namespace}::{name}" == label:
        raise OpwrightError(f"{label} invokes itself, since it has taken the place of that op")
    # Unless it is named, torch does not pick an `out=` overload for arguments given by position.
    for overload in overloads:
        is_reached = chosen or call.keywords or torch_internals.writes_positional(overload)
        if is_reached and (mutates or namespace != "aten"):
            _check_writes(label, call, overload, mutates)
    # As in C++, a spec may give by position what Python takes only by keyword.
    spilling = [
        (overload, count, keywords)
        for overload in overloads
        for count, keywords in [torch_internals.positional_counts(overload)]
        if count < len(call.arguments) <= count + len(keywords)
    ]

    def with_keywords(*arguments: Any, **given: Any) -> Any:
        for overload, count, names in spilling:
            keywords = {**dict(zip(names, arguments[count:], strict=False)), **given}
            if torch_internals.accepts(overload, arguments[:count], keywords):
                return overload(*arguments[:count], **keywords)
        return op(*arguments, **given)

    return with_keywords if spilling else op


def invoker(
    label: str,
    op: Op,
    names: Sequence[str],
    ops: Mapping[str, Function],
    modules: PythonModules,
) -> Function:
    """`ops` has the package's own, by the time of the first call."""
    assert isinstance(op.kernel, HandWritten) and op.kernel.invoke
    call = op.kernel.invoke
    target: Callable[[], Function]
    if call.target == TOTALS:
        target = cache(lambda: partial(run_with_totals, ops))
    elif "::" in call.target:
        target = cache(lambda: _registered_op(label, call, op.mutates))
    else:
        target = modules.lazy(call.target) if ":" in call.target else lambda: ops[call.target]
    positional, keywords = pickers(call.arguments, names), pickers([*call.keywords.values()], names)

    def invoke(*arguments: Any) -> Any:
        named = dict(zip(call.keywords, keywords(arguments), strict=True)) if call.keywords else {}
        results = target()(*positional(arguments), **named)
        if not call.results:
            return results
        kept = [results[index] for index in call.results]
        return kept[0] if len(kept) == 1 else kept

    return raising_as(label, invoke, names_any="::" in call.target and call.target != TOTALS)
