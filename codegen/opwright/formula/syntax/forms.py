"""Parses the calls that name axes or dtypes."""

import ast
from collections.abc import Callable

from opwright.axes.model import ELLIPSIS
from opwright.diagnostics import MistakeError, Span, suggest
from opwright.formula.dtypes import DTYPES, GROUPS
from opwright.formula.expr import Expr, along, cast, index, size, unstacked
from opwright.formula.syntax.hints import ADD_AXES, ALONG_SEVERAL, NAME_THE_FACTOR, Hints, operands
from opwright.formula.syntax.scope import Scope
from opwright.formula.syntax.snippet import Node, Snippet

_PRIMITIVES = {"max": "amax", "min": "amin"}


class NeedsAxesError(MistakeError):
    """An elementwise formula has used a form that names an axis."""


class FixedSizes:
    """The sizes that a formula gives to axes."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.counts: dict[str, int] = {}

    def fix(self, axis: str, count: int, span: Span, *, is_stacked: bool) -> None:
        if self.sizes.setdefault(axis, count) != count:
            message = f"this gives `{axis}` the size {count}, but it has {self.sizes[axis]} already"
            raise MistakeError("formula-axes", message, span, "use another axis, or as many values")
        if is_stacked:
            self.counts[axis] = count


class Forms:
    """`value` parses an argument."""

    def __init__(
        self, snippet: Snippet, scope: Scope, fixed: FixedSizes, value: Callable[[ast.expr], Expr]
    ) -> None:
        self._snippet = snippet
        self._scope = scope
        self._fixed = fixed
        self._value = value

    def _misuse(self, name: str, message: str, node: Node, call: ast.Call) -> MistakeError:
        given = operands(call)
        if name == "take":
            del given[1:2]  # an index, not a dim
        hint = Hints(self._snippet, self._scope).form(name, given)
        return self._snippet.mistake("formula-syntax", message, node, hint)

    def _axis(self, node: ast.expr, name: str, call: ast.Call) -> str:
        if isinstance(node, ast.Constant) and node.value is Ellipsis:
            axis = ELLIPSIS
        elif isinstance(node, ast.Name):
            axis = self._snippet.name(node)
        elif isinstance(node, ast.Constant) and str(node.value) in self._scope.axes:
            raise self._snippet.mistake(
                "formula-axes", "this axis has no name", node, NAME_THE_FACTOR
            )
        else:
            raise self._misuse(name, "an axis goes by its name", node, call)
        if not self._scope.frame:
            span = self._snippet.span(node)
            raise NeedsAxesError("formula-axes", "this op has no named axes", span, ADD_AXES)
        if axis not in self._scope.axes:
            is_unnamed = name.endswith("stack") and any(map(str.isdigit, self._scope.axes))
            hint = NAME_THE_FACTOR if is_unnamed else suggest(axis, self._scope.axes)
            raise self._snippet.mistake("formula-axes", f"`{axis}` is not an axis", node, hint)
        return axis

    def _over(self, name: str, call: ast.Call, count: int | None) -> dict[str, ast.expr]:
        """Return the axes after `over=`. `count` is that of the other arguments, if it is fixed."""
        for each in call.keywords:
            if each.arg != "over":
                raise self._misuse(name, f"`{name}` has no `{each.arg or '**'}`", each, call)
        if count is not None and len(call.args) > count:
            raise self._misuse(name, "an axis stands after `over=`", call.args[count], call)
        if not call.keywords or len(call.args) < (count or 1):
            wanted = "more arguments" if call.keywords else "`over=`"
            raise self._misuse(name, f"`{name}` needs {wanted}", call, call)
        given = call.keywords[0].value
        nodes = given.elts if isinstance(given, ast.Tuple | ast.List) else [given]
        axes = {self._axis(each, name, call): each for each in nodes}
        takes_several = name in ALONG_SEVERAL
        if len(axes) != len(nodes) or not axes or (len(axes) > 1 and not takes_several):
            wanted = "different axes" if takes_several else "one axis"
            raise self._misuse(name, f"`{name}` takes {wanted}", given, call)
        return axes

    def _operand(self, call: ast.Call, axes: dict[str, ast.expr]) -> Expr:
        value = self._value(call.args[0])
        for axis, node in axes.items():
            if axis not in value.axes:
                has = ", ".join(each for each in self._scope.axes if each in value.axes)
                hint = f"it has the axes: {has}" if has else "it has no axis"
                message = f"this value does not have the axis `{axis}`"
                raise self._snippet.mistake("formula-axes", message, node, hint)
        return value

    def _count(self, axis: str, node: ast.expr, count: int) -> None:
        if axis == ELLIPSIS:
            message, hint = "`...` has no fixed size", "name a factor of a dim, as in `half*d`"
            raise self._snippet.mistake("formula-axes", message, node, hint)
        self._fixed.fix(axis, count, self._snippet.span(node), is_stacked=True)

    def unstack(self, call: ast.Call, count: int) -> list[Expr]:
        value = self._operand(call, axes := self._over("unstack", call, 1))
        ((axis, node),) = axes.items()
        self._count(axis, node, count)
        return [unstacked(value, axis, position) for position in range(count)]

    def _stack(self, call: ast.Call) -> Expr:
        ((axis, node),) = self._over("stack", call, None).items()
        if isinstance(call.args[0], ast.List | ast.Tuple):
            raise self._misuse("stack", "`stack` takes its values one by one", call.args[0], call)
        values = list(map(self._value, call.args))
        for value, given in zip(values, call.args, strict=True):
            if axis in value.axes:
                message, hint = f"this has the axis `{axis}` already", "stack along another axis"
                raise self._snippet.mistake("formula-axes", message, given, hint)
        self._count(axis, node, len(values))
        return along("stack", *values, over=[axis])

    def _cast(self, call: ast.Call) -> Expr:
        if len(call.args) != 2 or call.keywords:
            raise self._misuse("cast", "`cast` takes a value and a dtype", call, call)
        value, word = self._value(call.args[0]), ""
        match node := call.args[1]:
            case ast.Attribute(value=ast.Name() as owner, attr="dtype"):
                leaf = self._scope.arguments.get(name := self._snippet.name(owner))
                if leaf and leaf.op == "tensor":
                    return cast(value, like=name)
                hint = "`.dtype` is that of a tensor argument"
                raise self._snippet.mistake("formula-type", f"`{name}` has no dtype", owner, hint)
            case ast.Name(id=word) | ast.Attribute(value=ast.Name(id="torch"), attr=word):
                pass
        names = GROUPS.get(word, (word,))
        if len(names) > 1 or names[0] not in DTYPES:
            nearest = suggest(word, DTYPES, "or write `x.dtype`")
            raise self._snippet.mistake("unknown-dtype", "this is not a dtype", node, nearest)
        return cast(value, dtype=names[0])

    def call(self, name: str, call: ast.Call) -> Expr:
        if name == "cast":
            return self._cast(call)
        if name == "stack":
            return self._stack(call)
        if name == "unstack":
            raise self._misuse(name, "`unstack` gives several values", call, call)
        if name in ("index", "size"):
            if len(call.args) != 1 or call.keywords:
                raise self._misuse(name, f"`{name}` takes one axis", call, call)
            return (index if name == "index" else size)(self._axis(call.args[0], name, call))
        axes = self._over(name, call, 2 if name == "take" else 1)
        values = [self._operand(call, axes), *map(self._value, call.args[1:])]
        if name == "take" and values[1].op == "negative" and values[1].args[0].op == "constant":
            hint = f"to count from the end, write `size({next(iter(axes))}) - 1`"
            raise self._snippet.mistake(
                "formula-axes", "an index cannot be negative", call.args[1], hint
            )
        return along(_PRIMITIVES.get(name, name), *values, over=axes)
