"""`scan`, and the running forms such as `cumsum`. A node's `value` says whether it runs backward.

Each node but that of `cumsum` gives the state *before* the step at a position, and the form that a
formula calls takes that step. The transpose of such a recurrence is the same recurrence in the
other direction, so a gradient of any order needs neither a shift nor a division.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import TYPE_CHECKING, Any

from opwright.axes.shards import Merge
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import CONSTANT, ZERO, constant, index, size
from opwright.compiler.forms.reductions import SUM, Accumulating, Reduction, used_inside
from opwright.compiler.forms.stack import STACK
from opwright.compiler.ir import ieee
from opwright.compiler.ir.expr import Expr, Kind, interned, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import Groups, Role, traced

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.derive import Adjoints
    from opwright.compiler.passes.shards import Shards
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall

#: The `text` of a node that computes the states of another again.
_REPEATED = "repeated"


class Running(Accumulating):
    """A state that takes in its arguments at each position along `over[0]`."""

    #: Whether its value at a position has taken in the arguments there.
    is_inclusive = False

    def __init__(self, word: str, name: str, identity: float, merge: Merge, rule: str) -> None:
        """`rule` is the type in include/opwright/forms/recurrences.h that takes a step."""
        self.word, self.name, self._identity, self._merge = word, name, identity, merge
        self.usage = f"{word}({{v}}, over={{n}})"
        lanes = {Kind.INTEGER: "Long", Kind.FLOATING: "Float"}
        self.accumulators = {kind: f"<Real, {each}, {rule}>" for kind, each in lanes.items()}

    def __call__(self, *terms: Expr, over: Iterable[str], reverse: bool) -> Expr:
        return interned(self, terms, value=reverse, over=tuple(over))

    @abstractmethod
    def stepped(self, state: Expr, *terms: Expr) -> Expr:
        """Return the state after one step."""

    def after_each(self, *terms: Expr, over: Sequence[str], reverse: bool) -> Expr:
        """Return what a formula means by its call."""
        node = self(*terms, over=over, reverse=reverse)
        return node if self.is_inclusive else self.stepped(node, *terms)

    def axes(self, args: Sequence[Expr], over: Sequence[str]) -> frozenset[str]:
        return frozenset(over).union(*(each.axes for each in args))

    def parse(self, call: FormCall) -> Expr:
        over, term = _over(call, 1, "reverse"), call.value(0)
        if not term.uniform:
            call.check_has(term, over)
        return _as_directed(call, lambda back: self.after_each(term, over=over, reverse=back))

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        kind = max(Kind.INTEGER, *map(typer.kind_of, args))
        return typer.record(node.with_args(typer.widen(each, kind) for each in args), kind)

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [used_inside(node, used)] * len(node.args)

    def linear_in(self, node: Expr) -> Groups:
        return ()

    def axis_role(self, node: Expr, axis: str) -> Role:
        return Role.INDEXED if axis in node.over else Role.CARRIED

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        carry = rank.carried(node, self._total(node, args, rank), self._merge, None)
        return self.stepped(carry, node.with_args(args))

    def _total(self, node: Expr, terms: Sequence[Expr], rank: Shards) -> Expr:
        """Return the state after all steps of a shard, which may have none."""
        states = self.after_each(*terms, over=node.over, reverse=bool(node.value))
        is_last = _is_first(node.over, reverse=not node.value)
        last = SUM(fn.WHERE(is_last, states, constant(0)), over=node.over)
        return fn.WHERE(fn.BOOL(size(*node.over)), last, constant(self.start(rank.kind_of(node))))

    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        if node.over[0] not in loops.counts:
            return loops.load(node.with_args(args))
        order = -1 if node.value else 1
        states = [constant(self.start(loops.kind_of(node)))]
        for _, terms in [*loops.unrolled(args, node.over)][::order]:
            states.append(self.stepped(states[-1], *terms))
        return STACK(*(states[1:] if self.is_inclusive else states[:-1])[::order], over=node.over)

    def to_torch(self, node: Expr, args: list[str]) -> str:
        return traced("running", (self.word, *node.over), *args, f"reverse={node.value}")

    def start(self, kind: Kind) -> Any:
        as_integer = int(max(-(2**63), min(self._identity, 2**63 - 1)))
        return self._identity if kind == Kind.FLOATING else as_integer


def _over(call: FormCall, count: int, *options: str) -> list[str]:
    """Return the axis. Beside `over=`, an unknown keyword cannot be meant as a dim."""
    given = {each.arg: each for each in call.node.keywords}
    for name, keyword in given.items() if "over" in given else ():
        if name not in ("over", *options):
            hint = f"beside `over=`, it takes only {' and '.join(f'`{each}=`' for each in options)}"
            message = f"`{call.name}` has no `{name or '**'}`"
            raise call.mistake("formula-syntax", message, keyword, hint)
    return call.over(count, *options)


def _as_directed(call: FormCall, build: Callable[[bool], Expr]) -> Expr:
    """An attribute may decide the direction."""
    reverse = call.option("reverse") or constant(False)
    if not reverse.uniform:
        given = next(each for each in call.node.keywords if each.arg == "reverse")
        hint = "write `reverse=true`, or give it a `bool` attribute"
        raise call.mistake("formula-type", "`reverse` cannot depend on a tensor", given, hint)
    if reverse.op is CONSTANT:
        return build(bool(reverse.value))
    return fn.WHERE(reverse, build(True), build(False))


def _is_first(over: Sequence[str], *, reverse: bool) -> Expr:
    return fn.EQUAL(index(*over), fn.SUBTRACT(size(*over), constant(1)) if reverse else constant(0))


def _adjoint(node: Expr, decay: Expr, condition: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    """Return the gradient of the state after each step, if the steps scale the state by `decay`."""
    condition, gradient = fn.split_condition({*node.over}, condition, gradient)
    return condition, SCAN(decay, gradient, over=node.over, reverse=not node.value)


class _Sum(Running):
    is_inclusive = widens = True

    def stepped(self, state: Expr, *terms: Expr) -> Expr:
        return fn.ADD(state, *terms)

    def step(self, state: Any, term: Any, position: int) -> Any:
        return state + term[0]

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        condition, gradient = fn.split_condition({*node.over}, condition, gradient)
        later = self(gradient, over=node.over, reverse=not node.value)
        adjoints.add(node.args[0], condition, later, node.axes)

    def linear_in(self, node: Expr) -> Groups:
        return ((0,),)


class _Product(Running):
    widens = True

    def stepped(self, state: Expr, *terms: Expr) -> Expr:
        return fn.MULTIPLY(state, *terms)

    def step(self, state: Any, term: Any, position: int) -> Any:
        return state * term[0]

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        condition, later = _adjoint(node, node.args[0], condition, gradient)
        adjoints.add(node.args[0], condition, fn.MULTIPLY(later, node), node.axes)


class _Extreme(Running):
    """A NaN wins, and of equal terms the later one."""

    def _wins(self, state: Expr, term: Expr) -> Expr:
        reaches = fn.GREATER_EQUAL if self is CUMMAX else fn.LESS_EQUAL
        return fn.OR(reaches(term, state), fn.ISNAN(term))

    def stepped(self, state: Expr, *terms: Expr) -> Expr:
        return fn.WHERE(self._wins(state, *terms), *terms, state)

    def step(self, state: Any, term: Any, position: int) -> Any:
        return (ieee.maximum if self is CUMMAX else ieee.minimum)(state, *term)

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        counted = super().infer(node, args, typer)
        is_bool = typer.kind_of(args[0]) == Kind.BOOL
        return typer.lower(fn.GREATER(counted, constant(0))) if is_bool else counted

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        wins = self._wins(node, *node.args)
        condition, later = _adjoint(node, fn.WHERE(wins, ZERO, constant(1.0)), condition, gradient)
        adjoints.add(node.args[0], fn.AND(condition, wins), later, node.axes)


class _Linear(Running):
    """Its arguments are the factor and the term of each step. Its state starts at zero."""

    widens = True

    def __init__(self) -> None:
        super().__init__("scan", "state_before", 0.0, "state", "Linear")
        self.usage = "scan(a, b, over={n})"

    def stepped(self, state: Expr, *terms: Expr) -> Expr:
        return fn.ADD(fn.MULTIPLY(terms[0], state), terms[1])

    def step(self, state: Any, term: Any, position: int) -> Any:
        return term[0] * state + term[1]

    def parse(self, call: FormCall) -> Expr:
        over = _over(call, 2, "start", "reverse")
        factor, term, start = call.value(0), call.value(1), call.option("start")
        if not (factor.uniform and term.uniform):
            call.check_has(fn.MULTIPLY(factor, term), over)
        if start and over[0] in start.axes:
            given = next(each for each in call.node.keywords if each.arg == "start")
            message = f"`start` comes before all positions, so it cannot have the axis `{over[0]}`"
            hint = f"pick one position with `take(v, 0, over={over[0]})`"
            raise call.mistake("formula-axes", message, given, hint)

        def build(reverse: bool) -> Expr:
            terms = factor, term
            if start and start is not constant(0):
                terms = self._entered(start, factor, term, _is_first(over, reverse=reverse))
            return self.after_each(*terms, over=over, reverse=reverse)

        return _as_directed(call, build)

    def _entered(self, start: Expr, factor: Expr, term: Expr, is_first: Expr) -> tuple[Expr, Expr]:
        """Return the arguments with which the first step goes from zero to where `start` leads."""
        first = self.stepped(start, factor, term)
        return fn.WHERE(is_first, constant(0), factor), fn.WHERE(is_first, first, term)

    def on_shards(self, node: Expr, args: list[Expr], rank: Shards) -> Expr:
        (factor, term), is_first = args, _is_first(node.over, reverse=bool(node.value))
        product = CUMPROD._total(node, [factor], rank)
        carry = rank.carried(node, self._total(node, args, rank), self._merge, product)
        return fn.WHERE(
            is_first, carry, node.with_args(self._entered(carry, factor, term, is_first))
        )

    def vjp(self, node: Expr, condition: Expr, gradient: Expr, adjoints: Adjoints) -> None:
        factor, term = node.args
        condition, later = _adjoint(node, factor, condition, gradient)
        adjoints.add(term, condition, later, node.axes)
        adjoints.add(factor, condition, fn.MULTIPLY(later, node), node.axes)

    def linear_in(self, node: Expr) -> Groups:
        return ((1,),)


class _LogSum(_Sum):
    """`logcumsumexp`, which has no node. It is a scan of powers, shifted by a running maximum."""

    def after_each(self, *terms: Expr, over: Sequence[str], reverse: bool) -> Expr:
        # A shift that moved at each step would let the rounding errors of the factors pile up.
        value = fn.FLOAT(*terms)
        level = fn.DETACH(fn.TRUNC(value))
        before = fn.DETACH(CUMMAX(level, over=over, reverse=reverse))
        top = fn.MAXIMUM(before, level)
        shift = fn.WHERE(fn.ISINF(top), ZERO, top)
        decay = fn.WHERE(fn.LESS(before, top), fn.EXP(fn.SUBTRACT(before, top)), constant(1.0))
        power = fn.EXP(fn.SUBTRACT(value, shift))
        return fn.ADD(shift, fn.LOG(SCAN.after_each(decay, power, over=over, reverse=reverse)))


CUMSUM = _Sum("cumsum", "cumsum", 0.0, "sum", "Adding")
CUMPROD = _Product("cumprod", "product_before", 1.0, "product", "Multiplying")
CUMMAX = _Extreme("cummax", "max_before", -inf, "max", "Highest")
CUMMIN = _Extreme("cummin", "min_before", inf, "min", "Lowest")
SCAN, LOGCUMSUMEXP = _Linear(), _LogSum("logcumsumexp", "logcumsumexp", -inf, "sum", "")

#: Those that a formula can call.
SCANS = (CUMSUM, CUMPROD, CUMMAX, CUMMIN, SCAN, LOGCUMSUMEXP)


def is_repeated(node: Expr) -> bool:
    return isinstance(node.op, Running) and node.text == _REPEATED


def scans_in(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in postorder(roots) if isinstance(node.op, Running)]


def wide_scans(roots: Iterable[Expr], frame: Frame) -> list[Expr]:
    """Return the scans that have more states than any tensor has elements, as Mamba's does."""
    patterns = [*frame.inputs.values(), *frame.outputs.values()]
    return [
        node
        for node in scans_in(roots)
        if node.over[0] not in frame.counts
        and not any(map(node.axes.difference(frame.counts).issubset, patterns))
    ]


