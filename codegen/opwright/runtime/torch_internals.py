"""Every private Python API of torch that Opwright uses. The C++ ones are all under csrc/."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes


def _cpp_extension() -> Any:
    # It imports setuptools, which a warm start has no use for.
    from torch.utils import cpp_extension

    return cpp_extension


def build_identity() -> tuple[object, ...]:
    """What a binary depends on in the installed torch."""
    version = torch.version
    abi = torch._C._GLIBCXX_USE_CXX11_ABI
    return (str(torch.__version__), version.git_version, version.cuda, version.hip, abi)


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


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Tensors that are made here are neither fake, nor recorded in a trace."""
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield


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
