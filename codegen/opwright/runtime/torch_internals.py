"""Every private Python API of torch that Opwright uses. The C++ ones are all under csrc/."""

import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _cpp_extension() -> Any:
    # It imports setuptools, which a warm start has no use for.
    from torch.utils import cpp_extension

    return cpp_extension


def build_identity() -> tuple[object, ...]:
    """What a binary depends on in the installed torch."""
    version = torch.version
    abi = torch._C._GLIBCXX_USE_CXX11_ABI
    return (str(torch.__version__), version.git_version, version.cuda, version.hip, abi)


def tensor_arguments(overload: Any) -> dict[int, str]:
    return {
        position: argument.name
        for position, argument in enumerate(overload._schema.arguments)
        if argument.type.isSubtypeOf(torch._C.OptionalType.ofTensor())
    }


def outside_dynamo(function: _Function) -> _Function:
    """Dynamo would trace a callback from C++. Importing it just to say no takes a second."""
    if "torch._dynamo" not in sys.modules:
        return function
    return cast(_Function, torch.compiler.disable(function))


def cuda_architecture_flags() -> tuple[str, ...]:
    return tuple(_cpp_extension()._get_cuda_arch_flags())


def write_ninja_file(
    folder: Path, name: str, units: Sequence[str], flags: Sequence[str], cuda_home: str | None
) -> None:
    """Writes what `cpp_extension.load` would build.

    `load` itself is unfit: its lock outlives a killed build, and it loads from the build folder.
    """
    extension = _cpp_extension()
    with_cuda = cuda_home is not None
    if with_cuda:
        extension.CUDA_HOME = cuda_home
    link_flags = extension._prepare_ldflags([], with_cuda, False, False, False)
    extension._write_ninja_file_to_build_library(
        path=str(folder / "build.ninja"),
        name=name,
        sources=[str(folder / unit) for unit in units],
        extra_cflags=[] if with_cuda else list(flags),
        extra_cuda_cflags=list(flags) if with_cuda else [],
        extra_sycl_cflags=[],
        extra_ldflags=[shlex.quote(flag) for flag in link_flags],
        extra_include_paths=[str(folder / "include")],
        with_cuda=with_cuda,
        with_sycl=False,
        is_standalone=False,
    )
