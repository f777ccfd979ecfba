"""Makes, rearranges and compares the tensors of a test."""

from collections.abc import Sequence
from math import ceil, floor
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.calling.values import tensors_in
from opwright.testing.plan import DifferenceError, MismatchError

#: Relative to a value, and to the typical one of its tensor. Integers must be exact.
_TOLERANCES = {1: 0.25, 2: 4e-3, 4: 2e-5, 8: 5e-9}
# Older versions of torch lack bcomplex32.
_BRAIN_FLOATS = (torch.bfloat16, getattr(torch, "bcomplex32", torch.bfloat16))


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def widest(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else torch.int64


def part_size(dtype: torch.dtype) -> int:
    """Return the bytes of a number, or of each part of a complex one."""
    return dtype.itemsize // (2 if dtype.is_complex else 1)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that a kernel for `dtype` computes in."""
    if is_inexact(dtype) and part_size(dtype) < 4:
        return torch.complex64 if dtype.is_complex else torch.float32
    return dtype


def random(shape: Sequence[int], dtype: torch.dtype, low: float, high: float) -> Tensor:
    """Return a CPU tensor. Floats keep away from zero, where many functions have a kink."""
    if dtype == torch.bool:
        return torch.rand(tuple(shape)) < 0.5
    if dtype.is_complex:
        return torch.complex(*(random(shape, torch.float64, low, high) for _ in range(2))).to(dtype)
    if not dtype.is_signed:
        low, high = (abs(high), abs(low)) if high < 0 else (max(low, 0), high)
    if not dtype.is_floating_point:
        return torch.randint(ceil(low), max(floor(high), ceil(low)) + 1, tuple(shape)).to(dtype)
    values = torch.rand(tuple(shape), dtype=torch.float64) * (high - low) + low
    gap = (high - low) / 50
    moved = (values + gap * values.sign()).clamp(low, high)
    return torch.where(values.abs() < gap, moved, values).to(dtype)


def _laid_out(x: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    """Other values fill the gaps, and enough follow that a kernel which ignores strides is safe."""
    if not x.numel():
        return x.clone()
    span = offset + sum(stride * size for stride, size in zip(strides, x.shape, strict=True)) + 1
    storage = x.flatten().to(widest(x.dtype)).flip(0).repeat(span // x.numel() + 2).to(x.dtype)
    return storage.as_strided(x.shape, strides, offset).copy_(x)


def transposed(x: Tensor) -> Tensor:
    return _laid_out(x, x.new_empty(x.shape[::-1]).stride()[::-1], 0)


def _stepped(x: Tensor) -> Tensor:
    return _laid_out(x, [2 * stride for stride in x.contiguous().stride()], 1)


def _offset(x: Tensor) -> Tensor:
    return _laid_out(x, x.contiguous().stride(), 1)


#: Each gives a copy with the same values.
LAYOUTS = (transposed, _stepped, _offset)


def copy_of(x: Tensor) -> Tensor:
    """Return a copy that has the same strides and the same offset."""
    storage = x.untyped_storage().clone()
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


def _tolerance(dtype: torch.dtype) -> float:
    if not is_inexact(dtype):
        return 0
    return 3e-2 if dtype in _BRAIN_FLOATS else _TOLERANCES[part_size(dtype)]


def _agrees(actual: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    found = actual.detach().cpu().to(widest(actual.dtype))
    # Through the result's dtype, so that both wrap or overflow alike.
    wanted = expected.detach().cpu().to(actual.dtype).to(found.dtype)
    if not is_inexact(actual.dtype):
        return found == wanted
    sizes = wanted.abs()[wanted.isfinite()]
    typical = max(float(sizes.median()), float(sizes.max()) / 16, 1e-2) if sizes.numel() else 1
    return torch.isclose(found, wanted, tolerance, tolerance * typical, equal_nan=True)


def assert_close(
    what: str,
    names: Sequence[str],
    actual: Any,
    *candidates: Any,
    factor: float,
    least: torch.dtype,
) -> None:
    """Each element must be near that of one of the candidates. `least` is the coarsest dtype.

    `names` has one for each tensor.
    """
    found, wanted = tensors_in(actual), [tensors_in(each) for each in candidates]
    assert_shapes(what, actual, candidates[0])
    for index, (name, tensor) in enumerate(zip(names, found, strict=True)):
        tolerance = factor * max(_tolerance(tensor.dtype), _tolerance(least))
        agrees = torch.stack([_agrees(tensor, each[index], tolerance) for each in wanted]).any(0)
        if not agrees.all():
            at = tuple((~agrees).nonzero()[0].tolist())
            has, should = (x[at].to(widest(x.dtype)).item() for x in (tensor, wanted[0][index]))
            raise DifferenceError(
                f"{what}: {name} differs in {int((~agrees).sum())} of {agrees.numel()} elements. "
                f"At {list(at)} it has {has:.10g}, and should have {should:.10g}"
            )


def nearest_between(actual: Tensor, bounds: Sequence[Tensor]) -> Tensor:
    """Return the values nearest to `actual` that lie between the least and the greatest bounds."""
    if actual.is_complex():
        return bounds[0]
    wide = widest(actual.dtype)
    stacked = torch.stack([each.detach().cpu().to(wide) for each in bounds])
    stacked = torch.where(stacked.isnan(), stacked[0], stacked)
    found = actual.detach().cpu().to(wide)
    return torch.where(found.isnan(), stacked[0], found.clamp(stacked.amin(0), stacked.amax(0)))


def assert_shapes(what: str, actual: Any, expected: Any) -> None:
    found, wanted = ([list(each.shape) for each in tensors_in(x)] for x in (actual, expected))
    if found != wanted:
        raise MismatchError(f"{what}: the shapes are {found}, and should be {wanted}")
