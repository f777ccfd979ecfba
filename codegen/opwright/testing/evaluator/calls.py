"""What one call of a formula makes of a function, a cast or an attribute."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opwright.base.types import Family
from opwright.compiler.ir.expr import Kind
from opwright.spec.model import Argument, Op, Symbol
from opwright.testing.evaluator import bits, random
from opwright.testing.evaluator.functions import ROUNDINGS, as_tensor, kind_of
from opwright.testing.evaluator.named_axes import Space, Value, any_invalid
from opwright.testing.evaluator.observer import Observer
from opwright.testing.tensors import accumulator, is_inexact, widest

_KEEP_WIDTH = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "shift_right")
_UNSIGNED = (torch.uint16, torch.uint32)
#: How far a kernel may be from the exact value before it rounds that, in units of its epsilon.
_SLACK = 8


def is_integral(x: Any) -> bool:
    return isinstance(x, Tensor) and kind_of(x) == Kind.INTEGER


def listed_dtypes(op: Op) -> Mapping[str, tuple[str, ...]]:
    return op.infer_meta.dtypes if op.infer_meta and not op.is_elementwise else {}


@dataclass(frozen=True, slots=True)
class Call:
    """What a formula shares with those that it calls."""

    library: Mapping[str, Op]
    kind: Kind
    #: The dtype that selects the kernel.
    dtype: torch.dtype
    #: What an absent tensor reads as.
    zero: Tensor
    space: Space | None
    nudge: int
    #: Whether integers are computed in int64, as they are in a tensor formula.
    widens: bool
    #: The axes of `space` that an axis of a called formula stands for, if not its namesake.
    renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: The backward entries that are being evaluated, since one may call its own forward.
    entries: tuple[str, ...] = ()
    draws: random.Draws = field(default_factory=random.Draws)
    observer: Observer = field(default_factory=Observer)

    def axes(self, *names: str) -> list[str]:
        return [axis for name in names for axis in self.renamed.get(name, [name])]

    def nudged(self, value: Value) -> Any:
        x = value.data
        if not (self.nudge and isinstance(x, Tensor) and x.is_floating_point()):
            return x
        own = accumulator(self.dtype) if is_inexact(self.dtype) else torch.float32
        sizes = x.detach().abs().nan_to_num(0, 0)
        slack = _SLACK * torch.finfo(own).eps * (sizes + sizes.mean())
        return x if value.is_argument else x + self.nudge * slack

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        x = as_tensor(self.nudged(value))
        if not is_inexact(dtype):
            if x.is_floating_point() and dtype != torch.bool and not x.isfinite().all():
                self.observer.loses_nonfinite(dtype)
            return Value(x.detach().to(dtype), value.invalid, dtype)
        # Rounding behind autograd's back leaves the gradient exact.
        result = x.to(widest(dtype)).clone()
        own = x.detach()
        result.detach().copy_(bits.nearest_float4(own) if dtype == bits.FLOAT4 else own.to(dtype))
        return Value(result, value.invalid, dtype)

    def bitcast(self, value: Value, dtype: torch.dtype) -> Value:
        x = as_tensor(value.data).detach()
        x = x.to(value.dtype or value.taken_from or x.dtype).view(dtype)
        return Value(x.double() if is_inexact(dtype) else x, value.invalid, dtype)

    def function(self, name: str, *given: Value) -> Value:
        may_jump = self.space is not None and name in ROUNDINGS
        operands = [self.nudged(each) if may_jump else each.data for each in given]
        if self.widens and name not in _KEEP_WIDTH:
            operands = [x.long() if is_integral(x) else x for x in operands]
        elif name != "bitwise_not":  # torch computes little in the dtypes that unsigned bits have
            operands = [x.long() if getattr(x, "dtype", 0) in _UNSIGNED else x for x in operands]
        data = self.observer.apply(name, operands)
        invalid = any_invalid(given)
        if name == "where" and invalid is not None:
            condition, taken, other = given
            chosen = torch.where(as_tensor(condition.data) != 0, taken.mask, other.mask)
            invalid = condition.mask | chosen
        return Value(data, invalid)

    def attribute(self, argument: Argument, value: Value) -> Value:
        if argument.type.single is Family.DTYPE:
            given = value.data.name if isinstance(value.data, Symbol) else value.data
            chosen = getattr(torch, given) if isinstance(given, str) else given
            is_given = isinstance(chosen, torch.dtype)
            return Value(0, dtype=chosen if is_given else self.dtype, is_absent=not is_given)
        if value.is_absent and not argument.is_tensor:
            return Value(0, is_absent=True)
        is_whole = type(value.data) in (bool, int)
        return (
            Value(float(value.data)) if is_whole and argument.type.single is Family.FLOAT else value
        )

    @property
    def absent(self) -> Value:
        return Value(self.zero, is_argument=True, is_absent=True)
