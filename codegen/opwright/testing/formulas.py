"""A formula as it was written, evaluated by torch's own ops and by none of our code for kernels."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opwright.formula.expr import Expr, Kind, postorder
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


def kind_of(value: Any) -> Kind:
    dtype = value if isinstance(value, torch.dtype) else torch.as_tensor(value).dtype
    if is_inexact(dtype):
        return Kind.COMPLEX if dtype.is_complex else Kind.FLOATING
    return Kind.BOOL if dtype == torch.bool else Kind.INTEGER


def _leaf(node: Expr, arguments: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    value = node.value if node.op == "constant" else arguments[node.name]
    if node.op == "present":
        return torch.tensor(value is not None)
    if value is None:
        return torch.zeros((), dtype=dtype)
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=_DTYPES[type(value)])


def _call(op: str, values: list[Tensor]) -> Tensor:
    if op in ("copysign", "hypot", "atan2"):
        values = list(map(_FUNCTIONS["float"], values))
    if op == "subtract":  # torch refuses a bool, even beside a number
        values = [each.long() if each.dtype == torch.bool else each for each in values]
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
    values: dict[Expr, Tensor] = {}
    for node in postorder(outputs):
        values[node] = (
            _call(node.op, [values[arg] for arg in node.args])
            if node.args
            else _leaf(node, arguments, dtype)
        )
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    return [values[output].expand(shape) for output in outputs]
