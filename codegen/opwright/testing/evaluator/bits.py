"""The 4-bit floats, by a search among their eight sizes. Tests hold packed ones as uint8."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.calling.values import map_tensors
from opwright.spec.model import Op

FLOAT4 = torch.float4_e2m1fn_x2
_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# Those with an even code come first, so that they win a tie.
_CODES = (0, 2, 4, 6, 1, 3, 5, 7)


def packed_names(op: Op) -> set[str]:
    """Return the names of the op's arguments and outputs that are float4_e2m1fn_x2."""
    listed = kernel.frame.dtypes if (kernel := op.kernel_owner.formula) else {}
    return {name for name, words in listed.items() if words == ("float4_e2m1fn_x2",)}


def as_declared(op: Op, sample: Mapping[str, Any]) -> list[Any]:
    """Return the arguments as the op takes them."""
    names = packed_names(op)
    return [
        map_tensors(lambda x: x.view(FLOAT4), v) if n in names else v for n, v in sample.items()
    ]


def with_bytes(value: Any) -> Any:
    return map_tensors(lambda x: x.view(torch.uint8) if x.dtype == FLOAT4 else x, value)


def _codes(x: Tensor) -> Tensor:
    sizes = torch.tensor([_SIZES[code] for code in _CODES], dtype=torch.float64)
    distances = (x.double().abs().nan_to_num(6).clamp(max=6).unsqueeze(-1) - sizes).abs()
    return torch.tensor(_CODES)[distances.argmin(-1)] + 8 * (x.signbit() & ~x.isnan())


def _values(codes: Tensor) -> Tensor:
    sizes = torch.tensor(_SIZES, dtype=torch.float64)
    return torch.cat([sizes, -sizes])[codes]


def nearest_float4(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, _values(_codes(x)))


def packed(x: Tensor) -> Tensor:
    codes = _codes(x.detach())
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def unpacked(x: Tensor) -> Tensor:
    both = x.view(torch.uint8).long()
    return _values(torch.stack([both % 16, both // 16], -1).flatten(-2))
