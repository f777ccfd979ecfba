"""Every private Python API of torch that Opwright uses. The C++ ones are all under csrc/."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import update_wrapper
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _cpp_extension() -> Any:
    # It imports setuptools, which a warm start has no use for.
    from torch.utils import cpp_extension

    return cpp_extension


def build_identity() -> str:
    """What a binary depends on in the installed torch."""
    version, is_old_abi = torch.version, not torch._C._GLIBCXX_USE_CXX11_ABI
    parts = [str(version.git_version)[:12], version.cuda, version.hip, is_old_abi and "old ABI"]
    return f"{torch.__version__} ({', '.join(each for each in parts if each)})"


def argument_types(overload: Any) -> dict[str, str]:
    """Each one as Python would annotate it, such as "Optional[Tensor]" or "List[int]"."""
    return {argument.name: str(argument.real_type) for argument in overload._schema.arguments}


def positional_counts(overload: Any) -> tuple[int, list[str]]:
    """How many positional arguments it takes, and the names of its keyword-only inputs."""
    arguments = overload._schema.arguments
    keywords = [each.name for each in arguments if each.kwarg_only and not each.is_out]
    return sum(not each.kwarg_only for each in arguments), keywords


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
    return (*arguments, *(each.default_value for each in dropped))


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
            named = zip(argument_types(func), with_defaults(func, args), strict=True)
            self._note(func, {**dict(named), **(kwargs or {})})
        return func(*args, **(kwargs or {}))


def privateuse1_name() -> str:
    return torch._C._get_privateuse1_backend_name()


def cuda_architecture_flags() -> tuple[str, ...]:
    return tuple(_cpp_extension()._get_cuda_arch_flags())


def _escaped(flags: Sequence[str]) -> list[str]:
    """For ninja, and then for the shell."""
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]


def write_ninja_file(
    folder: Path,
    units: Sequence[str],
    flags: Sequence[str],
    link_flags: Sequence[str],
    cuda_home: str | None,
) -> None:
    """Writes what `cpp_extension.load` would build.

    `load` itself is unfit: its lock outlives a killed build, and it loads from the build folder.
    """
    extension = _cpp_extension()
    with_cuda = cuda_home is not None
    if with_cuda:
        extension.CUDA_HOME = cuda_home
    linked = extension._prepare_ldflags(list(link_flags), with_cuda, False, False, False)
    # In a CUDA build the flags are for nvcc, but C++ sources need the same macros and folders.
    shared = [flag for flag in flags if flag.startswith(("-D", "-U", "-I", "-O"))]
    extension._write_ninja_file_to_build_library(
        path=str(folder / "build.ninja"),
        name="library",
        sources=[str(folder / unit) for unit in units],
        extra_cflags=_escaped(shared if with_cuda else flags),
        extra_cuda_cflags=_escaped(flags if with_cuda else ()),
        extra_sycl_cflags=[],
        extra_ldflags=_escaped(linked),
        extra_include_paths=[str(folder / "include")],
        with_cuda=with_cuda,
        with_sycl=False,
        is_standalone=False,
    )
