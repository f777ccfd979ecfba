"""The C++ files of an op: their paths, and the dtypes that each one registers."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from opwright.base.conditions import parse_condition
from opwright.compiler.ir.dtypes import DType
from opwright.compiler.kernel import Tuning
from opwright.spec.model import Op

_SUFFIXES = {"cpu": ".cpp", "cuda": ".cu"}


@dataclass(frozen=True, slots=True)
class KernelGroup:
    """Registrations, between the lines of their guard if they have one."""

    opening: tuple[str, ...]
    kernels: tuple[str, ...]
    closing: tuple[str, ...]


def header_path(op: Op) -> str:
    return f"_kernels/{op.name}.h"


def source_path(op: Op, device: str, nesting: int = 0) -> str:
    return f"_kernels/{device}/{op.name}{f'.{nesting}' * bool(nesting)}{_SUFFIXES[device]}"


def compiled_devices(op: Op) -> list[str]:
    if op.formula and op.formula.tuning is Tuning.BLOCKS:
        return []
    return list(op.hand_written.files if op.hand_written else op.kernel.dtypes)


def namespace(op: Op) -> str:
    """Keeps apart the ops that `opwright build` compiles together."""
    return f"op_{op.name}"


def kernel_groups(op: Op, device: str, spell: Callable[[DType], str]) -> tuple[KernelGroup, ...]:
    return tuple(
        KernelGroup(
            (f"#if {parse_condition(condition).guard}",) if condition else (),
            tuple(map(spell, dtypes)),
            ("#endif",) if condition else (),
        )
        for condition, dtypes in groupby(op.kernel.dtypes[device], lambda dtype: dtype.condition)
    )
