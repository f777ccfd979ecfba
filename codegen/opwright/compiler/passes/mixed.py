"""Keeps integer tensors exact in a kernel for floats, as in `where(ids == pad, 0, x)`.

A kernel reads all promoted operands as floats, and which of them are integers is known only at a
call. So a formula that could tell has an *exact form*, which gets each such operand a second time
if it is an integer, and computes on integers wherever all that it combines are.
"""

from collections.abc import Callable, Mapping, Set
from functools import reduce

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import (
    ATTRIBUTE,
    CONSTANT,
    INPUT,
    TRUE,
    attribute,
    constant,
    present,
    tensor,
)
from opwright.compiler.forms.stack import UNSTACK
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.passes.integers import ROUNDINGS, WHOLE_ARITHMETIC, value_args
from opwright.compiler.passes.lower import Program

_CONVERSIONS = frozenset({fn.TO_FLOATING, fn.TO_COMPLEX, fn.ROUNDED})
_MOVES = frozenset({TAKE, UNSTACK})
_KEEP_WHOLE = WHOLE_ARITHMETIC | ROUNDINGS | _CONVERSIONS | _MOVES
# Even bfloat16 holds all integers up to here, and so keeps the others on their side of these.
_SMALL = 128
_NO_OVERFLOW = 2.0**62


def _is_whole(node: Expr) -> bool:
    value = node.value
    return node.op is CONSTANT and not value.imag and value.real % 1 == 0 and abs(value) < 2**63


def _is_small(node: Expr) -> bool:
    number = node.args[0] if node.op in _CONVERSIONS else node
    return number.op is CONSTANT and abs(number.value) <= _SMALL


def _rounds(node: Expr) -> bool:
    """Whether it rounds a number to the kernel's dtype, and may change it."""
    return node.op is fn.ROUNDED and not (_is_small(node) and _is_whole(node.args[0]))


def depends_on_dtype(program: Program) -> bool:
    """Whether the kernel of a wider dtype would round otherwise."""
    nodes = postorder(program.outputs)
    return any(_rounds(n) or (n.op is CAST and not (n.name or n.text)) for n in nodes)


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
            is_promoted = node.op is INPUT and node.name in promoted
            self._reads[node] = frozenset([node.name]) if is_promoted else self._inputs(node)
            if self._typer.kind_of(node) <= Kind.INTEGER:
                self._reads[node] = frozenset()
            if is_promoted or self._may_be_whole(node):
                self._whole.add(node)

    def _may_be_whole(self, node: Expr) -> bool:
        if self._typer.kind_of(node) <= Kind.INTEGER or _is_whole(node):
            return True
        if node.op is ATTRIBUTE:
            return node.name in self._scalars
        return node.op in _KEEP_WHOLE and self._whole.issuperset(value_args(node))

    def _inputs(self, node: Expr) -> frozenset[str]:
        return frozenset[str]().union(*(self._reads[arg] for arg in value_args(node)))

    def _sets(self, counts: Callable[[Expr], bool]) -> set[frozenset[str]]:
        return {self._inputs(node) for node in self._nodes if counts(node)} - {frozenset()}

    def _is_sensitive(self, node: Expr) -> bool:
        """Whether a last digit of an integer can change the result by more than a rounding."""
        args = node.args
        if not self._whole.issuperset(args):
            return False
        if node.op in fn.COMPARISONS:
            is_plain = any(map(_is_small, args)) and all(a.op is INPUT or a.uniform for a in args)
            return not is_plain and args[0] is not args[1]
        may_cancel = node.op is fn.SUBTRACT or (node.op is fn.ADD and any(a.uniform for a in args))
        return node.op in (*fn.DIVISIONS, fn.TRUNCATED) or (
            may_cancel and not any(map(_is_small, args))
        )

    @property
    def sensitive_sets(self) -> set[frozenset[str]]:
        """The sets of tensors that need the exact form if they are all integers."""
        return self._sets(self._is_sensitive)

    @property
    def rounding_sets(self) -> set[frozenset[str]]:
        """The tensors beside which a half kernel would round a number, to compare the two."""
        return self._sets(lambda node: any(map(_rounds, node.args)))

    @property
    def combined_sets(self) -> set[frozenset[str]]:
        """The sets of tensors that some function reads with no other tensor."""
        return self._sets(lambda node: node.op is not fn.WHERE)

    def exact_outputs(self, seconds: Mapping[str, str]) -> tuple[Expr, ...]:
        """`seconds` has the name under which each tensor or `Scalar` comes again as an integer."""
        rewriter = _Rewriter(self._program, seconds)
        for node in self._nodes:
            rewriter.add(node, may_be_whole=node in self._whole)
        return tuple(rewriter.floats[each] for each in self._program.outputs)


