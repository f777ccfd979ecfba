"""The format of a generated package's op table. csrc/table.cpp reads it.

Stored packages build these objects, so a field is never removed, and a new one has a default.
Arguments go by their names in the schema. A kind is "bool", "integer", "floating" or "complex".
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Variant:
    """How a formula behaves for operands of one kind."""

    #: The kind of each output.
    outputs: tuple[str, ...]
    #: Other operands only give their shape and dtype.
    reads: tuple[str, ...] = ()
    #: Operands that must be bools.
    masks: tuple[str, ...] = ()
    #: A number given for one of these is rounded to the operands' dtype, not kept in float32.
    compared: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Formula:
    #: For each device, a path inside the package.
    sources: Mapping[str, str]
    #: For each device, torch's names with spaces between them.
    dtypes: Mapping[str, str]
    variants: Mapping[str, Variant]
    #: The kind that operands move up to when their dtype has no kernel.
    promotes_to: Mapping[str, str] = field(default_factory=dict)
    #: What the kernel reads as attributes. For a tensor, that is whether it was given.
    attributes: tuple[str, ...] = ()
    #: The last argument, if it is an int whose bit `i` says that output `i` is wanted.
    output_mask: str | None = None
    #: The time for an element, in additions. Dearer formulas use threads sooner.
    cost: int = 1


@dataclass(frozen=True, slots=True)
class Source:
    """Where an argument of a backward op comes from."""

    of: Literal["input", "output", "output_grad", "constant"]
    #: The input's name, the output's index, or the constant.
    which: object


@dataclass(frozen=True, slots=True)
class Gradient:
    """An output of a backward op."""

    input: str
    #: The arguments of the backward op that are saved if this input requires a gradient.
    needs: tuple[str, ...] = ()
    #: If set, it equals the gradient of this output, and no kernel runs for it.
    same_as: int | None = None


@dataclass(frozen=True, slots=True)
class Backward:
    op: str
    #: The name of the `grad_fn`.
    node: str
    sources: tuple[Source, ...]
    gradients: tuple[Gradient, ...]
    #: Inputs whose gradient is zero. Asking for any other that is not listed is an error.
    constant_in: tuple[str, ...] = ()
    #: Whether outputs of `op` may be skipped even when it is differentiated in turn.
    separable: bool = False


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    #: The first takes only tensors, and is not in place.
    schemas: tuple[str, ...]
    kernel: Formula
    backward: Backward | None = None
