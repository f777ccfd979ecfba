"""One formula with its tensors listed in every order, each beside the fastest order."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations

from torch import Tensor

from cliffs.cases import BOTH, FORWARD, Case, Entry, load_ops, run_passes, verify
from cliffs.first_try import CASES
from measure import Row, in_turns, is_chosen
from passes import Function

_NAMES = (
    *("combine_experts", "embedding", "channels-last channel_norm", "dequantise int4"),
    *("convolution", "sum_experts", "int8 product", "matmul"),
)


def _tensors(entry: Entry) -> list[str]:
    """Return the names of the arguments, which in these formulas are all tensors."""
    return [each.removeprefix("Tensor ") for each in entry["args"].strip("()").split(", ")]


def _reordered(entry: Entry, order: Sequence[str]) -> Entry:
    inputs, results = entry["infer_meta"]["axes"].split(" -> ")
    patterns = dict(zip(_tensors(entry), inputs.split(", "), strict=True))
    axes = f"{', '.join(patterns[name] for name in order)} -> {results}"
    return entry | {
        "op": "_".join([entry["op"], *order]),
        "args": f"({', '.join(f'Tensor {name}' for name in order)})",
        "infer_meta": entry["infer_meta"] | {"axes": axes},
    }


def _by_name(op: Function, names: Sequence[str], *inputs: Tensor) -> object:
    return op(**dict(zip(names, inputs, strict=True)))


def _rows(case: Case, device: str, passes: Sequence[str]) -> Iterator[Row]:
    names = _tensors(case.entry)
    orders = list(permutations(names))
    wanted = [(replace(case, entry=_reordered(case.entry, order)), passes) for order in orders]
    functions = [partial(_by_name, op, names) for op in load_ops(wanted, device)]
    for which in passes:
        inputs, grads = case.operands(device, which)
        verify(functions, case.plain, inputs, grads)
        times = in_turns(*(partial(run_passes, each, inputs, grads) for each in functions))
        best = min(times, key=statistics.median)
        for order, own in zip(orders, times, strict=True):
            name = f"{case.name}({', '.join(order)}), {which}"
            yield Row("order", name, "the best order", "cost", 1.2, own, best)


def argument_orders(device: str) -> Iterator[Row]:
    for case in CASES:
        passes = [which for which in (FORWARD, BOTH) if is_chosen(case.label, which)]
        if passes and case.name in _NAMES and case.dtype == "float32":
            yield from _rows(case, device, passes)