class _Rewriter:
    def __init__(self, program: Program, seconds: Mapping[str, str]) -> None:
        self._kind_of, self._seconds = program.typer.kind_of, seconds
        self.floats: dict[Expr, Expr] = {}
        #: For a node that may be an integer: whether it is one, and then its value.
        self._integers: dict[Expr, tuple[Expr, Expr]] = {}
        #: The nodes that read one of `seconds`. The others stay as they are.
        self._changed: set[Expr] = set()

    def _leaf(self, node: Expr) -> tuple[Expr, Expr] | None:
        if second := node.op in (INPUT, ATTRIBUTE) and self._seconds.get(node.name):
            self._changed.add(node)
            again = tensor(second, node.over) if node.op is INPUT else attribute(second)
            return present(second), again
        return (TRUE, constant(int(node.value.real))) if _is_whole(node) else None

    def _of_integers(self, node: Expr, floats: Expr) -> tuple[Expr, Expr] | None:
        values = value_args(node)
        if not all(arg in self._integers for arg in values):
            return None
        holds = reduce(fn.AND, [self._integers[arg][0] for arg in values])
        args = [self._integers[arg][1] for arg in values]
        if node.op in (*_CONVERSIONS, fn.TRUNCATED):
            return holds, args[0]
        if node.op is fn.WHERE:
            return holds, fn.WHERE(floats.args[0], *args)
        if node.op in _MOVES:
            return (holds, floats.with_args([*args, *floats.args[1:]])) if holds.uniform else None
        if node.op in fn.DIVISIONS:  # an integer that was not given reads as zero
            args[1] = fn.WHERE(holds, args[1], constant(1))
        is_hash = any(arg.op is fn.TO_FLOATING and arg.args[0].op is CONSTANT for arg in values)
        if node.op is fn.MULTIPLY and not is_hash:  # the text may have asked for floats
            holds = fn.AND(holds, fn.LESS(fn.ABS(floats), constant(_NO_OVERFLOW)))
        return holds, node.with_args(args)

    def _compared(self, node: Expr) -> Expr:
        """A number is rounded to the dtype of a float tensor, but not beside an integer one."""
        sides = [self.floats[arg] for arg in node.args]
        for at, (own, other) in enumerate((node.args, node.args[::-1])):
            if own.op is fn.ROUNDED and other in self._integers:
                sides[at] = fn.WHERE(self._integers[other][0], *own.args, own)
        floats = node.with_args(sides)
        exact = self._of_integers(node, floats)
        return fn.WHERE(*exact, floats) if exact else floats

    def add(self, node: Expr, *, may_be_whole: bool) -> None:
        if not self._changed.isdisjoint(node.args):
            self._changed.add(node)
        floats = node.with_args(self.floats[arg] for arg in node.args)
        is_changed, found = node in self._changed, None
        if node.op in fn.COMPARISONS and is_changed:
            floats = self._compared(node)
        elif node.op is fn.TRUNCATED and is_changed and (exact := self._of_integers(node, floats)):
            floats = fn.WHERE(*exact, floats)
        if self._kind_of(node) <= Kind.INTEGER:
            found = TRUE, floats
        elif may_be_whole:
            found = self._of_integers(node, floats) if node.args else self._leaf(node)
            if found and node in self._changed and node.op not in _CONVERSIONS:
                floats = fn.WHERE(found[0], fn.FLOAT(found[1]), floats)
        if found:
            self._integers[node] = found
        self.floats[node] = floats
