"""Calls a formula that draws random numbers: draws its key, and passes that to its keyed op.

The key comes from one of torch's own random ops. So seeds, checkpoints, compilers, CUDA graphs and
`vmap` treat a call as they treat that op.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opwright.base.types import TENSOR, Family
from opwright.runtime.adapters import torch_internals
from opwright.runtime.calling.python_modules import Function
from opwright.runtime.calling.values import tensors_in

# A list adds its positions to the key, and the sum must fit an int64.
_KEYS = 2**62


def draw_key(device: torch.device | str) -> Tensor:
    """Inductor keeps the overload with a `generator`. It would give the other a seed of 32 bits."""
    return torch.randint(_KEYS, (), generator=None, dtype=torch.int64, device=device)


def _device(tensors: Sequence[Tensor]) -> torch.device:
    """A 0-d tensor may be on the CPU beside those of another device."""
    for each in tensors:
        if each.device.type != "cpu":
            return each.device
    return torch.device("cpu")


def _mesh(tensors: Sequence[Tensor]) -> Any:
    for each in tensors:
        if hasattr(each, "device_mesh"):
            return each.device_mesh
    return None


def number_as_tensor(number: float, tensors: Sequence[Tensor]) -> Tensor:
    """Return a 0-d tensor that promotes with `tensors` as the number would."""
    if isinstance(number, float) and any(x.dim() and x.is_floating_point() for x in tensors):
        return torch.full((), number, dtype=torch.float64, device=_device(tensors))
    model = next((each for each in tensors if each.is_floating_point()), tensors[0])
    dtype = torch.bool if isinstance(number, bool) else (model.new_empty(()) + number).dtype
    return torch.full((), number, dtype=dtype, device=_device(tensors))


def _placed(keys: Sequence[Tensor], places: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [key.to(_device(tensors)) for key, tensors in zip(keys, places, strict=True)]


@dataclass(frozen=True, slots=True)
class Drawing:
    """One form of the op. `keyed` is that of the keyed op, and `whole` enters the dispatcher."""

    keyed: Function
    whole: Function | None
    #: The positions of the arguments that are single tensors, and of those that are lists of them.
    singles: tuple[int, ...]
    lists: tuple[int, ...]

    @classmethod
    def of(cls, overload: Any, keyed: Function, whole: Function | None = None) -> "Drawing":
        types = list(enumerate(torch_internals.argument_types(overload).values()))
        singles = tuple(at for at, each in types if each == TENSOR)
        lists = tuple(at for at, each in types if each.family is Family.TENSOR and each.is_list)
        return cls(keyed, whole, singles, lists)

    def _key(self, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
        key = draw_key(_device(tensors))
        lists = [arguments[at] for at in self.lists if arguments[at]]
        count = max([0, *(len(each) for each in lists)])
        # The keyed op reports lists of different lengths.
        places = [[x[at] for x in lists if at < len(x)] for at in range(count)]
        if _mesh(tensors) is not None:
            from opwright.runtime.distributed.keys import shared_keys

            keys = shared_keys(key, [_mesh(x) for x in places] if self.lists else [_mesh(tensors)])
            return keys if self.lists else keys[0]
        if not self.lists:
            return key
        return _placed((key + torch.arange(count, device=key.device)).unbind(), places)

    def invoke(self, *given: Any) -> Any:
        arguments, tensors = list(given), tensors_in(given)
        for at in self.singles:
            if isinstance(arguments[at], (int, float)):
                arguments[at] = number_as_tensor(arguments[at], tensors)
        return self.keyed(*arguments, self._key(arguments, tensors))

    def call(self, *given: Any) -> Any:
        """An export keeps the op's own name, and Dynamo cannot follow a key to other ranks."""
        assert self.whole
        tensors = tensors_in(given)
        is_traced = torch.compiler.is_dynamo_compiling() and _mesh(tensors) is not None
        if is_traced or torch.compiler.is_exporting() or not tensors:
            return self.whole(*given)
        return self.invoke(*given)
