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
from opwright.runtime.adapters.compiler_internals import is_transformed
from opwright.runtime.calling.python_modules import Function
from opwright.runtime.calling.values import tensors_in

# A list adds its positions to the key, and the sum must fit an int64.
_KEYS = 2**62


def _draw_key(device: torch.device) -> Tensor:
    if is_transformed():  # `vmap` cannot trace the other overload for a batch of any size
        return torch.randint(_KEYS, (), device=device)
    # Inductor keeps the overload with a `generator`. It gives the other a seed of only 32 bits.
    return torch.randint(_KEYS, (), generator=None, device=device)


def _device(tensors: Sequence[Tensor]) -> torch.device:
    """A 0-d tensor may be on the CPU beside those of another device."""
    for each in tensors:
        if not each.is_cpu:
            return each.device
    return torch.device("cpu")


def _mesh(tensors: Sequence[Tensor]) -> Any:
    if is_transformed() and not torch.compiler.is_dynamo_compiling():
        tensors = [torch.func.debug_unwrap(each) for each in tensors]
    for each in tensors:
        if hasattr(each, "device_mesh"):
            return each.device_mesh
    return None


def _as_tensor(number: float, tensors: Sequence[Tensor]) -> Tensor:
    """Return a 0-d tensor that promotes with `tensors` as the number would."""
    if isinstance(number, float) and any(x.dim() and x.is_floating_point() for x in tensors):
        return torch.full((), number, dtype=torch.float64, device=_device(tensors))
    model = next((each for each in tensors if each.is_floating_point()), tensors[0])
    dtype = torch.bool if isinstance(number, bool) else (model.new_empty(()) + number).dtype
    return torch.full((), number, dtype=dtype, device=_device(tensors))


@dataclass(frozen=True, slots=True)
class Drawing:
    """One form of the op. `keyed` is that of the keyed op, and `whole` enters the dispatcher."""

    keyed: Function
    whole: Function | None
    #: From this rank's key and a mesh for each position, it gives the keys of their first ranks.
    share: Function
    #: The positions of the arguments that are single tensors, and of those that are lists of them.
    singles: tuple[int, ...]
    lists: tuple[int, ...]

    @classmethod
    def of(
        cls, overload: Any, keyed: Function, whole: Function | None, share: Function
    ) -> "Drawing":
        types = list(enumerate(torch_internals.argument_types(overload).values()))
        singles = tuple(at for at, each in types if each == TENSOR)
        lists = tuple(at for at, each in types if each.family is Family.TENSOR and each.is_list)
        return cls(keyed, whole, share, singles, lists)

    def _tensors(self, given: Sequence[Any]) -> list[Tensor]:
        singles = [given[at] for at in self.singles if isinstance(given[at], Tensor)]
        return singles + tensors_in([given[at] for at in self.lists]) if self.lists else singles

    def _list_of_keys(self, key: Tensor, given: Sequence[Any], tensors: list[Tensor]) -> Any:
        lists = [tensors_in(given[at]) for at in self.lists]
        count = max([len(each) for each in lists])  # the keyed op reports a shorter list
        places = ([x[at] for x in lists if at < len(x)] for at in range(count))
        if _mesh(tensors) is not None:
            return self.share(key, [_mesh(each) for each in places])
        keys = (key + torch.arange(count, device=key.device)).unbind()
        if len({each.device for each in tensors}) <= 1:
            return keys
        return [own.to(_device(each)) for own, each in zip(keys, places, strict=True)]

    def _with_key(self, given: Sequence[Any], tensors: list[Tensor]) -> Any:
        arguments, key = list(given), _draw_key(_device(tensors))
        for at in self.singles if self.lists or len(tensors) < len(self.singles) else ():
            if isinstance(given[at], (int, float)):
                arguments[at] = _as_tensor(given[at], tensors)
        if self.lists:
            return self.keyed(*arguments, self._list_of_keys(key, given, tensors))
        mesh = _mesh(tensors)
        return self.keyed(*arguments, key if mesh is None else self.share(key, [mesh])[0])

    def invoke(self, *given: Any) -> Any:
        return self._with_key(given, self._tensors(given))

    def call(self, *given: Any) -> Any:
        """An export keeps the op's own name, and Dynamo cannot follow a key to other ranks."""
        assert self.whole
        tensors = self._tensors(given)
        is_traced = torch.compiler.is_dynamo_compiling() and _mesh(tensors) is not None
        if is_traced or torch.compiler.is_exporting() or not tensors:
            return self.whole(*given)
        return self._with_key(given, tensors)
