"""Checks a call against the op's `choices` and its lines of `require`."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opwright.base.op_table import Requirement
from opwright.base.operators import OPERATORS
from opwright.runtime.adapters import torch_internals
from opwright.shapes.plan import ArgumentError, Input, Shape, broadcast, same_shape
from opwright.shapes.symbolic import depends_on_data, either, expect, known

# torch computes the other functions, under the same names.
_OPERATORS = OPERATORS | {"bitwise_not": operator.invert, "not": torch.sym_not}
_LARGEST_EXACT_EXPONENT = 127


def _applied(function: str, numbers: Sequence[Any]) -> Any:
    are_integers = all(isinstance(each, int | torch.SymInt) for each in numbers)
    if function == "pow" and are_integers and 0 <= numbers[1] <= _LARGEST_EXACT_EXPONENT:
        return numbers[0] ** int(numbers[1])
    divides = function in ("divide", "floor_divide", "remainder")
    if function in _OPERATORS and not (divides and known(numbers[1] == 0)):
        return _OPERATORS[function](*numbers)
    with torch_internals.outside_tracing():
        tensors = (torch.tensor(float(n), dtype=torch.float64, device="cpu") for n in numbers)
        return getattr(torch, function)(*tensors).item()


@dataclass(frozen=True, slots=True)
class Facts:
    """What is known of one call."""

    #: By their names in the schema, with an Input for each tensor.
    arguments: Mapping[str, Any]
    sizes: Mapping[str, int] = field(default_factory=dict)
    #: For a tensor formula, the dims that `...` stands for in each tensor.
    leading: Mapping[str, Shape] | None = None

    def _broadcast(self, names: Sequence[str]) -> Shape | None:
        given = {name: x for name in names if isinstance(x := self.arguments[name], Input)}
        dims = self.leading or {name: each.shape for name, each in given.items()}
        return broadcast([(dims[name], each) for name, each in given.items()]) if given else None

    def _covers(self, tensors: Sequence[str], others: Sequence[str]) -> bool:
        own = self._broadcast(tensors)
        return own is None or same_shape(own, self._broadcast([*tensors, *others]) or ())

    def _chosen(self, test: Any, taken: Any, other: Any) -> Any:
        test = test != 0 if isinstance(test, torch.SymInt | torch.SymFloat) else test
        if not depends_on_data(test):
            return self.value(taken if test else other)
        branches = self.value(taken), self.value(other)
        if all(isinstance(each, bool | torch.SymBool) for each in branches):
            return (test & branches[0]) | (torch.sym_not(test) & branches[1])
        return either(test, *branches)

    def value(self, term: Any) -> Any:
        match term:
            case "attribute", name:
                return 0 if self.arguments[name] is None else self.arguments[name]
            case "present", name:
                return self.arguments[name] is not None
            case "matches", name, text:
                return self.arguments[name] == text
            case "among", name, texts:
                given = self.arguments[name]
                items = given if isinstance(given, list) else [given]
                return given is None or all(each in texts for each in items)
            case "size", axis:
                return self.sizes[axis]
            case "covers", tensors, others:
                return self._covers(tensors, others)
            case "where", test, taken, other:
                return self._chosen(self.value(test), taken, other)
            case function, *args:
                return _applied(function, list(map(self.value, args)))
        return term

    def _shown(self, requirement: Requirement) -> Iterator[str]:
        for name in requirement.arguments:
            given = self.arguments[name]
            said = f"has shape {list(given.shape)}" if isinstance(given, Input) else f"is {given!r}"
            yield f"`{name}` {said}"
        yield from (f"`{axis}` has size {self.sizes[axis]}" for axis in requirement.axes)

    def check(self, requirement: Requirement) -> None:
        if not expect(self.value(requirement.condition)):
            found = ", and ".join(self._shown(requirement))
            raise ArgumentError(requirement.message + (f" ({found})" if found else ""))


def at_each_position(arguments: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield the arguments of each position of a formula over lists. An empty list is absent."""
    lists = {name: each for name, each in arguments.items() if isinstance(each, list)}
    for at in range(min(filter(None, map(len, lists.values())), default=1)):
        yield {**arguments, **{name: each[at] if each else None for name, each in lists.items()}}
