"""The loop IR: all that a kernel does, as statements. A target only prints them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from opwright.compiler.ir.expr import Expr
from opwright.compiler.loops.masks import Bound
from opwright.compiler.loops.shifts import Shift
from opwright.compiler.loops.steps import Reduce, Step, Store

#: An estimate in additions: for each product of sizes, its factor.
Work = Mapping[tuple[str, ...], int]


@dataclass(frozen=True, slots=True)
class When:
    """Holds if the call wants one of `outputs`, if there are any, and has all of `options`."""

    outputs: tuple[str, ...] = ()
    options: tuple[tuple[Expr, bool], ...] = ()
    #: An output and an argument, which must not be the same memory.
    apart: tuple[str, ...] = ()
    #: In place of all that, tests of which one must hold.
    either: tuple["When", ...] = ()

    def __bool__(self) -> bool:
        return bool(self.outputs or self.options or self.apart or self.either)


@dataclass(frozen=True, slots=True)
class Let:
    """Computes values that the loops after it share."""

    values: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Line:
    """Makes a buffer that holds a value at each position of these axes."""

    purpose: str
    axes: tuple[str, ...]
    holds_integers: bool = False


@dataclass(frozen=True, slots=True)
class Allocate:
    """Makes room for the result of a reduction."""

    step: Reduce
    when: When


@dataclass(frozen=True, slots=True)
class Begin:
    step: Reduce
    when: When


@dataclass(frozen=True, slots=True)
class Finish:
    step: Reduce


@dataclass(frozen=True, slots=True)
class Do:
    """One step, outside any innermost loop."""

    step: Step
    when: When


@dataclass(frozen=True, slots=True)
class Threads:
    """The turns of a loop may run side by side, if each thread has its own `private` reductions."""

    work: Work
    private: tuple[Reduce, ...]
    #: The reductions to whose arrays they all add, since each turn has columns of its own.
    shared: tuple[Reduce, ...] = ()


@dataclass(frozen=True, slots=True)
class Prefetch:
    """What a pass asks the memory for, ahead of its use."""

    #: The tensors that it is about to reach itself.
    own: frozenset[str] = frozenset()
    #: Loads of the next turn of the loop along `row`, and the stores of the next pass.
    next_loads: tuple[Expr, ...] = ()
    next_stores: tuple[Store, ...] = ()
    row: str = ""
    #: Loads whose positions are those of the next turn already.
    taken: tuple[Expr, ...] = ()
    #: In a tile, the loads and stores that have a line for each turn along `row`.
    tiled: tuple[Expr | Store, ...] = ()
    #: Elsewhere, those whose lines a permuted tensor puts far apart along `row`.
    apart: tuple[Expr | Store, ...] = ()
    #: Whether it reaches its `own` from the end.
    is_backward: bool = False


@dataclass(frozen=True, slots=True)
class Pass:
    """An innermost loop, which runs a vector at a time. A turn computes before it stores.

    Like any loop, it keeps to its `bounds`, and to the tile of its axis if one is open.
    """

    axis: str
    steps: Mapping[Step, When]
    #: The values that it takes from a buffer, and those that it puts in one.
    reads: Mapping[Expr, Line] = field(default_factory=dict)
    keeps: Mapping[Expr, Line] = field(default_factory=dict)
    threads: Threads | None = None
    prefetch: Prefetch = Prefetch()
    #: How many vectors a turn takes.
    unroll: int = 1
    bounds: tuple[Bound, ...] = ()
    #: Whether its one step only stores what it loads.
    is_copy: bool = False
    #: The tests that hold on one side of a position along the axis, and nowhere else.
    edges: Mapping[Expr, Bound] = field(default_factory=dict)
    #: The tests that hold at one position only, as for a label, with that position.
    points: Mapping[Expr, Expr] = field(default_factory=dict)
    #: It is compiled once more for the calls that want all these outputs, and have these options.
    lighter: When | None = None
    #: The loads and scatters that slide with it, and what tests give where all those are in range.
    shifts: Mapping[Expr, Shift] = field(default_factory=dict)
    in_range: Mapping[Expr, bool] = field(default_factory=dict)
    #: "forward" or "backward", if a scan runs along it.
    direction: str = ""


@dataclass(frozen=True, slots=True)
class For:
    axis: str
    body: "Body"
    threads: Threads | None = None
    bounds: tuple[Bound, ...] = ()
    #: The values that each turn takes from a buffer.
    reads: Mapping[Expr, Line] = field(default_factory=dict)
    direction: str = ""
    #: A number that is positive in the turns that have work. A GPU tests many turns at once.
    live: Expr | None = None


@dataclass(frozen=True, slots=True)
class If:
    when: When
    body: "Body"


@dataclass(frozen=True, slots=True)
class Barrier:
    """The threads of a GPU's team wait for each other."""


Statement = Let | Line | Allocate | Begin | Finish | Do | Pass | For | If | Barrier
Body = tuple[Statement, ...]
