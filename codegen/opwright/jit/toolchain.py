"""Finds the compilers, and runs one build in a private folder, on the text that was hashed."""

import glob
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from opwright.base.locks import locked
from opwright.errors import BuildError, MissingToolError
from opwright.jit import torch_build
from opwright.jit.cuda_toolkit import find_toolkit
from opwright.jit.recipes import Recipe

_MAX_MESSAGE_LINES = 60
_SCRATCH = "opwright-build-"
# With these, the runtime's calls are as fast at -O1 as at -O2, and g++ takes no longer than at -O1.
_CHEAP_PARTS_OF_O2 = (
    "-finline-small-functions",
    "-foptimize-sibling-calls",
    "-freorder-blocks-algorithm=stc",
    "-freorder-blocks-and-partition",
)


def find_compiler() -> str:
    command = os.environ.get("CXX", "c++")
    if not shutil.which(command) and not any(map(shutil.which, shlex.split(command)[:1])):
        remedy = "Install g++ or clang++, or set CXX to a C++ compiler."
        raise MissingToolError(f"the C++ compiler `{command}` was not found. {remedy}")
    return command


def find_ninja() -> str:
    # pip puts it beside the interpreter, which is not on PATH unless the environment is active.
    ninja = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if ninja is None:
        raise MissingToolError("ninja was not found. Run `pip install ninja`.")
    return ninja


def find_python_header() -> str:
    header = Path(sysconfig.get_path("include", scheme="posix_prefix"), "Python.h")
    if not header.is_file():
        remedy = "Install Python's headers (python3-dev on Debian, python3-devel on Fedora)."
        raise MissingToolError(f"Python.h was not found. {remedy}")
    return str(header)


@cache
def _version(*command: str) -> str:
    return subprocess.run(
        [*command, "--version"], capture_output=True, text=True, check=False
    ).stdout


def gcc_version() -> str:
    """Empty for another compiler."""
    compiler = find_compiler()
    version = _version(*([path] if (path := shutil.which(compiler)) else shlex.split(compiler)))
    return version if "Free Software Foundation" in version else ""


def _flags_for_this_compiler(recipe: Recipe) -> tuple[str, ...]:
    if recipe.cuda:  # torch would give nvcc the compiler that CC names
        words = [compiler] if shutil.which(compiler := find_compiler()) else shlex.split(compiler)
        return ("-std=c++20", f"-ccbin={[each for each in words if shutil.which(each)][-1]}")
    if not gcc_version():
        return ()
    # Collecting its garbage below 1 GB takes g++ a tenth of its time.
    memory = "--param=ggc-min-heapsize=1000000"
    # It then interleaves the chains of independent vectors, which gains a tenth or more.
    scheduling = ("-fschedule-insns", "-fsched-pressure") * recipe.target.name.startswith("AVX")
    # The lambda of a tensor formula's loop then stays in registers.
    closures = "--param=sra-max-scalarization-size-Ospeed=4096"
    return (memory, closures, *scheduling, *_CHEAP_PARTS_OF_O2 * (recipe.flags[:1] == ("-O1",)))


def _usable_flags(recipe: Recipe) -> tuple[str, ...]:
    """torch loads g++'s OpenMP library on Linux. clang's code would need another one."""
    links_its_own = any(re.match("-fopenmp|-li?omp", flag) for flag in recipe.link_flags)
    has_threads = recipe.cuda or links_its_own or gcc_version()
    return tuple(flag for flag in recipe.flags if has_threads or flag != "-fopenmp")


def _compiler_output(log: str, folder: Path) -> str:
    lines = log.replace(f"{folder}/", "").splitlines()
    kept = [line for line in lines if " -isystem " not in line and not line.startswith("ninja: bu")]
    first = next((i for i, line in enumerate(kept) if "error" in line), 0)
    return "\n".join(kept[max(0, first - 10) :][:_MAX_MESSAGE_LINES])


@contextmanager
def _scratch_folder() -> Iterator[tuple[Path, int]]:
    """A private folder, and a lock that marks it as in use. It sweeps those of killed builds."""
    # Not inside the cache: torch's ninja files cannot hold a path with `$` or `:` in it.
    parent = Path("/tmp" if re.search("[$:]", tempfile.gettempdir()) else tempfile.gettempdir())
    for marker in glob.glob(f"{glob.escape(str(parent))}/{_SCRATCH}*/include"):
        with suppress(OSError):
            if (stale := Path(marker).parent).lstat().st_uid == os.geteuid():
                with locked(stale / "lock", wait=False):
                    shutil.rmtree(stale)
    with (
        tempfile.TemporaryDirectory("", _SCRATCH, parent, ignore_cleanup_errors=True) as name,
        locked(Path(name, "lock")) as lock,
    ):
        Path(name, "include").mkdir()
        yield Path(name), lock


def _run_ninja(ninja: str, output: Path, lock: int) -> tuple[int, bytes]:
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    with subprocess.Popen(
        [ninja, *jobs, output.name],
        cwd=output.parent,
        env={**os.environ, "TMPDIR": str(output.parent)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],
    ) as process:
        try:
            log = process.communicate()[0]
        except BaseException:
            process.terminate()  # it stops its compilers, which it cannot do if it is killed
            process.wait()
            raise
    return process.returncode, log


def compile_library(recipe: Recipe, links: Mapping[str, Path] | None = None) -> tuple[bytes, str]:
    """Its output, and the command of the compiler that made it. `links` join the sources."""
    try:
        compiler, ninja = find_compiler(), find_ninja()
        toolkit = find_toolkit() if recipe.cuda else None
        if recipe.python_abi:
            find_python_header()
    except MissingToolError as error:
        raise BuildError(
            f"Opwright must compile {recipe.title}, but {error} Or install a prebuilt wheel of the "
            "library, or point OPWRIGHT_CACHE_DIR at a cache that `opwright build` has filled."
        ) from None
    with _scratch_folder() as (folder, lock):
        for name, text in recipe.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8", errors="surrogateescape")
        for name, path in (links or {}).items():
            (folder / name).symlink_to(path.absolute())
        flags = (*recipe.target.flags, *_flags_for_this_compiler(recipe))
        flags += _usable_flags(recipe)
        torch_build.write_ninja_file(folder, recipe.units, flags, recipe.link_flags, toolkit)
        status, log = _run_ninja(ninja, folder / recipe.output, lock)
        if status != 0:
            output = _compiler_output(log.decode(errors="replace"), folder)
            raise BuildError(f"the compiler `{compiler}` failed on {recipe.title}:\n{output}")
        return (folder / recipe.output).read_bytes(), shutil.which(compiler) or compiler
