"""Plans one call of any op, for the runtime and for `opwright explain`."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from opwright.spmd.call import Call
from opwright.spmd.engine import propagate
from opwright.spmd.from_axes import FromAxes, axis_of, doubts
from opwright.spmd.from_formula import FromFormula, Split, cheapest_split
from opwright.spmd.registration import GradientOf, RuleBook
from opwright.spmd.rule import dims_in, offers_of
from opwright.spmd.specs import Plan, TensorSpec, specs_in


@dataclass(frozen=True, slots=True)
class Plans:
    #: None if the op runs replicated.
    running: Plan | None = None
    #: If the op runs on whole axes that its spec leaves in doubt: the plan that places its results,
    #: and what the spec should say.
    final: Plan | None = None
    advice: Sequence[str] = ()
    #: For a tensor formula.
    split: Split | None = None


def _advice(
    book: RuleBook, op: str, arguments: Mapping[str, Any], tensors: Sequence[str], axes: Set[str]
) -> Iterator[str]:
    """Yield why the op runs on the whole of these `axes`, and what its spec should say."""
    match book.lines[op]:
        case FromAxes() as line:
            for axis, hint in doubts(line, line.bind(arguments, tensors)):
                if axis in axes:
                    yield (
                        f"runs on the whole axis `{axis}`, as its spec does not say that a "
                        f"part will do. Under `infer_meta`, {hint}."
                    )
        case GradientOf() as line if book.is_formula(line.op):
            yield (
                "runs on the whole tensors, as its spec does not say that parts will do. Under "
                "`infer_meta`, add `axes` with `split`, or an `spmd_rule`."
            )
        case GradientOf() as line:
            yield from _advice(book, line.op, *line.forward_arguments(arguments), axes)


def _by_rule(book: RuleBook, call: Call, *, trusting: bool) -> tuple[Plan | None, set[str]]:
    """Return the plan, and the axes that it shards."""
    # A Python number counts as a 0-d tensor that can never be Partial.
    numbers = [i for i, x in enumerate(call.inputs) if not isinstance(x, TensorSpec | list | None)]
    scalars = {call.tensors[index]: TensorSpec((), ()) for index in numbers}
    call = replace(call, arguments={**call.arguments, **scalars})
    if not (rule := book.rule(call.op, call.arguments, call.tensors, trusting=trusting)):
        return None, set()
    rule = replace(rule, linear=[each for each in rule.linear if set(each).isdisjoint(numbers)])
    plan = propagate(rule, call.mesh, call.inputs, differentiable=call.differentiable)
    sharded = {
        axis_of(name)
        for specs, layout in zip(plan.inputs, rule.inputs, strict=False)
        for name, _ in offers_of(*zip(specs_in(specs), dims_in(layout), strict=False))
    }
    inputs = [None if index in numbers else spec for index, spec in enumerate(plan.inputs)]
    return replace(plan, inputs=inputs), sharded


def plan_call(book: RuleBook, call: Call) -> Plans:
    """Raise ValueError if the op's rule does not fit the arguments."""
    line = book.lines[call.op]
    if isinstance(line, FromFormula):
        split = cheapest_split(line, call)
        return Plans(split.plan, split=split)
    # torch's own view ops make a view, and they are right on any shards.
    plan, _ = _by_rule(book, call, trusting=call.is_view)
    if plan and isinstance(line, FromAxes | GradientOf):
        final, axes = _by_rule(book, call, trusting=True)
        if final and final != plan:
            return Plans(plan, final, [*_advice(book, call.op, call.arguments, call.tensors, axes)])
    return Plans(plan)
