"""Checks a call's attributes, and picks the overload for its mix of tensors and numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from opwright.base.types import Family, Type
from opwright.runtime import compiler_internals, torch_internals
from opwright.runtime.namespace import Namespace, Overload
from opwright.runtime.python_modules import Function

_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)


def general_calls(namespace: Namespace, overloads: Sequence[Overload]) -> tuple[Function, Function]:
    """Functions that take any arguments that the op does: for eager code, and for Dynamo."""
    plain = namespace.resolve(overloads[0])
    types = torch_internals.argument_types(plain)
    names = tuple(types)

    def find(family: Family, is_list: bool = False) -> tuple[int, ...]:
        return tuple(i for i, name in enumerate(names) if types[name] == Type.of(family, is_list))

    positions, lists = find(Family.TENSOR), find(Family.INTEGER, is_list=True)
    integers, dtypes = find(Family.INTEGER), find(Family.DTYPE)
    scalars = (*positions, *find(Family.NUMBER))
    operands = (*positions, *find(Family.TENSOR, is_list=True))
    attributes = tuple(index for index in range(len(names)) if index not in operands)
    by_name = {overload.written: namespace.resolve(overload) for overload in overloads[1:]}
    label = f"{namespace.name}::{overloads[0].name}"

    def call(*arguments: Any) -> Any:
        # Dynamo shows numpy's scalars as arrays, and converts them by itself.
        if not torch.compiler.is_dynamo_compiling():
            arguments = tuple(map(_plain_number, arguments))
        for i in attributes:
            _check_attribute(f"{label}: `{names[i]}`", types[names[i]].family, arguments[i])
        if any(_is_huge(arguments[i]) for i in scalars):
            arguments = _with_huge_numbers(label, names, scalars, arguments)
        if lists or dtypes:
            arguments = tuple(
                [value]
                if i in lists and isinstance(value, (int, torch.SymInt))
                else _dtype(label, value)
                if i in dtypes
                else value
                for i, value in enumerate(arguments)
            )
        numbers = [i for i in positions if isinstance(arguments[i], _NUMBERS)]
        if not numbers:
            return plain(*arguments)
        name = "_".join(["Scalar" if i in numbers else "Tensor" for i in positions])
        if name not in by_name:
            listed = ", ".join([f"`{names[i]}`" for i in numbers])
            raise TypeError(f"{label} cannot take Python numbers for {listed}; pass a tensor")
        return by_name[name](*arguments)

    count = len(positions)

    def usual_call(*arguments: Any) -> Any:
        """Compiled code checks at each call all that Dynamo has read, so this reads little."""
        for each in arguments[:count]:
            if not isinstance(each, Tensor):
                return call(*arguments)
        for each in arguments[count:]:
            if not isinstance(each, (float, bool, str)):
                return call(*arguments)
        return plain(*arguments)

    is_simple = positions == tuple(range(count)) and not (integers or lists or dtypes)
    return call, usual_call if is_simple else call


def _check_attribute(what: str, family: Family, value: Any) -> None:
    """Refuses the values that torch would silently read as something else."""
    if isinstance(value, (list, tuple)):
        for item in value:
            _check_attribute(what, family, item)
    elif isinstance(value, Tensor):
        if (value.requires_grad and torch.is_grad_enabled()) or unpack_dual(value)[1] is not None:
            raise TypeError(
                f"{what} is an attribute, and would get no gradient. "
                "Detach it, or make it a `Tensor` in the op's spec."
            )
        if family is Family.INTEGER and (value.is_floating_point() or value.is_complex()):
            raise TypeError(f"{what} takes an integer, not a tensor of {value.dtype}")
        if not torch.compiler.is_compiling() and _is_freed(value):
            raise RuntimeError(f"{what} is a tensor whose storage was freed or shrunk")
    elif family is Family.INTEGER:
        if _is_huge(value) and value != -(2**63):
            raise OverflowError(f"{what} does not fit in int64")
        # One such as `dist.ReduceOp.MAX` would pass for a number that means something else.
        if not isinstance(value, _NUMBERS) and hasattr(value, "__members__"):
            raise TypeError(f"{what} takes a plain int, not {value}")


def _is_freed(number: Tensor) -> bool:
    end = (number.storage_offset() + 1) * number.element_size()
    has_memory = type(number) in (Tensor, torch.nn.Parameter) and torch_internals.is_plain(number)
    return has_memory and number.numel() > 0 and number.untyped_storage().nbytes() < end


def _is_huge(value: Any) -> bool:
    """Dynamo shows a symbolic size as an int too, and must not be made to decide about that."""
    is_huge = isinstance(value, int) and abs(value) >= 2**63
    return compiler_internals.is_certain(is_huge)


def _with_huge_numbers(
    label: str, names: Sequence[str], positions: Sequence[int], arguments: Sequence[Any]
) -> tuple[Any, ...]:
    """As in torch, an integer has at most 64 bits. Beside floats, it is a float."""
    for i in positions:
        if _is_huge(arguments[i]) and not -(2**63) <= arguments[i] < 2**64:
            raise OverflowError(f"{label}: `{names[i]}` is an integer of more than 64 bits")
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    has_floats = any(each.is_floating_point() or each.is_complex() for each in tensors)
    return tuple(
        float(value) if has_floats and i in positions and _is_huge(value) else value
        for i, value in enumerate(arguments)
    )


def _dtype(label: str, value: Any) -> Any:
    """Takes a name too. It takes no number, which torch would read as a dtype's."""
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if value is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{label}: {value!r} is not a dtype")
    return dtype


def _plain_number(value: Any) -> Any:
    """torch's own ops take numpy's scalars, but its schemas do not."""
    is_numpy = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_numpy else value
