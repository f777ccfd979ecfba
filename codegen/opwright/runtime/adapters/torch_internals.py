"""The private Python APIs of torch's dispatcher that Opwright uses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, update_wrapper
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from opwright.base.types import Family, Type

_Function = TypeVar("_Function", bound=Callable[..., Any])


#: Where the collectives of torch and of DTensor are.
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_dtensor")

_FAMILIES = {
    "TensorType": Family.TENSOR,
    "BoolType": Family.BOOL,
    "IntType": Family.INTEGER,
    "SymIntType": Family.INTEGER,
    "FloatType": Family.FLOAT,
    "NumberType": Family.NUMBER,
    "StringType": Family.STRING,
    "ScalarTypeType": Family.DTYPE,
    "DeviceObjType": Family.DEVICE,
}


def argument_names(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def type_in_spec(given: Any) -> Type | None:
    """For a type of any schema. None if a spec cannot say it."""
    given = given.getElementType() if given.kind() == "OptionalType" else given
    item = given.getElementType() if (is_list := given.kind() == "ListType") else given
    family = _FAMILIES.get(item.kind())
    return Type.of(family, is_list) if family and not (is_list and family.is_symbol) else None


def argument_types(overload: Any) -> dict[str, Type]:
    """For an op of ours."""
    types = {each.name: type_in_spec(each.real_type) for each in overload._schema.arguments}
    return {name: type_ for name, type_ in types.items() if type_}


def takes_alike(overload: Any, other: Any) -> bool:
    """Whether their arguments have the same types, whatever they write."""
    return argument_types(overload) == argument_types(other)


def name_of(overload: Any) -> tuple[str, str]:
    """Its namespace, and its name there."""
    return overload.namespace, overload.overloadpacket.__name__


def qualified_name(op: object) -> tuple[str, str] | None:
    """The same for an overload or a packet of them. None for anything else."""
    packet = getattr(op, "overloadpacket", op)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    return packet._qualified_op_name.partition("::")[0], packet.__name__


def positional_counts(overload: Any) -> tuple[int, list[str]]:
    """How many positional arguments it takes, and the names of its keyword-only inputs."""
    arguments = overload._schema.arguments
    keywords = [each.name for each in arguments if each.kwarg_only and not each.is_out]
    return sum(not each.kwarg_only for each in arguments), keywords


def writes_positional(overload: Any) -> bool:
    return any(each.is_write and not each.kwarg_only for each in overload._schema.arguments)


def written_names(overload: Any) -> list[str]:
    return [each.name for each in overload._schema.arguments if each.is_write]


def count_results(overload: Any) -> int:
    return len(overload._schema.returns)


@cache
def _dtype(number: int) -> torch.dtype:
    """A schema has the default of a dtype as its number in c10::ScalarType."""
    with _disable_current_modes():
        dtype: torch.dtype = torch.ops.aten.empty.memory_format([0], dtype=number).dtype
    return dtype


def dtype_name(number: int) -> str:
    return str(_dtype(number)).removeprefix("torch.")


def _default(argument: Any) -> Any:
    value = argument.default_value
    is_dtype = type(value) is int and type_in_spec(argument.real_type) == Type.of(Family.DTYPE)
    return _dtype(value) if is_dtype else value


def schemas_in(namespace: str) -> list[Any]:
    """Those of all the ops that are registered there."""
    every = torch._C._jit_get_all_schemas()
    return [each for each in every if each.name.startswith(f"{namespace}::")]


def accepts(overload: Any, arguments: Sequence[object], keywords: Mapping[str, object]) -> bool:
    check: Any = torch._C._check_schema_allow_fake_script_object
    return bool(check(overload._schema, *arguments, **keywords))


def new_overload(namespace: str, name: str, overload_name: str) -> Any:
    """Return the handle of a schema that has just been defined in C++."""
    packet = getattr(getattr(torch.ops, namespace), name)
    if overload_name not in packet._overload_names:
        torch._ops._refresh_packet(packet)
    return getattr(packet, overload_name or "default")


def intercept(op: Any, replace: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Have each Python call of an overload, or of a packet of them, go to `replace(its own)`."""
    op._op = update_wrapper(replace(op._op), op._op)


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Tensors that are made here are neither fake, nor recorded in a trace."""
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield


def with_defaults(overload: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """torch drops trailing arguments that equal their defaults."""
    dropped = overload._schema.arguments[len(arguments) :]
    return (*arguments, *map(_default, dropped))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has a storage to ask about, which the wrappers of `torch.func` lack."""
    return torch._C._has_storage(tensor)


def is_nested(tensor: torch.Tensor) -> bool:
    """Unlike `Tensor.is_nested`, this shows no call to a subclass or a mode."""
    with torch._C.DisableTorchFunction():
        return tensor.is_nested


def constant_for_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the cost of importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def all_gather(whole: torch.Tensor, part: torch.Tensor, group: Any) -> None:
    """This and the next were renamed in torch 2.13."""
    module = torch.distributed
    getattr(module, "all_gather_single", module.all_gather_into_tensor)(whole, part, group=group)


def reduce_scatter(part: torch.Tensor, whole: torch.Tensor, group: Any) -> None:
    module = torch.distributed
    getattr(module, "reduce_scatter_single", module.reduce_scatter_tensor)(part, whole, group=group)


def is_live(group: "torch.distributed.ProcessGroup") -> bool:
    return group in torch.distributed.distributed_c10d._world.pg_map


def process_group_of(given: Any) -> "torch.distributed.ProcessGroup":
    """From what a collective's schema takes: a name, or a group that may be boxed."""
    if isinstance(given, str):
        name: Any = given
        return torch._C._distributed_c10d._resolve_process_group(name)
    is_boxed = isinstance(given, torch.ScriptObject)
    group: torch.distributed.ProcessGroup = (
        torch.distributed.ProcessGroup.unbox(given) if is_boxed else given
    )
    return group


def init_fake_process_group(size: int, rank: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), world_size=size, rank=rank)


class Watching(TorchDispatchMode):
    """Shows `note` each op on local tensors, with all its arguments by name."""

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[Any, Mapping[str, Any]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(hasattr(each, "device_mesh") for each in types):
            return NotImplemented  # DTensor goes first, and what it calls comes back here
        if isinstance(func, torch._ops.OpOverload):
            named = zip(argument_names(func), with_defaults(func, args), strict=True)
            self._note(func, {**dict(named), **(kwargs or {})})
        return func(*args, **(kwargs or {}))


class Replacing(TorchDispatchMode):
    """Each op runs as `replace(overload, arguments, keywords)`, unless that is NotImplemented."""

    def __init__(self, replace: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._replace = replace

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        results = self._replace(func, args, kwargs or {})
        return func(*args, **(kwargs or {})) if results is NotImplemented else results


def add_tag(overload: Any, tag: torch.Tag) -> None:
    """Only Python sees it, and that is where torch's compilers look."""
    if tag not in overload.tags:
        overload._tags = [*overload.tags, tag]


def privateuse1_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def running_node() -> Any:
    """Return the autograd node whose backward this thread is in, or None."""
    return torch._C._current_autograd_node()


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    torch._assert_async(condition, message)
