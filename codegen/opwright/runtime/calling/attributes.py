"""Checks the values that callers give for attributes, and converts them to what a schema takes."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from opwright.base.types import Family
from opwright.runtime.adapters import compiler_internals, torch_internals

NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)


def check_attribute(what: str, family: Family, value: Any) -> None:
    """Refuses the values that torch would silently read as something else."""
    if isinstance(value, (list, tuple)):
        for item in value:
            check_attribute(what, family, item)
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
        if is_huge(value) and value != -(2**63):
            raise OverflowError(f"{what} does not fit in int64")
        # One such as `dist.ReduceOp.MAX` would pass for a number that means something else.
        if not isinstance(value, NUMBERS) and hasattr(value, "__members__"):
            raise TypeError(f"{what} takes a plain int, not {value}")


def _is_freed(number: Tensor) -> bool:
    end = (number.storage_offset() + 1) * number.element_size()
    has_memory = type(number) in (Tensor, torch.nn.Parameter) and torch_internals.is_plain(number)
    return has_memory and number.numel() > 0 and number.untyped_storage().nbytes() < end


def is_huge(value: Any) -> bool:
    """Dynamo shows a symbolic size as an int too, and must not be made to decide about that."""
    return compiler_internals.is_certain(isinstance(value, int) and abs(value) >= 2**63)


def with_huge_numbers(
    label: str, names: Sequence[str], positions: Sequence[int], arguments: Sequence[Any]
) -> tuple[Any, ...]:
    """As in torch, an integer has at most 64 bits. Beside floats, it is a float."""
    for i in positions:
        if is_huge(arguments[i]) and not -(2**63) <= arguments[i] < 2**64:
            raise OverflowError(f"{label}: `{names[i]}` is an integer of more than 64 bits")
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    has_floats = any(each.is_floating_point() or each.is_complex() for each in tensors)
    return tuple(
        float(value) if has_floats and i in positions and is_huge(value) else value
        for i, value in enumerate(arguments)
    )


def as_dtype(label: str, value: Any) -> Any:
    """Takes a name too. It takes no number, which torch would read as a dtype's."""
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if value is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{label}: {value!r} is not a dtype")
    return dtype


def without_numpy(value: Any) -> Any:
    """torch's own ops take numpy's scalars, but its schemas do not. Dynamo makes them tensors."""
    if type(value).__module__ != "numpy" or getattr(value, "ndim", None) != 0:
        return value
    return torch.as_tensor(value) if torch.compiler.is_dynamo_compiling() else value.item()


def as_number(family: Family, value: Any) -> Any:
    """Read each 0-d tensor. Under `torch.compile` that breaks the graph, as for torch's own ops."""
    if isinstance(value, (list, tuple)):
        return [as_number(family, without_numpy(item)) for item in value]
    if not isinstance(value, Tensor) or value.dim() > 0:
        return value
    return bool(value) if family is Family.BOOL else value.item()


def is_unknown(value: Any) -> bool:
    """Whether code that is being compiled would have to be compiled again for another value."""
    if isinstance(value, Tensor):
        return value.dim() == 0 and not value.is_complex()
    return compiler_internals.is_changing(value)


def as_deferred(value: Any) -> Tensor | None:
    """A float becomes a float64, which autocast leaves alone."""
    if isinstance(value, Tensor):
        return value.detach().to(torch.float64 if value.is_floating_point() else value.dtype)
    # torch turns a product with a symbol into one with an input.
    if isinstance(value, (float, torch.SymFloat)):
        return torch.ones((), dtype=torch.float64, device="cpu") * cast(float, value)
    dtype = torch.bool if isinstance(value, bool) else torch.int64
    return None if value is None else torch.scalar_tensor(value, dtype=dtype, device="cpu")
