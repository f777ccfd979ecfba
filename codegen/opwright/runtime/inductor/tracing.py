"""What a traced formula uses beside torch's own functions."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.adapters import torch_internals
from opwright.runtime.inductor import arithmetic, bits, random
from opwright.runtime.inductor.failing import failing_if
from opwright.runtime.inductor.numbers import Deferred, UntraceableError, chosen, computed, deferred
from opwright.shapes.symbolic import known

_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_MOST_BITS = 2**14
# From this many elements, rounding by arithmetic costs more than fusing saves.
_MANY_TO_ROUND = 2**19
_LOG2_E = math.log2(math.e)
# From here on, exp(-x) is lost beside exp(x), and 1 beside x * x, even in float64.
_LARGE_EXPONENT, _LARGE_ROOT = 40.0, 1e9
# Polynomials in the square of x, from the highest term down. The first is that of vector_math.h,
# and the others are a minimax fit of erf(x) / x up to where erf rounds to 1.
_TANH = (-0.00571704023, 0.0206505831, -0.0537434969, 0.133314913, -0.333332839, 1.0)
_ERF_ABOVE = (2.05008321e-6, 0.000284883917, 0.00376565869, 0.0527488518, 0.190407405, 1.12837915)
_ERF_BELOW = (3.80917355e-5, 0.00116254612, 0.0149692996, 0.114109504, 0.50207691, 1.0)


def _polynomial(x: Tensor, terms: Sequence[float]) -> Tensor:
    total = x * terms[0] + terms[1]
    for term in terms[2:]:
        total = total * x + term
    return total


def _half_exp(x: Tensor) -> Tensor:
    """exp(x) / 2, which may be finite where exp(x) is not."""
    root = torch.exp(x * 0.5)
    return root * 0.5 * root


def _rounded_with_slope(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A derivative passes through a `cast` as it is, where torch's would be rounded too."""
    rounded = x.detach().to(dtype).to(x.dtype)
    if torch.compiler.is_exporting():
        return rounded
    return rounded + torch.where(x.isfinite(), x - x.detach(), 0)


def _concrete(number: Any) -> Any:
    """`torch.compile` then compiles again for each value of a symbolic size."""
    types: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return types[type(number)](number) if type(number) in types else number


class Use(Enum):
    #: For `torch.compile`, which can call the kernel wherever that is safer.
    FUSED = auto()
    #: For AOTInductor, whose package may run where there is no kernel.
    PACKAGED = auto()
    #: For ONNX. runtime/tracers/onnx_forms.py then replaces the ops that it would get wrong.
    ONNX = auto()
    #: For autograd, which differentiates torch's ops.
    PLAIN = auto()

    @property
    def is_inductor(self) -> bool:
        return self in (Use.FUSED, Use.PACKAGED)


