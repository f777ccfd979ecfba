"""Walks the arguments or the results of a call, among which are lists and absent tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """`function` gets each tensor, and what stands in its place in each of `others`."""
    if isinstance(value, (list, tuple)):
        items = [map_tensors(function, *each) for each in zip(value, *others, strict=True)]
        return items if isinstance(value, list) else tuple(items)
    return function(value, *others) if isinstance(value, Tensor) else value


def kind_of(dtype: torch.dtype) -> str:
    """Return the class of a dtype, as the op table names it."""
    if dtype.is_floating_point or dtype.is_complex:
        return "complex" if dtype.is_complex else "floating"
    return "bool" if dtype == torch.bool else "integer"
