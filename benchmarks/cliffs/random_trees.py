"""Draws a random formula, and writes it both in our language and as a user of torch would."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

#: Each is a function in a formula, and the same in torch.
_SMOOTH = (
    ("sigmoid({0})", "torch.sigmoid({0})"),
    ("tanh({0})", "torch.tanh({0})"),
    ("silu({0})", "F.silu({0})"),
    ("gelu({0})", "F.gelu({0})"),
    ("softplus({0})", "F.softplus({0})"),
    ("sin({0})", "torch.sin({0})"),
    ("erf({0})", "torch.erf({0})"),
    ("square({0})", "torch.square({0})"),
    ("exp(-square({0}))", "torch.exp(-torch.square({0}))"),
    ("log1p(square({0}))", "torch.log1p(torch.square({0}))"),
    ("sqrt(1 + square({0}))", "torch.sqrt(1 + torch.square({0}))"),
    ("(0.5 * {0} + 1)", "(0.5 * {0} + 1)"),
)
#: These get only inputs. A computed value could round to the other side of the kink.
_KINKED = (
    ("relu({0})", "torch.relu({0})"),
    ("abs({0})", "torch.abs({0})"),
    ("clamp({0}, -1.1, 1.1)", "torch.clamp({0}, -1.1, 1.1)"),
    ("where({0} > 0, {0}, 0.1 * {0})", "F.leaky_relu({0}, 0.1)"),
    ("where({0} > 0, {0}, expm1({0}))", "F.elu({0})"),
)
_BINARY = (
    *(("({0} + {1})",) * 2, ("({0} - {1})",) * 2, ("({0} * {1})",) * 2, ("({0} * {1})",) * 2),
    ("({0} / (1 + square({1})))", "({0} / (1 + torch.square({1})))"),
)
_TORCH_REDUCTIONS = {"max": "amax", "min": "amin"}

FAMILIES = ("map", "reduce", "reduce", "normalise", "normalise", "pool", "mask", "gather")


@dataclass(frozen=True)
class Value:
    formula: str
    #: It has a dim for each axis of the tree, of size 1 for the axes that the value lacks.
    torch: str
    axes: frozenset[str]


@dataclass(frozen=True)
class Input:
    name: str
    axes: tuple[str, ...]
    #: For a tensor of positions, the axis that they lie along.
    positions_along: str = ""


def _applied(spellings: Sequence[str], *args: Value) -> Value:
    return Value(
        spellings[0].format(*(each.formula for each in args)),
        spellings[1].format(*(each.torch for each in args)),
        frozenset().union(*(each.axes for each in args)),
    )


class Tree:
    """A formula of one family, whose first input has all of `axes`."""

    def __init__(self, draw: random.Random, family: str, axes: Sequence[str], sums: bool) -> None:
        """Without `sums`, it takes means, which cannot overflow a float16."""
        self._draw, self._axes = draw, tuple(axes)
        self._sum = "sum" if sums else "mean"
        self.inputs: list[Input] = []
        self._lines: list[tuple[str, Value]] = []
        self._result: Value = getattr(self, f"_{family}")()

    @property
    def result_axes(self) -> list[str]:
        return [axis for axis in self._axes if axis in self._result.axes]

    def formula(self) -> str:
        lines = [*self._lines, ("out", self._result)]
        return "\n".join(f"{name} = {value.formula}" for name, value in lines)

    def torch_source(self) -> str:
        """Return the text of a function `plain`, which needs the names `torch` and `F`."""
        dropped = self._dims(set(self._axes) - self._result.axes)
        lines = [
            f"def plain({', '.join(each.name for each in self.inputs)}):",
            *(f"{name} = {value.torch}" for name, value in self._lines),
            f"return {self._result.torch}{f'.squeeze({dropped})' if dropped else ''}",
        ]
        return "\n    ".join(lines)

    def _dims(self, axes: Sequence[str] | set[str]) -> tuple[int, ...]:
        return tuple(sorted(map(self._axes.index, axes)))

    def _aligned(self, text: str, axes: Sequence[str]) -> str:
        if tuple(axes) == self._axes:
            return text
        return f"{text}[{', '.join(':' if axis in axes else 'None' for axis in self._axes)}]"

    def _some_axes(self, most: int) -> list[str]:
        chosen = self._draw.sample(self._axes, self._draw.randint(1, most))
        return [axis for axis in self._axes if axis in chosen]

    def _input(self, axes: Sequence[str], positions_along: str = "") -> Value:
        self.inputs.append(Input(name := f"x{len(self.inputs)}", tuple(axes), positions_along))
        return Value(name, self._aligned(name, axes), frozenset(axes))

    def _named(self, value: Value) -> Value:
        self._lines.append((name := f"v{len(self._lines)}", value))
        return Value(name, name, value.axes)

    def _leaf(self, axes: Sequence[str]) -> Value:
        leaf = self._input(axes)
        return _applied(self._draw.choice(_KINKED), leaf) if self._draw.random() < 0.25 else leaf

    def _term(self, steps: int, start: Value | None = None) -> Value:
        """Apply functions to a value with every axis, and combine it with further inputs."""
        value = start or self._leaf(self._axes)
        for _ in range(steps):
            if self._draw.random() < 0.45 or len(self.inputs) > 3:
                value = _applied(self._draw.choice(_SMOOTH), value)
            else:
                is_whole = self._draw.random() < 0.4
                other = self._leaf(self._axes if is_whole else self._some_axes(len(self._axes) - 1))
                value = _applied(self._draw.choice(_BINARY), value, other)
        return value

    def _reduced(self, name: str, value: Value, over: Sequence[str]) -> Value:
        axes = over[0] if len(over) == 1 else f"({', '.join(over)})"
        method = _TORCH_REDUCTIONS.get(name, name)
        return Value(
            f"{name}({value.formula}, over={axes})",
            f"torch.{method}({value.torch}, {self._dims(over)}, keepdim=True)",
            value.axes.difference(over),
        )

    def _softmax(self, value: Value, axis: str) -> Value:
        dim = self._axes.index(axis)
        spellings = f"exp({{0}} - logsumexp({{0}}, over={axis}))", f"torch.softmax({{0}}, {dim})"
        return _applied(spellings, self._named(value))

    def _map(self) -> Value:
        return self._term(self._draw.randint(2, 5))

    def _reduce(self) -> Value:
        name = self._draw.choice([self._sum, self._sum, "mean", "logsumexp", "max", "min"])
        over = self._some_axes(len(self._axes) - 1)
        if name in _TORCH_REDUCTIONS:  # of an input, so that no rounding decides a tie
            extreme = self._reduced(name, self._input(self._axes), over)
            return _applied(self._draw.choice(_SMOOTH), extreme)
        return self._reduced(name, self._term(self._draw.randint(1, 3)), over)

    def _normalise(self) -> Value:
        value, over = self._term(self._draw.randint(0, 2)), self._some_axes(len(self._axes) - 1)
        kind = self._draw.choice(["softmax", "scale", "standardise"])
        if kind == "softmax":
            return self._term(self._draw.randint(0, 1), self._softmax(value, over[0]))
        value = self._named(value)
        if kind == "standardise":
            mean = self._reduced("mean", value, over)
            value = self._named(_applied(["({0} - {1})"] * 2, value, mean))
        power = self._reduced("mean", _applied(["{0} * {0}"] * 2, value), over)
        spellings = "({0} * rsqrt({1} + 0.01))", "({0} * torch.rsqrt({1} + 0.01))"
        return self._term(self._draw.randint(0, 2), _applied(spellings, value, power))

    def _pool(self) -> Value:
        """Average an input, with a softmax for the weights."""
        values, axis = self._leaf(self._axes), self._draw.choice(self._axes)
        lacking = self._draw.choice([each for each in self._axes if each != axis])
        weights = self._softmax(self._leaf([each for each in self._axes if each != lacking]), axis)
        return self._reduced("sum", _applied(["{0} * {1}"] * 2, values, weights), [axis])

    def _mask(self) -> Value:
        """Reduce each row up to a length of its own."""
        value = self._term(self._draw.randint(0, 2))
        rows, axis = self._draw.sample(self._axes, 2)
        positions = f"torch.arange(x0.shape[{self._axes.index(axis)}], device=x0.device)"
        index = Value(f"index({axis})", self._aligned(positions, [axis]), frozenset([axis]))
        spellings = "where({0} <= {1}, {2}, 0)", "torch.where({0} <= {1}, {2}, 0)"
        masked = _applied(spellings, index, self._input([rows], axis), value)
        return self._reduced(self._sum, masked, [axis])

    def _gather(self) -> Value:
        """Take an input at random positions along one axis."""
        table, axis = self._input(self._axes), self._draw.choice(self._axes)
        name = self._input([axis], axis).formula
        spellings = (
            f"take({{0}}, {name}, over={axis})",
            f"{{0}}.index_select({self._axes.index(axis)}, {name})",
        )
        value = self._term(self._draw.randint(1, 2), _applied(spellings, table))
        if self._draw.random() < 0.5:
            return value
        return self._reduced(self._sum, value, self._some_axes(1))
