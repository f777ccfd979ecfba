"""The private APIs of DTensor that Opwright calls. They are the same from torch 2.11 to 2.16."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._guards import _TLS
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec as Layout
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor._redistribute import redistribute_local_tensor

from opwright.runtime.adapters.torch_internals import argument_names, with_defaults
from opwright.runtime.distributed.rules import set_rule

__all__ = ["Layout"]

LOCAL_SLOT: Any = vars(DTensor)["_local_tensor"]


def layout_of(tensor: DTensor) -> Layout:
    return tensor._spec


def local_of(tensor: DTensor) -> Tensor:
    return tensor._local_tensor


def stored_local(tensor: Tensor) -> Tensor:
    """Return this rank's part of any tensor. A gathered view does not bring it up to date first."""
    return LOCAL_SLOT.__get__(tensor) if isinstance(tensor, DTensor) else tensor


def meta_of(layout: Layout) -> TensorMeta:
    assert layout.tensor_meta
    return layout.tensor_meta


def memory_of(local: Tensor) -> int:
    """Return a number that is the same for all views of one storage, fake ones included."""
    return int(local.untyped_storage()._cdata)


def local_memory(value: object) -> int | None:
    """Return `memory_of` this rank's part, or None if the value is no dense tensor."""
    if not isinstance(value, Tensor):
        return None
    with as_plain_tensors():
        local = stored_local(value)
        return memory_of(local) if torch._C._has_storage(local) else None


def as_plain_tensors() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunctionSubclass()


def has_values(local: Tensor) -> bool:
    return not (local.is_meta or is_fake(local))


def count_writes(tensor: Tensor) -> tuple[int, int]:
    """Return the version, and the writes to the storage that a compiler has traced."""
    with as_plain_tensors():
        local, traced = stored_local(tensor), 0
        if isinstance(local, FunctionalTensor):
            traced = torch._functionalize_mutation_counter(local.elem)
        return 0 if tensor.is_inference() else tensor._version, traced


def written_by(operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    if operator.namespace == "c10d" and operator._opname.endswith("_"):  # its schema does not say
        return [arguments[0]]
    return [
        arguments[index] if index < len(arguments) else keywords.get(each.name)
        for index, each in enumerate(operator._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]


def make_layout(mesh: DeviceMesh, placements: Sequence[Placement], like: Tensor) -> Layout:
    """`like` has the global shape, strides and dtype."""
    return Layout(mesh, tuple(placements), TensorMeta(like.shape, like.stride(), like.dtype))


def changed(layout: Layout, placements: Sequence[Placement], **meta: Any) -> Layout:
    return Layout(layout.mesh, tuple(placements), meta_of(layout)._replace(**meta))


def contiguous(layout: Layout, placements: Sequence[Placement]) -> Layout:
    return changed(layout, placements, stride=tuple(make_contiguous_strides_for(layout.shape)))


def wrap(local: Tensor, layout: Layout) -> DTensor:
    if local.dtype != meta_of(layout).dtype:  # as under autocast
        layout = changed(layout, layout.placements, dtype=local.dtype)
    return DTensor(local, layout, requires_grad=False)


def redistribute(local: Tensor, current: Layout, target: Layout) -> Tensor:
    return redistribute_local_tensor(local, current, target)


def all_reduce(local: Tensor, reduction: str, mesh: DeviceMesh, dim: int) -> Tensor:
    """As DTensor's own, so that `torch.compile` traces it."""
    name, collectives = mesh.get_group(dim).group_name, torch.ops._c10d_functional
    result: Tensor = collectives.wait_tensor(collectives.all_reduce(local, reduction, name))
    return result


def all_gather(local: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    name, collectives = mesh.get_group(dim).group_name, torch.ops._c10d_functional
    whole = collectives.all_gather_into_tensor(local, mesh.size(dim), name)
    result: Tensor = collectives.wait_tensor(whole)
    return result


def broadcast(local: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    """Return what the first rank along that dim has."""
    name, collectives = mesh.get_group(dim).group_name, torch.ops._c10d_functional
    result: Tensor = collectives.wait_tensor(collectives.broadcast(local, 0, name))
    return result


def plain_tensors_are_replicated() -> bool:
    return bool(DTensor._op_dispatcher._allow_implicit_replication)


def guard_whole_shapes() -> None:
    """Have `torch.compile` compile again if an input's whole shape is not the one it has traced.

    torch checks a fixed size in the local shape only, which may stay the same on one rank. Call
    this after planning a call, since that fixes the symbolic sizes which the plan depends on.
    """
    if vars(_TLS).get("tracing_context") is None:  # `TracingContext.try_get` takes microseconds
        return
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GetItemSource
    from torch._dynamo.symbolic_convert import tls
    from torch.fx.experimental.symbolic_shapes import is_concrete_int

    if (translator := getattr(tls, "current_tx", None)) is None:
        return
    guarded = vars(translator.output).setdefault("opwright_guarded_sizes", set())
    for index, each in enumerate(translator.output.tracked_fakes):
        for dim, size in enumerate(each.fake.shape if isinstance(each.fake, DTensor) else ()):
            if (index, dim) not in guarded and is_concrete_int(size):
                guarded.add((index, dim))
                source = GetItemSource(AttrSource(each.source, "shape"), dim)
                install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def handle(overload: Any, run: Callable[[Sequence[Any]], Any]) -> None:
    """DTensor then calls `run` with all the op's arguments, in place of its own propagation.

    That would lose the write to a resharded target, and make integers that become Partial floats.
    """
    count = len(argument_names(overload))  # reading the schema takes microseconds

    def rule(arguments: Sequence[Any]) -> Any:
        results = run(arguments if len(arguments) == count else with_defaults(overload, arguments))
        guard_whole_shapes()
        return results

    set_rule(overload, rule)
    if torch.__version__ < "2.13":  # there DTensor's own dispatch also takes its subclasses
        handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
        handlers[overload] = lambda _, arguments, keywords: rule(arguments)
