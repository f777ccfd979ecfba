"""Reads `sum(v, over=list)`: a total over all the elements at all the positions of the lists.

It becomes the reduction of one position, inside a `TOTAL` node. spec/link/rewrites/totals.py cuts
the formula at those nodes, so no pass but typing sees one.
"""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.reductions import ARGMAX, ARGMIN, MEAN, REDUCTIONS, SUM, count
from opwright.compiler.forms.table import FORMS
from opwright.compiler.ir.expr import Expr, interned
from opwright.compiler.ir.primitive import Elementwise, Primitive
from opwright.compiler.syntax.form_calls import FormCall
from opwright.diagnostics import MistakeError

if TYPE_CHECKING:
    from opwright.compiler.passes.types import Typer

_MERGING = [each for each in REDUCTIONS if each not in (ARGMAX, ARGMIN)]


class NeedsListAxesError(MistakeError):
    """A formula with no axes has a total, so it must be read again with the axes that implies."""


class _Total(Elementwise):
    """Its `text` is the reduction that merges the positions, and its `value` counts the totals."""

    name = "total"

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return args[0]

    parse = vjp = linear_in = to_torch = Primitive.never


TOTAL = _Total()


def _named_axes(call: FormCall) -> list[str | None]:
    over = next((each.value for each in call.node.keywords if each.arg == "over"), None)
    nodes = over.elts if isinstance(over, ast.Tuple | ast.List) else [over] if over else []
    return list(map(call.snippet.axis, nodes))


def is_total(call: FormCall) -> bool:
    """An axis that is named `list` keeps its meaning."""
    named = set(_named_axes(call)).difference(call.scope.axes)
    return not named.isdisjoint({"list", *call.scope.lists})


def parse_total(call: FormCall) -> Expr:
    form, node, named = FORMS[call.name], call.node, _named_axes(call)
    spelling = f"write `{call.name if form in _MERGING else 'sum'}(v, over=list)`"
    if not call.scope.lists:
        hint = "make an argument a `Tensor[]`, or name an axis"
        raise call.mistake("formula-axes", "this op takes no list of tensors", node, hint)
    if form not in _MERGING or len(node.args) != 1 or len(node.keywords) != 1:
        raise call.mistake("formula-syntax", "this cannot run over the lists", node, spelling)
    if "list" not in named:
        raise call.mistake("formula-axes", "a list is no axis", node.keywords[0], spelling)
    span = call.snippet.span(node)
    if not call.scope.has_axes:
        raise NeedsListAxesError("formula-axes", "this op has no named axes", span, spelling)
    if not (axes := (value := call.value(0)).axes):
        hint = "reduce the elements themselves, or give the list's tensors `...` in `axes`"
        raise call.mistake("formula-axes", "this value has no axis", node.args[0], hint)
    if len(named) > 1 and set(named) != {"list", *axes}:
        message = "`over=list` gives one number, so it reduces all the axes of the value"
        raise call.mistake("formula-axes", message, node.keywords[0], spelling)

    def total(merge: str, term: Expr) -> Expr:
        place = sum(each.op is TOTAL for each in call.spans)
        call.spans[found := interned(TOTAL, (term,), text=merge, value=place)] = span
        return found

    if form is MEAN:
        terms = total(SUM.name, SUM(fn.FLOAT(value), over=axes))
        return fn.DIVIDE(terms, total(SUM.name, count(sorted(axes))))
    return total(form.name, form(value, over=axes))
