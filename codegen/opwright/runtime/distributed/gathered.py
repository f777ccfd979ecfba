"""Views of a DTensor that had to be resharded first, and so cannot share its memory.

They are views of a resharded copy. A write to one goes on to the original, and a read after a
write to the original reshards it again. This file adapts the private protocol of DTensor.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from opwright.runtime.adapters import patches
from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.baselines import Baseline, Copied, check_current
from opwright.runtime.distributed.moving import local_in, reshard
from opwright.runtime.distributed.read_only import ReadOnlyLocal


class _Link:
    """Keeps a resharded copy in step with its original, whose version counter it shares."""

    def __init__(self, label: str, original: DTensor, copy: DTensor) -> None:
        self.label, self.original = label, original
        self._local, self._layout = adapter.local_of(copy), adapter.layout_of(copy)
        self.baseline, self._history = Baseline(original), original.grad_fn

    def refresh(self, *, always: bool) -> None:
        if not (always or self.baseline.has_counted_write()):
            return
        if self.original.grad_fn is not self._history and torch.is_grad_enabled():
            raise RuntimeError(
                f"{self.label} had to reshard its input, so no gradient flows from its result "
                "through a later write to that input. Take the view again after the write."
            )
        with torch.no_grad():
            self._local.data.copy_(local_in(self.original, self._layout.placements))
        self.baseline.renew()

    def write_back(self) -> None:
        # The original may be such a view itself. Then this write goes on from there.
        layout = adapter.layout_of(self.original)
        local = reshard(self._local, self._layout, layout.placements)
        self.original.data.copy_(adapter.wrap(local, layout))
        self.baseline.renew()


def _link_of(tensor: object) -> _Link | None:
    return tensor.link if isinstance(tensor, GatheredView) else None


def memory_behind(tensor: Tensor) -> int | None:
    """Return the memory that this tensor would lie in, had nothing been resharded."""
    link = _link_of(tensor)
    return memory_behind(link.original) if link else adapter.local_memory(tensor)


class _Rerouting(TorchDispatchMode):
    """torch 2.11 skips `__torch_dispatch__` of a subclass of DTensor, but it asks a mode first."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if GatheredView in types:
            return GatheredView.__torch_dispatch__(operator, types, arguments, keywords)
        return operator(*arguments, **keywords or {})


