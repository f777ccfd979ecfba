"""Reads a `kernel` section that has a formula."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod

from opwright.base.types import Family
from opwright.diagnostics import MistakeError, Reporter, Span, Text
from opwright.formula.dtypes import DEVICES, GROUPS
from opwright.formula.expr import Expr, Kind, attribute, postorder, tensor
from opwright.formula.frame import Frame
from opwright.formula.kernel import FormulaKernel, build_kernel
from opwright.formula.syntax.forms import FixedSizes
from opwright.formula.syntax.parse import parse_formula
from opwright.formula.syntax.scope import Callee, Formula, Scope
from opwright.formula.typer import RefusedError, Typer
from opwright.schedule.size import check_compile_time
from opwright.spec.keys import EXPR_CASES
from opwright.spec.model import Argument, Op, Output
from opwright.spec.read.dtype_lists import read_dtypes
from opwright.spec.read.siblings import Siblings
from opwright.spec.syntax.fields import Fields
from opwright.spec.syntax.yaml_tree import Map

_MOST_PARTS = 64
# The kind of a Scalar is that of its value.
_ATTRIBUTE_KINDS = {
    Family.BOOL: Kind.BOOL,
    Family.INTEGER: Kind.INTEGER,
    Family.FLOAT: Kind.FLOATING,
}


def _check_signature(arguments: Sequence[Argument], outputs: Sequence[Output], span: Span) -> None:
    parts: list[Argument | Output] = [*arguments, *outputs]
    for part in parts:
        if part.type.family.is_symbol:
            message = f"an op with a formula cannot have a `{part.type}`"
            hint = "formulas get their dtype and device from their tensors"
            raise MistakeError("formula-type", message, part.span, hint)
    if not any(argument.is_tensor and not argument.optional for argument in arguments):
        hint = "give the op a `Tensor` argument that is not optional"
        raise MistakeError("formula-type", "a formula needs a tensor for its shape", span, hint)


def _leaf(argument: Argument, frame: Frame | None) -> Expr | None:
    if argument.is_tensor:
        return tensor(argument.name, frame.inputs[argument.name] if frame else ())
    is_number = argument.type.family.is_number and not argument.type.is_sequence
    return attribute(argument.name) if is_number else None


def _scope(op: Op, frame: Frame | None) -> Scope:
    singles = {each.name: family for each in op.arguments if (family := each.type.single)}
    return Scope(
        {each.name: _leaf(each, frame) for each in op.arguments},
        frozenset(each.name for each in op.arguments if each.optional),
        [output.name for output in op.outputs],
        {
            name: _ATTRIBUTE_KINDS.get(family)
            for name, family in singles.items()
            if family.is_number
        },
        frozenset(name for name, family in singles.items() if family is Family.STRING),
        {a.name: a.default for a in op.arguments if isinstance(a.default, int | float | str)},
        frame,
        op.mutates,
    )


def _formula_for(callee: FormulaKernel, caller: Typer, tensors: Mapping[str, Expr]) -> Formula:
    """As in a call of the op itself, the operands select among its cases."""
    operands = [value for name, value in tensors.items() if name not in callee.unpromoted]
    kind = caller.kind
    if len({*map(id, callee.formulas.values())}) > 1:
        with suppress(RefusedError):  # that is reported when the caller is typed
            kind = max((caller.kind_of(caller.lower(each)) for each in operands), default=kind)
    while kind not in callee.programs and kind in callee.promotes_to:
        kind = callee.promotes_to[kind]
    return callee.formulas.get(kind) or next(iter(callee.formulas.values()))


def _read_formulas(section: Fields, scope: Scope, siblings: Siblings) -> dict[Kind, Formula]:
    cases, keys = section, {"default": "expr"}
    if isinstance(section.nodes["expr"], Map):
        cases = section.section("expr")
        keys = {label: label for label in cases.keys if label in EXPR_CASES}
    called: list[FormulaKernel] = []

    def parse(key: str, kind: Kind) -> Formula:
        def find(name: Text) -> Callee | None:
            if not ((op := siblings.formula(name)) and (kernel := op.formula)):
                return None
            if op.mutates:
                message = f"`{name.value}` writes to its arguments, so a formula cannot call it"
                hint = "move what both need into a formula with outputs"
                raise MistakeError("formula-call", message, name.span, hint)
            called.append(kernel)
            typer = Typer(kind, scope.attributes, frozenset(), scope.frame)
            formula_for = partial(_formula_for, kernel, typer)
            return Callee(_scope(op, kernel.frame), formula_for, op.visible_outputs)

        called.clear()
        own = replace(scope, find=find, siblings=siblings.names)
        return parse_formula(cases.texts(key), cases.nodes[key].span, own)

    formulas: dict[Kind, Formula] = {}
    for label, key in keys.items():
        kinds = [
            kind for kind in Kind if label == (kind.label if kind.label in keys else "default")
        ]
        formula, callees = parse(key, min(kinds, default=Kind.FLOATING)), list(called)
        # A call takes the callee's formula for the same class of dtypes, if that has several.
        differ = any(len({*map(id, each.formulas.values())}) > 1 for each in callees)
        for kind in kinds:
            if all(kind in each.formulas for each in callees):
                formulas[kind] = parse(key, kind) if differ else formula
    return dict(sorted(formulas.items()))


def _with_counts(frame: Frame, formulas: Mapping[Kind, Formula], span: Span) -> Frame:
    fixed = FixedSizes()
    for formula in formulas.values():
        for axis, count in formula.sizes.items():
            fixed.fix(axis, count, span, is_stacked=axis in formula.counts)
    if prod(fixed.counts.values()) > _MOST_PARTS:
        message = (
            f"the stacked axes of this formula have more than {_MOST_PARTS} positions together"
        )
        raise MistakeError("limit", message, span, "read a longer axis with `take`")
    return replace(frame, counts=fixed.counts)


def _check_cast_models(kernel: FormulaKernel, span: Span) -> None:
    """A kernel is compiled for one class of dtypes, and can choose only among the usual ones."""
    for name in sorted(kernel.names("cast")) if kernel.frame else ():
        assert kernel.frame
        words = kernel.frame.words(name)
        kinds = {kernel.frame.kind_of(word, Kind.FLOATING) for word in words}
        if len(kinds) > 1 or (len(words) > 1 and not words.isdisjoint(GROUPS["float8"])):
            message = f"`{name}.dtype` may be of too different dtypes to cast to"
            hint = f"list only integers, only 16- to 64-bit floats, or one dtype for `{name}`"
            raise MistakeError("formula-type", message, span, hint)


def _warn_of_inverted_flags(kernel: FormulaKernel, reporter: Reporter) -> None:
    """Python's `~True` is -2, which nobody means, so a formula reads it as `not`."""
    spans = {
        formula.spans[arg]
        for kind, program in kernel.programs.items()
        for formula in [kernel.formulas[kind]]
        for node in postorder(formula.outputs)
        if program.typer.kind_of(program.typer.lower(node)) != Kind.BOOL
        for arg in node.args[node.op == "where" :]
        if arg.op == "bitwise_not"
        and arg.uniform
        and program.typer.kind_of(program.typer.lower(arg)) == Kind.BOOL
    }
    for span in sorted(spans, key=lambda span: span.start):
        message = "`~` of a bool is read as `not` here, where Python would give -1 or -2"
        reporter.warning("formula-type", message, span, "write `not`")


