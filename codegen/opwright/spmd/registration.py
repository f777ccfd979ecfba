"""The lines of a generated package's `_spmd.py`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from opwright.spmd.builtins import RULES
from opwright.spmd.elementwise import pointwise
from opwright.spmd.from_axes import FromAxes, axes_rule
from opwright.spmd.from_formula import FromFormula
from opwright.spmd.gradients import Takes, gradient_rule
from opwright.spmd.rule import Rule, Shard
from opwright.spmd.specs import is_tensor
from opwright.spmd.stages import IndexCheck, Result, RowValue, Stage, Staging

__all__ = [
    "Elementwise", "FromAxes", "FromFormula", "GradientOf", "IndexCheck", "Invoked", "LocalOnly",
    "Named", "OverLists", "Replicated", "Result", "RowValue", "Sharding", "Stage", "Staging",
]  # fmt: skip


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

    def forward_arguments(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Return the arguments of `op` by position, and which of them are tensors."""
        values = list(arguments.values())
        given = {str(i): None if at is None else values[at] for i, at in enumerate(self.passed)}
        return given, list(map(str, self.tensors))


@dataclass(frozen=True, slots=True)
class OverLists:
    """The rule of `op` holds for each position of the lists."""

    op: str


@dataclass(frozen=True, slots=True)
class Invoked:
    """The op passes its DTensors on to what it invokes."""


@dataclass(frozen=True, slots=True)
class Replicated:
    """The op runs whole on every rank. It warns, unless its spec has `asked` for that."""

    asked: bool = False


@dataclass(frozen=True, slots=True)
class LocalOnly:
    """A collective. It takes each rank's own tensor, and refuses DTensors."""


Sharding = (
    Elementwise
    | Named
    | FromAxes
    | FromFormula
    | GradientOf
    | OverLists
    | Invoked
    | Replicated
    | LocalOnly
)


@cache
def parameters_of(rule: str) -> tuple[list[inspect.Parameter], list[inspect.Parameter]]:
    """The tensors and the attributes of a built-in."""
    every = inspect.signature(RULES[rule]).parameters.values()
    tensors = list(filter(is_tensor, every))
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

    def rule(
        self,
        op: str,
        arguments: Mapping[str, Any],
        tensors: Sequence[str],
        *,
        trusting: bool = False,
    ) -> Rule | None:
        """Return the rule for one call, or None if the op runs replicated.

        `arguments` has a TensorSpec for each of `tensors`. `axes_rule` says what `trusting` means.
        """
        match self.lines[op]:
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
                bound = line.bind(arguments, tensors)
                return axes_rule(line, bound, trusting=trusting)
            case FromFormula() as line:
                return line.rule(line.bind(arguments, tensors))
            case GradientOf() as line:
                given, names = line.forward_arguments(arguments)
                forward = self.rule(line.op, given, names, trusting=trusting)
                if forward and not forward.local_attrs:
                    inputs = [given[name] for name in names]
                    rule = gradient_rule(forward, inputs, line.takes, line.gives)
                    is_doubted = self.is_formula(line.op) and not trusting
                    return replace(rule, offers=(), linear=()) if is_doubted else rule
        return None

    def is_formula(self, op: str) -> bool:
        """A formula's rule comes from its text, which says nothing of a hand-written backward."""
        return isinstance(self.lines[op], Elementwise | FromFormula)
