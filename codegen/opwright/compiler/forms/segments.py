"""Reductions by position, as in `sum(v, over=t, by=i, into=n)`. Typing makes them scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import inf, nan
from typing import TYPE_CHECKING

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import cast
from opwright.compiler.forms.gather import (
    SCATTER_ADD,
    SCATTER_MAX,
    SCATTER_MIN,
    TAKE,
    Scatter,
    read_position,
)
from opwright.compiler.forms.leaves import INDEX, INPUT, ZERO, constant
from opwright.compiler.ir.expr import Expr, Kind, interned, postorder
from opwright.compiler.ir.primitive import Primitive

if TYPE_CHECKING:
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


class _Terms:
    """The typed parts of one call."""

    def __init__(self, value: Expr, position: Expr, over: Sequence[str], typer: Typer) -> None:
        self._position, self._over, self.typer = position, over, typer
        # A value that has the result's axis counts at its own position there.
        self.value = typer.lower(self.at(value) if over[0] in value.axes - {*over[1:]} else value)
        self.kind = typer.kind_of(self.value)

    def at(self, results: Expr) -> Expr:
        """Return, for each term, the result that it goes to."""
        return TAKE(results, self._position, over=self._over[:1])

    def scattered(self, op: Scatter, terms: Expr) -> Expr:
        kind = max(self.typer.kind_of(self.typer.lower(terms)), Kind.INTEGER)
        counted = fn.WHERE(self._position.args[0], terms, op.nothing(kind))
        return op(counted, self._position, over=self._over)


def _sum(terms: _Terms) -> Expr:
    return terms.scattered(SCATTER_ADD, terms.value)


def _mean(terms: _Terms) -> Expr:
    total, count = (terms.scattered(SCATTER_ADD, fn.FLOAT(x)) for x in (terms.value, constant(1)))
    return fn.WHERE(fn.EQUAL(count, ZERO), constant(nan), fn.DIVIDE(total, count))


def _logsumexp(terms: _Terms) -> Expr:
    top = terms.scattered(SCATTER_MAX, value := fn.FLOAT(terms.value))
    shift = fn.DETACH(fn.WHERE(fn.ISINF(top), ZERO, top))
    total = terms.scattered(SCATTER_ADD, fn.EXP(fn.SUBTRACT(value, terms.at(shift))))
    return fn.ADD(shift, fn.WHERE(fn.EQUAL(total, ZERO), constant(-inf), fn.LOG(total)))


def total_in_log_sum(node: Expr) -> Expr | None:
    """If `node` is what `_logsumexp` gives, return its sum of powers."""
    match [part.op for part in (node, *node.args)]:
        case [fn.ADD, fn.DETACH, fn.WHERE]:
            shift, (test, empty, log) = node.args[0].args[0], node.args[1].args
            is_top = shift.op is fn.WHERE and shift.args[2].op is SCATTER_MAX
            if is_top and log.op is fn.LOG and empty is constant(-inf):
                return log.args[0] if test is fn.EQUAL(log.args[0], ZERO) else None
    return None


def _narrowed(value: Expr, typer: Typer) -> Callable[[Expr], Expr] | None:
    """Return the cast to the dtype that an integer has in torch, unless that is surely int64."""
    leaves = [each for each in postorder([value]) if each.op in (INPUT, INDEX)]
    is_own = all(each.op is INPUT and typer.frame.words(each.name) == {""} for each in leaves)
    model = typer.width_of(value)
    if leaves and is_own and typer.kind == Kind.INTEGER and not (model and model.args):
        return cast
    return partial(cast, dtype=model.text, like=model.name) if model else None


def _extreme(op: Scatter, terms: _Terms) -> Expr:
    found = terms.scattered(op, terms.value)
    if terms.kind == Kind.BOOL:
        return fn.GREATER(found, constant(0))
    if terms.kind == Kind.FLOATING or not (narrowed := _narrowed(terms.value, terms.typer)):
        return found
    # Of the limits of all widths, a cast wraps those that are too wide towards zero.
    ends = (-(2**bits) if op is SCATTER_MAX else 2**bits - 1 for bits in (7, 15, 31, 63))
    limit = reduce(
        fn.MINIMUM if op is SCATTER_MAX else fn.MAXIMUM, map(narrowed, map(constant, ends))
    )
    return fn.WHERE(fn.EQUAL(found, op.nothing(Kind.INTEGER)), limit, found)


class _ByPosition(Primitive):
    """Its arguments are the terms and their positions. `over` starts with the axis of `into`."""

    takes_several = has_ordered_axes = True
    positions = 1

    def __init__(self, word: str, result: Callable[[_Terms], Expr]) -> None:
        self.name, self._result = f"{word}_by", result
        self.widens = word == "sum"
        self.usage = f"{word}({{v}}, over={{n}}, by=i, into=m)"

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        value, position = args
        given = value.axes.union(*(each.axes for each in position.args))
        return given.difference(over[1:]) | {over[0]}

    def parse(self, call: FormCall) -> Expr:
        call = replace(call, usage=self.usage)
        summed, axis = call.over(1, "by", "into", "where"), call.axis_after("into")
        if not (index := call.option("by")):
            raise call.misuse(f"`{call.name}` needs `by=` beside `into=`")
        value, position = call.value(0), read_position(call, index, axis, summed)
        call.check_has(reduce(fn.ADD, position.args, value), summed)
        return interned(self, (value, position), over=(axis, *sorted(summed)))

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.lower(self._result(_Terms(args[0], args[1], node.over, typer)))

    uses = SCATTER_ADD.uses
    axis_role = SCATTER_ADD.axis_role
    vjp = linear_in = on_shards = lower = to_torch = Primitive.never


_RESULTS: dict[str, Callable[[_Terms], Expr]] = {
    "sum": _sum,
    "mean": _mean,
    "logsumexp": _logsumexp,
    "max": partial(_extreme, SCATTER_MAX),
    "min": partial(_extreme, SCATTER_MIN),
}
BY_POSITION = {word: _ByPosition(word, result) for word, result in _RESULTS.items()}
