"""The rules that every kind of node has. Each is abstract, so a form cannot be made without one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, NoReturn

from opwright.compiler.ir.expr import Expr

if TYPE_CHECKING:  # a pass hands itself to the rule that it asks
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.shards import Shards
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall

#: Each group has the positions of some arguments.
Groups = tuple[tuple[int, ...], ...]


class Role(Flag):
    """What a node does along one axis."""

    #: Each position stays by itself.
    CARRIED = 0
    #: One element of the result reads many positions.
    REDUCED = auto()
    #: The result depends on the numbers of the positions.
    INDEXED = auto()
    #: Any position may read any other, so the axis cannot be split.
    WHOLE = auto()


class RefusedError(Exception):
    """A primitive does not take values of this kind. A `slip` says what was probably meant."""

    def __init__(self, message: str, hint: str = "", *, slip: str = "") -> None:
        super().__init__(message)
        self.hint, self.slip = hint, slip


class Primitive(ABC):
    """A kind of node. In a rule, `args` has the arguments as the pass has rewritten them."""

    name: str
    #: Roughly, its time as a multiple of an addition's.
    cost = 1
    #: How a call of it is written, with `{v}` for a value and `{n}` for an axis. Formulas cannot
    #: call a form that has none.
    usage = ""
    #: Whether several axes may stand where its usage has one.
    takes_several = False
    #: Whether the order of the axes in `over` means something.
    has_ordered_axes = False
    #: How many of its last arguments only say where the values go, or come from.
    positions = 0
    #: Whether an integer result is an int64, whatever the arguments are.
    widens = False

    def __repr__(self) -> str:
        return self.name

    def is_uniform(self, args: Sequence[Expr]) -> bool:
        """Whether attributes and sizes alone decide the node, so that no loop computes it."""
        return False

    @abstractmethod
    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        """Return the axes that the result varies along."""

    @abstractmethod
    def parse(self, call: "FormCall") -> Expr: ...

    @abstractmethod
    def infer(self, node: Expr, args: list[Expr], typer: "Typer") -> Expr:
        """Return the node with the conversions that its arguments need, and record its kind."""

    @abstractmethod
    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: "Adjoints") -> None:
        """Hand the arguments their parts of a gradient that counts where `condition` holds."""

    @abstractmethod
    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        """Return the condition under which each argument is used, given that of the node."""

    @abstractmethod
    def linear_in(self, node: Expr) -> Groups:
        """Return each group of arguments in which the node is linear while the others are fixed."""

    @abstractmethod
    def axis_role(self, node: Expr, axis: str) -> Role: ...

    @abstractmethod
    def on_shards(self, node: Expr, args: list[Expr], rank: "Shards") -> Expr:
        """Return what one rank computes, if the node does not carry an axis that is sharded."""

    @abstractmethod
    def lower(self, node: Expr, args: list[Expr], loops: "Elements") -> Expr:
        """Return the value at one point of the loops, in terms of loads and reductions."""

    @abstractmethod
    def to_torch(self, node: Expr, args: list[str]) -> str:
        """Return a call of torch, or of a method of `on`, which runtime/inductor/ defines."""

    def never(self, *_: Any, **__: Any) -> NoReturn:
        """Stands for the rule of a pass that runs only before this node is made, or after it."""
        raise AssertionError(f"a `{self.name}` node has reached a pass that it cannot reach")


class Elementwise(Primitive):
    """An element of its result reads only the same element of each argument."""

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return frozenset(over).union(*[each.axes for each in args])

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [used] * len(node.args)

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.CARRIED

    def on_shards(self, node: Expr, args: list[Expr], rank: "Shards") -> Expr:
        return node.with_args(args)

    def lower(self, node: Expr, args: list[Expr], loops: "Elements") -> Expr:
        return node.with_args(args)


def axes_with(role: Role, node: Expr) -> frozenset[str]:
    return frozenset(axis for axis in node.over if role & node.op.axis_role(node, axis))


def traced(method: str, *parts: object) -> str:
    """Return a call of a method of `on`. A tuple among `parts` has axes."""
    spelt = (", ".join(f'"{a}"' for a in p) if isinstance(p, tuple) else str(p) for p in parts)
    return f"on.{method}({', '.join(spelt)})"
