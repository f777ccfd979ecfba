"""Finds a CUDA toolkit: NVIDIA's own, conda's, or the one in pip's wheels."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from opwright.errors import MissingToolError

_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Toolkit:
    #: The folder whose `bin` has the real nvcc. conda's fails if it is called by another path.
    home: Path
    #: The folder with `include` and `lib`. For conda's, it is not `home`.
    top: Path
    version: str

    @property
    def nvcc(self) -> Path:
        return self.home / "bin" / "nvcc"

    @property
    def major(self) -> str:
        return self.version.partition(".")[0]

    @property
    def link_flags(self) -> list[str]:
        """The runtime goes by its full name, since pip's wheels have no `libcudart.so`."""
        folders = (self.top / name for name in ("lib64", "lib"))
        return [*(f"-L{each}" for each in folders), f"-l:libcudart.so.{self.major}"]


@cache
def _toolkit_of(nvcc: str) -> Toolkit | None:
    """Asks nvcc where it lives, since the one on PATH may be a link or a wrapper script."""

    def run(*arguments: str) -> str:
        command = [os.path.realpath(nvcc), *arguments]
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_SECONDS, check=False
        )
        return done.stdout + done.stderr

    version = re.search(r"\bV(\d+[.\d]*)", run("--version"))
    report = run("--dryrun", "-E", "-x", "cu", os.devnull)
    said = dict(re.findall(r"^#\$ (_HERE_|TOP)=(.+)$", report, re.MULTILINE))
    home = Path(said.get("_HERE_") or Path(nvcc).resolve().parent).resolve().parent
    return Toolkit(home, Path(said.get("TOP", home)).resolve(), version[1]) if version else None


def _candidates() -> list[str]:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        names = [os.path.join(home, "bin", "nvcc")]
    else:
        wheels = (each for folder in sys.path for each in Path(folder).glob("nvidia/*/bin/nvcc"))
        names = ["nvcc", "/usr/local/cuda/bin/nvcc", *map(str, wheels)]
    return [path for name in names if (path := shutil.which(name))]


def find_toolkit() -> Toolkit:
    """The first whose major version is that of torch's CUDA."""
    wanted, others = (torch.version.cuda or "").partition(".")[0], []
    for toolkit in filter(None, map(_toolkit_of, _candidates())):
        if wanted in ("", toolkit.major):
            return toolkit
        others.append(toolkit)
    if others:
        raise MissingToolError(
            f"{others[0].nvcc} is of CUDA {others[0].version}, and torch was built with CUDA "
            f"{torch.version.cuda}. Install a toolkit of CUDA {wanted}, or set CUDA_HOME to one."
        )
    remedy = "Install the CUDA toolkit, or set CUDA_HOME to it."
    raise MissingToolError(f"the CUDA compiler nvcc was not found. {remedy}")
