"""Reads the `infer_meta` of a tensor formula, and checks it against what the formula needs."""

from dataclasses import replace

from opwright.axes.model import ABSENT, Axes, Conditional, Size, axis_names
from opwright.axes.sizes import Sizes, add_size, equations, names_in
from opwright.axes.syntax import AxesError
from opwright.compiler.checks.emptiness import filled_axes
from opwright.compiler.ir.dtypes import FLOAT4, PACKED_FLOAT4
from opwright.compiler.ir.frame import Frame
from opwright.compiler.kernel import FormulaKernel
from opwright.diagnostics import Text
from opwright.spec.model import InferMeta, Op
from opwright.spec.read.infer_meta import axes_of, check_axes, located_in, read_tensor_dtypes
from opwright.spec.read.writes import with_buffer_tails
from opwright.spec.syntax.fields import Fields
from opwright.spec.syntax.sizes import read_sizes, size_attributes


def _check_plain(axes: Axes) -> None:
    for pattern in axes.patterns:
        if any(isinstance(item, Conditional) or item == ABSENT for item in pattern.items):
            hint = "give each tensor one list of dims, and test the attribute in the formula"
            raise AxesError("the dims of a formula cannot depend on a test", hint, pattern.where)
        for axis in pattern.axes:
            if pattern.axes.count(axis) > 1:
                hint = "a value has each axis once, so give the two different names"
                raise AxesError(f"this tensor has the axis `{axis}` twice", hint, pattern.where)


def _tails(axes: Axes, op: Op) -> dict[str, str]:
    """An output gets its tail from the argument that has the same dims."""
    inputs = dict(zip(op.tensors_by_name, axes.inputs, strict=False))
    written = op.inplace if op.mutates else {}
    found = {output: name for output, name in written.items() if inputs[name].tail}
    for output, pattern in zip(op.declared_outputs, axes.outputs, strict=False):
        alike = [name for name in inputs if inputs[name] == pattern and name not in found.values()]
        if pattern.tail and len(alike) != 1:
            hint = "give exactly one argument the same dims, and no other output"
            raise AxesError("it is not clear whose tail this output gets", hint, pattern.where)
        if pattern.tail:
            found[output.name] = alike[0]
    return found


def read_formula_axes(text: Text, section: Fields, op: Op) -> InferMeta:
    with located_in(text):
        _check_plain(axes := axes_of(text, op))
        tails = _tails(axes, op)
    dtypes = read_tensor_dtypes(section, op, of_formula=True)
    new = {output: (name,) for output, name in op.inplace.items() if op.mutates and name in dtypes}
    sizes = read_sizes(section, op, axis_names(axes.patterns))
    return InferMeta(axes=axes, dtypes=dtypes | new, sizes=sizes, tails=tails)


def frame_of(op: Op, rule: InferMeta) -> Frame:
    """Its unplaced axes are all that the formula may name, of which it will use only some."""
    assert rule.axes
    declared = dict.fromkeys([*size_attributes(op), *rule.sizes])
    inputs = dict(zip(op.tensors_by_name, rule.axes.inputs, strict=False))
    outputs = dict(zip(op.outputs_by_name, rule.axes.outputs, strict=True))
    return Frame(
        {name: pattern.axes for name, pattern in inputs.items()},
        {name: pattern.axes for name, pattern in outputs.items()},
        {n: (FLOAT4,) if each == (PACKED_FLOAT4,) else each for n, each in rule.dtypes.items()},
        dims={name: pattern.dims for name, pattern in (inputs | outputs).items()},
        unplaced=tuple(axis for axis in declared if axis not in axis_names(rule.axes.patterns)),
        data_types=op.data_types,
    )


def _check_sizes_follow(axes: Axes, op: Op, sizes: Sizes) -> None:
    known = {each.name for each in op.arguments if each.type.is_integer}
    dims = [item for pattern in axes.inputs for item in pattern.items if isinstance(item, Size)]
    while (
        solved := {
            *(axis for axis, term in equations(sizes) if known >= names_in(term)),
            *(n for d in dims if len(set(d.names) - known) == 1 and not d.tail for n in d.names),
        }
        - known
    ):
        known |= solved
    outputs = [item for pattern in axes.outputs for item in pattern.items if isinstance(item, Size)]
    for dim in dims + outputs:
        if unknown := [name for name in dim.names if name not in known]:
            name = unknown[-1]
            hint = (
                f"add an attribute such as `int {name}`, give another input a dim `{name}`, "
                f"state it, as in `sizes : {{{name} : 2}}`, "
                f"or fix it by a count, as in `a, b = unstack(x, over={name})`"
            )
            listed = " or ".join(f"`{each}`" for each in unknown)
            raise AxesError(f"nothing fixes the size of {listed}", hint, dim.where)


def with_needs_of(kernel: FormulaKernel, rule: InferMeta, op: Op, text: Text | None) -> InferMeta:
    """Add what the formula says of sizes. `text` is None if the axes follow from a forward's."""
    assert rule.axes
    sizes = dict(rule.sizes)
    for formula in kernel.formulas.values():
        for axis, term in equations(formula.sizes):
            add_size(sizes, axis, term)
    if text:
        with located_in(text):
            _check_sizes_follow(rule.axes, op, sizes)
            check_axes(rule.axes, op, sizes)
            rule = with_buffer_tails(kernel, rule, op)
    return replace(rule, sizes=sizes, filled=filled_axes(kernel))
