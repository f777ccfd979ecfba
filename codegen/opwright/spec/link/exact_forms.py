"""Makes the private op that is a formula's exact form. passes/mixed.py says what that is."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from opwright.axes.model import Axes
from opwright.base.names import LONGEST_NAME, exact_name, unused_name
from opwright.base.types import TENSOR, Type
from opwright.compiler.forms.leaves import ATTRIBUTE
from opwright.compiler.ir.expr import Kind, leaf_names
from opwright.compiler.kernel import FormulaKernel, build_kernel
from opwright.compiler.passes.mixed import Mixing, depends_on_dtype
from opwright.compiler.syntax.scope import Formula
from opwright.spec.model import Argument, Op
from opwright.spec.syntax.signature import MAX_ARGUMENTS

_HALVES = {"float16": "float32", "bfloat16": "float32", "complex32": "complex64"}
_WIDEST = {"float32": "float64", "complex64": "complex128"}


@dataclass(frozen=True, slots=True)
class MixedCalls:
    """How an op serves a call in which some promoted tensors are integers."""

    #: The tensors and `Scalar`s that matter, in the order in which the exact form gets them again.
    integers: tuple[str, ...]
    #: If all the tensors of one of these sets are integers, the call needs the exact form.
    exact_sets: tuple[frozenset[str], ...]
    #: Whether the kernel of a wider dtype can stand in for a half one, which would round them.
    widens: bool
    #: None if no call needs it, or if it would pass the limits of an op.
    exact: Op | None


def _widens(kernel: FormulaKernel) -> bool:
    for listed in kernel.dtypes.values():
        names = {each.name for each in listed}
        wider = (_HALVES[name] for name in names & _HALVES.keys())
        if any(names.isdisjoint({each, _WIDEST[each]}) for each in wider):
            return False
    inexact = (each for kind, each in kernel.programs.items() if kind >= Kind.FLOATING)
    return not any(map(depends_on_dtype, inexact))


def _smallest(sets: Iterable[frozenset[str]]) -> tuple[frozenset[str], ...]:
    every = set(sets)
    return tuple(sorted((s for s in every if not any(t < s for t in every)), key=sorted))


def _exact_kernel(
    kernel: FormulaKernel, mixings: dict[Kind, Mixing], seconds: dict[str, str]
) -> FormulaKernel:
    longs = frozenset(second for name, second in seconds.items() if name not in kernel.attributes)
    attributes = {**kernel.attributes, **dict.fromkeys({*seconds.values()} - longs, Kind.INTEGER)}
    frame = kernel.frame
    again = {seconds[name]: axes for name, axes in frame.inputs.items() if name in seconds}
    dtypes = {**frame.dtypes, **dict.fromkeys(sorted(longs), ("int64",))}
    frame = replace(frame, inputs={**frame.inputs, **again}, dtypes=dtypes)
    formulas = {
        kind: Formula(mixing.exact_outputs(seconds), own.span, own.text)
        for kind, mixing in mixings.items()
        for own in [kernel.formulas[kind]]
    }
    exact = build_kernel(formulas, attributes, kernel.dtypes_of(formulas), frame)
    return replace(exact, unpromoted=kernel.unpromoted | longs)


def _exact_op(op: Op, mixings: dict[Kind, Mixing], integers: Sequence[str]) -> Op | None:
    assert op.formula
    size = len(op.arguments) + len(op.outputs) + len(integers)
    if size > MAX_ARGUMENTS or len(exact_name(op.name)) > LONGEST_NAME:
        return None
    taken, seconds = {*op.passable, *op.outputs_by_name}, dict[str, str]()
    for name in integers:
        taken.add(seconds.setdefault(name, unused_name(f"{name}_integer", taken)))
    types = (TENSOR if op.passable[name].is_tensor else Type("int64_t") for name in seconds)
    pairs = zip(seconds.values(), types, strict=True)
    again = (Argument(second, type_, op.span, optional=True) for second, type_ in pairs)
    if (rule := op.infer_meta) and rule.axes:
        patterns = dict(zip(op.tensors_by_name, rule.axes.inputs, strict=False))
        inputs = (*patterns.values(), *(patterns[name] for name in seconds if name in patterns))
        rule = replace(rule, axes=Axes(inputs, rule.axes.outputs))
    return Op(
        exact_name(op.name),
        op.span,
        (*(replace(each, default=None, choices=()) for each in op.arguments), *again),
        tuple(replace(each, optional=False) for each in op.outputs),
        _exact_kernel(op.formula, mixings, seconds),
        rule,
        public=False,
        derived_from=op.derived_from,
    )


def _may_mix(op: Op, kernel: FormulaKernel, names: frozenset[str], promoted: set[str]) -> bool:
    """Whether a call in which these tensors are integers can reach a kernel for floats."""
    if op.is_backward:
        return not any(name.endswith("_grad") for name in names)
    has_scalars = any(kernel.attributes[name] is None for name in kernel.names(ATTRIBUTE))
    is_promoted = Kind.INTEGER in kernel.promotes_to and Kind.INTEGER not in kernel.programs
    return names < promoted or has_scalars or is_promoted


def _mixed_calls(op: Op, origin: MixedCalls | None) -> MixedCalls | None:
    """`origin` is that of the op that it was derived from."""
    kernel = op.formula
    assert kernel
    kinds = {each.kind for each in op.all_dtypes}
    programs = {k: each for k, each in kernel.programs.items() if k >= Kind.FLOATING and k in kinds}
    masks = {name for each in programs.values() for name in each.typer.masks}
    promoted = op.tensors_by_name.keys() - kernel.unpromoted - masks
    candidates = promoted.intersection(origin.integers) if origin else promoted
    scalars = {name for name, kind in kernel.attributes.items() if kind is None}
    mixings = {kind: Mixing(each, candidates, scalars) for kind, each in programs.items()}

    def occurring(sets: Iterable[set[frozenset[str]]]) -> set[frozenset[str]]:
        return {each for each in chain(*sets) if _may_mix(op, kernel, each, promoted)}

    sensitive = occurring(each.sensitive_sets for each in mixings.values())
    # Only another tensor can make the kernel a half one.
    combined = occurring(each.combined_sets for each in mixings.values()) - {frozenset(promoted)}
    has_halves = any(d.name in _HALVES for d in op.all_dtypes)
    if has_halves and kernel.has_axes:  # its CPU kernel reads integers without rounding them
        sensitive |= combined & occurring(each.rounding_sets for each in mixings.values())
    elif has_halves and not _widens(kernel):
        sensitive |= combined
    if origin and not origin.exact_sets:
        sensitive.clear()
    names = set(chain(*sensitive, *combined))
    if sensitive:
        roots = tuple(root for each in programs.values() for root in each.outputs)
        names |= scalars & leaf_names(roots, ATTRIBUTE)
    if not (integers := tuple(each.name for each in op.arguments if each.name in names)):
        return None
    exact = _exact_op(op, mixings, integers) if sensitive else None
    return MixedCalls(integers, _smallest(sensitive), _widens(kernel), exact)


def mixed_calls(ops: Sequence[Op]) -> dict[str, MixedCalls]:
    """Return what each formula needs for such calls, by its name, if it needs anything."""
    found: dict[str, MixedCalls] = {}
    for op in sorted((op for op in ops if op.formula), key=lambda op: bool(op.derived_from)):
        origin = found.get(op.derived_from or "")
        if (origin or not op.derived_from) and (calls := _mixed_calls(op, origin)):
            found[op.name] = calls
    return found
