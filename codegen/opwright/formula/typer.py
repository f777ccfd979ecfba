"""Types expressions for one dtype class, and reduces them to primitives and conversions."""

from opwright.formula.dtypes import DTYPES
from opwright.formula.expr import Expr, Kind, along, call, cast, constant, postorder
from opwright.formula.frame import Frame
from opwright.formula.functions import COMPARISONS, NUMBER_DEFINITIONS, lookup
from opwright.formula.integers import (
    ADAPTERS,
    ANY,
    Range,
    beside_narrow,
    fits_every_dtype,
    range_of,
    width_of,
)
from opwright.formula.simplify import simplify
from opwright.formula.syntax.parse import expand
from opwright.formula.syntax.scope import AttributeKinds

_CONSTANT_KINDS = dict(zip((bool, int, float, complex), Kind, strict=True))
_LARGEST_EXACT_FLOAT = 2**24
#: What was probably meant by an operator that refuses its operands.
_SLIPS = {
    "bitwise_and": "comparisons need parentheses, as in `(x > 0) & (x < 1)`",
    "bitwise_or": "comparisons need parentheses, as in `(x < 0) | (x > 1)`",
    "bitwise_xor": "a power is written `x ** 2`",
}


class RefusedError(Exception):
    """A function does not take values of this kind."""

    def __init__(self, message: str, hint: str = "", *, slip: str = "") -> None:
        super().__init__(message)
        self.hint, self.slip = hint, slip


