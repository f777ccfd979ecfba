"""Compiles kernels for sm_90, and reads their machine code."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, include_paths

from opwright.jit import targets
from opwright.runtime.building.recipes import kernel_recipe
from support.projects import ROOT, write_files

_CACHE = ROOT / "build" / "cuda-model"
_LINE = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@(\S+) )?([A-Z0-9_.]+) ?(.*?) ?;", re.MULTILINE)


@dataclass(frozen=True)
class Instruction:
    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]


@dataclass(frozen=True)
class Function:
    registers: int
    stack_bytes: int
    text: str

    @cached_property
    def code(self):
        """Instruction `n` lies at the address `16 * n`."""
        found = []
        for guard, word, rest in _LINE.findall(self.text):
            name, *modifiers = word.split(".")
            operands = rest.replace(".reuse", "").replace(",", " ").split()
            found.append(Instruction(guard or None, name, (*modifiers,), (*operands,)))
        return found


def _tool(name):
    """A toolkit may lack the disassembler. Triton, which comes with torch for CUDA, has one."""
    triton = importlib.util.find_spec("triton")
    bundled = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else []
    path = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin", *bundled])
    if not (found := shutil.which(name, path=path)):
        raise FileNotFoundError(f"the model needs `{name}`")
    return found


def run(*command, **options):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=1800, check=False, **options
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} has failed:\n{done.stderr}")
    return done.stdout


def plain_name(demangled):
    return re.sub(r"\s|\(int\)|\(bool\)", "", demangled)


def _listing(sources):
    files = {name: text for each in sources for name, text in each.files.items()}
    # The emulator's headers must not hide the toolkit's.
    files = {**kernel_recipe(sources[0]).files, **files}
    files = {name: text for name, text in files.items() if not re.match(r"include/\w+\.h", name)}
    files["all.cu"] = "".join(files[each.units[0]] for each in sources)
    flags = ["-std=c++20", "-O3", "--fmad=false", *COMMON_NVCC_FLAGS, *targets.version_flags()]
    flags += [f"-I{each}" for each in ("include", *include_paths())]
    digest = hashlib.sha256(repr((sorted(files.items()), flags)).encode()).hexdigest()[:24]
    if not (cached := _CACHE / f"{digest}.sass").exists():
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), files)
            run(_tool("nvcc"), *flags, "-arch=sm_90", "-cubin", "all.cu", cwd=folder)
            environment = {**os.environ, "NVDISASM_PATH": str(Path(_tool("nvdisasm")).parent)}
            dump = _tool("cuobjdump"), "-res-usage", "-sass", "all.cubin"
            text = run(*dump, cwd=folder, env=environment)
        _CACHE.mkdir(parents=True, exist_ok=True)
        cached.write_text(text)
    return cached.read_text()


def functions_of(sources):
    """Return the kernels of these emulated sources, by `plain_name`."""
    listing = _listing(sources)
    usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", listing)
    texts = dict(each.split(maxsplit=1) for each in listing.split("Function : ")[1:])
    names = run("c++filt", input="\n".join(each[0] for each in usage)).splitlines()
    return {
        plain_name(name): Function(int(registers), int(stack), texts[mangled])
        for name, (mangled, registers, stack) in zip(names, usage, strict=True)
    }
