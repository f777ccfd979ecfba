"""A package's legacy mappings. spec/compat/ makes them, and runtime/legacy/ follows them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opwright.base.types import Type

REQUIRED = object()


@dataclass(frozen=True, slots=True)
class Input:
    name: str
    is_list: bool = False
    optional: bool = False
    #: Whether `kernel.param` leaves it out of the signature.
    unlisted: bool = False


@dataclass(frozen=True, slots=True)
class Attribute:
    name: str
    #: As the spec spells it.
    type: str
    default: object = REQUIRED
    #: The inputs that can carry it: one tensor, and a tensor for each item.
    tensor: str | None = None
    tensors: str | None = None
    parsed: Type = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "parsed", Type.named(self.type))


@dataclass(frozen=True, slots=True)
class Constant:
    value: object


Argument = Input | Attribute | Constant


def attribute_names(arguments: Sequence[Argument]) -> list[str]:
    return [each.name for each in arguments if isinstance(each, Attribute)]


def input_names(arguments: Sequence[Argument]) -> list[str]:
    """Return the names of the tensors, and then of the inputs that can carry an attribute."""
    attributes = [each for each in arguments if isinstance(each, Attribute)]
    carriers = [name for each in attributes for name in (each.tensor, each.tensors) if name]
    return [each.name for each in arguments if isinstance(each, Input)] + carriers


@dataclass(frozen=True, slots=True)
class Mapping:
    type: str
    #: In the order of the op's schema.
    arguments: tuple[Input | Attribute | Constant, ...]
    #: Its name under `torch.ops`.
    op: str
    kernel: str
    outputs: tuple[str, ...] = ()
    ignored_inputs: tuple[str, ...] = ()
    ignored_attrs: tuple[str, ...] = ()
    #: Each is `module:function`.
    signature: str | None = None
    adapt: str | None = None
