"""The types of an op's arguments. All that is known about one stands here."""

from dataclasses import dataclass
from enum import Enum


class Family(Enum):
    """What a type holds, as a schema, an annotation, C++ and a default in a spec spell it."""

    TENSOR = ("Tensor", "Tensor", "at::Tensor", "")
    BOOL = ("bool", "bool", "bool", "false")
    INTEGER = ("SymInt", "int", "int64_t", "1")
    FLOAT = ("float", "float", "double", "1.0")
    NUMBER = ("Scalar", "complex", "at::Scalar", "1.0")
    STRING = ("str", "str", "std::string", '"text"')
    DTYPE = ("ScalarType", "_torch.dtype", "at::ScalarType", "DataType::FLOAT32")
    DEVICE = ("Device", "_torch.device", "at::Device", "CPUPlace()")

    def __init__(self, schema: str, annotation: str, cpp: str, example: str) -> None:
        self.schema, self.annotation, self.cpp, self.example = schema, annotation, cpp, example

    @property
    def is_number(self) -> bool:
        return self in (Family.BOOL, Family.INTEGER, Family.FLOAT, Family.NUMBER)

    @property
    def is_symbol(self) -> bool:
        """Whether its values are torch's objects, which a caller may also give by name."""
        return self in (Family.DTYPE, Family.DEVICE)


#: By Paddle's names. The first name of a family is the usual one.
SINGLES = {
    "Tensor": Family.TENSOR,
    "Scalar": Family.NUMBER,
    "DataType": Family.DTYPE,
    "Place": Family.DEVICE,
    "bool": Family.BOOL,
    "int": Family.INTEGER,
    "int64_t": Family.INTEGER,
    "float": Family.FLOAT,
    "double": Family.FLOAT,
    "str": Family.STRING,
}
#: Lists, for which a caller may also give one item.
ARRAYS = {"IntArray": Family.INTEGER}
FAMILIES = SINGLES | ARRAYS


@dataclass(frozen=True, slots=True)
class Type:
    """A type in Paddle's spelling. `Scalar(int)[]` has base Scalar and holds int."""

    base: str
    is_list: bool = False
    holds: str | None = None

    def __str__(self) -> str:
        return self.base + (f"({self.holds})" if self.holds else "") + "[]" * self.is_list

    @classmethod
    def of(cls, family: Family, is_list: bool = False) -> "Type":
        return cls(next(name for name, each in SINGLES.items() if each is family), is_list)

    @classmethod
    def named(cls, text: str) -> "Type":
        """The reverse of `str`, for the types that generated packages and built-in rules name."""
        base, _, holds = text.removesuffix("[]").removesuffix(")").partition("(")
        return cls(base, text.endswith("[]"), holds or None)

    @property
    def family(self) -> Family:
        return FAMILIES[self.base]

    @property
    def is_sequence(self) -> bool:
        return self.is_list or self.base in ARRAYS

    @property
    def single(self) -> Family | None:
        """Its family, unless it is a sequence."""
        return None if self.is_sequence else self.family

    @property
    def is_integer(self) -> bool:
        return not self.is_sequence and FAMILIES[self.holds or self.base] is Family.INTEGER

    @property
    def may_arrive_in_tensor(self) -> bool:
        """Whether an old program may give it as a tensor, though no compat entry says so."""
        return self.base in ARRAYS or self.single is Family.NUMBER


TENSOR = Type("Tensor")
