"""What the hand-written parts of an argument mapping work with."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from opwright.errors import LegacyError

__all__ = ["Call", "Signature", "dtype_of_code"]

_DTYPES = {
    **dict(enumerate(("bool", "int16", "int32", "int64", "float16", "float32", "float64"))),
    **dict(enumerate(("uint8", "int8", "bfloat16", "complex64", "complex128"), start=20)),
}


def dtype_of_code(code: int) -> str:
    """torch's name for the dtype that an old program writes as this number."""
    if code not in _DTYPES:
        raise LegacyError(f"{code!r} is not the code of a dtype")
    return _DTYPES[code]


@dataclass(frozen=True, slots=True)
class Signature:
    """The legacy names of what a kernel takes and gives, in the kernel's order."""

    kernel: str
    inputs: tuple[str, ...]
    attrs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(slots=True)
class Call:
    """One op of an old program. An `adapt` function changes it before it is mapped."""

    op_type: str
    #: The tensors of each slot that is not empty.
    inputs: dict[str, list[Any]]
    attrs: dict[str, Any]
    #: Results to return beside the op's own.
    outputs: dict[str, list[Any]] = field(default_factory=dict)
    #: The names that `take` has been asked for.
    taken: set[str] = field(default_factory=set)

    def take(self, name: str, default: Any = None) -> Any:
        """Removes an attribute that today's op lacks, and returns its value.

        If `default` is an int or a bool, the value must be one too.
        """
        self.taken.add(name)
        value = self.attrs.pop(name, default)
        if isinstance(default, int) and not isinstance(value, Integral):
            message = f"`{name}` must be of type {type(default).__name__}, but is {value!r}"
            raise LegacyError(f"{self.op_type}: {message}")
        return value
