"""Refuses a call of a built-in function if the library has another formula of the same name."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.leaves import TRUE, ZERO, constant, tensor
from opwright.compiler.ir.expr import Kind
from opwright.compiler.ir.frame import Frame
from opwright.compiler.passes.derive import differentiate
from opwright.compiler.passes.evaluate import value_at
from opwright.compiler.passes.lower import Program, lower
from opwright.compiler.syntax.calls import BUILTIN, LIBRARY
from opwright.compiler.syntax.scope import Formula
from opwright.diagnostics import Reporter
from opwright.spec.link.library import chain
from opwright.spec.model import Backward, Op

# They have halves for the roundings, and large values for the bounds of a clamp.
_POINTS = (-2.3, 0.35, 1.7, -0.6, 0.5, 25.0, 0.8, -25.0, 2.5, 1e5, 3.1, -1e5, 1e-3)


def _differ(a: float, b: float) -> bool:
    return math.isfinite(a + b) and not math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-9)


def _declared_slopes(
    op: Op, backward: Backward, arguments: Mapping[str, Any], out: float
) -> Iterator[tuple[str, float]]:
    """Yield the gradient of each input by the backward entry, if that is a formula."""
    kernel = backward.op.formula
    if not (kernel and backward.op.is_elementwise and Kind.FLOATING in kernel.programs):
        return
    fixed = {"output": out, "output_grad": 1.0}
    given = {each.name: fixed.get(origin.of, each.default) for each, origin in backward.sources}
    given |= {passed: arguments[name] for name, passed in backward.passed_inputs(op).items()}
    roots = kernel.programs[Kind.FLOATING].outputs
    for gradient, root in zip(backward.gradients, roots, strict=True):
        yield op.arguments[gradient.input].name, value_at(root, given)


def _differs_on_floats(op: Op, own: Program, built_in: Program, names: Sequence[str]) -> bool:
    slopes, derived = (differentiate(each, [(TRUE, constant(1.0))]) for each in (built_in, own))
    for first in range(len(_POINTS)):
        arguments: dict[str, Any] = {each.name: each.default for each in op.arguments}
        arguments.update(zip(names, (*_POINTS[first:], *_POINTS), strict=False))
        pairs = [(out := value_at(own.outputs[0], arguments), built_in.outputs[0])]
        if op.backward and not op.backward.op.derived_from:
            declared = _declared_slopes(op, op.backward, arguments, out)
        else:
            declared = ((name, value_at(derived.get(name, ZERO), arguments)) for name in names)
        pairs += [(slope, slopes.get(name, ZERO)) for name, slope in declared]
        if any(_differ(value, value_at(root, arguments)) for value, root in pairs):
            return True
    return False


def _is_rival(op: Op) -> bool:
    """Whether a call of the built-in function would also fit `op`, and mean something else."""
    arity = (function := fn.BY_NAME[op.name]).arity
    passed, rest = op.arguments[:arity], op.arguments[arity:]
    if len(passed) < arity or len(op.visible_outputs) != 1 or op.mutates:
        return False
    if any(each.default is None and not each.optional for each in rest):
        return False
    if not (op.formula and op.is_elementwise) or any(node.text for node in op.formula.nodes(CAST)):
        return True
    names = [each.name for each in passed]
    written = Formula((function(*map(tensor, names)),), op.span)
    own = op.formula.programs.get(Kind.FLOATING)
    # The first argument of `where` is no float.
    if own is None or Kind.FLOATING in function.refuses or function is fn.WHERE:
        return False
    frame = Frame.elementwise(names, ["out"])
    return _differs_on_floats(op, own, lower(written, Kind.FLOATING, {}, frame), names)


def check_shadowed_calls(ops: Sequence[Op], reporter: Reporter) -> None:
    """An op and its own backward entries may call the function that the op is named after."""
    named = [op for op in ops if (op.formula or op.keyed) and op.name in fn.BY_NAME]
    rivals = {op.name: op for op in named if _is_rival(op)}
    for op in ops:
        for formula in op.formula.formulas.values() if op.formula else ():
            for name in formula.builtin_calls:
                rival = rivals.get(name.value)
                if rival and all(op.name != each.name for each in chain(rival.keyed or rival)):
                    message = f"`{name.value}` is built in, but this library's op differs from it"
                    hint = (
                        f"write `{BUILTIN}.{name.value}(...)` for the built-in function, "
                        f"or `{LIBRARY}.{name.value}(...)` for the op"
                    )
                    related = (rival.span, "the op is declared here")
                    reporter.error("formula-call", message, name.span, hint, related)
