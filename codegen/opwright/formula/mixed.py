"""Keeps integer tensors exact in a kernel for floats, as in `where(ids == pad, 0, x)`.

A kernel reads all promoted operands as floats, and which of them are integers is known only at a
call. So a formula that could tell has an *exact form*, which gets each such operand a second time
if it is an integer, and computes on integers wherever all that it combines are.
"""

from collections.abc import Mapping, Sequence, Set
from functools import partial, reduce

from opwright.formula.expr import (
    TRUE,
    Expr,
    Kind,
    attribute,
    call,
    constant,
    postorder,
    present,
    tensor,
)
from opwright.formula.functions import COMPARISONS
from opwright.formula.lower import Program

_DIVISIONS = frozenset({"floor_divide", "remainder", "fmod"})
_ARITHMETIC = _DIVISIONS | {
    *("add", "subtract", "multiply", "negative", "abs", "sign", "maximum", "minimum", "clamp"),
    *("relu", "floor", "ceil", "round", "trunc", "detach"),
}
_CONVERSIONS = frozenset({"to_floating", "to_complex", "rounded"})
_MOVES = frozenset({"take", "unstack"})
# Even bfloat16 holds all integers up to here, and so keeps the others on their side of these.
_SMALL = 128
_NO_OVERFLOW = 2.0**62


def _is_whole(node: Expr) -> bool:
    value = node.value
    return node.op == "constant" and not value.imag and value.real % 1 == 0 and abs(value) < 2**63


def _is_small(node: Expr) -> bool:
    number = node.args[0] if node.op in _CONVERSIONS else node
    return number.op == "constant" and abs(number.value) <= _SMALL


def _is_exact(rounded: Expr) -> bool:
    return _is_small(rounded) and _is_whole(rounded.args[0])


def _value_args(node: Expr) -> tuple[Expr, ...]:
    return (
        node.args[1:] if node.op == "where" else node.args[:1] if node.op in _MOVES else node.args
    )


def depends_on_dtype(program: Program) -> bool:
    """Whether the kernel of a wider dtype would round otherwise."""
    nodes = postorder(program.outputs)
    return any(
        (node.op == "cast" and not (node.name or node.text))
        or (node.op == "rounded" and not _is_exact(node))
        for node in nodes
    )


class Mixing:
    """Finds where a program would notice that some of the tensors `promoted` are integers."""

    def __init__(self, program: Program, promoted: Set[str], scalars: Set[str]) -> None:
        self._program, self._typer, self._scalars = program, program.typer, scalars
        self._nodes = postorder(program.outputs)
        #: For each node, the promoted tensors that it reads as values, and not in a condition.
        self._reads: dict[Expr, frozenset[str]] = {}
        #: The nodes that torch would compute as integers, if those tensors are integers.
        self._whole: set[Expr] = set()
        for node in self._nodes:
            is_promoted = node.op == "tensor" and node.name in promoted
            parts = (self._reads[arg] for arg in _value_args(node))
            self._reads[node] = frozenset([node.name] if is_promoted else []).union(*parts)
            if self._typer.kind_of(node) <= Kind.INTEGER:
                self._reads[node] = frozenset()
            if is_promoted or self._may_be_whole(node):
                self._whole.add(node)

    def _may_be_whole(self, node: Expr) -> bool:
        if self._typer.kind_of(node) <= Kind.INTEGER or _is_whole(node):
            return True
        if node.op == "attribute":
            return node.name in self._scalars
        keeps_whole = node.op in _ARITHMETIC | _CONVERSIONS | _MOVES or node.op == "where"
        return keeps_whole and self._whole.issuperset(_value_args(node))

    def _inputs(self, node: Expr) -> frozenset[str]:
        return frozenset[str]().union(*(self._reads[arg] for arg in _value_args(node)))

    def _is_sensitive(self, node: Expr) -> bool:
        """Whether a last digit of an integer can change the result by more than a rounding."""
        args = node.args
        if not self._whole.issuperset(args):
            return False
        if node.op in COMPARISONS:
            is_plain = any(map(_is_small, args)) and all(
                a.op == "tensor" or a.uniform for a in args
            )
            return not is_plain and args[0] is not args[1]
        may_cancel = node.op == "subtract" or (node.op == "add" and any(a.uniform for a in args))
        return node.op in (*_DIVISIONS, "truncated") or (
            may_cancel and not any(map(_is_small, args))
        )

    @property
    def sensitive_sets(self) -> set[frozenset[str]]:
        """The sets of tensors that need the exact form if they are all integers."""
        return {self._inputs(node) for node in self._nodes if self._is_sensitive(node)} - {
            frozenset()
        }

    @property
    def rounding_sets(self) -> set[frozenset[str]]:
        """The tensors beside which a half kernel would round a number, to compare the two."""
        rounds = (
            n for n in self._nodes if any(a.op == "rounded" and not _is_exact(a) for a in n.args)
        )
        return set(map(self._inputs, rounds)) - {frozenset()}

    @property
    def combined_sets(self) -> set[frozenset[str]]:
        """The sets of tensors that some function reads with no other tensor."""
        calls = (node for node in self._nodes if node.args and node.op != "where")
        return {self._inputs(node) for node in calls} - {frozenset()}

    def exact_outputs(self, seconds: Mapping[str, str]) -> tuple[Expr, ...]:
        """`seconds` has the name under which each tensor or `Scalar` comes again as an integer."""
        rewriter = _Rewriter(self._program, seconds)
        for node in self._nodes:
            rewriter.add(node, may_be_whole=node in self._whole)
        return tuple(rewriter.floats[each] for each in self._program.outputs)


