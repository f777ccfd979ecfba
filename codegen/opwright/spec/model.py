"""The model of an op library. It is checked before anything is generated from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from opwright.diagnostics import Span, Text
from opwright.formula.kernel import FormulaKernel
from opwright.names import python_name, torch_name


@dataclass(frozen=True, slots=True)
class Type:
    """A type in Paddle's spelling. `Scalar(int)[]` has base Scalar and holds int."""

    base: str
    is_list: bool = False
    holds: str | None = None

    def __str__(self) -> str:
        return self.base + (f"({self.holds})" if self.holds else "") + "[]" * self.is_list


TENSOR = Type("Tensor")


@dataclass(frozen=True, slots=True)
class Symbol:
    """A default that names a dtype or a place, such as `DataType::FLOAT32`."""

    text: str


Value = bool | int | float | str | Symbol | tuple["Value", ...]


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    type: Type
    span: Span = field(compare=False)
    default: Value | None = None
    optional: bool = False

    @property
    def is_tensor(self) -> bool:
        return self.type.base == "Tensor"


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    type: Type
    span: Span = field(compare=False)
    #: The length of a `Tensor[]`, as written.
    size: str | None = None


@dataclass(frozen=True, slots=True)
class Forward:
    """A backward entry's `forward :`, which names the forward op's arguments by position."""

    op: Text
    arguments: tuple[Argument, ...]
    outputs: tuple[Output, ...]


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an argument of a backward op comes from. `index` counts arguments or outputs."""

    of: Literal["input", "output", "output_grad", "default"]
    index: int = 0


@dataclass(frozen=True, slots=True)
class Gradient:
    """An output of a backward op."""

    input: int
    #: The arguments of the backward op whose values are kept for it.
    needs: frozenset[str]


@dataclass(frozen=True, slots=True)
class Backward:
    """Ties an op to the op that computes its gradients."""

    op: "Op"
    origins: tuple[Origin, ...]
    gradients: tuple[Gradient, ...]
    #: Inputs that have no gradient above because theirs is zero.
    constant_in: frozenset[int]


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    span: Span = field(compare=False)
    arguments: tuple[Argument, ...]
    outputs: tuple[Output, ...]
    #: None if the entry has no kernel that can be generated.
    kernel: FormulaKernel | None
    doc: str = ""
    #: The argument that each output overwrites in the in-place form.
    inplace: Mapping[str, str] = field(default_factory=dict)
    no_need_buffer: frozenset[str] = frozenset()
    forward: Forward | None = None
    #: The `backward :` key as written, and what it resolves to.
    backward_name: Text | None = None
    backward: Backward | None = None
    #: For an op that `backward : auto` made, the entry that asked for it.
    derived_from: str | None = None
    #: Each set of tensor arguments that may be Python numbers together.
    number_sets: tuple[frozenset[str], ...] = ()

    @property
    def is_backward(self) -> bool:
        return self.forward is not None or self.derived_from is not None

    @property
    def tensors(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if argument.is_tensor)

    @property
    def forms(self) -> tuple["Form", ...]:
        """The op out of place, and then in place if it has that form."""
        wrapper, name = python_name(self.name), torch_name(self.name)
        if not self.inplace:
            return (Form(name, None if self.derived_from else wrapper, in_place=False),)
        if self.name.endswith("_"):  # Paddle's way to say "only in place"
            return Form(f"{name}functional", None, in_place=False), Form(name, wrapper, True)
        return Form(name, wrapper, in_place=False), Form(f"{name}_", f"{wrapper}_", in_place=True)


@dataclass(frozen=True, slots=True)
class Form:
    torch_name: str
    wrapper: str | None
    in_place: bool


@dataclass(frozen=True, slots=True)
class Library:
    #: Forward ops by name, each after the backward ops that it leads to.
    ops: tuple[Op, ...]
