"""What an elementwise function is. functions.py has one row for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from opwright.compiler.ir.expr import Expr, Kind, interned
from opwright.compiler.ir.primitive import Elementwise, Groups

if TYPE_CHECKING:
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


class Only(NamedTuple):
    """A derivative that counts only where a condition holds.

    Elsewhere the argument is unused, as in a branch that `where` did not take.
    """

    condition: str
    gradient: str = "g"


#: A formula for each argument, or None for a zero.
Gradients = tuple[str | Only | None, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Elementwise):
    """C++ has it as an operator or in math.h, unless `definitions` stands in for it."""

    name: str
    gradients: Gradients
    #: Its value for real Python numbers.
    evaluate: Callable[..., Any]
    _: KW_ONLY
    complex_gradients: Gradients = ()
    #: Arguments are promoted to a common kind, which is at least this one.
    least: Kind = Kind.BOOL
    refuses: tuple[Kind, ...] = ()
    #: The result's kind is the common kind, but at most this one.
    gives: Kind = Kind.COMPLEX
    #: The formula that it stands for, by common kind.
    definitions: Mapping[Kind, str] = field(default_factory=dict)
    linear: Groups = ()
    cost: int = 1
    #: Whether runtime/inductor/tracing.py has a method that stands in for torch's function.
    has_own_trace: bool = False

    @property
    def arity(self) -> int:
        return len(self.gradients)

    def __call__(self, *args: Expr) -> Expr:
        return interned(self, args)

    def is_uniform(self, args: Sequence[Expr]) -> bool:
        return all(arg.uniform for arg in args)

    def parse(self, call: FormCall) -> Expr:
        return self(*call.operands(self))

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.call(self, args)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        is_complex = adjoints.typer.kind_of(node) == Kind.COMPLEX
        rules = (is_complex and self.complex_gradients) or self.gradients
        for arg, rule in zip(node.args, rules, strict=True):
            if rule:
                only = rule if isinstance(rule, Only) else Only("True", rule)
                adjoints.add_by_formula(arg, node, condition, gradient, only)

    def linear_in(self, node: Expr) -> Groups:
        return self.linear

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return f"{'on' if self.has_own_trace else 'torch'}.{self.name}({', '.join(args)})"
