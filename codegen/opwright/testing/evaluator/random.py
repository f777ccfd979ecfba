"""The meaning of `uniform`, `normal` and stochastic rounding, for the key that a call was given."""

import ast
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opwright.axes.model import ELLIPSIS
from opwright.compiler.ir.expr import Kind
from opwright.spec.model import Op
from opwright.testing.evaluator import bits, text
from opwright.testing.evaluator.named_axes import Space, Value

DRAWS = ("uniform", "normal")
_LOW = 2**32 - 1


def _high_and_low(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    lower = word * (factor % 2**16)
    upper = word * (factor // 2**16) + lower // 2**16
    return upper // 2**16, upper % 2**16 * 2**16 + lower % 2**16


def philox(counter: Sequence[Tensor], key: int) -> list[Tensor]:
    """Philox4x32-10, with each word in an int64."""
    words = list(counter)
    for turn in range(10):
        keys = (key + turn * 0x9E3779B9) & _LOW, ((key >> 32) + turn * 0xBB67AE85) & _LOW
        first, second = _high_and_low(words[0], 0xD2511F53), _high_and_low(words[2], 0xCD9E8D57)
        words = [second[0] ^ words[1] ^ keys[0], second[1], first[0] ^ words[3] ^ keys[1], first[1]]
    return words


def is_stochastic(call: ast.Call) -> bool:
    rounding = text.keywords_of(call).get("rounding")
    return isinstance(rounding, ast.Constant) and rounding.value == "stochastic"


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    """Yield them in the order in which Python would make them."""
    for child in ast.iter_child_nodes(node):
        yield from _calls(child)
    if isinstance(node, ast.Call):
        yield node


def _places(op: Op, library: Mapping[str, Op], kind: Kind) -> list[ast.Call]:
    """Return the call that each place of a formula lies in."""
    found: list[ast.Call] = []
    for call in (each for line in text.statements_of(op, kind) for each in _calls(line)):
        if callee := text.callee_of(call, library):
            found += [call] * len(_places(callee, library, kind))
        elif text.called_by(call, library)[0] in DRAWS or is_stochastic(call):
            found.append(call)
    return found


@cache
def _values_of(dtype: torch.dtype) -> Tensor:
    """Return the finite values of a narrow dtype that are not negative, in ascending order."""
    if dtype == bits.FLOAT4:
        return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    codes = torch.arange(256**dtype.itemsize).to(
        torch.uint8 if dtype.itemsize == 1 else torch.int16
    )
    values = codes.view(dtype).double()
    finite = values[values.isfinite()].abs().tolist()
    return torch.tensor(sorted({0.0, *finite}), dtype=torch.float64)


def _neighbours(size: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if dtype == torch.float32:
        near = size.float()
        below = torch.where(near > size, near.nextafter(torch.zeros_like(near)), near)
        return below.double(), below.nextafter(torch.full_like(near, math.inf)).double()
    values = torch.cat([_values_of(dtype), size.new_full((2,), math.inf)])
    at = torch.searchsorted(values, size.nan_to_num(0, 0).contiguous(), right=True)
    return values[at - 1], values[at]


def rounded(x: Tensor, number: Tensor, dtype: torch.dtype) -> Tensor:
    """A value with no finite neighbour above it stays as it is."""
    if dtype == torch.float64:
        return x
    size = x.detach().double().abs()
    below, above = _neighbours(size, dtype)
    taken = torch.where(number < (size - below) / (above - below), above, below)
    result = x.double().expand(taken.shape).clone()
    is_within = size.isfinite() & above.isfinite()
    result.detach().copy_(torch.where(is_within, taken.copysign(result.detach()), result.detach()))
    return result


@dataclass(frozen=True, slots=True)
class Draws:
    """The places of one formula, within a call of the op that it is inlined in."""

    key: int = 0
    #: All axes, in the order in which positions are counted.
    order: Sequence[str] = ()
    dtype: torch.dtype = torch.float64
    first: int = 0
    places: Sequence[ast.Call] = ()
    #: The axes that `...` stands for in a draw.
    rest: Sequence[str] = (ELLIPSIS,)
    is_elementwise: bool = False

    def of(self, op: Op, library: Mapping[str, Op], kind: Kind) -> "Draws":
        assert op.formula
        frame = op.formula.frame
        is_elementwise = {frame.order, *frame.outputs.values()} == {(ELLIPSIS,)}
        return replace(self, places=_places(op, library, kind), is_elementwise=is_elementwise)

    def inside(self, call: ast.Call, callee: "Draws", rest: Sequence[str]) -> "Draws":
        """Return the places of the formula that `call` inlines."""
        first = self.first + self.places.index(call) if callee.places else 0
        return replace(callee, first=first, rest=rest)

    def _uniform(self, space: Space, axes: Sequence[str], stream: int) -> Tensor:
        position = torch.zeros((), dtype=torch.int64)
        for axis in (each for each in self.order if each in axes):
            position = position * space.sizes[axis] + space.index(axis).data
        block = position // 4
        words = philox([block & _LOW, block >> 32, block * 0 + stream, block * 0], self.key)
        word = torch.stack(words).gather(0, position[None] % 4)[0]
        return (word // 2**8).double() / 2**24

    def drawn(self, name: str, call: ast.Call, space: Space, axes: Sequence[str]) -> Value:
        place = self.first + self.places.index(call)
        number = self._uniform(space, axes, 2 * place)
        if name == "normal":
            angle = 2 * math.pi * self._uniform(space, axes, 2 * place + 1)
            number = (-2 * (1 - number).log()).sqrt() * angle.cos()
        return Value(number.to(self.dtype))


def varying_axes(space: Space, values: Sequence[Any]) -> list[str]:
    """An axis of size 1 adds nothing to a position, so it does not matter which values have it."""
    shapes = [each.shape for each in values if isinstance(each, Tensor) and each.dim()]
    return [axis for at, axis in enumerate(space.sizes) if any(each[at] != 1 for each in shapes)]


def leading_axes(space: Space, values: Sequence[Any], named: Sequence[str]) -> list[str]:
    """Return the axes of the values that a call passes, without those that its callee has `named`.

    If the caller lacks one of those names, `check` has made sure that only `...` is left.
    """
    passed, is_by_name = varying_axes(space, values), set(named) <= space.sizes.keys()
    return [axis for axis in passed if axis == ELLIPSIS or (is_by_name and axis not in named)]
