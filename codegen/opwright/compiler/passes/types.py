"""Types expressions for one dtype class, and reduces them to primitives and conversions."""

from collections.abc import Set

from opwright.base.names import KEY
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.bits import BITS_OF
from opwright.compiler.forms.cast import CAST, cast
from opwright.compiler.forms.leaves import CONSTANT, INPUT, constant
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import RefusedError
from opwright.compiler.passes.integers import (
    ADAPTERS,
    UNBOUNDED,
    Range,
    beside_narrow,
    fits_every_dtype,
    range_of,
    width_of,
)
from opwright.compiler.passes.simplify import simplify
from opwright.compiler.syntax.parse import expand
from opwright.compiler.syntax.scope import AttributeKinds

_LARGEST_EXACT_FLOAT = 2**24
#: What was probably meant by an operator that refuses its operands.
_SLIPS = {
    fn.AND: "comparisons need parentheses, as in `(x > 0) & (x < 1)`",
    fn.OR: "comparisons need parentheses, as in `(x < 0) | (x > 1)`",
    fn.XOR: "a power is written `x ** 2`",
}


class Typer:
    """Lowers expressions whose tensors are of class `kind`, but for `masks` and listed ones.

    In a tensor formula, every integer that varies is a long.
    """

    def __init__(
        self, kind: Kind, attributes: AttributeKinds, frame: Frame, masks: Set[str] = frozenset()
    ) -> None:
        self.kind = kind
        self.frame = frame
        self.masks = masks
        self._attributes = attributes
        self._lowered: dict[Expr, Expr] = {}
        self._kinds: dict[Expr, Kind] = {}
        self._ranges: dict[Expr, Range] = {}
        self._longs: set[Expr] = set()

    def kind_of(self, lowered: Expr) -> Kind:
        return self._kinds[lowered]

    def tensor_kind(self, name: str) -> Kind:
        return Kind.BOOL if name in self.masks else self.frame.kind_of(name, self.kind)

    def attribute_kind(self, name: str) -> Kind:
        return self.kind if (declared := self._attributes[name]) is None else declared

    def is_number(self, lowered: Expr) -> bool:
        """Whether it is an integer that attributes alone decide."""
        return lowered.uniform and self._kinds[lowered] == Kind.INTEGER

    def is_long(self, lowered: Expr) -> bool:
        return lowered in self._longs

    def width_of(self, lowered: Expr) -> Expr | None:
        return width_of(lowered, self.frame)

    def lower(self, root: Expr) -> Expr:
        for node in postorder([root], self._lowered.__contains__):
            self._lowered[node] = node.op.infer(node, [self._lowered[a] for a in node.args], self)
        return self._lowered[root]

    def convert(self, node: Expr, kind: Kind) -> Expr:
        own = self._kinds[node]
        if own >= kind:
            return node
        if kind == Kind.COMPLEX:
            node = self.convert(node, Kind.FLOATING)
        elif own == Kind.INTEGER and self.kind >= Kind.FLOATING and not node.uniform:
            return self._count_in_floats(node)
        elif kind == Kind.INTEGER and not node.uniform:
            return self._long(node)
        return self.finish(fn.TO_KIND[kind](node), own, kind)

    def stored(self, node: Expr) -> Expr:
        """Return `node` as an output. An integer has the operands' dtype there, or else int64."""
        if self._kinds[node] != Kind.INTEGER:
            return node
        if self.kind != Kind.INTEGER or self.frame.has_axes or node.op is CAST:
            return self._long(node)
        if not (node.uniform or node in self._longs):
            return node
        return self.call(fn.WRAPPED if fits_every_dtype(self._ranges[node]) else fn.FITTED, [node])

    def _long(self, node: Expr) -> Expr:
        if node in self._longs:
            return node
        node = self.convert(node, Kind.INTEGER) if node.uniform else node
        return self.finish(fn.TO_LONG(node), Kind.INTEGER, Kind.INTEGER)

    def _is_exact_in_floats(self, node: Expr) -> bool:
        """Whether converting its arguments first gives what converting its result does."""
        if node.op in (fn.TO_LONG, fn.WHERE, fn.NEGATIVE):
            return True
        if node.op is fn.MULTIPLY and any(self._ranges[arg] == (0, 1) for arg in node.args):
            return True
        ends = [end for each in (node, *node.args) for end in self._ranges.get(each, UNBOUNDED)]
        return max(map(abs, ends)) <= _LARGEST_EXACT_FLOAT

    def _count_in_floats(self, root: Expr) -> Expr:
        """Small integers, as in `(x > 0) * 2 - 1`, would stop a float kernel from vectorising."""
        floats: dict[Expr, Expr] = {}
        for node in postorder([root]):
            kind = self._kinds[node]
            if kind > Kind.INTEGER:
                continue
            if node.op is fn.TO_LONG:
                floats[node] = floats[node.args[0]]
            elif node.uniform or kind == Kind.BOOL or not self._is_exact_in_floats(node):
                floats[node] = self.finish(fn.TO_FLOATING(node), kind, Kind.FLOATING)
            elif node.op is fn.WHERE:
                floats[node] = self.where(node.args[0], *(floats[arg] for arg in node.args[1:]))
            else:
                floats[node] = node.op.infer(node, [floats[arg] for arg in node.args], self)
        return floats[root]

    def record(self, node: Expr, kind: Kind) -> Expr:
        self._kinds[node], self._lowered[node] = kind, node
        if kind == Kind.COMPLEX and self.frame.has_axes:
            cause = "random numbers" if KEY in self.frame.inputs else "axes"
            raise RefusedError(f"a formula with {cause} cannot compute with complex numbers")
        if kind <= Kind.INTEGER:
            self._ranges[node] = (0, 1) if kind == Kind.BOOL else range_of(node, self._ranges)
        is_counted = node.op in (fn.TO_LONG, fn.TRUNCATED, BITS_OF)
        is_counted |= not self._longs.isdisjoint(node.args)
        is_counted |= self.frame.has_axes and not node.uniform
        is_counted |= node.op is INPUT and node.name in self.frame.dtypes
        if kind == Kind.INTEGER and is_counted and node.op not in (fn.WRAPPED, fn.FITTED):
            self._longs.add(node)
        return node

    def finish(self, node: Expr, common: Kind, result: Kind) -> Expr:
        simpler = simplify(node, common)
        return self.record(node, result) if simpler is node else self.lower(simpler)

    def widen(self, node: Expr, kind: Kind) -> Expr:
        """Return `node` as the argument of a form that has no narrow integers."""
        return self._long(node) if kind == Kind.INTEGER else self.convert(node, kind)

    def position(self, node: Expr) -> Expr:
        if self._kinds[node] != Kind.INTEGER:
            name = next((each.name for each in postorder([node]) if each.op is INPUT), "i")
            hint = (
                f"list an integer tensor under `infer_meta.dtypes`, as in `{name} : [int32, int64]`"
            )
            what = f"an index must be an integer, but this is a {self._kinds[node].label} value"
            raise RefusedError(what, f"{hint}, divide with `//`, or write `cast(v, int64)`")
        return self._long(node)

    def _of_integers(
        self, op: Pointwise, before: list[Expr], args: list[Expr], result: Kind
    ) -> Expr:
        """Type a call on integers that vary. `before` is the condition of a `where`."""
        widths = [
            each in self._longs
            for each in args
            if self._kinds[each] == Kind.INTEGER and (not each.uniform or each.op in ADAPTERS)
        ]
        if any(widths) or not widths:
            return self.finish(op(*before, *map(self._long, args)), Kind.INTEGER, result)
        args = [self._narrow(each) for each in args]
        for each in args:
            has_width = not each.uniform or each.op in ADAPTERS
            if not (has_width or fits_every_dtype(self._ranges[each])):
                return self.lower(beside_narrow(op, [*before, *args], each))
        return self.finish(op(*before, *args), Kind.INTEGER, result)

    def _narrow(self, node: Expr) -> Expr:
        is_bool = self._kinds[node] == Kind.BOOL
        return self.finish(fn.TO_INTEGER(node), Kind.BOOL, Kind.INTEGER) if is_bool else node

    def where(self, condition: Expr, *branches: Expr) -> Expr:
        if condition.uniform:
            condition = self.call(fn.BOOL, [condition])
        if self._kinds[condition] != Kind.BOOL:
            raise RefusedError("the condition of `where` must be a bool, as `x != 0` is")
        kind = max(self._kinds[branch] for branch in branches)
        if kind == Kind.INTEGER and not all(each.uniform for each in (condition, *branches)):
            return self._of_integers(fn.WHERE, [condition], list(branches), kind)
        converted = [self.convert(branch, kind) for branch in branches]
        return self.finish(fn.WHERE(condition, *converted), kind, kind)

    def _common_kind(self, op: Pointwise, args: list[Expr]) -> Kind:
        are_numbers = all(arg.uniform for arg in args)
        kind = max(op.least, *(self._kinds[arg] for arg in args))
        if are_numbers and kind == Kind.BOOL and (op is fn.ADD or kind in op.refuses):
            kind = Kind.INTEGER  # Python counts with bools, where torch would not
        if op is fn.POW and kind == Kind.INTEGER and _looks_negative(args[1]):
            if not args[0].uniform:
                raise RefusedError("integers have no negative powers")
            kind = Kind.FLOATING  # `2 ** -n` is a float even beside integer tensors
        if kind in op.refuses:
            raise RefusedError(f"`{op}` does not take {kind.label} values", slip=_SLIPS.get(op, ""))
        return kind

    def call(self, op: Pointwise, args: list[Expr]) -> Expr:
        if op is fn.TO_LONG:
            return self._long(*args)
        if op is fn.TO_INTEGER:
            return self._narrow(*args)
        if op is fn.DETACH and self._kinds[args[0]] < Kind.FLOATING:
            return args[0]
        kind = self._common_kind(op, args)
        if op is fn.NOT and kind == Kind.INTEGER and (model := self.width_of(args[0])):
            return self.lower(cast(fn.XOR(*args, constant(-1)), dtype=model.text, like=model.name))
        are_numbers, result = all(arg.uniform for arg in args), min(kind, op.gives)
        definition = op.definitions.get(kind)
        if kind == Kind.INTEGER and are_numbers:
            definition = fn.NUMBER_DEFINITIONS.get(op, definition)
        elif kind == Kind.INTEGER and not (definition or op in ADAPTERS):
            return self._of_integers(op, [], args, result)
        is_exact = op in fn.COMPARISONS and are_numbers and kind == Kind.FLOATING  # as in Python
        args = [
            arg
            if is_exact and arg.op is not CONSTANT and self.is_number(arg)
            else self.convert(arg, kind)
            for arg in args
        ]
        if op in fn.PROMOTIONS:
            return args[0]
        if definition:
            return self.lower(expand(definition, args))
        if op in fn.COMPARISONS and kind == self.kind >= Kind.FLOATING:
            args = [self._compared(args[0], args[1]), self._compared(args[1], args[0])]
        return self.finish(op(*args), kind, result)

    def _compared(self, node: Expr, other: Expr) -> Expr:
        """`x == 0.1` must hold for the half-precision `x` that is nearest to 0.1."""
        exact = node.op is fn.ROUNDED or (node.op is CONSTANT and node.value in (0, 1))
        is_listed = other.name in self.frame.dtypes
        if exact or not node.uniform or other.op is not INPUT or is_listed:
            return node
        return self.finish(fn.ROUNDED(node), self.kind, self.kind)


def _looks_negative(node: Expr) -> bool:
    return node.value.real < 0 if node.op is CONSTANT else node.op is fn.NEGATIVE and node.uniform
