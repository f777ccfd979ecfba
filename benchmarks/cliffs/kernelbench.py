"""The ops of examples/kernelbench beside the faster of eager torch and Inductor.

As in KernelBench, only the forward pass counts.
"""

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml

from cliffs.cases import Entry, verify
from measure import Row, in_turns, is_chosen, mean_speed
from opwright.project import open_project
from opwright.project.loading import import_files
from opwright.runtime.building.ahead import build_kernels
from opwright.runtime.library import kernel_sources
from opwright.spec.link.selection import Selection
from passes import Function, compiled

_FOLDER = Path(__file__).resolve().parents[2] / "examples" / "kernelbench"
_LEVELS = (1, 2)
_LEAST, _MEAN, _MEAN_AT_16M = 0.85, 1.2, 1.4


@dataclass(frozen=True)
class _Result:
    row: Row
    beats_eager: bool


def _entries(level: int) -> list[Entry]:
    text = (_FOLDER / "specs" / f"level{level}_ops.yaml").read_text(encoding="utf-8")
    return list(yaml.safe_load(text))


def _chosen_ops(level: int) -> list[str]:
    names = (entry["op"] for entry in _entries(level) if entry.get("public", True))
    return [name for name in names if is_chosen(f"level {level}", name)]


def _library(names: Sequence[str], device: str) -> Any:
    """Only these ops are generated, and only their forward kernels are compiled."""
    entries = (entry for level in _LEVELS for entry in _entries(level))
    needed = [each for each in entries if each["op"] in names or not each.get("public", True)]
    project = replace(open_project(_FOLDER), text=yaml.safe_dump(needed, sort_keys=False))
    generated = project.generate(_FOLDER, Selection(tuple(names), (device,), ("float32",)))
    library = import_files(project.package, generated.files)
    forwards = {op.name: op.formula for op in generated.library.ops if not op.is_backward}
    # At these sizes, a formula with a product runs in blocks, and not as its own kernel.
    kernels = (
        rf"_block\d+_{name}" if formula and formula.has_products else name
        for name, formula in forwards.items()
    )
    is_needed = re.compile("|".join(kernels)).fullmatch
    build_kernels([each for each in kernel_sources(project.package, device) if is_needed(each.op)])
    return library


def _contest(
    title: str, name: str, op: Function, problem: Any, device: str, target: float
) -> _Result | None:
    """Return None if the op's values are wrong."""
    inputs = problem.inputs(device)
    repeatable, twin = problem.comparable(op)
    try:
        verify([repeatable], twin, inputs, [])
    except AssertionError as error:
        print(f"{title}, {name} is WRONG: {error}")
        return None
    functions = op, problem.twin, compiled(problem.twin)
    ours, eager, inductor = in_turns(*(partial(each, *inputs) for each in functions))
    to_eager = Row(title, name, "eager", "speed", target, ours, eager)
    is_eager_faster = statistics.median(eager) <= statistics.median(inductor)
    row = to_eager if is_eager_faster else replace(to_eager, peer_name="Inductor", peer=inductor)
    return _Result(row, to_eager.ratio > 1)


def _summary(title: str, count: int, results: Mapping[str, _Result], level1: Any) -> Iterator[Row]:
    faster = sum(each.beats_eager for each in results.values())
    yield Row(title, "right", "all", "share", 1, [len(results)], [count], "cases")
    yield Row(title, "faster than eager torch", "all", "share", 0, [faster], [count], "cases")
    for label, names, target in (
        ("all", results.keys(), 0),
        ("convolutions", results.keys() & level1.CONVOLUTIONS, 0),
        ("with a target", results.keys() - level1.CONVOLUTIONS, _MEAN),
        ("at 16M elements", results.keys() & level1.AT_16M_ELEMENTS, _MEAN_AT_16M),
    ):
        if rows := [results[name].row for name in names]:
            mean = mean_speed(f"{title}, {label}", rows, target)
            yield replace(mean, peer_name="the faster peer")


def kernelbench(device: str) -> Iterator[Row]:
    chosen = {level: names for level in _LEVELS if (names := _chosen_ops(level))}
    if not chosen:
        return
    library = _library([name for names in chosen.values() for name in names], device)
    twins = {level: import_module(f"{library.__name__}.level{level}") for level in _LEVELS}
    for level, names in chosen.items():
        title, results = f"KernelBench level {level}", {}
        for name in names:
            op, problem = getattr(library, name), twins[level].PROBLEMS[name]
            is_convolution = name in twins[1].CONVOLUTIONS
            own, target = (f"{title}, convolutions", 0) if is_convolution else (title, _LEAST)
            if result := _contest(own, name, op, problem, device, target):
                results[name] = result
                yield result.row
        yield from _summary(title, len(names), results, twins[1])
