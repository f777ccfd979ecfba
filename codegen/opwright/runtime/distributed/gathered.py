"""Views of a DTensor that had to be resharded first, and so cannot share its memory.

They are views of a resharded copy. A write to one goes on to the original, and a read after a
write to the original reshards it again. This file adapts the private protocol of DTensor.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.runtime.distributed import adapter
from opwright.runtime.distributed.moving import local_in, reshard

_LOCAL_SLOT: Any = vars(DTensor)["_local_tensor"]


def _version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


class _Link:
    """Keeps a resharded copy in step with its original, whose version counter it shares."""

    def __init__(self, label: str, original: DTensor, copy: DTensor) -> None:
        self.label, self.original = label, original
        self._local, self._layout = adapter.local_of(copy), adapter.layout_of(copy)
        self._version, self._history = _version_of(original), original.grad_fn

    def refresh(self, *, always: bool) -> None:
        version = _version_of(self.original)
        if version == self._version and not always:
            return
        if self.original.grad_fn is not self._history and torch.is_grad_enabled():
            raise RuntimeError(
                f"{self.label} had to reshard its input, so no gradient flows from its result "
                "through a later write to that input. Take the view again after the write."
            )
        self._version = version
        with torch.no_grad():
            self._local.data.copy_(local_in(self.original, self._layout.placements))

    def write_back(self) -> None:
        # The original may be such a view itself. Then this write goes on from there.
        layout = adapter.layout_of(self.original)
        local = reshard(self._local, self._layout, layout.placements)
        self.original.data.copy_(adapter.wrap(local, layout))


def _written(operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    return [
        arguments[index] if index < len(arguments) else keywords.get(each.name)
        for index, each in enumerate(operator._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]


def _link_of(tensor: Tensor) -> _Link | None:
    return tensor.link if isinstance(tensor, GatheredView) else None


def _memory_behind(tensor: Tensor) -> int:
    if link := _link_of(tensor):
        return _memory_behind(link.original)
    return adapter.memory_of(adapter.local_of(tensor) if isinstance(tensor, DTensor) else tensor)


class _Rerouting(TorchDispatchMode):
    """torch 2.11 skips `__torch_dispatch__` of a subclass of DTensor, but it asks a mode first."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if GatheredView in types:
            return GatheredView.__torch_dispatch__(operator, types, arguments, keywords)
        return operator(*arguments, **keywords or {})


class GatheredView(DTensor):
    __slots__ = ()

    #: None for one that a compiled function has taken or returned.
    link: _Link | None = None

    @staticmethod
    def of(tensor: DTensor, link: _Link | None) -> "GatheredView":
        tensor.__class__ = GatheredView
        view = cast("GatheredView", tensor)
        view.link = link
        return view

    @property
    def _local_tensor(self) -> Tensor:
        if self.link:
            self.link.refresh(always=False)
        return cast("Tensor", _LOCAL_SLOT.__get__(self))

    @_local_tensor.setter
    def _local_tensor(self, local: Tensor) -> None:
        _LOCAL_SLOT.__set__(self, local)

    def _plain(self) -> DTensor:
        with torch.inference_mode(self.is_inference()):
            return adapter.wrap(self._local_tensor, self._spec)

    def _check_writable(self, tensors: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        if self.link is None:
            raise RuntimeError(
                "cannot write to a view of a resharded DTensor once it has passed into or out of "
                "a compiled function. Clone the view first, or write to the original."
            )
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            raise RuntimeError(
                f"{self.link.label} had to reshard its input, so no gradient flows through a write "
                "to its result. Clone the result first, or redistribute the input."
            )
        if _memory_behind(self) in (_memory_behind(x) for x in targets if _link_of(x) != self.link):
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
        targets = tensors_in(_written(operator, arguments, keywords))
        written = [each for each in targets if isinstance(each, cls)]
        if written and torch.Tag.inplace_view in operator.tags:
            raise RuntimeError(
                f"{operator} cannot change a view of a resharded DTensor. Use its other form."
            )
        for view in written:
            view._check_writable(tensors, targets)
        # The whole copy goes back, so it must not lack a write that no version has counted.
        refresh(written, always=True)
        if not operator.is_view:
            refresh(tensors)
        plain = {id(each): each._plain() for each in tensors if isinstance(each, cls)}

        def unwrapped(values: Any) -> Any:
            return map_tensors(lambda each: plain.get(id(each), each), values)

        named = {name: unwrapped(value) for name, value in keywords.items()}
        results = operator(*unwrapped(list(arguments)), **named)
        for link in dict.fromkeys(view.link for view in written):
            cast("_Link", link).write_back()
        if operator.is_view and isinstance(arguments[0], cls):
            return map_tensors(lambda each: cls.of(each, arguments[0].link), results)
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
        return super().to_local(**keywords)

    def redistribute(self, *arguments: Any, **keywords: Any) -> DTensor:
        refresh([self])
        return super().redistribute(*arguments, **keywords)

    def __tensor_flatten__(self) -> Any:
        """Compiled code reads the local tensor with no call that could bring it up to date."""
        if self.link and self.link.original.is_inference():
            raise RuntimeError(
                f"{self.link.label} had to reshard its input in inference mode, so a compiled "
                "function could not see a later write to that input. Clone the result first."
            )
        return super().__tensor_flatten__()  # type: ignore[no-untyped-call]

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> DTensor:
        return GatheredView.of(DTensor.__tensor_unflatten__(*parts), None)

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
    return GatheredView.of(copy, _Link(label, original, copy))


def refresh(tensors: Sequence[Tensor], *, always: bool = False) -> None:
    """Bring the gathered views among these up to date. An inference tensor counts no writes."""
    for link in dict.fromkeys(map(_link_of, tensors)):
        if link:
            refresh([link.original], always=always)
            link.refresh(always=always or link.original.is_inference())
