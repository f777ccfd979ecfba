"""Chooses how each op is sharded, and is the view of a package's `_spmd.py`."""

from collections.abc import Mapping

from opwright.axes.model import ELLIPSIS
from opwright.axes.sizes import sized_names
from opwright.base.types import Family
from opwright.compiler.forms.leaves import INPUT, tensor
from opwright.compiler.forms.linearity import linear_sets
from opwright.compiler.ir.expr import Kind
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.passes.shards import Leaves
from opwright.emit.records import spell
from opwright.spec.link.library import chain
from opwright.spec.link.stages import Stager
from opwright.spec.model import Backward, Library, Op
from opwright.spec.read.spmd_rules import INVOKED, REPLICATED
from opwright.spmd.builtins import RULES
from opwright.spmd.registration import (
    Elementwise,
    FromAxes,
    FromFormula,
    GradientOf,
    Invoked,
    LocalOnly,
    Named,
    OverLists,
    Replicated,
    Sharding,
)


def _elementwise(op: Op, kernel: FormulaKernel) -> Elementwise:
    names, read = [each.name for each in op.tensors], kernel.names(INPUT)
    # Bools have no sums, so their formula does not count.
    formulas = [each.outputs for kind, each in kernel.programs.items() if kind != Kind.BOOL]
    sets = linear_sets(formulas, [tensor(n, kernel.frame.inputs[n]) for n in names if n in read])
    return Elementwise(
        len(op.outputs),
        tuple(tuple(names.index(leaf.name) for leaf in each) for each in sets),
        tuple(index for index, name in enumerate(names) if name not in read),
    )


def _is_sharded_by_its_formula(op: Op, forward: Op | None) -> bool:
    """The backward of an op that names its rule follows that rule."""
    is_ruled = any(each and (each.spmd_rule or each.collective) for each in (op, forward))
    return bool(op.formula and op.formula.has_axes) and not is_ruled


def _staged(op: Op, leaves: Leaves, names: set[str]) -> tuple[FromFormula, list[Op]]:
    assert op.formula and op.infer_meta
    stagers = [Stager(op, kind, leaves, names) for kind in op.formula.programs]
    # Second derivatives are rare, and have the most stages.
    with_stages = not op.derived_from or op.backward is not None
    read = op.formula.names(INPUT) | op.tail_sources
    line = FromFormula(
        str(op.infer_meta.axes),
        tuple(argument.name for argument in op.arguments),
        tuple(staging for each in stagers for staging in each.stagings(with_stages=with_stages)),
        tuple(op.infer_meta.sizes.items()),
        tuple(tensor.name for tensor in op.tensors if tensor.name not in read),
        any(each.counts_rows for each in stagers),
        inherits=bool(op.derived_from),
    )
    return line, [stage for each in stagers for stage in each.ops]


#: The line of each tensor formula, and the private ops that are its stages.
Staged = dict[str, tuple[FromFormula, list[Op]]]


def staged_formulas(library: Library) -> Staged:
    forwards = {op.backward.op.name: op for op in library.ops if op.backward}
    names = {name for op in library.ops for name in op.names}
    found: Staged = {}
    leaves: dict[str, Leaves] = {}
    for op in reversed(library.ops):  # so that a forward comes first
        forward = forwards.get(op.name)
        if op.derived_from and forward and forward.name not in found:
            continue
        if _is_sharded_by_its_formula(op, forward):
            taken = {name for each in chain(op) for name in (*each.passable, *each.outputs_by_name)}
            leaves[op.name] = leaves[forward.name] if op.derived_from and forward else Leaves(taken)
            found[op.name] = _staged(op, leaves[op.name], names)
    return found


def _gradient_of(op: Op, backward: Backward) -> Sharding:
    """The backward must take all that may matter to the rule of `op`: any argument but a float."""
    passed = {o.index: at for at, o in enumerate(backward.origins) if o.of == "input"}
    tensors = [index for index, argument in enumerate(op.arguments) if argument.is_tensor]
    if any(
        index not in passed and each.type.single is not Family.FLOAT
        for index, each in enumerate(op.arguments)
    ):
        return Replicated()
    takes = (
        (origin.of, tensors.index(origin.index) if origin.of == "input" else origin.index)
        for argument, origin in backward.sources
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
    if op.keyed:
        return Invoked()
    if op.item:
        return OverLists(op.item.forms[0].torch_name)
    if op.spmd_rule == REPLICATED or (op.infer_meta and op.infer_meta.dynamic):
        return Replicated(asked=True)
    if op.spmd_rule:
        return Invoked() if op.spmd_rule == INVOKED else Named(op.spmd_rule)
    if op.collective:
        return LocalOnly()
    if op.formula and op.is_elementwise:
        return _elementwise(op, op.formula)
    if (rule := op.infer_meta) and rule.axes and (rule.split or not is_backward_of):
        names = tuple(argument.name for argument in op.arguments)
        # A size that the spec states, or derives from an axis, would be wrong for a part.
        whole = (*rule.replicate, *sorted(sized_names(rule.sizes).difference(rule.replicate)))
        keys = rule.sum_over, whole, rule.addends, rule.split, rule.multipliers
        return FromAxes(str(rule.axes), names, *keys, tuple(rule.sizes.items()))
    return Invoked() if op.invoke and op.invoke.is_library_op else None


def shardings(library: Library, staged: Staged | None = None) -> dict[str, Sharding]:
    """Return each op's line, by the name in torch of its functional form."""
    forwards = {op.backward.op.name: op for op in library.ops if op.backward}
    lines: dict[str, Sharding] = {}
    staged = staged_formulas(library) if staged is None else staged
    for op in reversed(library.ops):  # so that a forward comes first
        forward = forwards.get(op.name)
        line = staged[op.name][0] if op.name in staged else _own(op, forward is not None)
        if line is None and forward and forward.backward:
            above = lines[forward.forms[0].torch_name]
            if isinstance(above, LocalOnly):
                line = above
            elif not isinstance(above, Replicated | Invoked):
                line = _gradient_of(forward, forward.backward)
        lines[op.forms[0].torch_name] = line or Replicated()
    return dict(sorted(lines.items()))


def takes_batch(op: Op, ops: Mapping[str, Op]) -> bool:
    """Whether the spec says that a hand-written kernel mixes nothing along its leading dims.

    A shape rule alone does not say so. As in sharding, a forward speaks for its backward.
    """
    if not (op.hand_written and (rule := op.infer_meta)) or ELLIPSIS in rule.replicate:
        return False
    if rule.split:
        return ELLIPSIS in rule.split
    if rule.func and op.spmd_rule:
        return op.spmd_rule in RULES
    forward = ops.get(op.forward.op.value) if op.forward else None
    return forward is not None and takes_batch(forward, ops)


def summary(line: Sharding) -> str:
    if not isinstance(line, FromFormula):
        return spell(line)
    axes = dict.fromkeys(axis for staging in line.stagings for axis in staging.axes)
    return f"from the formula, which can split {' '.join(axes) or 'no axis'}"


def spmd_view(library: Library, staged: Staged) -> list[str]:
    return [
        f'"{op}": {spell(line, "    " if isinstance(line, FromFormula) else None)}'
        for op, line in shardings(library, staged).items()
    ]
