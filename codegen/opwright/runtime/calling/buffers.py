"""`out=` for any call, by a copy. csrc/tensors/buffers.cpp spares plain tensors that copy.

`out=` is not an overload, because `opcheck` refuses the name of an op that has two.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.calling.python_modules import Function
from opwright.runtime.calling.values import tensors_in


def _kind(dtype: torch.dtype) -> int:
    """Dynamo cannot trace `torch.can_cast`."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


@dataclass(frozen=True, slots=True)
class Buffered:
    """`function` gives `count` results, of which callers see the `visible` ones."""

    label: str
    function: Function
    count: int
    visible: tuple[int, ...]
    autocasts: bool

    def _pairs(self, out: Any, result: Any) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(result, (list, tuple)):
            if not isinstance(out, (list, tuple)) or len(out) != len(result):
                raise TypeError(f"{self.label}: `out` must be a sequence of {len(result)} tensors")
            for buffer, each in zip(out, result, strict=True):
                yield from self._pairs(buffer, each)
        elif result is not None:
            if not isinstance(out, Tensor):
                raise TypeError(f"{self.label}: `out` must be a tensor, not {type(out).__name__}")
            yield out, result

    def _check(self, buffer: Tensor, result: Tensor) -> None:
        if buffer.device != result.device:
            cause = f"`out` is on {buffer.device}, but the result is on {result.device}"
            raise RuntimeError(f"{self.label}: {cause}")
        if _kind(result.dtype) > _kind(buffer.dtype):
            cause = f"result type {result.dtype} can't be cast to that of `out`, {buffer.dtype}"
            raise RuntimeError(f"{self.label}: {cause}")

    def deliver(self, out: Any, results: Any) -> Any:
        """Copy each result that is not in its buffer yet, and return the buffers."""
        shown = [results[at] for at in self.visible] if self.count > 1 else [results]
        is_one = len(shown) == 1
        pairs = list(self._pairs(out, shown[0] if is_one else shown))
        for buffer, result in pairs:
            self._check(buffer, result)
        for buffer, result in pairs:
            if buffer.shape != result.shape:
                if buffer.numel():
                    sizes = f"from {list(buffer.shape)} to {list(result.shape)}"
                    warnings.warn(f"{self.label}: `out` was resized, {sizes}", stacklevel=3)
                buffer.resize_(result.shape)
            if buffer is not result:
                buffer.copy_(result)
        if is_one:
            return None if shown[0] is None else out
        return tuple(None if r is None else each for each, r in zip(out, shown, strict=True))

    def call(self, out: Any, *arguments: Any) -> Any:
        tensors = tensors_in([out, *arguments])
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            raise RuntimeError(
                f"{self.label}: a call with `out=` does not support automatic differentiation, "
                "but one of its arguments requires grad"
            )
        device = tensors[0].device.type if tensors else "cpu"
        if not (self.autocasts and torch.amp.is_autocast_available(device)):
            return self.deliver(out, self.function(*arguments))
        with torch.autocast(device, enabled=False):  # as for torch's own ops
            return self.deliver(out, self.function(*arguments))
