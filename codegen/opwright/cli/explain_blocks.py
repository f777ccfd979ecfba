"""The part of `opwright explain` that shows the steps of a formula with matrix products."""

from collections.abc import Iterator

from opwright.base.block_table import Blocks, Step


def _described(blocks: Blocks, name: str) -> str:
    value = blocks.values[name]
    merged = f" ({value.merge} across blocks of {' '.join(value.over)})" if value.over else ""
    return f"{name} [{' '.join(value.axes)}]{merged}"


def _step(blocks: Blocks, step: Step) -> str:
    gives = ", ".join(_described(blocks, name) for name in step.gives)
    needs = dict.fromkeys(need for name in step.gives for need in blocks.values[name].needs)
    if step.kind == "product":
        return f"product of {' and '.join(step.takes)} gives {gives}"
    if step.gives[0] in blocks.checks:
        return "kernel checks an index"
    return f"{step.kind} of {', '.join(needs) or 'no tensor'} gives {gives}"


def block_lines(name: str, blocks: Blocks) -> Iterator[str]:
    yield f"blocks    {name}, along {' '.join(blocks.axes) or 'no axis'}"
    if triangle := blocks.triangle:
        yield f"{'':<9} a block of {triangle.row} skips what it hides along {triangle.column}"
    for number, step in enumerate(blocks.steps, 1):
        yield f"{f'step {number}':<9} {_step(blocks, step)}"
