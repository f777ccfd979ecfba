"""The forms that give their argument without the axes `over`. Most are one row of a table."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce
from math import inf
from typing import TYPE_CHECKING, Any

from opwright.axes.shards import Merge
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import INPUT, ZERO, constant, size
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.ir.expr import Expr, Kind, interned, postorder
from opwright.compiler.ir.primitive import Groups, Primitive, Role, traced

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.shards import Shards
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


class Reduction(Primitive):
    takes_several = True

    def __call__(self, value: Expr, *, over: Iterable[str]) -> Expr:
        return interned(self, (value,), over=tuple(sorted(over)))

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return args[0].axes.difference(over)

    def parse(self, call: FormCall) -> Expr:
        axes = call.over(1)
        return self(call.value_along(axes), over=axes)

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [used_inside(node, used)]

    def linear_in(self, node: Expr) -> Groups:
        return ()

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.REDUCED if axis in node.over else Role.CARRIED

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("reduce", (self.name,), *args, node.over)


def used_inside(node: Expr, used: Expr) -> Expr:
    """Inside a form, the name of an axis that it consumes means another loop."""
    shadowed = used.axes.intersection(node.over)
    return ANY(used, over=shadowed) if shadowed else used


def is_source(node: Expr) -> bool:
    """Whether a loop reads its elements from memory or from an accumulator."""
    return node.op is INPUT or isinstance(node.op, Accumulating)


def is_computed(node: Expr) -> bool:
    """Whether it follows from positions, sizes and attributes alone."""
    return not any(map(is_source, postorder([node])))


def parts_along(roots: Iterable[Expr], axis: str) -> list[Expr]:
    """Return the nodes that a loop along `axis` computes anew in each turn."""
    return postorder(roots, lambda node: is_source(node) or axis not in node.axes)


def count(axes: Iterable[str], size_of: Callable[[str], Expr] = size) -> Expr:
    return reduce(fn.MULTIPLY, map(size_of, axes))


class Accumulating(Primitive):
    """A form that a loop computes term by term. The interpreter runs these three methods."""

    #: What `explain` and the generated code call it.
    word: str
    #: The type in include/opwright/tensor/ that does the same, by the kind of the terms.
    accumulators: Mapping[Kind, str]
    #: Whether the result is divided by the number of terms.
    averages = False
    #: Whether it has no value for an empty axis.
    needs_a_term = False
    #: Whether its results lie along `over[0]`, where the terms themselves decide on their places.
    makes_axis = False

    @abstractmethod
    def start(self, kind: Kind) -> Any: ...

    @abstractmethod
    def step(self, state: Any, term: Any, position: int) -> Any: ...

    def merged(self, first: Any, later: Any) -> Any:
        return self.step(first, later, 0)

    def finish(self, state: Any) -> Any:
        return state

    def laid_out(self, state: Any, size: int) -> list[int]:
        """Return the results of a form that `makes_axis`, and has them only at its end."""
        raise NotImplementedError


#: From a reduction's node, and the condition and the value of its gradient, those of its terms.
_Transpose = Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]


@dataclass(frozen=True, eq=False, repr=False)
class Reducer(Reduction, Accumulating):
    name: str
    #: The result for no terms, and the function that takes in one more.
    identity: float
    combine: Pointwise
    #: How the ranks merge their results. Sums can stay unmerged, as passes/partial_sums.py finds.
    merge: Merge
    transpose: _Transpose
    accumulators: Mapping[Kind, str]
    _: KW_ONLY
    word: str
    averages: bool = False
    needs_a_term: bool = False
    widens: bool = False
    usage: str = ""
    #: The reduction that it is for bools. With none, they count as integers.
    of_bools: Reduction | None = None

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        if (kind := typer.kind_of(args[0])) == Kind.BOOL and self.of_bools:
            return typer.lower(self.of_bools(*args, over=node.over))
        kind = max(kind, min(self.accumulators))
        return typer.finish(node.with_args([typer.widen(args[0], kind)]), kind, kind)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        (value,) = node.args
        adjoints.add(value, *self.transpose(node, condition, gradient), value.axes | {*node.over})

    def linear_in(self, node: Expr) -> Groups:
        return ((0,),) if self.merge == "sum" else ()

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        if self.merge != "sum":
            return rank.merged(node.with_args(args), rank.kind_of(node), self.merge, node.over)
        total = SUM(*args, over=node.over)
        return fn.DIVIDE(total, count(node.over, rank.size)) if self.averages else total

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        parts, exist = loops.parts(args[0], node.over), loops.exists(node.over)
        fixed = [axis for axis in node.over if axis in loops.counts]

        def combined(terms: Sequence[Expr]) -> Expr:
            total = terms[0]
            for term, exists in zip(terms[1:], exist[1:], strict=True):
                total = fn.WHERE(exists, self.combine(total, term), total)
            return fn.DIVIDE(total, count(fixed)) if self.averages and fixed else total

        value = combined(parts)
        if self is CENTRE and fixed:  # as `Centre` in accumulators.h does it
            pivot = fn.WHERE(fn.ISFINITE(parts[0]), parts[0], ZERO)
            near = fn.ADD(pivot, combined([fn.SUBTRACT(each, pivot) for each in parts]))
            is_outlier = fn.GREATER(fn.ABS(fn.SUBTRACT(value, pivot)), fn.ABS(value))
            value = fn.WHERE(is_outlier, value, near)
        return loops.accumulated(self, value, node.over)

    def to_torch(self, node: Expr, args: list[str]) -> str:
        if self is CENTRE:
            return traced("centre", *args, node.over)
        return traced("reduce", ((AMAX if self is PEAK else self).name,), *args, node.over)

    def nothing(self, kind: Kind) -> Expr:
        """Return a term that changes no result."""
        return constant(self.start(kind))

    def start(self, kind: Kind) -> Any:
        as_integer = int(max(-(2**63), min(self.identity, 2**63 - 1)))
        return self.identity if kind == Kind.FLOATING else as_integer

    def step(self, state: Any, term: Any, position: int) -> Any:
        return self.combine.evaluate(state, term)


class _Truth(Reduction):
    """`any` and `all`."""

    def __init__(self, name: str, merge: Merge) -> None:
        self.name, self.usage, self._merge = name, f"{name}({{v}}, over={{n}})", merge

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.finish(node.with_args([typer.call(fn.BOOL, args)]), Kind.BOOL, Kind.BOOL)

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        return rank.merged(node.with_args(args), Kind.BOOL, self._merge, node.over)

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        found = loops.typed(fn.FLOAT(args[0] if self is ANY else fn.NOT(*args)))
        test = fn.GREATER if self is ANY else fn.LESS_EQUAL
        return test(AMAX.lower(node, [found], loops), ZERO)

    vjp = Primitive.never  # a bool has no gradient


class _Position(Reduction, Accumulating):
    """The first position of an extreme, or of a NaN."""

    needs_a_term, widens, takes_several = True, True, False

    def __init__(self, name: str, extreme: Reducer, beats: Pointwise, accumulator: str) -> None:
        self.name, self.word, self.usage = name, name, f"{name}({{v}}, over={{n}})"
        self._extreme, self._beats = extreme, beats
        self.accumulators = _by_lanes(accumulator)

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        kind = max(typer.kind_of(args[0]), Kind.INTEGER)
        return typer.finish(node.with_args([typer.widen(args[0], kind)]), kind, Kind.INTEGER)

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.REDUCED | Role.INDEXED if axis in node.over else Role.CARRIED

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        """A later stage might round otherwise, so it compares only what this one has stored."""
        (axis,), kind, merge = node.over, rank.kind_of(node.args[0]), self._extreme.merge
        best = self._extreme(*args, over=node.over)
        own, overall = (rank.merged(best, kind, merge, over) for over in ((), node.over))
        position = rank.merged(node.with_args(args), Kind.INTEGER, merge, ())
        wins = fn.AND(fn.OR(fn.EQUAL(own, overall), fn.ISNAN(own)), fn.BOOL(size(axis)))
        offer = fn.WHERE(wins, rank.whole_position(position, axis), rank.size(axis))
        return rank.merged(offer, Kind.INTEGER, "min", node.over)

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        if node.over[0] not in loops.counts:
            return loops.accumulated(self, args[0], node.over)
        (best, *others), found = loops.parts(args[0], node.over), constant(0)
        for number, part in enumerate(others, 1):
            wins = fn.OR(self._beats(part, best), fn.GREATER(fn.ISNAN(part), fn.ISNAN(best)))
            best, found = fn.WHERE(wins, part, best), fn.WHERE(wins, constant(number), found)
        return fn.TO_LONG(found)

    def start(self, kind: Kind) -> Any:
        return self._extreme.start(kind), 0

    def step(self, state: Any, term: Any, position: int) -> Any:
        wins = self._beats.evaluate(term, state[0]) or (term != term and state[0] == state[0])
        return (term, position) if wins else state

    def merged(self, first: Any, later: Any) -> Any:
        return self.step(first, *later)

    def finish(self, state: Any) -> Any:
        return state[1]

    vjp = Primitive.never  # an integer has no gradient


class _LogSumExp(Reduction):
    name, usage = "logsumexp", "logsumexp({v}, over={n})"

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.record(node.with_args([typer.convert(args[0], Kind.FLOATING)]), Kind.FLOATING)

    vjp = on_shards = lower = Primitive.never  # passes/stable.py replaces it


class _Softmax(Reduction):
    """`exp(v) / sum(exp(v))`, which keeps its axes. passes/stable.py makes it."""

    name = "softmax"
    infer = _LogSumExp.infer

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return args[0].axes.union(over)

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        condition, gradient = fn.split_condition({*node.over}, condition, gradient)
        expected = SUM(fn.MULTIPLY(gradient, node), over=node.over)
        gradient = fn.MULTIPLY(node, fn.SUBTRACT(gradient, expected))
        adjoints.add(node.args[0], condition, gradient, node.axes)

    def total(self, node: Expr) -> Expr:
        return SUM(fn.EXP(*node.args), over=node.over)

    def with_total(self, node: Expr, total: Expr) -> Expr:
        return fn.MULTIPLY(fn.EXP(*node.args), fn.RECIPROCAL(total))

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        own = node.with_args(args)
        return self.with_total(own, rank.merged(self.total(own), Kind.FLOATING, "sum", node.over))

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        power = loops.typed(fn.EXP(*args))
        return fn.MULTIPLY(power, fn.RECIPROCAL(SUM.lower(node, [power], loops)))

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("share", *args, node.over)


def _by_lanes(template: str) -> dict[Kind, str]:
    return {Kind.INTEGER: f"{template}<Real, Long>", Kind.FLOATING: f"{template}<Real, Float>"}


def _to_each(node: Expr, condition: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    return condition, gradient


def _in_equal_parts(node: Expr, condition: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    return condition, fn.DIVIDE(gradient, count(node.over))


def _among_ties(node: Expr, condition: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    """A NaN equals nothing, and as in torch it makes the gradient of its whole row NaN."""
    is_tie = fn.EQUAL(node.args[0], node)
    share = fn.DIVIDE(gradient, SUM(fn.FLOAT(is_tie), over=node.over))
    return fn.AND(condition, fn.OR(is_tie, fn.ISNAN(node))), fn.MULTIPLY(share, is_tie)


def _times_the_others(node: Expr, condition: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    """Zeros are kept out of the quotient. A lone one stays a factor, for the second derivative."""
    (term,), one, over = node.args, constant(1.0), node.over
    is_zero = fn.EQUAL(term, ZERO)
    nonzero, zero = fn.WHERE(is_zero, one, term), fn.WHERE(is_zero, term, ZERO)
    count, lone = (fn.SUBTRACT(SUM(each, over=over), each) for each in (fn.FLOAT(is_zero), zero))
    zeros = fn.WHERE(fn.EQUAL(count, ZERO), one, fn.WHERE(fn.EQUAL(count, one), lone, ZERO))
    others = fn.MULTIPLY(fn.DIVIDE(PROD(nonzero, over=over), nonzero), zeros)
    return condition, fn.MULTIPLY(gradient, others)


def _extreme(name: str, word: str, merge: Merge, of_bools: Reduction) -> Reducer:
    identity, combine = (-inf, fn.MAXIMUM) if merge == "max" else (inf, fn.MINIMUM)
    return Reducer(
        name, identity, combine, merge, _among_ties, _by_lanes(word.title()),
        word=word, needs_a_term=True, usage=f"{word}({{v}}, over={{n}})", of_bools=of_bools,
    )  # fmt: skip


ANY, ALL = _Truth("any", "max"), _Truth("all", "min")
_SUMS = {Kind.INTEGER: "Count<Real>", Kind.FLOATING: "Sum<Real>"}
SUM = Reducer(
    "sum", 0.0, fn.ADD, "sum", _to_each, _SUMS, word="sum", usage="sum({v}, over={n})", widens=True
)
MEAN = replace(
    SUM, name="mean", word="mean", usage="mean({v}, over={n})", averages=True,
    transpose=_in_equal_parts, accumulators={Kind.FLOATING: "Sum<Real>"},
)  # fmt: skip
#: A mean that is then subtracted, and so must be exact for equal terms.
CENTRE = replace(
    MEAN, name="centre", usage="", merge="mean", accumulators={Kind.FLOATING: "Centre<Real>"}
)
PROD = Reducer(
    "prod", 1.0, fn.MULTIPLY, "product", _times_the_others, _by_lanes("Product"),
    word="prod", usage="prod({v}, over={n})", widens=True,
)  # fmt: skip
AMAX, AMIN = _extreme("amax", "max", "max", ANY), _extreme("amin", "min", "min", ALL)
#: A maximum that may overlook a NaN, and that is only the shift in front of an `exp`.
PEAK = replace(AMAX, name="peak", usage="", needs_a_term=False, accumulators=_by_lanes("Peak"))
ARGMAX = _Position("argmax", AMAX, fn.GREATER, "ArgMax")
ARGMIN = _Position("argmin", AMIN, fn.LESS, "ArgMin")
LOGSUMEXP, SOFTMAX = _LogSumExp(), _Softmax()

#: Those that a formula can call.
REDUCTIONS = (SUM, MEAN, PROD, LOGSUMEXP, ANY, ALL, ARGMAX, ARGMIN, AMAX, AMIN)
