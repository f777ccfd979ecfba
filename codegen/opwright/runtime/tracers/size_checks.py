"""Repeats the checks of a call inside an export, for the sizes that it leaves dynamic.

torch keeps what a shape rule has assumed only as facts about its symbols, which neither an ONNX
file nor an AOTInductor package tests. So the rule runs again on new symbols, of which nothing is
known, and each assumption that it makes about them becomes a test in the graph.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from opwright.axes.sizes import SAME, Sizes, parts_of, size_text
from opwright.base.op_table import Formula
from opwright.runtime.adapters import torch_internals
from opwright.runtime.adapters.compiler_internals import NewSymbols, is_undecided
from opwright.runtime.calling.values import map_tensors
from opwright.runtime.inductor.failing import failing_if, onnx_shape
from opwright.runtime.inductor.numbers import Deferred, chosen, computed, deferred
from opwright.runtime.planning.shape_rules import ShapeRule, check_call
from opwright.runtime.planning.tensor_rules import TensorRule
from opwright.runtime.registry.loaded import LoadedOp, LoadedOps


def _first_true(*pairs: tuple[Any, Any]) -> Any:
    (value, test), *others = pairs
    return chosen(test, value, _first_true(*others)) if others else value


#: By the names of sympy's classes. One with more than two arguments is applied to them in turn.
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("And", "BitwiseFn_bitwise_and"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseFn_bitwise_or"), operator.or_),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: a * 1.0 / b),
    "BitwiseFn_bitwise_xor": operator.xor,
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": partial(computed, torch.maximum),
    "Min": partial(computed, torch.minimum),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: lambda *args, f=function: reduce(f, args) for name, function in _BINARY.items()},
    "Not": operator.invert,
    "ToFloat": lambda x: x * 1.0,
    "ExprCondPair": lambda value, test: (value, test),
    "Piecewise": _first_true,
}


def _dynamic_size(x: Tensor, dim: int) -> Deferred:
    if torch.onnx.is_in_onnx_export():
        return Deferred(onnx_shape(x)[dim])
    size: Deferred = deferred(x.shape[dim])
    return size


def _with_new_sizes(symbols: NewSymbols, x: Tensor) -> Tensor:
    shape = [
        size if isinstance(size, int) else symbols.size(partial(_dynamic_size, x, dim))
        for dim, size in enumerate(x.shape)
    ]
    with torch_internals.outside_tracing():
        return torch.empty(shape, dtype=x.dtype, device="meta")


def _with_new_symbols(symbols: NewSymbols, value: Any, is_deferrable: bool = False) -> Any:
    if isinstance(value, list | tuple):
        return [_with_new_symbols(symbols, each) for each in value]
    if isinstance(value, torch.SymInt):
        return symbols.integer(partial(deferred, value))
    if not isinstance(value, Tensor):
        return value
    if is_deferrable:
        return symbols.real(lambda: Deferred(value.double()))
    return _with_new_sizes(symbols, value)


def _exact_quotients(sizes: Sizes) -> Sizes:
    """ONNX rounds a quotient of sizes towards zero, so a negative one must have no remainder."""
    parts = (part for term in sizes.values() for part in parts_of(term))
    found = dict(sizes)
    for part in parts if torch.onnx.is_in_onnx_export() else ():
        if isinstance(part, tuple) and part[0] == "//":
            rest, sign = ("%", part[1], part[2]), ("*", part[1], part[2])
            is_inexact = ("min", ("max", ("-", 0, sign), 0), ("*", rest, rest))
            found[size_text(part)] = (SAME, 0, is_inexact)
    return found


def _assumptions(loaded: LoadedOps, entry: LoadedOp, arguments: Sequence[Any]) -> list[Deferred]:
    op, symbols, names = entry.op, NewSymbols(), torch_internals.argument_names(entry.first)
    pairs = zip(names, arguments, strict=True)
    given = [_with_new_symbols(symbols, value, name in op.deferrable) for name, value in pairs]
    if not symbols.values:
        return []
    with torch_internals.outside_tracing():
        check_call(entry.label, op, names, given)
        # A user's own shape function may branch on a size.
        if op.shapes and ":" not in (op.shapes.func or ""):
            rule = TensorRule if isinstance(op.kernel, Formula) else ShapeRule
            own = replace(op, shapes=replace(op.shapes, sizes=_exact_quotients(op.shapes.sizes)))
            rule(entry.label, own, entry.first, loaded.modules).check_sizes(given)
    return symbols.assumptions(_FUNCTIONS)


def size_check(
    loaded: LoadedOps, entry: LoadedOp, arguments: Sequence[Any]
) -> Callable[[Any], Any]:
    """Return a function that makes tensors depend on the checks of this call."""
    try:
        assumptions = _assumptions(loaded, entry, arguments)
    except Exception as error:
        if not is_undecided(error):
            raise
        raise RuntimeError(
            f"{entry.label}: an export cannot test this op's `require` or shape rule on a dynamic "
            "size. Make that size static."
        ) from error
    if not assumptions:
        return lambda values: values
    message = f"{entry.label}: the sizes of this call do not fit its axes or its `require`"
    is_wrong = ~reduce(operator.and_, (each.tensor for each in assumptions))
    return partial(map_tensors, partial(failing_if, is_wrong, message))
