"""Gives the results of an inlined call the gradients that the callee's backward entry states."""

from collections.abc import Mapping, Sequence

from opwright.axes.model import ELLIPSIS
from opwright.compiler.forms.leaves import ZERO, constant
from opwright.compiler.forms.rules import RESULT, SEED, UNKNOWN, placeholder, ruled
from opwright.compiler.ir.expr import Expr, interned
from opwright.compiler.syntax.callee_axes import AxisMap
from opwright.compiler.syntax.form_calls import FixedSizes
from opwright.compiler.syntax.inlining import Inliner, Passed
from opwright.compiler.syntax.scope import Entry


class EntryRules:
    """`call` is the inlined forward, and `results` has a value for each of its outputs."""

    def __init__(self, call: Inliner, entry: Entry, results: Sequence[Expr]) -> None:
        self._call, self._entry, self._results = call, entry, results

    def _site(self, output: int) -> str:
        return f"{self._call.site}.{output}"

    def _sources(self, output: int) -> Mapping[str, Passed]:
        """The gradients of the other outputs are absent. Each output has a rule of its own."""
        assert self._entry.callee
        site, result = self._site(output), self._results[output]
        passed: dict[str, Passed] = {}
        for name, (origin, which) in self._entry.sources.items():
            if origin == "constant":
                passed[name] = which if isinstance(which, str | None) else constant(which)
            elif origin == "input":
                passed[name] = self._call.arguments[str(which)]
            elif which == output:
                passed[name] = placeholder(RESULT if origin == "output" else SEED, site, result)
            elif origin == "output":
                passed[name] = self._results[int(str(which))]
            elif name not in self._entry.callee.scope.optional:
                passed[name] = ZERO
        return passed

    def _axes(self, argument: str) -> AxisMap:
        """The entry's `...` covers all that the argument's value is repeated along."""
        call = self._call
        if not call.binder:
            return {}
        renamed = {axis: call.renamed.get(axis, (axis,)) for axis in call.frame.order}
        if ELLIPSIS not in call.renamed and ELLIPSIS not in call.named_axes:
            own = call.tensors[argument].axes if ELLIPSIS not in call.frame.inputs[argument] else ()
            leading = call.binder.leading_axes(call.renamed)
            renamed[ELLIPSIS] = tuple(axis for axis in leading if axis not in own)
        return renamed | {axis: renamed[own] for axis, own in self._entry.axes.items()}

    def _gradient(self, argument: str, output: int, fixed: FixedSizes) -> Expr:
        call, entry = self._call, self._entry
        if not entry.callee:
            return interned(UNKNOWN, text=f"the backward entry of `{call.name}` is no formula")
        is_taken = ("output_grad", output) in entry.sources.values()
        if not (is_taken and argument in entry.gradients):
            return interned(UNKNOWN)
        passed = {name: (value, call.span) for name, value in self._sources(output).items()}
        renamed, site = self._axes(argument), self._site(output)
        backward = Inliner(entry.callee, call.caller, passed, renamed, call.span, site)
        if call.binder:  # the entry may work along an axis that the forward only carries
            uses = {(entry.axes.get(axis, axis), op) for axis, op in backward.uses}
            named = {(axis, op) for axis, op in uses if axis != ELLIPSIS}
            call.binder.check(call.uses | named, call.renamed)
        else:  # the axes bind by their names
            backward.check_axes()
        return backward.results(fixed)[entry.gradients.index(argument)]

    def results(self, fixed: FixedSizes) -> list[Expr]:
        tensors, results = self._call.tensors.items(), list(self._results)
        inputs = {n: x for n, x in tensors if not x.uniform and n not in self._entry.constant_in}
        for output, value in enumerate(self._results if inputs else ()):
            rules = [(x, self._gradient(name, output, fixed)) for name, x in inputs.items()]
            results[output] = ruled(value, self._site(output), self._call.name, rules)
        return results