class Tracing:
    """One call of a formula, for a kernel of `dtype` on `device`.

    `dtypes` has that of each tensor argument, as it was given, and each `DataType` attribute.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        dtypes: Mapping[str, torch.dtype],
        *,
        in_double: bool,
        use: Use,
    ) -> None:
        self._dtype, self._device, self._dtypes, self.use = dtype, device, dtypes, use
        is_inexact = dtype.is_floating_point or dtype.is_complex
        is_single = is_inexact and not in_double and torch.finfo(dtype).bits <= 32
        self._float = torch.float32 if is_single else torch.float64
        self._int = torch.int64 if is_inexact or dtype == torch.bool else dtype
        self._constants: dict[Tensor, float] = {}
        self._is_tuned = device.type == "cpu" and use.is_inductor
        self._has_halves = self._is_tuned and dtype in (torch.float16, torch.bfloat16)

    # Conversions of a tensor or a number

    def _tensor(self, value: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(given := value, Deferred):
            value = (value.converted(float) if dtype.is_floating_point else value).tensor
        elif not isinstance(value, Tensor):
            kind = complex if dtype.is_complex else float if dtype.is_floating_point else int
            if isinstance(value, int):
                value = self.wrapped(value) if kind is int else kind(value)
            value = torch.scalar_tensor(value, dtype=_WIDEST[kind], device=self._device)
        converted: Tensor = value.to(self._device, dtype)
        if isinstance(given, float | int):
            self._constants[converted] = given
        return converted

    def mask(self, value: Tensor | int) -> Tensor:
        return self._tensor(value, torch.bool)

    def integer(self, value: Tensor | int) -> Tensor:
        return self._tensor(value, self._int)

    def long(self, value: Tensor | int) -> Tensor:
        return self._tensor(value, torch.int64)

    def floating(self, value: Tensor | float) -> Tensor:
        return self._tensor(value, self._float)

    def complex(self, value: Any) -> Tensor:
        return self._tensor(value, self._float.to_complex())

    def narrowed(self, values: Tensor) -> Tensor:
        """Only the kernel can check that each int64 fits a narrower dtype."""
        if self._dtype != torch.int64:
            raise UntraceableError
        return values

    def dtype_of(self, name: str = "") -> torch.dtype:
        return self._dtypes.get(name, self._dtype)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Inductor drops a conversion to a narrow float and back, so arithmetic rounds instead."""
        if dtype.itemsize >= x.dtype.itemsize:
            return x
        if self.use is Use.PLAIN and dtype.is_floating_point:
            return _rounded_with_slope(x, dtype)
        if self.use is Use.ONNX and not dtype.is_floating_point:
            # The mask keeps onnxruntime from merging this conversion with one from a float.
            x = x & ((1 << 8 * dtype.itemsize) - 1)
        if self.use is Use.ONNX or dtype.itemsize == 1 or not dtype.is_floating_point:
            return x.to(dtype).to(x.dtype)
        if not self._is_tuned:
            raise UntraceableError  # a GPU would fuse the product and the difference below
        if self.use is Use.FUSED and known(x.numel() >= _MANY_TO_ROUND):
            raise UntraceableError
        if x.dtype == torch.float64 and dtype.itemsize == 2:  # torch rounds twice too
            return self.cast(x.float(), dtype).double()
        narrow, spare = torch.finfo(dtype), torch.finfo(dtype).eps / torch.finfo(x.dtype).eps
        # Veltkamp's split keeps the leading bits. Large values are scaled, or it would overflow.
        size = x.abs()
        scaled = torch.where(size > 1, size * 2.0**-32, size)
        spread = scaled * (spare + 1)
        leading = spread - (spread - scaled)
        normal = torch.where(size > 1, leading * 2.0**32, leading)
        # Below the normal numbers, the steps are all alike, as they are beside this one.
        magic = 1.5 * narrow.tiny * spare
        rounded = torch.where(size < narrow.tiny, (size + magic) - magic, normal)
        return torch.where(
            (rounded > narrow.max) | (size * 0.5 > narrow.max), math.inf, rounded
        ).copysign(x)

    def cast_float4(self, x: Tensor) -> Tensor:
        rounded = bits.nearest_float4(self._unfused(x).detach())
        if self.use is not Use.PLAIN or torch.compiler.is_exporting():
            return rounded
        return rounded - torch.where(x.isfinite(), x.detach() - x, 0)  # which keeps a -0.0

    def _unfused(self, x: Tensor) -> Tensor:
        if self.use is Use.FUSED:
            raise UntraceableError  # Inductor's loops over bits are slower than the kernel
        return x

    def viewed(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        is_packed = bits.PACKED in (x.dtype, dtype)
        if self.use is Use.ONNX or (is_packed and self.use is Use.PACKAGED):
            what = "tensors of float4_e2m1fn_x2" if is_packed else "`bitcast`"
            target = "ONNX" if self.use is Use.ONNX else "AOTInductor"
            raise NotImplementedError(f"a formula with {what} cannot be exported to {target}")
        return self._unfused(x).detach().view(dtype)

    def bits_of(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.long(self.viewed(x.to(dtype), bits.INTEGERS[dtype.itemsize]))

    def from_bits(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.floating(self.viewed(x.to(bits.INTEGERS[dtype.itemsize]), dtype))

    def bits_of_float4(self, x: Tensor) -> Tensor:
        return bits.float4_code(x.detach())

    def from_bits_float4(self, x: Tensor) -> Tensor:
        return bits.float4_value(x, self._float)

    def random_uniform(self, key: Tensor, stream: Tensor, position: Tensor) -> Tensor:
        return random.random_uniform(key, stream, position, self._float)

    rounded_at_random = staticmethod(random.rounded_at_random)

    # What attributes and sizes alone decide. Whatever raises here is left to the kernel.

    def unfrozen(self, number: Any) -> Any:
        """Only `torch.compile` checks what a trace has assumed of a symbolic number.

        An export would keep the example's value, so there the number becomes a tensor.
        """
        return number if self.use is Use.FUSED else deferred(number)

    def known(self, number: Any) -> Any:
        """Inductor would compute with a symbolic integer in 64 bits, and overflow."""
        if isinstance(number, torch.SymInt) and self.use is Use.FUSED:
            raise UntraceableError
        return number

    def number(self, attribute: Any, kind: type) -> Any:
        return self.converted(self.known(attribute), kind)

    def converted(self, number: Any, kind: type) -> Any:
        if isinstance(number, Deferred):
            return number.converted(kind)
        is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
        return torch.sym_float(number) if is_symbolic and kind is float else kind(number)

    def negated(self, test: Any) -> Any:
        return ~test if isinstance(test, Deferred) else not test

    def choice(self, test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
        """`torch.compile` leaves a deferred test to the kernel, which computes only one branch."""
        if isinstance(test, Deferred) and self.use is not Use.FUSED:
            return chosen(test, first(), second())
        return first() if test else second()

    def of_numbers(self, function: Any, *numbers: Any) -> Any:
        if any(isinstance(each, Deferred) for each in numbers):
            return computed(function, *numbers)
        numbers = tuple(map(_concrete, numbers))
        with torch_internals.outside_tracing():
            tensors = (torch.tensor(n, dtype=_WIDEST[type(n)], device="cpu") for n in numbers)
            return function(*tensors).item()

    def rounded(self, number: float) -> Any:
        if isinstance(number, Deferred):
            return computed(partial(self.cast, dtype=self._dtype), number)
        return self.of_numbers(lambda x: x.to(self._dtype), number)

    def pow(self, base: Any, exponent: Any) -> Any:
        if isinstance(base, Tensor):
            return self._pow_of_tensors(base, exponent)
        if isinstance(base, Deferred) or isinstance(exponent, Deferred):
            return _concrete(base) ** _concrete(exponent)
        base, exponent = _concrete(base), _concrete(exponent)
        if not (isinstance(base, int | float) and isinstance(exponent, int | float)):
            return self.of_numbers(torch.pow, base, exponent)
        if isinstance(base, float) or isinstance(exponent, float) or exponent < 0:
            return math.pow(base, exponent)
        if (base.bit_length() - 1) * exponent > _MOST_BITS:
            raise UntraceableError
        return base**exponent

    def shift_left(self, value: Any, count: Any) -> Any:
        if isinstance(value, Tensor):
            return arithmetic.shift_left(value, count)
        if not isinstance(count, Deferred) and count > _MOST_BITS:
            raise UntraceableError
        return value << count

    def fits(self, number: Any, dtype: torch.dtype | None = None) -> Any:
        limits = torch.iinfo(dtype or self._int)
        if isinstance(number, Deferred):
            return (number >= limits.min) & (number <= limits.max)
        return limits.min <= operator.index(number) <= limits.max

    def fitted(self, number: Any, dtype: torch.dtype | None = None) -> Any:
        dtype = dtype or self._int
        if isinstance(number, Deferred):
            if dtype == torch.int64 and number.near is None:
                return number
            message = f"an integer that depends on a dynamic size does not fit {dtype}"
            return Deferred(failing_if(~self.fits(number, dtype).tensor, message, number.tensor))
        is_size = isinstance(number, torch.SymInt) and dtype == torch.int64
        if not (is_size or self.fits(number, dtype)):
            raise UntraceableError
        return number

    def wrapped(self, number: Any) -> Any:
        """Return the int64 that has its low bits. `integer` drops those that its dtype lacks."""
        if isinstance(number, Deferred):
            return number
        return self.fitted(number - 2**64 if 2**63 <= number < 2**64 else number, torch.int64)

    # Functions that Inductor is shown in another form than torch's, on the CPU above all

    def clamp(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        is_plain = self.use is Use.PLAIN
        return x.clamp(low, high) if is_plain else torch.minimum(torch.maximum(x, low), high)

    def maximum(self, x: Tensor, y: Tensor) -> Tensor:
        """torch's tangent is NaN where that of the operand which lost is infinite."""
        tied = torch.maximum(x, y)
        return torch.where(x > y, x, torch.where(x < y, y, tied)) if self.use is Use.PLAIN else tied

    def minimum(self, x: Tensor, y: Tensor) -> Tensor:
        tied = torch.minimum(x, y)
        return torch.where(x < y, x, torch.where(x > y, y, tied)) if self.use is Use.PLAIN else tied

    def floor_divide(self, x: Tensor, y: Tensor) -> Tensor:
        """Unlike `torch.floor_divide`, `torch.div` has a derivative."""
        is_plain = self.use is Use.PLAIN
        return torch.div(x, y, rounding_mode="floor") if is_plain else arithmetic.floor_divide(x, y)

    def remainder(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.remainder(x, y) if self.use is Use.PLAIN else arithmetic.remainder(x, y)

    def fmod(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.fmod(x, y) if self.use is Use.PLAIN else arithmetic.fmod(x, y)

    def shift_right(self, x: Tensor, count: Tensor) -> Tensor:
        return arithmetic.shift_right(x, count)

    def _pow_of_tensors(self, base: Tensor, exponent: Tensor) -> Tensor:
        number = self._constants.get(exponent)
        if isinstance(number, int) and 0 <= number < 64 and not base.is_floating_point():
            return torch.pow(base, number)
        # With a tensor for the exponent, a second derivative is NaN for a negative base.
        if number is not None and self.use is Use.PLAIN and base.is_floating_point():
            return torch.pow(base, number)
        return torch.pow(base, exponent)

    def _overflows_early(self, x: Tensor) -> bool:
        """torch's vector versions of `sinh` and `cosh` give infinity for some finite results."""
        return self._device.type == "cpu" and self.use is not Use.ONNX and x.is_floating_point()

    def sinh(self, x: Tensor) -> Tensor:
        if not self._overflows_early(x):
            return torch.sinh(x)
        is_large, far = x.abs() > _LARGE_EXPONENT, _half_exp(x.abs())
        return torch.where(is_large, torch.where(x < 0, -far, far), torch.sinh(x))

    def cosh(self, x: Tensor) -> Tensor:
        if not self._overflows_early(x):
            return torch.cosh(x)
        return torch.where(x.abs() > _LARGE_EXPONENT, _half_exp(x.abs()), torch.cosh(x))

    def asinh(self, x: Tensor) -> Tensor:
        """Inductor's own, and its next one, overflow where the square of `x` does."""
        if not (self._is_tuned and x.is_floating_point()):
            return torch.asinh(x)
        far = torch.log(x.abs()) + math.log(2)
        return torch.where(x.abs() > _LARGE_ROOT, far.copysign(x), torch.asinh(x))

    def acosh(self, x: Tensor) -> Tensor:
        if not (self._is_tuned and x.is_floating_point()):
            return torch.acosh(x)
        return torch.where(x > _LARGE_ROOT, torch.log(x) + math.log(2), torch.acosh(x))

    def tanh(self, x: Tensor) -> Tensor:
        """Right to 2 ulps. Inductor's own is a library call that takes twice as long."""
        if not self._is_tuned or x.dtype != torch.float32:
            return torch.tanh(x)
        square, far = x * x, 1 - 2 / (torch.exp2(x.abs() * (2 * _LOG2_E)) + 1)
        near = x * _polynomial(square, _TANH)
        return torch.where(square < 0.625**2, near, torch.where(x < 0, -far, far))

    def erf(self, x: Tensor) -> Tensor:
        """Right to 7 ulps. Inductor's own, and its next two, have no correct digit near 0."""
        if not self._is_tuned or x.dtype != torch.float32:
            return torch.erf(x)
        square = x * x
        near = x * (_polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW))
        return torch.where(square > 3.92**2, x, near).clamp(-1, 1)

    def atanh(self, x: Tensor) -> Tensor:
        return (torch.log1p(x) - torch.log1p(-x)) / 2 if self._is_tuned else torch.atanh(x)

    def expm1(self, x: Tensor) -> Tensor:
        return self.tanh(x / 2) * (torch.exp(x) + 1) if self._is_tuned else torch.expm1(x)

    def exp(self, x: Tensor) -> Tensor:
        """Inductor gives an `exp` that is used twice a loop body of its own.

        One body without a half type halves the step of the whole kernel. The error of the product
        here stays far below a half's rounding.
        """
        return torch.exp2(x * _LOG2_E) if self._has_halves else torch.exp(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return torch.reciprocal(torch.exp2(x * -_LOG2_E) + 1) if self._has_halves else x.sigmoid()
