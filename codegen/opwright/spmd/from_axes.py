"""The rule that `infer_meta.axes` implies."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from opwright.axes.binding import decided, match_axes
from opwright.axes.syntax import ELLIPSIS, Size, parse_axes
from opwright.shapes.plan import Input, Meta
from opwright.spmd.rule import Dims, Layout, Rule, numbered
from opwright.spmd.specs import TensorSpec


def _described(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_described(name, item) for item in value]
    return Input(name, value.shape, "") if isinstance(value, TensorSpec) else value


def axes_rule(
    text: str,
    tensors: Sequence[str],
    arguments: Mapping[str, Any],
    sum_over: Collection[str],
    replicate: Collection[str],
    addends: Collection[str],
) -> Rule:
    axes, named = (
        parse_axes(text),
        {name: _described(name, value) for name, value in arguments.items()},
    )
    results = match_axes(axes, tensors, named, [None] * len(axes.outputs), "").outputs
    inputs = [decided(pattern, named) for pattern in axes.inputs]
    outputs = [decided(pattern, named) for pattern in axes.outputs]
    # A product, or a size that an attribute or a number fixes, would be wrong for a part.
    sizes = [item for items in (*inputs, *outputs) for item in items if isinstance(item, Size)]
    fixed = {name for size in sizes for name in size.names if len(size.factors) > 1}
    fixed |= {str(size) for size in sizes if len(size.factors) > 1 or not size.names}
    fixed |= {name for name, value in arguments.items() if isinstance(value, int)}
    lengths: dict[str, int] = {}

    def dims(items: Sequence[Size | str], shape: Sequence[int]) -> Dims:
        # Counted from the end, as broadcasting aligns them.
        rest = numbered(len(shape) - len(items) + 1, ELLIPSIS)[::-1]
        found = [name for item in items for name in (rest if item == ELLIPSIS else [str(item)])]
        pairs = list(zip(found, shape, strict=True))
        lengths.update(pair for pair in pairs if pair[1] != 1 or pair[0] not in lengths)
        return tuple(name if size == lengths[name] else None for name, size in pairs)

    def layout(items: Sequence[Size | str], value: Any) -> Layout:
        if isinstance(value, list):
            return [dims(items, each.shape) for each in value]
        return dims(items, value.shape) if isinstance(value, TensorSpec | Meta) else None

    def expanded(names: Collection[str]) -> list[str]:
        return [
            each for each in lengths if (ELLIPSIS if each.startswith(ELLIPSIS) else each) in names
        ]

    pairs = [(items, arguments[name]) for name, items in zip(tensors, inputs, strict=False)]
    for pair in pairs:  # finds the broadcast sizes, which the next pass compares with
        layout(*pair)
    layouts = [layout(*pair) for pair in pairs]
    return Rule(
        layouts,
        list(map(layout, outputs, results)),
        dict.fromkeys(expanded(sum_over), "sum"),
        replicated={*fixed, *expanded(replicate)},
        addends=[tensors.index(name) for name in addends],
        sizes=lengths,
    )
