"""Named axes, as in `... (k m if flag else m k), k n -> ... m n`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

ELLIPSIS = "..."
ABSENT = "None"

#: The start and the end of a part in the text that it was read from.
Where = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Size:
    """One dim: a product of numbers, axes and integer attributes. The last varies fastest."""

    factors: tuple[int | str, ...]
    where: Where = field(default=(0, 0), compare=False)
    #: In `half*d+tail`, the name of what follows the product. It is no axis of a formula.
    tail: str = ""

    def __str__(self) -> str:
        return "*".join(map(str, self.factors)) + f"+{self.tail}" * bool(self.tail)

    @property
    def names(self) -> list[str]:
        return [factor for factor in self.factors if isinstance(factor, str)]

    @property
    def axes(self) -> list[str]:
        """As a formula sees its factors. A number is an axis of that name, unless it is 1."""
        return [str(factor) for factor in self.factors if factor != 1]

    @property
    def fast_axes(self) -> list[str]:
        """Those that a cut through the dim does not divide evenly."""
        return self.axes if self.tail else self.axes[1:]


@dataclass(frozen=True, slots=True)
class Test:
    """Holds if the argument equals `value`, or if `negated` differs from it."""

    argument: str
    value: bool | int | str | None
    negated: bool = False
    where: Where = field(default=(0, 0), compare=False)

    def __str__(self) -> str:
        value = self.value
        quote = "'" if '"' in str(value) else '"' * isinstance(value, str)
        comparison = " is None" if value is None else f" == {quote}{value}{quote}"
        return "not " * self.negated + self.argument + comparison * (value is not True)

    def holds(self, arguments: Mapping[str, Any]) -> bool:
        given = arguments[self.argument]
        return (given is None if self.value is None else bool(given == self.value)) != self.negated


@dataclass(frozen=True, slots=True)
class Conditional:
    test: Test
    then: "Pattern"
    otherwise: "Pattern"

    def __str__(self) -> str:
        then = map(_enclosed, self.then.items)
        return " ".join([*then, "if", str(self.test), "else", str(self.otherwise)])


#: A string is ELLIPSIS or ABSENT.
Item = Size | Conditional | str
Decided = tuple[Size | str, ...]


def _enclosed(item: Item) -> str:
    return f"({item})" if isinstance(item, Conditional) else str(item)


@dataclass(frozen=True, slots=True)
class Pattern:
    """The dims of one tensor."""

    items: tuple[Item, ...]
    where: Where = field(default=(0, 0), compare=False)

    def __str__(self) -> str:
        return " ".join(map(_enclosed if len(self.items) > 1 else str, self.items)) or "()"

    @property
    def dims(self) -> tuple[tuple[str, ...], ...]:
        """The axes in each dim, for a pattern with no branch."""
        return tuple(tuple(i.axes) if isinstance(i, Size) else (str(i),) for i in self.items)

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for dim in self.dims for axis in dim)

    @property
    def tail(self) -> str:
        last = self.items[-1] if self.items else None
        return last.tail if isinstance(last, Size) else ""

    def walk(self) -> Iterator[Item]:
        for item in self.items:
            yield item
            if isinstance(item, Conditional):
                yield from (*item.then.walk(), *item.otherwise.walk())

    def decided(self, arguments: Mapping[str, Any]) -> Decided:
        """Its items, once the arguments have chosen each branch."""
        found: list[Size | str] = []
        for item in self.items:
            if isinstance(item, Conditional):
                taken = item.then if item.test.holds(arguments) else item.otherwise
                found += taken.decided(arguments)
            else:
                found.append(item)
        return tuple(found)

    def testing(self, names: Mapping[str, str]) -> "Pattern":
        """The same, with new names for the arguments that it tests."""

        def renamed(item: Conditional) -> Conditional:
            test = replace(item.test, argument=names[item.test.argument])
            return Conditional(test, item.then.testing(names), item.otherwise.testing(names))

        return Pattern(tuple(renamed(i) if isinstance(i, Conditional) else i for i in self.items))


@dataclass(frozen=True, slots=True)
class Axes:
    inputs: tuple[Pattern, ...]
    outputs: tuple[Pattern, ...]

    @property
    def patterns(self) -> tuple[Pattern, ...]:
        return (*self.inputs, *self.outputs)

    def __str__(self) -> str:
        return " -> ".join(", ".join(map(str, side)) for side in (self.inputs, self.outputs))


def axis_names(patterns: Iterable[Pattern]) -> list[str]:
    """In the order in which they occur. `...` counts as one."""
    items = (item for pattern in patterns for item in pattern.walk())
    names = (
        item.names if isinstance(item, Size) else [ELLIPSIS] * (item == ELLIPSIS) for item in items
    )
    return list(dict.fromkeys(name for each in names for name in each))