def _all(conditions: Sequence[Expr]) -> Expr:
    return reduce(partial(call, "bitwise_and"), conditions)


class _Rewriter:
    def __init__(self, program: Program, seconds: Mapping[str, str]) -> None:
        self._kind_of, self._seconds = program.typer.kind_of, seconds
        self.floats: dict[Expr, Expr] = {}
        #: For a node that may be an integer: whether it is one, and then its value.
        self._integers: dict[Expr, tuple[Expr, Expr]] = {}
        #: The nodes that read one of `seconds`. The others stay as they are.
        self._changed: set[Expr] = set()

    def _leaf(self, node: Expr) -> tuple[Expr, Expr] | None:
        if second := node.op in ("tensor", "attribute") and self._seconds.get(node.name):
            self._changed.add(node)
            again = tensor(second, node.over) if node.op == "tensor" else attribute(second)
            return present(second), again
        return (TRUE, constant(int(node.value.real))) if _is_whole(node) else None

    def _of_integers(self, node: Expr, floats: Expr) -> tuple[Expr, Expr] | None:
        values = _value_args(node)
        if not all(arg in self._integers for arg in values):
            return None
        holds = _all([self._integers[arg][0] for arg in values])
        args = [self._integers[arg][1] for arg in values]
        if node.op in (*_CONVERSIONS, "truncated"):
            return holds, args[0]
        if node.op == "where":
            return holds, call("where", floats.args[0], *args)
        if node.op in _MOVES:
            return (holds, floats.with_args([*args, *floats.args[1:]])) if holds.uniform else None
        if node.op in _DIVISIONS:  # an integer that was not given reads as zero
            args[1] = call("where", holds, args[1], constant(1))
        is_hash = any(arg.op == "to_floating" and arg.args[0].op == "constant" for arg in values)
        if node.op == "multiply" and not is_hash:  # the text may have asked for floats
            holds = _all([holds, call("less", call("abs", floats), constant(_NO_OVERFLOW))])
        return holds, call(node.op, *args)

    def _compared(self, node: Expr) -> Expr:
        """A number is rounded to the dtype of a float tensor, but not beside an integer one."""
        sides = [self.floats[arg] for arg in node.args]
        for at, (own, other) in enumerate((node.args, node.args[::-1])):
            if own.op == "rounded" and other in self._integers:
                sides[at] = call("where", self._integers[other][0], *own.args, own)
        floats = node.with_args(sides)
        exact = self._of_integers(node, floats)
        return call("where", *exact, floats) if exact else floats

    def add(self, node: Expr, *, may_be_whole: bool) -> None:
        if not self._changed.isdisjoint(node.args):
            self._changed.add(node)
        floats = node.with_args(self.floats[arg] for arg in node.args)
        is_changed, found = node in self._changed, None
        if node.op in COMPARISONS and is_changed:
            floats = self._compared(node)
        elif node.op == "truncated" and is_changed and (exact := self._of_integers(node, floats)):
            floats = call("where", *exact, floats)
        if self._kind_of(node) <= Kind.INTEGER:
            found = TRUE, floats
        elif may_be_whole:
            found = self._of_integers(node, floats) if node.args else self._leaf(node)
            if found and node in self._changed and node.op not in _CONVERSIONS:
                floats = call("where", found[0], call("float", found[1]), floats)
        if found:
            self._integers[node] = found
        self.floats[node] = floats
