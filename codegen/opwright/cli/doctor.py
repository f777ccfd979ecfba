"""`opwright doctor`: the tools that kernels need, and whether our patches work on this torch."""

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable

from opwright import __version__
from opwright.compatibility import FORMAT, require_runtime
from opwright.errors import OpwrightError
from opwright.jit.entries import entries
from opwright.jit.locations import is_trusted, named_cache


def _version_of(command: str, line: int = 0) -> str:
    words = [command] if shutil.which(command) else shlex.split(command)
    try:
        printed = subprocess.check_output([*words, "--version"], text=True, timeout=60)
        return f"{shutil.which(words[0])}, {printed.splitlines()[line]}"
    except (subprocess.SubprocessError, OSError, IndexError) as error:
        raise OpwrightError(f"`{command}` does not run: {error}") from None


def _cache() -> str:
    if not is_trusted(root := named_cache()):
        raise OpwrightError(f"other users can write to {root}; run `chmod -R go-w` on it")
    found = list(entries())
    nearest = next(each for each in (root, *root.parents) if each.exists())
    if not nearest.is_dir():
        raise OpwrightError(f"{nearest} is not a folder; set OPWRIGHT_CACHE_DIR")
    room = f"{shutil.disk_usage(nearest).free >> 20} MB free"
    state = room if os.access(nearest, os.W_OK) else "read-only"
    return f"{root}, {len(found)} entries, {sum(each.bytes for each in found) >> 20} MB, {state}"


def _findings() -> dict[str, tuple[Callable[[], str], bool]]:
    """How to find out each thing, and whether it is needed."""
    import torch

    from opwright.jit import cuda_toolkit, targets, toolchain, torch_build

    def build_of_torch() -> str:
        require_runtime("opwright", FORMAT)
        return torch_build.build_identity()

    has_gpu = torch.cuda.is_available()
    return {
        "torch": (build_of_torch, True),
        "instruction set": (lambda: targets.cpu_target().name, True),
        "compiler": (lambda: _version_of(toolchain.find_compiler()), True),
        "ninja": (lambda: _version_of(toolchain.find_ninja()), True),
        "Python.h": (toolchain.find_python_header, True),
        "nvcc": (lambda: _version_of(str(cuda_toolkit.find_toolkit().nvcc), -2), has_gpu),
        "GPU targets": (lambda: targets.cuda_target(targets.OLDEST_GPU).name, has_gpu),
    }


def _report_patches() -> int:
    """Run every probe, and return how many fail."""
    from opwright.runtime.adapters.patches import PATCHES, is_tested_torch
    from opwright.runtime.adapters.probing import probe_and_record

    print(f"{'patches':<16} this torch is {'a' if is_tested_torch() else 'not a'} tested release")
    faults = probe_and_record([each.name for each in PATCHES], again=True)
    for patch in PATCHES:
        fault = faults[patch.name]
        state = f"PROBLEM: cannot {patch.purpose} ({fault})" if fault else "works"
        print(f"  {patch.name.replace('_', ' '):<14} {state}")
    return sum(map(bool, faults.values()))


def doctor(*, with_probes: bool) -> int:
    """It fails if a kernel for a device of this machine cannot be compiled, or a probe fails."""
    print(f"{'opwright':<16} {__version__}, on Python {platform.python_version()}")
    try:
        findings, problems = _findings(), 0
    except ModuleNotFoundError as error:
        print(f"{'torch':<16} PROBLEM: {error}. Run `pip install torch`.")
        findings, problems = {}, 1
    for name, (find, is_needed) in {**findings, "cache": (_cache, True)}.items():
        try:
            print(f"{name:<16} {find()}")
        except OpwrightError as error:
            problems += is_needed
            print(f"{name:<16} {'PROBLEM' if is_needed else 'not needed here'}: {error}")
    if with_probes and not problems:
        problems += _report_patches()
    return int(problems > 0)