class Typer:
    """Lowers expressions whose tensors are of class `kind`, but for `masks` and listed ones.

    In a tensor formula, which has a `frame`, every integer that varies is a long.
    """

    def __init__(
        self,
        kind: Kind,
        attributes: AttributeKinds,
        masks: frozenset[str],
        frame: Frame | None,
        long_tensors: frozenset[str] = frozenset(),
    ) -> None:
        self.kind = kind
        self.frame = frame
        self.masks = masks
        self._long_tensors = long_tensors
        self._attributes = attributes
        self._lowered: dict[Expr, Expr] = {}
        self._kinds: dict[Expr, Kind] = {}
        self._ranges: dict[Expr, Range] = {}
        self._longs: set[Expr] = set()

    def kind_of(self, lowered: Expr) -> Kind:
        return self._kinds[lowered]

    def tensor_kind(self, name: str) -> Kind:
        if name in self.masks:
            return Kind.BOOL
        if name in self._long_tensors:
            return Kind.INTEGER
        return self.frame.kind_of(name, self.kind) if self.frame else self.kind

    def is_number(self, lowered: Expr) -> bool:
        """Whether it is an integer that attributes alone decide."""
        return lowered.uniform and self._kinds[lowered] == Kind.INTEGER

    def is_long(self, lowered: Expr) -> bool:
        return lowered in self._longs

    def lower(self, root: Expr) -> Expr:
        for node in postorder([root], self._lowered.__contains__):
            args = [self._lowered[arg] for arg in node.args]
            if not args:
                self._lowered[node] = self._leaf(node)
            elif node.op == "cast":
                self._lowered[node] = self._cast(node, *args)
            elif node.op == "ruled":
                self._lowered[node] = self._ruled(node, args)
            else:
                self._lowered[node] = (
                    self._along(node, args)
                    if node.over or node.op == "load"
                    else self._call(node.op, args)
                )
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
        return self._finish(call(f"to_{kind.label}", node), own, kind)

    def stored(self, node: Expr) -> Expr:
        """`node` as an output. An integer has the operands' dtype there, or else int64."""
        if self._kinds[node] != Kind.INTEGER:
            return node
        if self.kind != Kind.INTEGER or self.frame or node.op == "cast":
            return self._long(node)
        if not (node.uniform or node in self._longs):
            return node
        return self._call("wrapped" if fits_every_dtype(self._ranges[node]) else "fitted", [node])

    def _long(self, node: Expr) -> Expr:
        if node in self._longs:
            return node
        node = self.convert(node, Kind.INTEGER) if node.uniform else node
        return self._finish(call("to_long", node), Kind.INTEGER, Kind.INTEGER)

    def _is_exact_in_floats(self, node: Expr) -> bool:
        """Whether converting its arguments first gives what converting its result does."""
        if node.op in ("to_long", "where", "negative"):
            return True
        if node.op == "multiply" and any(self._ranges[arg] == (0, 1) for arg in node.args):
            return True
        ends = [end for each in (node, *node.args) for end in self._ranges.get(each, ANY)]
        return max(map(abs, ends)) <= _LARGEST_EXACT_FLOAT

    def _count_in_floats(self, root: Expr) -> Expr:
        """Small integers, as in `(x > 0) * 2 - 1`, would stop a float kernel from vectorising."""
        floats: dict[Expr, Expr] = {}
        for node in postorder([root]):
            kind = self._kinds[node]
            if kind > Kind.INTEGER:
                continue
            if node.op == "to_long":
                floats[node] = floats[node.args[0]]
            elif node.uniform or kind == Kind.BOOL or not self._is_exact_in_floats(node):
                floats[node] = self._finish(call("to_floating", node), kind, Kind.FLOATING)
            elif node.op == "where":
                floats[node] = self._where(node.args[0], *(floats[arg] for arg in node.args[1:]))
            else:
                floats[node] = self._call(node.op, [floats[arg] for arg in node.args])
        return floats[root]

    def _leaf(self, node: Expr) -> Expr:
        if node.op == "constant":
            kind = _CONSTANT_KINDS[type(node.value)]
        elif node.op == "attribute":
            declared = self._attributes[node.name]
            kind = self.kind if declared is None else declared
        elif node.op == "tensor":
            kind = self.tensor_kind(node.name)
        elif node.op in ("seed", "result", "unknown"):
            kind = max(self.kind, Kind.FLOATING)
        else:
            kind = Kind.INTEGER if node.op in ("index", "size") else Kind.BOOL
        return self._record(node, kind)

    def _record(self, node: Expr, kind: Kind) -> Expr:
        self._kinds[node], self._lowered[node] = kind, node
        if kind == Kind.COMPLEX and self.frame:
            raise RefusedError("a formula with axes cannot compute with complex numbers")
        if kind <= Kind.INTEGER:
            self._ranges[node] = (0, 1) if kind == Kind.BOOL else range_of(node, self._ranges)
        is_counted = node.op in ("to_long", "truncated") or not self._longs.isdisjoint(node.args)
        is_counted |= bool(self.frame) and not node.uniform
        is_counted |= node.op == "tensor" and node.name in self._long_tensors
        if kind == Kind.INTEGER and is_counted and node.op not in ("wrapped", "fitted"):
            self._longs.add(node)
        return node

    def _finish(self, node: Expr, common: Kind, result: Kind) -> Expr:
        simpler = simplify(node, common)
        return self._record(node, result) if simpler is node else self.lower(simpler)

    def _as(self, node: Expr, kind: Kind) -> Expr:
        """`node` as the argument of a form that has no narrow integers."""
        return self._long(node) if kind == Kind.INTEGER else self.convert(node, kind)

    def _cast(self, node: Expr, value: Expr) -> Expr:
        own = DTYPES[node.text].kind if node.text else self.kind
        kind = self.tensor_kind(node.name) if node.name else own
        if Kind.COMPLEX in (kind, self._kinds[value]):
            raise RefusedError("`cast` does not take complex values")
        if kind == Kind.BOOL:
            return self._call("bool", [value])
        if kind < self._kinds[value]:
            value = self._record(call("truncated", value), kind)
        is_done = value.op == "cast" and value.with_args([value]) is node.with_args([value])
        return value if is_done else self._record(node.with_args([self._as(value, kind)]), kind)

    def _ruled(self, node: Expr, args: list[Expr]) -> Expr:
        kind = self._kinds[args[0]]
        return self._record(node.with_args(args), kind) if kind >= Kind.FLOATING else args[0]

    def _position(self, node: Expr) -> Expr:
        if self._kinds[node] != Kind.INTEGER:
            name = next((each.name for each in postorder([node]) if each.op == "tensor"), "i")
            hint = (
                f"list an integer tensor under `infer_meta.dtypes`, as in `{name} : [int32, int64]`"
            )
            what = f"an index must be an integer, but this is a {self._kinds[node].label} value"
            raise RefusedError(what, f"{hint}, divide with `//`, or write `cast(v, int64)`")
        return self._long(node)

    def _along(self, node: Expr, args: list[Expr]) -> Expr:
        op, (first, *positions) = node.op, args
        kind = max(self._kinds[arg] for arg in (args if op == "stack" else [first]))
        if op == "stack":
            return self._record(node.with_args(self._as(arg, kind) for arg in args), kind)
        if op in ("amax", "amin") and kind == Kind.BOOL:
            return self.lower(along("any" if op == "amax" else "all", first, over=node.over))
        if op in ("any", "all"):
            first, kind = self._call("bool", [first]), Kind.BOOL
        elif op in ("sum", "argmax", "argmin"):
            kind = max(kind, Kind.INTEGER)
        elif op in ("mean", "centre", "logsumexp", "share"):
            kind = Kind.FLOATING
        typed = node.with_args([self._as(first, kind), *map(self._position, positions)])
        return self._finish(typed, kind, Kind.INTEGER if op.startswith("arg") else kind)

    def _of_integers(self, op: str, before: list[Expr], args: list[Expr], result: Kind) -> Expr:
        """A call for each element. `before` is the condition of a `where`."""
        widths = [
            each in self._longs
            for each in args
            if self._kinds[each] == Kind.INTEGER and (not each.uniform or each.op in ADAPTERS)
        ]
        if any(widths) or not widths:
            return self._finish(call(op, *before, *map(self._long, args)), Kind.INTEGER, result)
        args = [self._narrow(each) for each in args]
        for each in args:
            has_width = not each.uniform or each.op in ADAPTERS
            if not (has_width or fits_every_dtype(self._ranges[each])):
                return self.lower(beside_narrow(op, [*before, *args], each))
        return self._finish(call(op, *before, *args), Kind.INTEGER, result)

    def _narrow(self, node: Expr) -> Expr:
        is_bool = self._kinds[node] == Kind.BOOL
        return self._finish(call("to_integer", node), Kind.BOOL, Kind.INTEGER) if is_bool else node

    def _where(self, condition: Expr, *branches: Expr) -> Expr:
        if condition.uniform:
            condition = self._call("bool", [condition])
        if self._kinds[condition] != Kind.BOOL:
            raise RefusedError("the condition of `where` must be a bool, as `x != 0` is")
        kind = max(self._kinds[branch] for branch in branches)
        if kind == Kind.INTEGER and not all(each.uniform for each in (condition, *branches)):
            return self._of_integers("where", [condition], list(branches), kind)
        converted = [self.convert(branch, kind) for branch in branches]
        return self._finish(call("where", condition, *converted), kind, kind)

    def _common_kind(self, op: str, args: list[Expr]) -> Kind:
        function, are_numbers = lookup(op), all(arg.uniform for arg in args)
        kind = max(function.least, *(self._kinds[arg] for arg in args))
        if are_numbers and kind == Kind.BOOL and (op == "add" or kind in function.refuses):
            kind = Kind.INTEGER  # Python counts with bools, where torch would not
        if op == "pow" and kind == Kind.INTEGER and _looks_negative(args[1]):
            if not args[0].uniform:
                raise RefusedError("integers have no negative powers")
            kind = Kind.FLOATING  # `2 ** -n` is a float even beside integer tensors
        if kind in function.refuses:
            raise RefusedError(f"`{op}` does not take {kind.label} values", slip=_SLIPS.get(op, ""))
        return kind

    def _call(self, op: str, args: list[Expr]) -> Expr:
        if op == "where":
            return self._where(*args)
        if op == "to_long":
            return self._long(*args)
        if op == "to_integer":
            return self._narrow(*args)
        if op == "detach" and self._kinds[args[0]] < Kind.FLOATING:
            return args[0]
        function, kind = lookup(op), self._common_kind(op, args)
        if (
            op == "bitwise_not"
            and kind == Kind.INTEGER
            and (model := width_of(args[0], self.frame))
        ):
            return self.lower(
                cast(call("bitwise_xor", *args, constant(-1)), dtype=model.text, like=model.name)
            )
        are_numbers, result = all(arg.uniform for arg in args), min(kind, function.gives)
        definition = function.definitions.get(kind)
        if kind == Kind.INTEGER and are_numbers:
            definition = NUMBER_DEFINITIONS.get(op, definition)
        elif kind == Kind.INTEGER and not (definition or op in ADAPTERS):
            return self._of_integers(op, [], args, result)
        is_exact = op in COMPARISONS and are_numbers and kind == Kind.FLOATING  # as in Python
        args = [
            arg
            if is_exact and arg.op != "constant" and self.is_number(arg)
            else self.convert(arg, kind)
            for arg in args
        ]
        if op.startswith("to_"):
            return args[0]
        if definition:
            return self.lower(expand(definition, args))
        if op in COMPARISONS and kind == self.kind >= Kind.FLOATING:
            args = [self._compared(args[0], args[1]), self._compared(args[1], args[0])]
        return self._finish(call(op, *args), kind, result)

    def _compared(self, node: Expr, other: Expr) -> Expr:
        """`x == 0.1` must hold for the half-precision `x` that is nearest to 0.1."""
        exact = node.op == "rounded" or (node.op == "constant" and node.value in (0, 1))
        is_listed = self.frame and other.name in self.frame.dtypes
        if exact or not node.uniform or other.op != "tensor" or is_listed:
            return node
        return self._finish(call("rounded", node), self.kind, self.kind)


def _looks_negative(node: Expr) -> bool:
    return node.value.real < 0 if node.op == "constant" else node.op == "negative" and node.uniform
