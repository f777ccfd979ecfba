"""The view of a package's `_steps.py`: each formula as steps that a compiler can trace."""

from dataclasses import dataclass

from opwright.emit.text import origin, python_literal
from opwright.formula.expr import Expr, Kind, postorder
from opwright.formula.lower import Program
from opwright.names import python_name
from opwright.spec.model import Library, Op

# Inductor's remainders lose digits for floats. For integers, its versions of all these differ from
# ours at a zero divisor, or far out of range.
_UNSAFE = frozenset({"floor_divide", "remainder", "fmod"})
_UNSAFE_FOR_INTEGERS = frozenset({"pow", "shift_left", "shift_right"})


@dataclass(frozen=True, slots=True)
class StepsView:
    origin: str
    key: str
    steps: tuple[str, ...]
    outputs: str


def _is_traceable(program: Program) -> bool:
    """Inductor generates no code for complex numbers."""
    kind_of = program.typer.kind_of
    return not any(
        kind_of(node) == Kind.COMPLEX
        or node.op in _UNSAFE
        or (kind_of(node) == Kind.INTEGER and node.op in _UNSAFE_FOR_INTEGERS)
        for node in postorder(program.outputs)
    )


def _view(op: Op, program: Program) -> StepsView:
    numbers = {node: number for number, node in enumerate(postorder(program.outputs))}

    def step(node: Expr) -> str:
        leaf = node.value if node.op == "constant" else python_name(node.name)
        parts: list[object] = [numbers[arg] for arg in node.args] if node.args else [leaf]
        return python_literal((program.typer.kind_of(node).label, node.op, *parts))

    key = python_literal((op.name, program.typer.kind.label))
    outputs = python_literal(tuple(numbers[each] for each in program.outputs))
    return StepsView(origin(op), key, tuple(map(step, numbers)), outputs)


def steps_view(library: Library) -> tuple[StepsView, ...]:
    return tuple(
        _view(op, program)
        for op in library.ops
        if op.formula and not op.has_side_effects
        for kind, program in op.formula.programs.items()
        if kind != Kind.COMPLEX and _is_traceable(program)
    )