def _warn_of_untested_options(op: Op, kernel: FormulaKernel, reporter: Reporter) -> None:
    untested = kernel.names("attribute") - kernel.names("present")
    for each in (each for each in op.arguments if each.optional and each.name in untested):
        message = f"the formula reads `{each.name}` as 0 if it is None"
        hint = f"say what None means, as in `1 if {each.name} is None else {each.name}`"
        reporter.warning("formula-type", message, each.span, hint)


def read_formula_kernel(
    section: Fields, op: Op, frame: Frame | None, siblings: Siblings, reporter: Reporter
) -> FormulaKernel | None:
    """None if there is a mistake, which has been reported."""
    node, errors_before = section.nodes["expr"], reporter.error_count
    with reporter.attempt():
        listed = read_dtypes(section, DEVICES, reporter)
        dtypes = listed if isinstance(listed, dict) else dict.fromkeys(DEVICES, listed)
    _check_signature(op.arguments, op.outputs, node.span)
    formulas = _read_formulas(section, scope := _scope(op, frame), siblings)
    if reporter.error_count > errors_before or not op.outputs:  # `mutates` may have failed
        return None

    if frame:
        frame = _with_counts(frame, formulas, node.span)
    for dtype in (dtype for listed in dtypes.values() for dtype in listed):
        if dtype.kind not in formulas:
            hint = f"add a `{dtype.kind.label}` or `default` case, or change `kernel.dtypes`"
            raise MistakeError("formula-type", f"no formula covers {dtype.name}", node.span, hint)
    kernel = build_kernel(formulas, scope.attributes, dtypes, frame)
    _check_cast_models(kernel, node.span)
    check_compile_time(kernel, "this formula", node.span)
    _warn_of_inverted_flags(kernel, reporter)
    _warn_of_untested_options(op, kernel, reporter)
    for warning in (each for formula in formulas.values() for each in formula.warnings):
        reporter.add(warning)
    return kernel
