"""All that decides what a compiled library holds, and where it can be loaded."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opwright.jit import torch_build
from opwright.jit.entries import LIBRARY


@dataclass(frozen=True, slots=True)
class Target:
    """The processors that a library is for."""

    #: Such as "AVX2", or "sm_80 sm_90".
    name: str = ""
    flags: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Recipe:
    name: str
    #: For messages only.
    title: str
    #: The text of each source and header, by relative path.
    files: Mapping[str, str]
    units: tuple[str, ...]
    flags: tuple[str, ...]
    link_flags: tuple[str, ...] = ()
    target: Target = Target()
    cuda: bool = False
    #: Set for a library that includes Python.h.
    python_abi: str | None = None
    #: The file of the build that is kept.
    output: str = LIBRARY

    def source_digest(self) -> str:
        """Of the parts that are the same on every machine."""
        content = (sorted(self.files.items()), self.units, self.flags)
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _processor() -> str:
    """All that `-march=native` may depend on."""
    text = platform.processor()
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text(encoding="utf-8").partition("\n\n")[0]
        text += "".join(re.findall("^(?:model|flags|Features|CPU part).*", first, re.MULTILINE))
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@dataclass(frozen=True, slots=True)
class Host:
    """What a library needs of the process that loads it."""

    torch: str
    platform: str
    libc: str
    python: str
    instruction_set: str

    @classmethod
    def of(cls, recipe: Recipe) -> "Host":
        has_glibc = "CS_GNU_LIBC_VERSION" in os.confstr_names
        is_native = any(flag.endswith("=native") for flag in recipe.flags)
        return cls(
            torch_build.build_identity(),
            f"{platform.system()} {platform.machine()}",
            (has_glibc and os.confstr("CS_GNU_LIBC_VERSION")) or "",
            recipe.python_abi or "",
            recipe.target.name + (f" native-{_processor()}" if is_native else ""),
        )
