"""Parses the calls of other formulas of the library."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from opwright.compiler.checks.requirements import Requirement
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import TRUE
from opwright.compiler.forms.table import FIRST_FORMS, FORMS
from opwright.compiler.ir.expr import Expr
from opwright.compiler.passes.usage import demands_of, shared_demand
from opwright.compiler.syntax.callee_axes import AxisMap
from opwright.compiler.syntax.entry_rules import EntryRules
from opwright.compiler.syntax.form_calls import FixedSizes, NeedsAxesError, read_dtype
from opwright.compiler.syntax.hints import ADD_AXES
from opwright.compiler.syntax.inlining import Inliner, Passed, PassedDtype
from opwright.compiler.syntax.scope import Callee
from opwright.compiler.syntax.snippet import Snippet
from opwright.diagnostics import Text, suggest

#: `builtin.gelu(x)` is the language's function, and `ops.gelu(x)` the library's op.
BUILTIN, LIBRARY = "builtin", "ops"
_WRITE_AXES = "write `axes=dict(n=e)`, or with `...` as a key, `axes={...: (b, t)}`"

#: The results of a call, and what its callee requires.
Inlined = tuple[Sequence[Expr], Sequence[Requirement]]


def called_name(snippet: Snippet, function: ast.expr) -> tuple[str, str] | None:
    """Return the prefix of a function's name, which may be empty, and that name."""
    match function:
        case ast.Name():
            return "", snippet.name(function)
        case ast.Attribute(value=ast.Name(id=prefix), attr=name) if prefix in (BUILTIN, LIBRARY):
            return prefix, snippet.real_name(name)
    return None


def requirements_of(calls: Sequence[Inlined], outputs: Sequence[Expr]) -> Iterator[Requirement]:
    """A callee in a branch that attributes decide requires nothing unless that branch is taken."""
    holding = demands_of(outputs) if any(own for _, own in calls) else {}
    for results, requirements in calls:
        demands = [holding[each] for each in results if each in holding] or [()]
        shared = [test if holds else fn.NOT(test) for test, holds in reduce(shared_demand, demands)]
        for each in requirements:
            if shared:
                is_used = reduce(fn.AND, shared)
                yield replace(each, condition=fn.WHERE(is_used, each.condition, TRUE))
            else:
                yield each


@dataclass(frozen=True, slots=True)
class Calls:
    snippet: Snippet
    fixed: FixedSizes
    parse: Callable[[ast.expr], Passed]

    def callee(self, node: ast.Call) -> Callee | None:
        """Return None unless `node` calls an op of the library."""
        prefix, name = called_name(self.snippet, node.func) or (BUILTIN, "")
        is_built_in = name in fn.BY_NAME or name in FORMS
        if name in FORMS.keys() - FIRST_FORMS and name in self.snippet.scope.siblings:
            is_bare = not (node.args or node.keywords)  # an op takes at least a tensor
            is_built_in = is_bare or any(each.arg == "over" for each in node.keywords)
        if prefix == BUILTIN or (is_built_in and not prefix):
            return None
        found = self.snippet.scope.find(Text(name, self.snippet.span(node.func)))
        if prefix and not found:
            message = f"the library has no op `{name}`"
            hint = suggest(name, self.snippet.scope.siblings)
            raise self.snippet.mistake("unknown-function", message, node.func, hint)
        return found

    def _axis(self, node: ast.expr, known: Sequence[str], owner: str) -> str:
        if (axis := self.snippet.axis(node)) is None:
            message = "an axis goes by its name"
            raise self.snippet.mistake("formula-syntax", message, node, _WRITE_AXES)
        if axis not in known:
            message = f"`{axis}` is not an axis of {owner}"
            raise self.snippet.mistake("formula-axes", message, node, suggest(axis, known))
        return axis

    def _renamed(self, node: ast.expr, callee: Callee) -> AxisMap:
        pairs: list[tuple[ast.expr, ast.expr]]
        match node:
            case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
                pairs = [(ast.copy_location(ast.Name(k.arg or "**"), k), k.value) for k in keywords]
            case ast.Dict(keys=keys, values=values):
                pairs = [(key or node, value) for key, value in zip(keys, values, strict=True)]
            case _:
                raise self.snippet.mistake("formula-syntax", "expected a dict", node, _WRITE_AXES)
        if not self.snippet.scope.has_axes:
            span = self.snippet.span(node)
            raise NeedsAxesError("formula-axes", "this op has no named axes", span, ADD_AXES)
        renamed: dict[str, tuple[str, ...]] = {}
        for key, value in pairs:
            axis = self._axis(key, callee.scope.axes, f"`{callee.name}`")
            nodes = value.elts if isinstance(value, ast.Tuple | ast.List) else [value]
            meant = tuple(self._axis(each, self.snippet.scope.axes, "this op") for each in nodes)
            if axis in renamed or not meant or len(set(meant)) < len(meant):
                message = f"`{axis}` must be given once, and stand for different axes"
                raise self.snippet.mistake("formula-axes", message, value, _WRITE_AXES)
            renamed[axis] = meant
        return renamed

    def _given(self, callee: Callee, node: ast.Call) -> dict[str, ast.expr]:
        name, known = callee.name, list(callee.scope.arguments)
        if len(node.args) > len(known):
            message, hint = f"`{name}` has no more arguments", f"it takes ({', '.join(known)})"
            raise self.snippet.mistake("formula-call", message, node.args[len(known)], hint)
        given = dict(zip(known, node.args, strict=False))
        for each in node.keywords:
            key = self.snippet.real_name(each.arg or "**")
            if key in given or key not in (*known, "axes", "backward"):
                nearest = suggest(key, [other for other in known if other not in given])
                message = f"`{name}` cannot take `{key}` here"
                is_dim = key in ("dim", "axis") and callee.scope.has_axes
                advice = _WRITE_AXES if is_dim else nearest
                raise self.snippet.mistake("formula-call", message, each, advice)
            given[key] = each.value
        return given

    def _passed(self, callee: Callee, name: str, node: ast.expr) -> Passed:
        if name in callee.scope.data_types and ast.unparse(node) != "None":
            return PassedDtype(*read_dtype(self.snippet, node))
        return self.parse(node)

    def inline(self, callee: Callee, node: ast.Call) -> Inlined:
        given = self._given(callee, node)
        options = {key: given.pop(key) for key in given.keys() - callee.scope.arguments.keys()}
        if (how := options.get("backward")) and ast.unparse(how) != "auto":
            hint = "write `backward=auto` to differentiate its formula, and not use its entry"
            raise self.snippet.mistake("formula-call", "this must be `auto`", how, hint)
        renamed = self._renamed(options["axes"], callee) if "axes" in options else {}
        passed = {k: (self._passed(callee, k, x), self.snippet.span(x)) for k, x in given.items()}
        inliner = Inliner(callee, self.snippet.scope, passed, renamed, self.snippet.span(node))
        inliner.check_axes()
        results = inliner.results(self.fixed)
        if callee.entry and not how:
            results = EntryRules(inliner, callee.entry, results).results(self.fixed)
        return results, inliner.requirements()