def with_repeated_scans(roots: Sequence[Expr], frame: Frame) -> dict[Expr, Expr]:
    """Give a second run of a wide scan to each reader that waits for more than the scan does.

    The states would otherwise be stored until the reductions that it waits for are complete.
    """
    wide, new = set(wide_scans(roots, frame)), dict[Expr, Expr]()
    kept = {axis for node in wide for axis in node.axes.difference(node.over, frame.counts)}
    awaited: dict[Expr, frozenset[Expr]] = {}

    def is_complete(node: Expr) -> bool:
        return isinstance(node.op, Reduction | Accumulating) and not isinstance(node.op, Running)

    def rebuilt(reader: Expr) -> Expr:
        own = dict[Expr, Expr]()
        for node in [*postorder(reader.args, is_complete), reader]:
            args = tuple(own.get(arg) or new[arg] for arg in node.args)
            text = _REPEATED if node in wide and awaited[reader] - awaited[node] else node.text
            own[node] = interned(node.op, args, node.name, node.value, text, node.over)
            new.setdefault(node, own[node])
        return own[reader]

    for node in postorder(roots):
        reductions = (a for a in node.args if is_complete(a) and kept & {*a.over})
        awaited[node] = frozenset(reductions).union(*(awaited[arg] for arg in node.args))
        if is_complete(node) or node in roots:
            new[node] = rebuilt(node)
    return new
