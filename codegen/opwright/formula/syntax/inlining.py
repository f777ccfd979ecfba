"""Puts another formula of the library in the place of its call."""

from collections.abc import Mapping
from dataclasses import dataclass

from opwright.diagnostics import MistakeError, Span
from opwright.formula.dtypes import DTYPES
from opwright.formula.expr import (
    FALSE,
    TRUE,
    Expr,
    Kind,
    call,
    cast,
    constant,
    index,
    matches,
    postorder,
    present,
    size,
)
from opwright.formula.syntax.forms import FixedSizes, NeedsAxesError
from opwright.formula.syntax.scope import Callee, Scope

_MOST_NODES = 20_000
_CONVERTED_BY = {Kind.BOOL: "bool", Kind.FLOATING: "float"}


@dataclass(frozen=True, slots=True)
class OwnString:
    """A `str` attribute of the caller."""

    name: str


#: What a call passes for one argument.
Passed = Expr | str | OwnString | None


class Inliner:
    """`passed` has the arguments that the call gives, each with its position in the spec."""

    def __init__(
        self,
        name: str,
        callee: Callee,
        caller: Scope,
        passed: Mapping[str, tuple[Passed, Span]],
        span: Span,
    ) -> None:
        self._name = name
        self._scope = callee.scope
        self._caller = caller
        self._passed = passed
        self._span = span
        self._values = {each: self._argument(each) for each in callee.scope.arguments}
        self._tensors = {
            each: value
            for each, value in self._values.items()
            if isinstance(value, Expr) and each not in callee.scope.attributes
        }
        self._formula = callee.formula_for(self._tensors)

    def _mistake(self, message: str, hint: str, argument: str = "") -> MistakeError:
        span = self._passed[argument][1] if argument in self._passed else self._span
        return MistakeError("formula-call", message, span, hint)

    def _argument(self, name: str) -> Passed:
        scope, leaf = self._scope, self._scope.arguments[name]
        if name not in self._passed:
            if (default := scope.defaults.get(name)) is not None:
                return default if isinstance(default, str) else constant(default)
            if name in scope.optional or not (leaf or name in scope.strings):
                return None
            hint = f"it takes ({', '.join(scope.arguments)})"
            raise self._mistake(f"`{self._name}` needs `{name}`", hint)
        value = self._passed[name][0]
        if value is None and name in scope.optional:
            return None
        if name in scope.strings:
            fits, wanted = isinstance(value, str | OwnString), "a string"
        elif name in scope.attributes:
            fits, wanted = isinstance(value, Expr) and value.uniform, "a number"
        else:
            fits, wanted = isinstance(value, Expr), "a tensor"
        if not fits:
            message = f"`{self._name}` takes {wanted} for `{name}`"
            raise self._mistake(message, f"it takes ({', '.join(scope.arguments)})", name)
        return value

    def _fix_sizes(self, used: set[str], fixed: FixedSizes) -> None:
        """An axis is the caller's, so an attribute that gives its size must agree with that."""
        formula, frame = self._formula, self._caller.frame
        for axis in sorted(used - set(self._caller.axes)):
            message = f"`{self._name}` works along the axis `{axis}`, which this op lacks"
            hint = f"name `{axis}` in this op's `infer_meta.axes`"
            raise (MistakeError if frame else NeedsAxesError)(
                "formula-axes", message, self._span, hint
            )
        for axis, count in formula.sizes.items():
            if axis in self._caller.axes:
                fixed.fix(axis, count, self._span, is_stacked=axis in formula.counts)
        for axis in sorted(set(self._scope.axes) & set(self._caller.axes)):
            value = self._values.get(axis)
            if self._scope.attributes.get(axis) != Kind.INTEGER or not isinstance(value, Expr):
                continue
            is_own = value is size(axis) or (value.op == "attribute" and value.name == axis)
            if value.op == "constant" and type(value.value) is int:
                if axis not in self._passed and self._caller.attributes.get(axis) == Kind.INTEGER:
                    message = f"both this op and the default of `{self._name}` give `{axis}` a size"
                    raise self._mistake(message, f"pass `{axis}={axis}`, or a number")
                fixed.fix(axis, value.value, self._span, is_stacked=False)
            elif not is_own:
                message = (
                    f"`{axis}` is the size of an axis, which `{self._name}` shares with this op"
                )
                raise self._mistake(message, f"pass a number, or this op's own `{axis}`", axis)
            self._values[axis] = size(axis)

    def _leaf(self, node: Expr) -> Expr:
        value = self._values.get(node.name)
        if node.op == "matches":
            if isinstance(value, OwnString):
                return matches(value.name, node.text)
            return constant(value == node.text)
        if node.op == "present":
            is_leaf = isinstance(value, Expr) and value.op in ("tensor", "attribute")
            if (is_leaf or isinstance(value, OwnString)) and isinstance(value, Expr | OwnString):
                return present(value.name) if value.name in self._caller.optional else TRUE
            return FALSE if value is None else TRUE
        if node.op not in ("tensor", "attribute"):
            return node
        if not isinstance(value, Expr):
            return constant(0)
        kind = self._scope.attributes.get(node.name)
        return call(_CONVERTED_BY[kind], value) if kind in _CONVERTED_BY else value

    def _cast_like(self, value: Expr, argument: str) -> Expr:
        """A value that was computed on the way has the kernel's dtype, as it would in torch."""
        model = self._values[argument]
        if isinstance(model, Expr) and model.op in ("tensor", "cast"):
            return cast(value, dtype=model.text, like=model.name)
        return cast(value)

    def _stored(self, value: Expr, output: str) -> Expr:
        """`value` with the axes and the dtype of that output."""
        if not (frame := self._scope.frame):
            return value
        given = frozenset[str]().union(*(each.axes for each in self._tensors.values()))
        for axis in sorted(given.intersection(frame.outputs[output]) - value.axes):
            value = call("where", call("greater_equal", index(axis), constant(0)), value, value)
        words = frame.dtypes.get(output, ())
        return cast(value, dtype=words[0]) if words and words[0] in DTYPES else value

    def results(self, fixed: FixedSizes) -> list[Expr]:
        nodes = postorder(self._formula.outputs)
        if len(nodes) > _MOST_NODES:
            message, hint = f"`{self._name}` is too large to inline", "split the formula"
            raise MistakeError("limit", message, self._span, hint)
        used = {axis for node in nodes if node.op != "tensor" for axis in node.over}
        self._fix_sizes(used | {node.name for node in nodes if node.op == "size"}, fixed)
        new: dict[Expr, Expr] = {}
        for node in nodes:
            args = [new[arg] for arg in node.args]
            if node.op == "stack" and any(node.over[0] in arg.axes for arg in args):
                message = f"`{self._name}` stacks along `{node.over[0]}`, which an argument has"
                raise self._mistake(message, "rename one of the two axes")
            if node.op == "cast" and node.name:
                new[node] = self._cast_like(args[0], node.name)
            else:
                new[node] = node.with_args(args) if args else self._leaf(node)
        pairs = zip(self._formula.outputs, self._scope.outputs, strict=True)
        return [self._stored(new[value], output) for value, output in pairs]
