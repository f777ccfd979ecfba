"""Other forms for those ops of torch that would give another result in an ONNX file.

The causes lie in torch's exporter, in the optimiser that it runs, and in onnxruntime. Each form is
made of ops that all three get right.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.adapters import compiler_internals, torch_internals
from opwright.runtime.calling.values import tensors_in
from opwright.runtime.inductor import arithmetic

aten = torch.ops.aten

# log(erfc(z) / t) + z * z for t = 1 / (1 + z / 2), from the highest power of t down. This is the
# Chebyshev fit of Numerical Recipes, which is right to 1.2e-7.
_ERFC = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)
_PIECE_BITS = 22
_E5M2_OVERFLOW = 61440.0
_E4M3_OVERFLOW = 464
#: Their numbers in ONNX's `TensorProto.DataType`.
_FLOAT8_CODES = {
    torch.float8_e4m3fn: 17,
    torch.float8_e4m3fnuz: 18,
    torch.float8_e5m2: 19,
    torch.float8_e5m2fnuz: 20,
}

# Constants


def _constant(number: Any, dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """The exporter rounds every float to float32, so a float64 is built from its digits."""
    if type(number) not in (float, torch.SymFloat):
        whole = torch.bool if isinstance(number, bool | torch.SymBool) else torch.int64
        return torch.scalar_tensor(number, dtype=whole, device=device).to(dtype)
    if dtype != torch.float64 or not (isinstance(number, float) and 0 < abs(number) < math.inf):
        return torch.scalar_tensor(number, dtype=dtype, device=device)
    fraction, exponent = math.frexp(number)
    result, exponent = _constant(int(fraction * 2**53), dtype, device), exponent - 53
    while exponent:
        step = max(-100, min(exponent, 100))
        result, exponent = result * 2.0**step, exponent - step
    return result


def _like(number: Any, x: Tensor) -> Tensor:
    return _constant(number, x.dtype, x.device)


def _filled(shape: Sequence[int], number: Any, **options: Any) -> Any:
    if options.get("dtype") != torch.float64:
        return NotImplemented
    return _constant(number, torch.float64, options.get("device")).expand(shape).clone()


def _keeping_constants(function: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    """The optimiser drops a 0-d term within 1e-8 of 0, and a 0-d factor within 1e-5 of 1.

    onnxruntime drops a float64 of any shape that float32 would round to 0 or 1.
    """
    if not x.is_floating_point():
        return function(x, y)
    if x.dtype == torch.float64:
        # Each now depends on the other. The result is NaN anyway where they are swapped.
        x, y = (torch.where(b.isnan(), b, a) if _is_single(a) else a for a, b in ((x, y), (y, x)))
    result = function(torch.atleast_1d(x), torch.atleast_1d(y))
    return result if x.dim() or y.dim() else result.squeeze(0)


def _is_single(x: Tensor) -> bool:
    return all(isinstance(size, int) and size == 1 for size in x.shape)


# Elementwise functions


def _is_negative(x: Tensor) -> Tensor:
    """The exporter's `signbit` misses minus zero."""
    return (x < 0) | (x.reciprocal() < 0)


