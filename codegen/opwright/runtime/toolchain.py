"""Finds the compilers, and runs one build in a private folder."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from opwright.errors import BuildError
from opwright.runtime import torch_internals

_MAX_MESSAGE_LINES = 60


@dataclass(frozen=True, slots=True)
class Recipe:
    """All that decides what a shared library holds, apart from torch and the compiler."""

    name: str
    #: For messages only.
    title: str
    #: The text of each source and header, by relative path.
    files: Mapping[str, str]
    units: tuple[str, ...]
    flags: tuple[str, ...]
    link_flags: tuple[str, ...] = ()
    cuda: bool = False
    #: Set for a library that includes Python.h.
    python_abi: str | None = None


def _missing(recipe: Recipe, what: str, remedy: str) -> BuildError:
    return BuildError(
        f"Opwright must compile {recipe.title}, but {what}. {remedy} Or run `opwright build` on a "
        "machine like this one that has the tools, and point OPWRIGHT_CACHE_DIR at its cache."
    )


def _find_compiler(recipe: Recipe) -> str:
    command = os.environ.get("CXX", "c++")
    if not shutil.which(command) and not any(map(shutil.which, shlex.split(command)[:1])):
        remedy = "Install g++ or clang++, or set CXX to a C++ compiler."
        raise _missing(recipe, f"the C++ compiler `{command}` was not found", remedy)
    return command


def _find_ninja(recipe: Recipe) -> str:
    # pip puts it beside the interpreter, which is not on PATH unless the environment is active.
    ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if ninja is None:
        raise _missing(recipe, "ninja was not found", "Run `pip install ninja`.")
    return ninja


def _find_cuda_home(recipe: Recipe) -> str:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which("nvcc", path=os.path.join(home, "bin") if home else None)
    nvcc = nvcc or (None if home else shutil.which("/usr/local/cuda/bin/nvcc"))
    if nvcc is None:
        remedy = "Install the CUDA toolkit, or set CUDA_HOME to it."
        raise _missing(recipe, "the CUDA compiler nvcc was not found", remedy)
    # Ask nvcc where it lives: the one on PATH may be a wrapper script.
    command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    report = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    top = re.search(r"^#\$ TOP=(.+)$", report, re.MULTILINE)
    return home or os.path.realpath(top[1] if top else Path(nvcc).parents[1])


def _check_python_headers(recipe: Recipe) -> None:
    if not Path(sysconfig.get_path("include", scheme="posix_prefix"), "Python.h").is_file():
        remedy = "Install Python's headers (python3-dev on Debian, python3-devel on Fedora)."
        raise _missing(recipe, "Python.h was not found", remedy)


def _compiler_output(log: str, folder: Path) -> str:
    lines = log.replace(f"{folder}/", "").splitlines()
    kept = [line for line in lines if " -isystem " not in line and not line.startswith("ninja: bu")]
    first = next((i for i, line in enumerate(kept) if "error" in line), 0)
    return "\n".join(kept[max(0, first - 10) :][:_MAX_MESSAGE_LINES])


def compile_library(recipe: Recipe) -> tuple[bytes, str]:
    """The shared library, and the command of the compiler that made it."""
    compiler, ninja = _find_compiler(recipe), _find_ninja(recipe)
    cuda_home = _find_cuda_home(recipe) if recipe.cuda else None
    if recipe.python_abi:
        _check_python_headers(recipe)
    # Not inside the cache: torch's ninja files cannot hold a path with `$` or `:` in it.
    parent = "/tmp" if re.search("[$:]", tempfile.gettempdir()) else None
    with tempfile.TemporaryDirectory(prefix="opwright-", dir=parent) as scratch:
        folder = Path(scratch)
        for name, text in recipe.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8", errors="surrogateescape")
        torch_internals.write_ninja_file(
            folder, recipe.units, recipe.flags, recipe.link_flags, cuda_home
        )
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        result = subprocess.run(
            [ninja, *jobs],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        if result.returncode != 0:
            output = _compiler_output(result.stdout.decode(errors="replace"), folder)
            raise BuildError(f"the compiler `{compiler}` failed on {recipe.title}:\n{output}")
        return (folder / "library.so").read_bytes(), shutil.which(compiler) or compiler
