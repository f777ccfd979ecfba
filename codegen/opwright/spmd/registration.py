"""The lines of a generated package's `_spmd.py`. As in its table, a field is never removed."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, get_args

from opwright.axes.binding import BoundAxes
from opwright.axes.syntax import parse_axes
from opwright.spmd.builtins import RULES
from opwright.spmd.elementwise import pointwise
from opwright.spmd.from_axes import axes_rule, described
from opwright.spmd.gradients import Takes, gradient_rule
from opwright.spmd.rule import Rule, Shard
from opwright.spmd.specs import TensorSpec


@dataclass(frozen=True, slots=True)
class Elementwise:
    """A formula. Positions count its tensors."""

    outputs: int = 1
    linear: tuple[tuple[int, ...], ...] = ()
    unread: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Named:
    #: A built-in, or `module:function`.
    rule: str


@dataclass(frozen=True, slots=True)
class FromAxes:
    axes: str
    #: The spec's names for the arguments.
    arguments: tuple[str, ...]
    sum_over: tuple[str, ...] = ()
    replicate: tuple[str, ...] = ()
    addends: tuple[str, ...] = ()
    #: The sizes that a formula gives to axes.
    sizes: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, slots=True)
class GradientOf:
    """Derived from the rule of `op`."""

    op: str
    #: For each argument of `op`, its position among this op's, or None if this op lacks it.
    passed: tuple[int | None, ...]
    #: The positions of the tensors among the arguments of `op`.
    tensors: tuple[int, ...]
    #: As `gradient_rule` has them.
    takes: Takes
    gives: tuple[int, ...]

    def __post_init__(self) -> None:
        stored: object = self.takes
        if isinstance(stored, str):  # format 1 has words such as "x0 y0 g0"
            kinds = {"x": "input", "y": "output", "g": "output_grad"}
            takes = tuple((kinds[word[0]], int(word[1:])) for word in stored.split())
            object.__setattr__(self, "takes", takes)


@dataclass(frozen=True, slots=True)
class InPlaceOf:
    op: str


@dataclass(frozen=True, slots=True)
class Invoked:
    """What it invokes gets the DTensors."""


@dataclass(frozen=True, slots=True)
class Replicated:
    """It runs whole on every rank. Unless the spec asks for that, it has no rule, and warns."""

    asked: bool = False


@dataclass(frozen=True, slots=True)
class LocalOnly:
    """A collective. It takes each rank's own tensor, and refuses DTensors."""


Sharding = (
    Elementwise | Named | FromAxes | GradientOf | InPlaceOf | Invoked | Replicated | LocalOnly
)


@cache
def parameters_of(rule: str) -> tuple[list[inspect.Parameter], list[inspect.Parameter]]:
    """The tensors and the attributes of a built-in."""
    every = inspect.signature(RULES[rule]).parameters.values()
    tensors = [p for p in every if TensorSpec in (p.annotation, *get_args(p.annotation))]
    return tensors, [p for p in every if p not in tensors and p.kind != p.VAR_KEYWORD]


@dataclass(frozen=True, slots=True)
class RuleBook:
    """The rules of one package."""

    lines: Mapping[str, Sharding]
    #: Gives the function that `module:function` names.
    find: Callable[[str], Callable[..., Any]]

    def _built_in(self, name: str, arguments: Mapping[str, Any], tensors: Sequence[str]) -> Rule:
        """As in Paddle, attributes match by position."""
        own = [each for each in arguments if each not in tensors]
        names = dict(zip((each.name for each in parameters_of(name)[1]), own, strict=False))
        rule = RULES[name](
            *(arguments[t] for t in tensors), **{k: arguments[v] for k, v in names.items()}
        )
        if (local_attrs := rule.local_attrs) is None:
            return rule

        def renamed(shard: Shard) -> dict[str, Any]:
            return {names.get(key, key): value for key, value in local_attrs(shard).items()}

        return replace(rule, local_attrs=renamed)

    def _gradient(self, line: GradientOf, arguments: Mapping[str, Any]) -> Rule | None:
        values = list(arguments.values())
        given = {str(i): None if at is None else values[at] for i, at in enumerate(line.passed)}
        tensors = list(map(str, line.tensors))
        forward = self.rule(line.op, given, tensors)
        if forward is None or forward.local_attrs:
            return None
        return gradient_rule(forward, [given[name] for name in tensors], line.takes, line.gives)

    def rule(self, op: str, arguments: Mapping[str, Any], tensors: Sequence[str]) -> Rule | None:
        """None if the op runs replicated. `arguments` has a TensorSpec for each of `tensors`."""
        match self.lines[op]:
            case InPlaceOf(op=functional):
                return self.rule(functional, arguments, tensors)
            case Elementwise(outputs=outputs, linear=linear, unread=unread):
                return pointwise([arguments[name] for name in tensors], outputs, linear, unread)
            case Named(rule=name) if name in RULES:
                return self._built_in(name, arguments, tensors)
            case Named(rule=name):
                found = self.find(name)(*arguments.values())
                if not isinstance(found, Rule):
                    raise TypeError(f"`{name}` must return an opwright.spmd.Rule, not {found!r}")
                return found
            case FromAxes() as line:
                names = dict(zip(arguments, line.arguments, strict=False))
                named = {name: described(name, arguments[key]) for key, name in names.items()}
                own = [names[each] for each in tensors]
                bound = BoundAxes(parse_axes(line.axes), own, named, dict(line.sizes))
                return axes_rule(bound, line.sum_over, line.replicate, line.addends)
            case GradientOf() as line:
                return self._gradient(line, arguments)
        return None
