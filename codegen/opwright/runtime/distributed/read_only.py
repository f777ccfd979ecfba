"""The local tensor of a gathered view. One rank cannot pass a write on, so it refuses writes.

This file adapts the private protocols of tensor subclasses.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import get_default_nowrap_functions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.baselines import Baseline, Copied, check_current

REFUSAL = (
    "a write to `to_local()` of a view of a resharded DTensor cannot reach the view's input. "
    "Write to the view itself, or clone the local tensor first."
)
#: These read the values without calling an operator.
_DIRECT_READS = ("tolist", "numpy", "__array__", "__repr__", "__dlpack__")


class _Checking(TorchDispatchMode):
    """Sees the operators behind one Python call. Only their schemas tell what it writes."""

    def __init__(self, guarded: "dict[int | None, ReadOnlyLocal]") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._guarded = guarded

    def _guarded_in(self, values: Any) -> "list[ReadOnlyLocal]":
        memories = map(adapter.local_memory, tree_leaves(values))
        return [self._guarded[memory] for memory in memories if memory in self._guarded]

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if self._guarded_in(adapter.written_by(operator, arguments, keywords)):
            raise RuntimeError(REFUSAL)
        check_current(self._guarded_in([arguments, keywords]))
        return operator(*arguments, **keywords)


class ReadOnlyLocal(Copied, Tensor):
    """Its views are read-only too. Every other result is a plain tensor."""

    @staticmethod
    def of(local: Tensor, baselines: Sequence[Baseline]) -> "ReadOnlyLocal":
        with adapter.as_plain_tensors():
            guarded = local.as_subclass(ReadOnlyLocal)
        guarded.baselines = baselines
        return guarded

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():  # `compiled_views` checks the whole graph
                return function(*arguments, **keywords or {})
            return _call_checked(function, arguments, keywords or {})

    def as_plain(self) -> Tensor:
        with adapter.as_plain_tensors():
            return self.as_subclass(Tensor)

    def _detached(self) -> Tensor:
        check_current([self])
        with adapter.as_plain_tensors():
            return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return deepcopy(self._detached(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._detached().__reduce_ex__(protocol)


def _call_checked(function: Any, arguments: Sequence[Any], keywords: Any) -> Any:
    given = [x for x in tree_leaves([arguments, keywords]) if isinstance(x, ReadOnlyLocal)]
    guarded = {adapter.local_memory(local): local for local in given}

    def guard_view(result: Any) -> Any:
        base = guarded.get(adapter.local_memory(result)) if type(result) is Tensor else None
        return result if base is None else ReadOnlyLocal.of(result, base.baselines)

    if getattr(function, "__name__", "") in _DIRECT_READS:
        check_current(given)
        result = function(*arguments, **keywords)
        if hasattr(result, "setflags") and not result.flags.owndata:  # a NumPy view
            result.setflags(write=False)
        return result
    with _Checking(guarded):
        results = function(*arguments, **keywords)
    return results if function in get_default_nowrap_functions() else tree_map(guard_view, results)
