"""Chooses how each op is sharded, and is the view of a package's `_spmd.py`."""

from collections.abc import Iterator
from dataclasses import MISSING, fields

from opwright.base.types import Family
from opwright.emit.text import python_literal
from opwright.formula.expr import postorder
from opwright.formula.kernel import FormulaKernel
from opwright.formula.linearity import linear_sets
from opwright.spec.model import Backward, Library, Op
from opwright.spec.read.spmd_rules import INVOKED, REPLICATED
from opwright.spmd.registration import (
    Elementwise,
    FromAxes,
    GradientOf,
    InPlaceOf,
    Invoked,
    LocalOnly,
    Named,
    Replicated,
    Sharding,
)


def _elementwise(op: Op, kernel: FormulaKernel) -> Elementwise:
    names, read = [tensor.name for tensor in op.tensors], kernel.names("tensor")
    sets = linear_sets(kernel.programs.values(), [name for name in names if name in read])
    return Elementwise(
        len(op.outputs),
        tuple(tuple(map(names.index, each)) for each in sets),
        tuple(index for index, name in enumerate(names) if name not in read),
    )


def _whole_axes(kernel: FormulaKernel) -> tuple[str, ...]:
    """The axes that a tensor formula reduces or indexes, or whose size it reads."""
    assert kernel.frame
    nodes = postorder(root for formula in kernel.formulas.values() for root in formula.outputs)
    used = {axis for node in nodes if node.op != "tensor" for axis in node.over}
    return kernel.frame.ordered(used | kernel.names("size"))


def _gradient_of(op: Op, backward: Backward) -> Sharding:
    """It needs every argument of the forward, since any of them may matter to that rule."""
    passed = {o.index: at for at, o in enumerate(backward.origins) if o.of == "input"}
    tensors = [index for index, argument in enumerate(op.arguments) if argument.is_tensor]
    if any(
        index not in passed and each.type.single is not Family.FLOAT
        for index, each in enumerate(op.arguments)
    ):
        return Replicated()
    pairs = zip(backward.op.arguments, backward.origins, strict=True)
    takes = (
        (origin.of, tensors.index(origin.index) if origin.of == "input" else origin.index)
        for argument, origin in pairs
        if argument.is_tensor
    )
    return GradientOf(
        op.forms[0].torch_name,
        tuple(map(passed.get, range(len(op.arguments)))),
        tuple(tensors),
        tuple(takes),
        tuple(tensors.index(gradient.input) for gradient in backward.gradients),
    )


def _own(op: Op, is_backward_of: bool) -> Sharding | None:
    if op.spmd_rule == REPLICATED:
        return Replicated(asked=True)
    if op.spmd_rule:
        return Invoked() if op.spmd_rule == INVOKED else Named(op.spmd_rule)
    if op.collective:
        return LocalOnly()
    if op.formula and op.is_elementwise:
        return _elementwise(op, op.formula)
    if (rule := op.infer_meta) and rule.axes and not is_backward_of:
        names = tuple(argument.name for argument in op.arguments)
        whole = _whole_axes(op.formula) if op.formula else rule.replicate
        sizes = tuple(rule.sizes.items())
        return FromAxes(str(rule.axes), names, rule.sum_over, whole, rule.addends, sizes)
    return Invoked() if op.invoke and op.invoke.is_library_op else None


def shardings(library: Library) -> dict[str, Sharding]:
    """By each op's name in torch."""
    forwards = {op.backward.op.name: op for op in library.ops if op.backward}
    lines: dict[str, Sharding] = {}
    for op in reversed(library.ops):  # so that a forward comes first
        forward, (first, *in_place) = forwards.get(op.name), op.forms
        line = _own(op, forward is not None)
        if line is None and forward and forward.backward:
            above = lines[forward.forms[0].torch_name]
            if isinstance(above, LocalOnly):
                line = above
            elif not isinstance(above, Replicated | Invoked):
                line = _gradient_of(forward, forward.backward)
        lines[first.torch_name] = line or Replicated()
        lines.update({form.torch_name: InPlaceOf(first.torch_name) for form in in_place})
    return dict(sorted(lines.items()))


def _arguments(line: Sharding) -> Iterator[str]:
    for index, field in enumerate(fields(line)):
        value = getattr(line, field.name)
        if value != field.default:
            is_first = index == 0 and field.default is MISSING
            yield python_literal(value) if is_first else f"{field.name}={python_literal(value)}"


def spell(line: Sharding) -> str:
    return f"{type(line).__name__}({', '.join(_arguments(line))})"


def spmd_view(library: Library) -> list[str]:
    return [f'"{op}": {spell(line)}' for op, line in shardings(library).items()]
