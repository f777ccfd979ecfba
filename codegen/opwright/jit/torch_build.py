"""The private APIs of torch's extension builder that Opwright uses.

Its `load` is avoided: that lock outlives a killed build, it loads from the build folder, and it can
return a stale binary. The builder is imported late, as it imports setuptools, which takes long.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

from opwright.jit.cuda_toolkit import Toolkit


def build_identity() -> str:
    """Describe all that a binary depends on in the installed torch."""
    version, is_old_abi = torch.version, not torch._C._GLIBCXX_USE_CXX11_ABI
    parts = [str(version.git_version)[:12], version.cuda, version.hip, is_old_abi and "old ABI"]
    return f"{torch.__version__} ({', '.join(each for each in parts if each)})"


def cuda_architecture_flags() -> tuple[str, ...]:
    from torch.utils import cpp_extension

    return tuple(cpp_extension._get_cuda_arch_flags())


def _escaped(flags: Sequence[str]) -> list[str]:
    """Escape the flags for ninja, and for the shell that it runs."""
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]


def write_ninja_file(
    folder: Path,
    units: Sequence[str],
    flags: Sequence[str],
    link_flags: Sequence[str],
    toolkit: Toolkit | None,
) -> None:
    """Write what `cpp_extension.load` would build."""
    from torch.utils import cpp_extension as extension

    with_cuda, includes = toolkit is not None, [str(folder / "include")]
    if toolkit:
        extension.CUDA_HOME = str(toolkit.home)
        includes.append(str(toolkit.top / "include"))
    linked = extension._prepare_ldflags(list(link_flags), with_cuda, False, False, False)
    if toolkit:
        linked = [*(flag for flag in linked if flag != "-lcudart"), *toolkit.link_flags]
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
        extra_include_paths=includes,
        with_cuda=with_cuda,
        with_sycl=False,
        is_standalone=False,
    )
