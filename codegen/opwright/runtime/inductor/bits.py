"""`bitcast` and the 4-bit floats in torch's own ops. include/opwright/bits.h has the kernel's."""

import torch
from torch import Tensor

PACKED = torch.float4_e2m1fn_x2
#: The integers that hold the bits of a float, by its bytes.
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def nearest_float4(x: Tensor) -> Tensor:
    size = x.abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0)).to(x.dtype)
    return ((size / step).round() * step).copysign(x)


def float4_code(x: Tensor) -> Tensor:
    size = nearest_float4(x).abs()
    code = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size * 0.5 + 4))
    return torch.where(x.isnan(), 7, code + 8 * x.signbit()).long()


def float4_value(bits: Tensor, dtype: torch.dtype) -> Tensor:
    code = (bits & 7).to(dtype)
    size = torch.where(code < 4, code * 0.5, torch.where(code < 6, code - 2, code * 2 - 8))
    return torch.where((bits & 8) != 0, -size, size)
