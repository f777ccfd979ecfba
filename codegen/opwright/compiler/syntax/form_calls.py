"""Reads the arguments of a call of a built-in: values, axes and dtypes."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opwright.axes.model import ELLIPSIS
from opwright.axes.sizes import Sizes, Term, add_size, equations
from opwright.compiler.checks.requirements import Requirement
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.forms.random import with_rounding
from opwright.compiler.forms.table import FORMS
from opwright.compiler.ir.dtypes import DTYPES, FLOAT4, GROUPS, PACKED_FLOAT4, PLAIN_DTYPES
from opwright.compiler.ir.expr import Expr
from opwright.compiler.syntax import hints
from opwright.compiler.syntax.ambiguities import looks_like_dim
from opwright.compiler.syntax.scope import Scope
from opwright.compiler.syntax.snippet import Node, Snippet
from opwright.diagnostics import MistakeError, Span, Suggestion, suggest


class NeedsAxesError(MistakeError):
    """An elementwise formula has used a form that names an axis."""


class FixedSizes:
    """The sizes that a formula gives to axes."""

    def __init__(self, stated: Sizes | None = None) -> None:
        self.sizes: dict[str, Term] = dict(stated or {})
        self.counts: dict[str, int] = {}

    def fix(self, axis: str, size: Term, span: Span, *, is_stacked: bool) -> None:
        """Two different numbers are a mistake. Any other two sizes must agree in each call."""
        for each, old in equations(self.sizes) if isinstance(size, int) else ():
            if each == axis and isinstance(old, int) and old != size:
                message = f"this gives `{axis}` the size {size}, but it has {old} already"
                hint = "use another axis, or as many values"
                raise MistakeError("formula-axes", message, span, hint)
        add_size(self.sizes, axis, size)
        if is_stacked and isinstance(size, int):
            self.counts[axis] = size


@dataclass(frozen=True)
class FormCall:
    """A call of a built-in by the `name` that was written. Its primitive asks for the parts."""

    name: str
    node: ast.Call
    snippet: Snippet
    scope: Scope
    fixed: FixedSizes
    spans: dict[Expr, Span]
    parse: Callable[[ast.expr], Expr]
    requirements: list[Requirement]
    #: How it is written, if its keywords make it another form than the one of its name.
    usage: str = ""

    def require(self, condition: Expr, message: str) -> None:
        self.requirements.append(Requirement(condition, message, self.snippet.span(self.node)))

    def mistake(self, code: str, message: str, node: Node, hint: str | Suggestion) -> MistakeError:
        return self.snippet.mistake(code, message, node, hint)

    def misuse(self, message: str, node: Node | None = None) -> MistakeError:
        """Return a mistake whose hint shows how the form is written."""
        given = hints.operands(self.node)
        if any(each in FORMS[self.name].usage for each in (", i,", "a, b, over={n}")):
            del given[1:2]  # an index or an operand, not a dim
        hint = hints.form_hint(self.snippet, self.name, given, usage=self.usage)
        return self.mistake("formula-syntax", message, node or self.node, hint)

    def blame(self, result: Expr, position: int) -> Expr:
        """Let the mistakes in typing `result` point at one argument."""
        self.spans.setdefault(result, self.snippet.span(self.node.args[position]))
        return result

    def value(self, position: int) -> Expr:
        return self.parse(self.node.args[position])

    def operands(self, function: Pointwise) -> list[Expr]:
        node, written = self.node, self.name
        if len(node.args) != function.arity or node.keywords:
            given = "keywords" if node.keywords else len(node.args)
            message = f"`{written}` takes {function.arity} argument(s), not {given}"
            hint = hints.function_hint(written, len(hints.operands(node)))
            if written in self.scope.siblings:
                hint += f"; for this library's op, write `ops.{written}(...)`"
            raise self.mistake("formula-syntax", message, node.func, hint)
        args = list(map(self.parse, node.args))
        if written in FORMS and looks_like_dim(args[0], args[1], self.scope):
            first, second = map(self.snippet.source, node.args)
            message = f"torch would take `{second}` for a dim, but here it is a value"
            form = hints.form_hint(self.snippet, written, node.args, args[0])
            hint = f"to reduce, {form}; for the value, write `{function}({first}, {second})`"
            raise self.mistake("formula-axes", message, node.args[1], hint)
        return args

    def _axis(self, node: ast.expr) -> str:
        if (axis := self.snippet.axis(node)) is None:
            if isinstance(node, ast.Constant) and str(node.value) in self.scope.axes:
                raise self.mistake(
                    "formula-axes", "this axis has no name", node, hints.NAME_THE_FACTOR
                )
            raise self.misuse("an axis goes by its name", node)
        if not self.scope.has_axes:
            span = self.snippet.span(node)
            raise NeedsAxesError("formula-axes", "this op has no named axes", span, hints.ADD_AXES)
        if axis not in self.scope.axes:
            is_unnamed = self.name.endswith("stack") and any(map(str.isdigit, self.scope.axes))
            hint = hints.NAME_THE_FACTOR if is_unnamed else suggest(axis, self.scope.axes)
            raise self.mistake("formula-axes", f"`{axis}` is not an axis", node, hint)
        return axis

    def only_axis(self) -> str:
        if len(self.node.args) != 1 or self.node.keywords:
            raise self.misuse(f"`{self.name}` takes one axis")
        return self._axis(self.node.args[0])

    def _keyword(self, name: str) -> ast.expr | None:
        return next((each.value for each in self.node.keywords if each.arg == name), None)

    def option(self, name: str) -> Expr | None:
        return self.parse(given) if (given := self._keyword(name)) else None

    def axis_after(self, keyword: str) -> str:
        if not (given := self._keyword(keyword)):
            raise self.misuse(f"`{self.name}` needs `{keyword}=`")
        return self._axis(given)

    def _axis_nodes(self) -> list[ast.expr]:
        given = self._keyword("over")
        assert given
        return given.elts if isinstance(given, ast.Tuple | ast.List) else [given]

    def over(self, count: int | None, *options: str) -> list[str]:
        """Return the axes after `over=`. `count` is that of the other arguments, if it is fixed."""
        name, node, over = self.name, self.node, self._keyword("over")
        for each in node.keywords:
            if each.arg not in ("over", *options):
                raise self.misuse(f"`{name}` has no `{each.arg or '**'}`", each)
        if count is not None and len(node.args) > count:
            message = f"`{name}` takes {count} value(s), and an axis stands after `over=`"
            raise self.misuse(message, node.args[count])
        if not over or len(node.args) < (1 if count is None else count):
            raise self.misuse(f"`{name}` needs {'more arguments' if over else '`over=`'}")
        axes, several = list(map(self._axis, self._axis_nodes())), FORMS[name].takes_several
        if len(set(axes)) != len(axes) or not axes or (len(axes) > 1 and not several):
            wanted = "one or more different axes" if several else "one axis"
            raise self.misuse(f"`{name}` takes {wanted}", over)
        return axes

    def value_along(self, axes: Sequence[str]) -> Expr:
        """Return the first argument, which must have the `axes` that `over` gave."""
        self.check_has(value := self.value(0), axes)
        return value

    def check_has(self, value: Expr, axes: Sequence[str]) -> None:
        for axis, node in zip(axes, self._axis_nodes(), strict=True):
            if axis not in value.axes:
                has = ", ".join(each for each in self.scope.axes if each in value.axes)
                hint = f"it has the axes: {has}" if has else "it has no axis"
                message = f"this value does not have the axis `{axis}`"
                raise self.mistake("formula-axes", message, node, hint)

    def fix_count(self, axis: str, count: int) -> None:
        (node,) = self._axis_nodes()
        if axis == ELLIPSIS:
            message, hint = "`...` has no fixed size", "name a factor of a dim, as in `half*d`"
            raise self.mistake("formula-axes", message, node, hint)
        self.fixed.fix(axis, count, self.snippet.span(node), is_stacked=True)

    def with_rounding(self, nearest: Expr) -> Expr:
        return with_rounding(nearest, self)

    def dtype(self, position: int) -> tuple[str, str]:
        return read_dtype(self.snippet, self.node.args[position])


def read_dtype(snippet: Snippet, node: ast.expr) -> tuple[str, str]:
    """Return the dtype that `node` names, or else the tensor or the attribute that gives it."""
    word, scope = "", snippet.scope
    match node:
        case ast.Attribute(value=ast.Name() as owner, attr="dtype"):
            leaf = scope.arguments.get(name := snippet.name(owner))
            if leaf and leaf.op is INPUT:
                return "", name
            hint = "`.dtype` is that of a tensor argument"
            raise snippet.mistake("formula-type", f"`{name}` has no dtype", owner, hint)
        case ast.Name() if snippet.name(node) in scope.data_types:
            return "", snippet.name(node)
        case ast.Name(id=word) | ast.Attribute(value=ast.Name(id="torch"), attr=word):
            pass
    if word == PACKED_FLOAT4:
        raise snippet.mistake("unknown-dtype", "one value cannot be a pair", node, hints.PACK)
    names = GROUPS.get(word, (word,))
    if len(names) > 1 or names[0] not in DTYPES:
        known = [*PLAIN_DTYPES, FLOAT4, *scope.data_types]
        nearest = suggest(word, known, "or write `x.dtype`, or add a `DataType` argument")
        raise snippet.mistake("unknown-dtype", "this is not a dtype", node, nearest)
    return names[0], ""
