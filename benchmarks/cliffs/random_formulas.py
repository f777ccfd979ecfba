"""Random formulas with random layouts, dtypes and sizes. `BENCH_SEED` picks other ones."""

import math
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cliffs.cases import Case, Entry, Maker, chosen_rows, with_mean
from cliffs.random_trees import FAMILIES, Input, Tree
from measure import Row, is_chosen

_COUNT = 60
_DTYPES = ("float32", "float32", "float32", "bfloat16", "bfloat16", "float16")
_SIZES = (3, 4, 8, 17, 32, 64, 100, 128, 256, 500, 768, 1024, 4096)
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 2**20, 2**23


@dataclass(frozen=True)
class _Layout:
    #: The axes from the outermost in memory to the innermost.
    order: Sequence[str]
    #: How many elements lie unused after each row, as in a slice of a wider tensor.
    padding: int

    def __str__(self) -> str:
        return "".join(self.order) + ("+" if self.padding else "")


def _sizes(draw: random.Random) -> dict[str, int]:
    axes = "abcd"[: draw.choice([2, 2, 3, 3, 4])]
    while True:
        sizes = [draw.choice(_SIZES) for _ in axes[1:]]
        wanted = _FEWEST_ELEMENTS * (_MOST_ELEMENTS / _FEWEST_ELEMENTS) ** draw.random()
        if (rest := math.ceil(wanted / math.prod(sizes))) > 1:
            sizes.insert(draw.choice([0, draw.randrange(len(axes))]), rest)
            return dict(zip(axes, sizes, strict=True))


def _layouts(draw: random.Random, inputs: Sequence[Input]) -> list[_Layout]:
    """Most inputs share the order of the first, as the tensors of one model do."""
    axes = inputs[0].axes
    shared = axes if draw.random() < 0.5 else draw.sample(axes, len(axes))
    orders = [shared if draw.random() < 0.8 else draw.sample(axes, len(axes)) for _ in inputs]
    return [
        _Layout([axis for axis in order if axis in each.axes], 8 if draw.random() < 0.15 else 0)
        for each, order in zip(inputs, orders, strict=True)
    ]


def _tensor(make: Maker, input_: Input, layout: _Layout, sizes: Mapping[str, int]) -> Tensor:
    *outer, row = (sizes[axis] for axis in layout.order)
    if input_.positions_along:
        return make.integers(sizes[input_.positions_along], *outer, row)
    stored = make(*outer, row + layout.padding)[..., :row]
    return stored.permute([layout.order.index(axis) for axis in input_.axes])


def _entry(name: str, tree: Tree) -> Entry:
    patterns = ", ".join(" ".join(each.axes) for each in tree.inputs)
    infer_meta: dict[str, object] = {"axes": f"{patterns} -> {' '.join(tree.result_axes)}"}
    if listed := {each.name: "int64" for each in tree.inputs if each.positions_along}:
        infer_meta["dtypes"] = listed
    return {
        "op": name,
        "args": f"({', '.join(f'Tensor {each.name}' for each in tree.inputs)})",
        "output": "Tensor(out)",
        "infer_meta": infer_meta,
        "kernel": {"expr": tree.formula()},
        "backward": "auto",
    }


def random_case(seed: int, number: int) -> Case:
    draw = random.Random(f"{seed} {number}")
    family, dtype, sizes = draw.choice(FAMILIES), draw.choice(_DTYPES), _sizes(draw)
    tree = Tree(draw, family, list(sizes), sums=dtype != "float16")
    layouts = _layouts(draw, tree.inputs)
    names: dict[str, Any] = {"torch": torch, "F": functional, "__name__": __name__}
    exec(tree.torch_source(), names)
    shape = "x".join(map(str, sizes.values()))
    return Case(
        f"#{number:02} {family} {shape} {'/'.join(map(str, layouts))}",
        _entry(f"random_{number}", tree),
        names["plain"],
        lambda make: [
            _tensor(make, *pair, sizes) for pair in zip(tree.inputs, layouts, strict=True)
        ],
        dtype,
        target=0.7,
        # In torch 2.13, Inductor's scatter to a transposed tensor can crash the process.
        has_compiled_backward=family != "gather" or [*layouts[0].order] == [*sizes],
    )


def _cases() -> list[Case]:
    return [random_case(int(os.environ.get("BENCH_SEED", "0")), number) for number in range(_COUNT)]


def random_formulas(device: str) -> Iterator[Row]:
    rows = chosen_rows("random", _cases(), device)
    return with_mean("random formulas", rows, 1.5)


if __name__ == "__main__":  # prints the chosen formulas
    for case in _cases():
        if is_chosen(case.label):
            lines = case.entry["kernel"]["expr"].splitlines()
            print(case.label, case.entry["infer_meta"]["axes"], *lines, sep="\n  ")
