"""Shows Inductor a formula as torch's own ops, so that it fuses with its neighbours."""

from collections.abc import Callable, Mapping, Sequence
from functools import cmp_to_key
from typing import Any

import torch
from torch import Tensor

from opwright.runtime import compilers, native, torch_internals
from opwright.runtime.registration import Registered, Registration
from opwright.runtime.table import Formula
from opwright.runtime.traced_functions import COMPARISONS, compare, traced_function
from opwright.shapes.symbolic import known

#: The class of its result, a function, and earlier steps. A leaf has a name or a value there.
Step = Sequence[Any]
Steps = Mapping[tuple[str, str], tuple[Sequence[Step], Sequence[int]]]

_WIDEST = {"bool": torch.bool, "integer": torch.int64, "floating": torch.float64}
_DTYPES = {
    torch.bool: "bool",
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), "integer"),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), "floating"),
}


class _Tracer:
    """As in a kernel, what attributes alone decide is worked out once, at full width."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        dtype: torch.dtype,
        device: torch.device,
        is_backward: bool,
    ) -> None:
        self._is_backward = is_backward
        self._arguments, self._dtype, self._device = arguments, dtype, device
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        self._dtypes = {**_WIDEST, _DTYPES[dtype]: wide}
        self._kinds: list[str] = []
        #: A tensor in the trace, or a number.
        self._values: list[Any] = []

    def _operand(self, name: str, kind: str, is_compared: bool) -> Tensor:
        value, dtype = self._arguments[name], self._dtypes[kind]
        is_number = not isinstance(value, Tensor) or (value.dim() == 0 and value.is_cpu)
        if not isinstance(value, Tensor):
            value = torch.scalar_tensor(
                0 if value is None else value, dtype=dtype, device=self._device
            )
        # A number keeps the precision that the kernel computes in, except in a comparison.
        if kind == _DTYPES[self._dtype] and (is_compared or not is_number):
            value = value.to(self._dtype)
        converted: Tensor = value.to(self._device, dtype)
        return converted

    def tensor(self, number: int) -> Tensor:
        if isinstance(value := self._values[number], Tensor):
            return value
        kind = self._kinds[number]
        return torch.scalar_tensor(value, dtype=_WIDEST[kind], device=self._device).to(
            self._dtypes[kind]
        )

    def _call(self, function: str, values: list[Tensor], dtype: torch.dtype) -> Tensor:
        if function == "rounded":
            return values[0].to(self._dtype).to(dtype)
        if function.startswith("to_"):
            return values[0].to(dtype)
        return traced_function(function, self._dtype, self._device)(*values)

    def _value(self, step: Step, compared: Sequence[str]) -> Any:
        kind, function, *given = step
        if function == "tensor":
            return self._operand(given[0], kind, given[0] in compared)
        if function in ("constant", "attribute", "present"):
            value = given[0] if function == "constant" else self._arguments[given[0]]
            return value is not None if function == "present" else value
        values = [self._values[number] for number in given]
        if function == "where" and isinstance(values[0], bool):
            return values[1 if values[0] else 2]
        if all(isinstance(each, int | float) for each in values):
            with torch_internals.outside_tracing():
                dtypes = [_WIDEST[self._kinds[number]] for number in given]
                numbers = [
                    torch.tensor(v, dtype=d, device="cpu")
                    for v, d in zip(values, dtypes, strict=True)
                ]
                return self._call(function, numbers, _WIDEST[kind]).item()
        if function in COMPARISONS:
            sides = (
                value if isinstance(value, float) else self.tensor(number)
                for value, number in zip(values, given, strict=True)
            )
            return compare(function, *sides, in_backward=self._is_backward)
        return self._call(function, list(map(self.tensor, given)), self._dtypes[kind])

    def run(self, steps: Sequence[Step], compared: Sequence[str]) -> None:
        for step in steps:
            self._values.append(self._value(step, compared))
            self._kinds.append(step[0])


def _lies_as(result: Tensor, expected: Tensor) -> bool:
    triples = zip(expected.shape, expected.stride(), result.stride(), strict=True)
    return all(known(size == 1) or known(wanted == found) for size, wanted, found in triples)


def _laid_out(values: Tensor, expected: Tensor) -> Tensor:
    """A copy with the dtype of `expected`, and its order of dims. A later view may rely on that."""

    def ordering(a: int, b: int) -> int:
        return -known(expected.stride(a) > expected.stride(b))

    order = sorted(range(expected.dim()), key=cmp_to_key(ordering))
    copy = values.permute(order).to(
        expected.dtype, copy=True, memory_format=torch.contiguous_format
    )
    return copy.permute([order.index(dim) for dim in range(len(order))])


def _decomposition(entry: Registered, overload: Any, steps: Steps) -> Callable[..., Any]:
    names, kernel = list(torch_internals.argument_types(overload)), entry.op.kernel
    assert isinstance(kernel, Formula)

    def decomposed(*given: Any) -> Any:
        """NotImplemented leaves the op as it is."""
        arguments = torch_internals.with_defaults(overload, given)
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        if any(isinstance(each, torch.SymFloat | torch.SymBool | complex) for each in arguments):
            return NotImplemented
        plain = (1 if isinstance(each, torch.SymInt) else each for each in arguments)
        dtype = native.runtime().kernel_dtype(entry.handle, *plain)
        key = (entry.op.name, _DTYPES.get(dtype, ""))
        if key not in steps or any(each.dtype not in _DTYPES for each in tensors):
            return NotImplemented
        with compilers.unrecorded():
            fakes = overload(*arguments)
        expected = list(fakes) if isinstance(fakes, tuple) else [fakes]
        device = next((each.device for each in expected if each is not None), tensors[0].device)
        tracer = _Tracer(
            dict(zip(names, arguments, strict=True)), dtype, device, entry.op.is_backward
        )
        tracer.run(steps[key][0], kernel.variants[key[1]].compared)
        results = []
        for number, fake in zip(steps[key][1], expected, strict=True):
            result = None
            if fake is not None:
                whole = torch.broadcast_tensors(tracer.tensor(number), *tensors)[0]
                if not _lies_as(result := _laid_out(whole, fake), fake):
                    return NotImplemented
            results.append(result)
        return tuple(results) if isinstance(fakes, tuple) else results[0]

    return decomposed


def register_decompositions(registration: Registration, steps: Steps) -> None:
    traceable, table = {name for name, _ in steps}, {}
    for entry in registration.entries.values():
        for overload in entry.forms[entry.name]:
            is_traced = entry.op.name in traceable
            table[overload] = _decomposition(entry, overload, steps) if is_traced else None
    compilers.set_decompositions(table)