class GatheredView(DTensor, Copied):
    __slots__ = ()

    #: None for one that a compiled function has taken or returned, or that `from_local` has made.
    link: _Link | None = None
    #: While a compiler traces: the view and its local tensor, at each call of `to_local`.
    traced_locals: Sequence[Baseline] = ()

    @staticmethod
    def of(tensor: DTensor, link: _Link | None, baselines: Sequence[Baseline]) -> "GatheredView":
        tensor.__class__ = GatheredView
        view = cast("GatheredView", tensor)
        view.link, view.baselines = link, baselines
        return view

    @property
    def _local_tensor(self) -> Tensor:
        if self.link:
            self.link.refresh(always=False)
        return adapter.stored_local(self)

    @_local_tensor.setter
    def _local_tensor(self, local: Tensor) -> None:
        adapter.LOCAL_SLOT.__set__(self, local)

    def _plain(self) -> DTensor:
        with torch.inference_mode(self.is_inference()):
            return adapter.wrap(self._local_tensor, self._spec)

    def _check_writable(self, tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        if self.link is None:
            raise RuntimeError(
                "cannot write to a view of a resharded DTensor once it has passed into or out of "
                "a compiled function, or through `to_local()`. Clone the view first, or write to "
                "the original."
            )
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            raise RuntimeError(
                f"{self.link.label} had to reshard its input, so no gradient flows through a write "
                "to its result. Clone the result first, or redistribute the input."
            )
        if memory_behind(self) in (memory_behind(x) for x in targets if _link_of(x) != self.link):
            raise RuntimeError(
                f"{self.link.label} had to reshard its input, so one call cannot write both to its "
                "result and to another view of that input. Redistribute the input first."
            )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        tensors = tensors_in([*arguments, *keywords.values()])
        targets = tensors_in(adapter.written_by(operator, arguments, keywords))
        written = [each for each in targets if isinstance(each, cls)]
        if written and torch.Tag.inplace_view in operator.tags:
            raise RuntimeError(
                f"{operator} cannot change a view of a resharded DTensor. Use its other form."
            )
        for view in written:
            view._check_writable(tensors, targets)
        # The whole copy goes back, so it must not lack a write that no version has counted.
        refresh(written, always=True)
        # In inference mode, operators such as `to` arrive whole, and may give a view or a copy.
        may_copy = operator.is_view and operator._can_decompose()
        if may_copy or not operator.is_view:
            refresh(tensors)
        plain = {id(each): each._plain() for each in tensors if isinstance(each, cls)}

        def unwrapped(values: Any) -> Any:
            return map_tensors(lambda each: plain.get(id(each), each), values)

        named = {name: unwrapped(value) for name, value in keywords.items()}
        results = operator(*unwrapped(list(arguments)), **named)
        for link in dict.fromkeys(view.link for view in written):
            cast("_Link", link).write_back()
        if operator.is_view and isinstance(base := arguments[0], cls):
            memories = map(adapter.local_memory, tensors_in([results]))
            if not may_copy or adapter.local_memory(base) in memories:
                return map_tensors(lambda each: cls.of(each, base.link, base.baselines), results)
        given = {id(plain[id(view)]): view for view in written}
        return map_tensors(lambda each: given.get(id(each), each), results)

    if torch.__version__ < "2.13":

        @classmethod
        def __torch_function__(
            cls, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
        ) -> Any:
            mode = _Rerouting()  # type: ignore[no-untyped-call]
            with torch._C.DisableTorchFunctionSubclass(), mode:
                return function(*arguments, **keywords or {})

    def to_local(self, **keywords: Any) -> Tensor:
        refresh([self])
        local = super().to_local(**keywords)
        if adapter.has_values(local):
            return ReadOnlyLocal.of(local, self.baselines)
        self.traced_locals = [*self.traced_locals, Baseline(self), Baseline(local)]
        return local

    def redistribute(self, *arguments: Any, **keywords: Any) -> DTensor:
        refresh([self])
        result = super().redistribute(*arguments, **keywords)
        # The result has no link, so a write to it must not change the view.
        is_shared = adapter.local_memory(result) == adapter.local_memory(self)
        return cast("DTensor", result.clone()) if is_shared else result

    def __repr__(self) -> str:  # type: ignore[override]
        text: str = super().__repr__()  # type: ignore[no-untyped-call]
        check_current([self])
        return text

    def __tensor_flatten__(self) -> Any:
        """Compiled code reads the local tensor with no call that could bring it up to date."""
        patches.require("a view of a resharded DTensor", [patches.OVERLAPS])
        if self.link and self.link.original.is_inference():
            raise RuntimeError(
                f"{self.link.label} had to reshard its input in inference mode, so a compiled "
                "function could not see a later write to that input. Clone the result first."
            )
        return super().__tensor_flatten__()  # type: ignore[no-untyped-call]

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> DTensor:
        return GatheredView.of(DTensor.__tensor_unflatten__(*parts), None, ())

    def __coerce_tangent_metadata__(self) -> Any:
        """A compiled backward gets a plain DTensor as the gradient of this one."""
        return self._plain().__coerce_tangent_metadata__()

    def _snapshot(self) -> Tensor:
        refresh([self])
        return self._plain().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return deepcopy(self._snapshot(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._snapshot().__reduce_ex__(protocol)


def linked(label: str, original: DTensor, copy: DTensor) -> DTensor:
    """Make `copy`, and the views that are taken of it, follow `original`. `label` names the op."""
    is_traced = not adapter.has_values(adapter.local_of(copy)) and torch.compiler.is_compiling()
    patches.require(label, [patches.LOCAL_VIEWS, *([patches.OVERLAPS] if is_traced else [])])
    link = _Link(label, original, copy)
    return GatheredView.of(copy, link, [link.baseline])


def _wrap_from_local() -> None:
    from torch.distributed.tensor._api import _FromTorchTensor

    function: Any = _FromTorchTensor
    wrap = function.forward

    def forward(context: Any, local: Tensor, *others: Any) -> Any:
        if not isinstance(local, ReadOnlyLocal):
            return wrap(context, local, *others)
        return GatheredView.of(wrap(context, local.as_plain(), *others), None, local.baselines)

    function.forward = staticmethod(forward)


@cache
def guard_from_local() -> None:
    """Keep a read-only local tensor read-only in a DTensor, whose ops would bypass its checks."""
    patches.LOCAL_VIEWS.attempt(_wrap_from_local)


def _reshard_again(tensors: Sequence[object], always: bool) -> None:
    """An inference tensor counts no writes, so its views are always resharded."""
    for link in dict.fromkeys(map(_link_of, tensors)):
        if link:
            _reshard_again([link.original], always)
            link.refresh(always=always or link.original.is_inference())


def refresh(tensors: Sequence[object], *, always: bool = False) -> None:
    """Bring the gathered views among these up to date, or raise.

    A write that no version has counted may show on this rank only, which cannot reshard alone.
    """
    _reshard_again(tensors, always)
    check_current(tensors)