def _copysign(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(_is_negative(y), -x.abs(), x.abs())


def _log1p(x: Tensor) -> Tensor:
    """The quotient makes up for what the sum has rounded away."""
    total = x + 1
    is_plain = (total == 1) | (x == math.inf)
    return torch.where(is_plain, x, torch.log(total) * (x / (total - 1)))


def _logarithm(base: int, x: Tensor) -> Tensor:
    """It is exact for a power of the base, whose `floor` a scale may depend on."""
    wide = x.double()
    found = torch.log(wide) / _like(math.log(base), wide)
    whole = found.round()
    return torch.where(torch.pow(_like(base, wide), whole) == wide, whole, found).to(x.dtype)


def _erfc(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        return 1 - torch.erf(x)
    size = x.double().abs()
    t = torch.reciprocal(1 + size * 0.5)
    fit = reduce(lambda total, term: total * t + _like(term, t), _ERFC, torch.zeros_like(t))
    tail = t * torch.exp(fit - size * size)
    return torch.where(x == 0, 1, torch.where(x < 0, 2 - tail, tail)).to(x.dtype)


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    a, b = x.double().abs(), y.double().abs()
    large = torch.maximum(a, b)
    ratio = torch.where(large == 0, large, torch.minimum(a, b) / large)
    found = (large * torch.sqrt(1 + ratio * ratio)).to(x.dtype)
    return torch.where((a == math.inf) | (b == math.inf), math.inf, found)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    slope = torch.where(rise == run, (rise != 0).to(x.dtype), rise / run)
    angle = torch.atan(slope)
    return _copysign(torch.where(_is_negative(x), _like(math.pi, x) - angle, angle), y)


def _divide(x: Tensor, y: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return arithmetic.floor_divide(x, y)
    if rounding_mode == "trunc" and not x.is_floating_point():
        return arithmetic.floor_divide(x - arithmetic.fmod(x, y), y)
    quotient = _keeping_constants(torch.div, x, y)
    return _trunc(quotient) if rounding_mode else quotient


def _trunc(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor()) if x.is_floating_point() else x.clone()


def _add(function: Callable[..., Tensor], x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    scaled = y if alpha == 1 else _keeping_constants(torch.mul, y, _like(alpha, y))
    return _keeping_constants(function, x, scaled)


def _integer_power(base: Tensor, exponent: Tensor | int) -> Tensor:
    """onnxruntime goes through float64. A negative power is 0, except that of 1 or -1."""
    result, factor = torch.ones_like(base), base
    if isinstance(exponent, int) and exponent >= 0:
        for bit in range(exponent.bit_length()):
            result = result * factor if exponent >> bit & 1 else result
            factor = factor * factor
        return result
    exponents = torch.full_like(base, exponent) if isinstance(exponent, int) else exponent
    for bit in range(torch.iinfo(base.dtype).max.bit_length()):
        result = torch.where(exponents & (1 << bit) != 0, result * factor, result)
        factor = factor * factor
    return torch.where((exponents < 0) & (base.abs() != 1), 0, result)


def _pow(base: Tensor, exponent: Tensor) -> Tensor:
    return (torch.pow if base.is_floating_point() else _integer_power)(base, exponent)


def _choice(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """onnxruntime cannot choose between bools, and keeps the sign of a zero only in `y`."""
    if x.dtype == torch.bool:
        return (condition & x) | (~condition & y)
    if not x.is_floating_point():
        return torch.where(condition, x, y)
    # For a plain negation, it would swap the branches back.
    true, one = _like(True, condition), _like(1, x)
    fails = condition ^ true
    return torch.where(fails, one, x) * torch.where(fails ^ true, one, y)


def _converted(x: Tensor, *others: Any, **options: Any) -> Any:
    """The exporter's `Cast` saturates every 8-bit float, where torch may give infinity or NaN."""
    dtype = options.get("dtype") or next((d for d in others if isinstance(d, torch.dtype)), x.dtype)
    if dtype not in _FLOAT8_CODES or dtype == x.dtype:
        return NotImplemented
    with torch_internals.outside_tracing():
        saturates = torch.tensor(1e9, device="cpu").to(dtype).float().isfinite().item()
    attributes: dict[str, Any] = {"to": _FLOAT8_CODES[dtype], "saturate": int(saturates)}
    x = x.float()
    if dtype == torch.float8_e5m2:  # onnxruntime gives NaN for what only rounds up to infinity
        x = torch.where(x.abs() >= _E5M2_OVERFLOW, x * math.inf, x)
    if dtype == torch.float8_e4m3fn and not saturates:  # and a number for what rounds up to NaN
        x = torch.where(x.abs() > _E4M3_OVERFLOW, math.nan, x)
    return torch.onnx.ops.symbolic("Cast", [x], attributes, dtype=dtype, shape=x.shape)


#: These get operands of one dtype, which has at least 32 bits unless it is bool.
_ELEMENTWISE: dict[Any, Callable[..., Tensor]] = {
    aten.add: partial(_add, torch.add),
    aten.sub: partial(_add, torch.sub),
    aten.rsub: lambda x, y, **options: _add(torch.sub, y, x, **options),
    aten.mul: partial(_keeping_constants, torch.mul),
    aten.div: _divide,
    aten.floor_divide: arithmetic.floor_divide,
    aten.remainder: arithmetic.remainder,
    aten.fmod: arithmetic.fmod,
    aten.pow: _pow,
    aten.bitwise_left_shift: arithmetic.shift_left,
    aten.bitwise_right_shift: arithmetic.shift_right,
    aten.sign: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    aten.trunc: _trunc,
    aten.relu: lambda x: torch.where(x < 0, 0, x),
    aten.copysign: _copysign,
    aten.hypot: _hypot,
    aten.atan2: _atan2,
    aten.log1p: _log1p,
    aten.expm1: lambda x: torch.where(x.abs() < 1e-20, x, torch.tanh(x * 0.5) * (x.exp() + 1)),
    aten.log2: partial(_logarithm, 2),
    aten.log10: partial(_logarithm, 10),
    aten.sigmoid: lambda x: torch.reciprocal(1 + torch.exp(-x)),
    aten.erfc: _erfc,
    # These need only an exact constant, or a dtype that onnxruntime has them for.
    **{
        getattr(aten, name): getattr(torch, name)
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "maximum", "minimum")
    },
}


def _elementwise(form: Callable[..., Tensor], *operands: Any, **options: Any) -> Tensor:
    dtype = torch.result_type(operands[0], operands[-1])
    wide = dtype
    if dtype.itemsize < 4 and dtype != torch.bool:
        wide = torch.float32 if dtype.is_floating_point else torch.int32
    device = next(each.device for each in operands if isinstance(each, Tensor))
    given = [x.to(wide) if isinstance(x, Tensor) else _constant(x, wide, device) for x in operands]
    result = form(*given, **options)
    return result.to(dtype) if result.dtype == wide else result


# Reductions


def _dims(x: Tensor, dim: Any) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.dim()))


def _any(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """The exporter's own is true for an empty axis."""
    return (x != 0).float().sum(_dims(x, dim), keepdim) > 0


def _extreme(function: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """onnxruntime overlooks most NaNs."""
    if not x.is_floating_point():
        return NotImplemented
    found = function(x, _dims(x, dim), keepdim)
    return torch.where(_any(x.isnan(), dim, keepdim), math.nan, found)


def _position(function: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    first_nan = x.isnan().float().argmax(dim, keepdim)
    return torch.where(_any(x.isnan(), dim, keepdim), first_nan, function(x, dim, keepdim))


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """onnxruntime adds floats one by one in their own dtype, and integers in float64."""
    dims, x = _dims(x, dim), x.to(dtype or x.dtype)
    if x.is_floating_point():
        return x.double().sum(dims, keepdim).to(x.dtype)
    total = torch.zeros((), dtype=torch.int64, device=x.device)
    for start in range(0, 1 if x.dtype == torch.bool else 64, _PIECE_BITS):
        piece = torch.bitwise_right_shift(x.long(), _like(start, total)) & (2**_PIECE_BITS - 1)
        total = total + piece.sum(dims, keepdim) * 2**start
    return total.to(dtype or torch.int64)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.double().sum(dims := _dims(x, dim), keepdim)
    return (total / _like(math.prod(x.shape[at] for at in dims), total)).to(dtype or x.dtype)


def _random_integers(high: int, shape: Sequence[int], generator: None, **options: Any) -> Tensor:
    """The exporter scales one float32, which would give the key of a call only 24 random bits."""
    a, b, c = (torch.randint(2**21, shape, **options) for _ in range(3))
    return ((a * 2**21 + b) * 2**21 + c) % high


_OTHERS: dict[Any, Callable[..., Any]] = {
    aten.randint.generator: _random_integers,
    aten.scalar_tensor.default: partial(_filled, ()),
    aten.full.default: _filled,
    **dict.fromkeys((aten._to_copy.default, aten.to.dtype, aten.to.device), _converted),
    **dict.fromkeys((aten.amax.default, aten.max.default), partial(_extreme, torch.amax)),
    **dict.fromkeys((aten.amin.default, aten.min.default), partial(_extreme, torch.amin)),
    aten.argmax.default: partial(_position, torch.argmax),
    aten.argmin.default: partial(_position, torch.argmin),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), _any),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
}


def _replaced(overload: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    tensors = tensors_in(arguments)
    if any(each.is_complex() for each in tensors) or "out" in keywords:
        return NotImplemented
    if overload in _OTHERS:
        return _OTHERS[overload](*arguments, **keywords)
    if not (form := _ELEMENTWISE.get(overload.overloadpacket)) or not tensors:
        return NotImplemented
    operands = list(arguments[:2])
    if not torch.result_type(operands[0], operands[-1]).is_floating_point:
        with compiler_internals.unrecorded():
            dtype = overload(*arguments, **keywords).dtype
        if dtype.is_floating_point:  # as for `log2` of integers
            operands = [x.to(dtype) if isinstance(x, Tensor) else x for x in operands]
    if len(arguments) > 2:  # the overloads for numbers take `alpha` by position
        keywords = {**keywords, "alpha": arguments[2]}
    if form is _pow and isinstance(operands[1], int) and not operands[0].is_floating_point():
        return _integer_power(*operands)
    return _elementwise(form, *operands, **keywords)


def _replaced_choice(overload: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if overload.overloadpacket is not aten.where or len(arguments) != 3 or keywords:
        return NotImplemented
    condition, *branches = arguments
    if torch.result_type(*branches).is_complex or not tensors_in(branches):
        return NotImplemented
    return _elementwise(partial(_choice, condition), *branches)


@contextmanager
def exact_in_onnx() -> Iterator[None]:
    """Inside, torch's ops are traced in forms that have torch's own results in onnxruntime."""
    # The outer mode also sees what the inner one calls.
    with torch_internals.Replacing(_replaced_choice), torch_internals.Replacing(_replaced):
        yield
