"""How a formula with matrix products runs in blocks, as a generated package's table has it.

Tensors go by the spec's names. compiler/blocks/ makes the cut, and runtime/planning/blocks.py
chooses the blocks for a call.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Value:
    """What a step gives: an output of the op, or a temporary."""

    axes: tuple[str, ...]
    #: A dtype, an argument whose dtype it has, "accumulate", or "" for the kernel's.
    dtype: str
    #: The tensors and values that it is computed from.
    needs: tuple[str, ...] = ()
    #: Each block along these axes gives only a part of it, and this is how they are merged.
    over: tuple[str, ...] = ()
    merge: str = "sum"


@dataclass(frozen=True, slots=True)
class Step:
    kind: Literal["kernel", "product", "copy"]
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    #: All that it runs along.
    axes: tuple[str, ...]
    #: A kernel's private op. After the formula's own arguments, that op has `takes`, a tensor that
    #: only shows the size of each of `sized`, and each fact: "start" or "size", of an axis.
    op: str = ""
    sized: tuple[str, ...] = ()
    facts: tuple[tuple[str, str], ...] = ()
    #: Each of `gives` that may lie in the memory of one of `takes`, if their dtypes agree.
    reuses: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, slots=True)
class InLoops:
    """A kernel that can take the place of a product's step, and what the product then needs."""

    step: Step
    needs: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Triangle:
    """Only the positions `column <= row + offset + the sum of factor * size` matter."""

    row: str
    column: str
    offset: int = 0
    sizes: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, slots=True)
class Blocks:
    #: The axes along which every step can work in blocks.
    axes: tuple[str, ...]
    #: Each comes after those that it needs.
    values: Mapping[str, Value]
    steps: tuple[Step, ...]
    #: The values that are computed only to check an index.
    checks: tuple[str, ...] = ()
    triangle: Triangle | None = None
    #: For a product with so few rows that memory decides its time.
    in_loops: tuple[InLoops, ...] = ()


@dataclass(frozen=True, slots=True)
class Product:
    """A `dot`, for the count of floating-point operations."""

    axes: tuple[str, ...]
    #: The outputs that need it.
    outputs: tuple[int, ...]
    #: Those of its operands that may be None.
    optional: tuple[str, ...] = ()
