"""The rule that `infer_meta.axes` implies."""

from collections.abc import Collection, Sequence
from typing import Any

from opwright.axes.binding import BoundAxes
from opwright.axes.model import ELLIPSIS, Decided, Size
from opwright.shapes.plan import Input
from opwright.spmd.rule import Dims, Layout, Rule, numbered
from opwright.spmd.specs import TensorSpec


def described(name: str, value: Any) -> Any:
    """An argument as `BoundAxes` takes it."""
    if isinstance(value, list):
        return [described(name, item) for item in value]
    return Input(name, value.shape, "") if isinstance(value, TensorSpec) else value


def axes_rule(
    bound: BoundAxes,
    sum_over: Collection[str],
    replicate: Collection[str],
    addends: Collection[str],
) -> Rule:
    # Counted from the end, as broadcasting aligns them.
    leading = numbered(len(bound.leading), ELLIPSIS)[::-1]
    lengths = dict(zip(leading, bound.leading, strict=True))

    def dims(items: Decided, shape: Sequence[int]) -> Dims:
        rest = leading[len(leading) - (len(shape) - len(items) + 1) :]
        found = [name for item in items for name in (rest if item == ELLIPSIS else [str(item)])]
        pairs = zip(found, shape, strict=True)
        return tuple(
            name if size == lengths.setdefault(name, size) else None for name, size in pairs
        )

    def layout(items: Decided, value: Any) -> Layout:
        if isinstance(value, list):
            return [dims(items, each.shape) for each in value]
        return dims(items, value.shape) if isinstance(value, Input) else None

    def expanded(names: Collection[str]) -> list[str]:
        return [each for each in lengths if (ELLIPSIS if each in leading else each) in names]

    inputs = [layout(items, bound.arguments[name]) for name, items in bound.inputs.items()]
    shapes = zip(bound.outputs, map(bound.shape, bound.outputs), strict=True)
    outputs: list[Layout] = [
        None if shape is None else dims(items, shape) for items, shape in shapes
    ]
    # A product, or a size that an attribute or a number fixes, would be wrong for a part.
    every = (item for items in (*bound.inputs.values(), *bound.outputs) for item in items)
    products = [each for each in every if isinstance(each, Size) and each.names != [str(each)]]
    fixed = {name for size in products for name in (str(size), *size.names)}
    fixed |= {name for name, value in bound.arguments.items() if isinstance(value, int)}
    return Rule(
        inputs,
        outputs,
        dict.fromkeys(expanded(sum_over), "sum"),
        replicated={*fixed, *expanded(replicate)},
        addends=[list(bound.inputs).index(name) for name in addends],
        sizes=lengths,
    )
