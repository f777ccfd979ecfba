"""Reads a `kernel` section that has a formula."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from math import prod

from opwright.axes.sizes import equations
from opwright.base.types import Family
from opwright.compiler.checks.requirements import index_coverings
from opwright.compiler.forms.random import Places, frame_with_key
from opwright.compiler.ir.dtypes import DEVICES
from opwright.compiler.ir.expr import Kind, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.kernel import FormulaKernel, Tuning, build_kernel
from opwright.compiler.loops.size import check_compile_time
from opwright.compiler.passes.types import Typer
from opwright.compiler.syntax.callee_axes import UndeclaredAxisError, named_axes
from opwright.compiler.syntax.form_calls import FixedSizes
from opwright.compiler.syntax.parse import parse_formula
from opwright.compiler.syntax.scope import Formula, Scope
from opwright.diagnostics import MistakeError, Span
from opwright.spec.keys import EXPR_CASES
from opwright.spec.model import Op
from opwright.spec.read import formula_checks
from opwright.spec.read.callees import Callees, has_entry
from opwright.spec.read.dtype_lists import read_dtypes
from opwright.spec.read.siblings import Siblings
from opwright.spec.syntax.fields import Fields
from opwright.spec.syntax.yaml_tree import Map

_MOST_PARTS = 64


def _check_signature(op: Op, span: Span) -> None:
    for part in op.arguments:
        if part.type.family is Family.DEVICE:
            message = f"an op with a formula cannot have a `{part.type}`"
            hint = "formulas get their device from their tensors"
            raise MistakeError("formula-type", message, part.span, hint)
    if not any(not each.optional for each in op.tensors):
        hint = "give the op a `Tensor` argument that is not optional"
        raise MistakeError("formula-type", "a formula needs a tensor for its shape", span, hint)


def _read_formulas(
    section: Fields, scope: Scope, siblings: Siblings, expanding: tuple[str, ...] | None = None
) -> tuple[Mapping[Kind, Formula], bool]:
    """Also return whether any of them calls, directly or not, an op with a backward entry."""
    cases, keys = section, {"default": "expr"}
    if isinstance(section.nodes["expr"], Map):
        cases = section.section("expr")
        keys = {label: label for label in cases.keys if label in EXPR_CASES}

    def parse(key: str, kind: Kind) -> tuple[Formula, list[Op]]:
        typer = Typer(kind, scope.attributes, scope.frame)
        callees = Callees(siblings, typer, expanding)
        own = replace(scope, find=callees.find, siblings=siblings.names, places=Places())
        formula = parse_formula(cases.texts(key), cases.nodes[key].span, own)
        return replace(formula, places=own.places.count), callees.called

    label_of = {kind: kind.label if kind.label in keys else "default" for kind in Kind}
    formulas, calls_entries = dict[Kind, Formula](), False
    for label, key in keys.items():
        kinds = [kind for kind in Kind if label == label_of[kind]]
        formula, called = parse(key, min(kinds, default=Kind.FLOATING))
        kernels = [each.formula for each in called if each.formula]
        calls_entries |= any(map(has_entry, called)) or any(each.with_rules for each in kernels)
        # A call takes the callee's formula for the same class of dtypes, if that has several.
        differ = any(len({*map(id, each.formulas.values())}) > 1 for each in kernels)
        for kind in kinds:
            if all(kind in each.formulas for each in kernels):
                is_own = differ or expanding is not None  # an entry may have several too
                formulas[kind] = parse(key, kind)[0] if is_own else formula
    return dict(sorted(formulas.items())), calls_entries


def _with_counts(frame: Frame, formulas: Mapping[Kind, Formula], span: Span) -> Frame:
    fixed = FixedSizes()
    for formula in formulas.values():
        for axis, size in equations(formula.sizes):
            fixed.fix(axis, size, span, is_stacked=size == formula.counts.get(axis))
    if prod(fixed.counts.values()) > _MOST_PARTS:
        message = (
            f"the stacked axes of this formula have more than {_MOST_PARTS} positions together"
        )
        raise MistakeError("limit", message, span, "read a longer axis with `take`")
    return replace(frame, counts=fixed.counts)


def _with_axes_of_callees(
    section: Fields, scope: Scope, siblings: Siblings
) -> tuple[Scope, Mapping[Kind, Formula], bool]:
    """An axis that no tensor of a callee has, such as a window, becomes one of the caller's."""
    try:
        return scope, *_read_formulas(section, scope, siblings)
    except UndeclaredAxisError as error:
        frame = replace(scope.frame, unplaced=(*scope.frame.unplaced, error.axis))
    return _with_axes_of_callees(section, replace(scope, frame=frame), siblings)


def _with_used_axes(frame: Frame, formulas: Mapping[Kind, Formula]) -> Frame:
    roots = [root for each in formulas.values() for root in each.outputs]
    roots += (line.condition for each in formulas.values() for line in each.requirements)
    used = {axis for node in postorder(roots) for axis in named_axes(node)}
    return replace(frame, unplaced=tuple(axis for axis in frame.unplaced if axis in used))


def read_formula_kernel(
    section: Fields, op: Op, scope: Scope, siblings: Siblings
) -> FormulaKernel | None:
    """None if there is a mistake, which has been reported."""
    node, reporter = section.nodes["expr"], section.reporter
    errors_before = reporter.error_count
    with reporter.attempt():
        listed = read_dtypes(section, DEVICES)
        dtypes = listed if isinstance(listed, dict) else dict.fromkeys(DEVICES, listed)
    _check_signature(op, node.span)
    scope, formulas, calls_entries = _with_axes_of_callees(section, scope, siblings)
    if reporter.error_count > errors_before or not op.outputs:  # `mutates` may have failed
        return None

    frame = _with_counts(_with_used_axes(scope.frame, formulas), formulas, node.span)
    if any(each.places for each in formulas.values()):
        frame = frame_with_key(frame)
    for dtype in (dtype for listed in dtypes.values() for dtype in listed):
        if dtype.kind not in formulas:
            hint = f"add a `{dtype.kind.label}` or `default` case, or change `kernel.dtypes`"
            raise MistakeError("formula-type", f"no formula covers {dtype.name}", node.span, hint)
    kernel = build_kernel(formulas, scope.attributes, dtypes, frame)
    formula_checks.check_cast_models(kernel, node.span)
    formula_checks.check_bitcasts(kernel, node.span)
    formula_checks.check_requirements(kernel)
    formula_checks.check_rounded_outputs(op, kernel)
    check_compile_time(kernel, "this formula", node.span)
    formula_checks.warn_of_inverted_flags(kernel, reporter)
    formula_checks.warn_of_slow_products(kernel, reporter)
    formula_checks.warn_of_all_pairs(kernel, reporter)
    formula_checks.warn_of_inexact_exponents(kernel, reporter)

    @cache
    def with_rules(expanding: tuple[str, ...]) -> Mapping[Kind, Formula]:
        # A backward entry may name only those axes to which the forward has given sizes.
        own = replace(scope, frame=replace(scope.frame, unplaced=frame.unplaced))
        return _read_formulas(section, own, siblings, expanding)[0]

    coverings = (each for formula in formulas.values() for each in index_coverings(formula.outputs))
    return replace(
        kernel,
        tuning=Tuning.ONE if kernel.chains_products else kernel.tuning,
        coverings=tuple(dict.fromkeys(coverings)),
        with_rules=with_rules if calls_entries else None,
    )
