"""A formula as it was written, evaluated by torch's own ops and by none of our code for kernels."""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from opwright.formula.expr import Expr, Kind, postorder
from opwright.formula.functions import COMPARISONS
from opwright.formula.kernel import FormulaKernel
from opwright.testing.tensors import is_inexact

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

#: Those that `torch` lacks under the same name, or defines otherwise.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "equal": torch.eq,
    "sign": torch.sgn,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "silu": lambda x: x * x.sigmoid(),
    "softplus": lambda x: torch.where(x > 20, x, x.exp().log1p()),
    "bool": lambda x: x != 0,
    "float": lambda x: x if is_inexact(x.dtype) else x.double(),
    "imag": lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": pow,
    "negative": operator.neg,
    "abs": abs,
    "maximum": max,
    "minimum": min,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "greater": operator.gt,
    "less_equal": operator.le,
    "greater_equal": operator.ge,
    "where": lambda condition, taken, other: taken if condition else other,
}


def kind_of(value: Any) -> Kind:
    dtype = value if isinstance(value, torch.dtype) else torch.as_tensor(value).dtype
    if is_inexact(dtype):
        return Kind.COMPLEX if dtype.is_complex else Kind.FLOATING
    return Kind.BOOL if dtype == torch.bool else Kind.INTEGER


def _leaf(node: Expr, arguments: Mapping[str, Any], dtype: torch.dtype) -> Any:
    value = node.value if node.op == "constant" else arguments[node.name]
    if node.op == "present":
        return value is not None
    return torch.zeros((), dtype=dtype) if value is None else value


def _tensor(value: Any) -> Tensor:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        value = float(value)
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=_DTYPES[type(value)])


def _of_numbers(op: str, numbers: list[Any]) -> Any:
    """Python decides where it has the operator. Where it then raises, torch does."""
    if op == "bitwise_not" and isinstance(numbers[0], bool):
        return not numbers[0]
    with suppress(ArithmeticError, ValueError, KeyError):
        result = _OPERATORS[op](*numbers)
        if not isinstance(result, complex) or any(isinstance(n, complex) for n in numbers):
            return result
    if op in ("divide", "floor_divide", "remainder", "pow"):
        numbers = [each * 1.0 for each in numbers]
    return _call(op, numbers).item()


def _call(op: str, given: list[Any]) -> Tensor:
    values = list(map(_tensor, given))
    if op in ("copysign", "hypot", "atan2"):
        values = list(map(_FUNCTIONS["float"], values))
    if op == "subtract":  # torch refuses a bool, even beside a number
        values = [each.long() if each.dtype == torch.bool else each for each in values]
    if op in (*COMPARISONS, "minimum", "maximum", "clamp") and not all(map(torch.is_tensor, given)):
        # torch would wrap a number around to the dtype of the tensor beside it.
        narrow = [each for each in given if torch.is_tensor(each) and kind_of(each) == Kind.INTEGER]
        if narrow and max(map(kind_of, values)) == Kind.INTEGER:
            result = _call(op, [each.long() for each in values])
            return result if op in COMPARISONS else result.to(narrow[0].dtype)
    function: Callable[..., Tensor] = _FUNCTIONS.get(op) or getattr(torch, op)
    return function(*values)


def evaluate(kernel: FormulaKernel, arguments: Mapping[str, Any]) -> list[Tensor]:
    tensors = [each for each in arguments.values() if isinstance(each, Tensor)]
    numbers = [arguments[name] for name, kind in kernel.attributes.items() if kind is None]
    kind = max(map(kind_of, [*tensors, *numbers]))
    while kind not in kernel.programs:
        kind = kernel.promotes_to[kind]
    dtype = max((each.dtype for each in tensors), key=kind_of)
    outputs = kernel.formulas[kind].outputs
    values: dict[Expr, Any] = {}
    for node in postorder(outputs):
        given = [values[arg] for arg in node.args]
        if not given:
            leaf = _leaf(node, arguments, dtype)
            values[node] = leaf if node.uniform else _tensor(leaf)
        else:
            values[node] = _of_numbers(node.op, given) if node.uniform else _call(node.op, given)
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    return [_tensor(values[output]).expand(shape) for output in outputs]
