"""Types a formula for one dtype class, and reduces it to primitives with explicit conversions."""

from collections.abc import Mapping
from dataclasses import dataclass

from opwright.diagnostics import MistakeError
from opwright.formula.expr import Expr, Kind, call, postorder
from opwright.formula.functions import COMPARISONS, CONVERSIONS, lookup
from opwright.formula.parse import Formula, expand
from opwright.formula.simplify import simplify

_CONSTANT_KINDS = dict(zip((bool, int, float, complex), Kind, strict=True))
_LOGIC = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"})
_EXACT_IN_FLOATS = frozenset({"add", "subtract", "multiply", "negative", "to_integer"})

#: The kind of each attribute. A `Scalar` has None, and takes the kind of the operands.
AttributeKinds = Mapping[str, Kind | None]


class _RefusedError(Exception):
    pass


class Typer:
    """Lowers expressions whose tensors are of class `kind`, apart from `masks`."""

    def __init__(self, kind: Kind, attributes: AttributeKinds, masks: frozenset[str]) -> None:
        self.kind = kind
        self.masks = masks
        self._attributes = attributes
        self._lowered: dict[Expr, Expr] = {}
        self._kinds: dict[Expr, Kind] = {}

    def kind_of(self, lowered: Expr) -> Kind:
        return self._kinds[lowered]

    def lower(self, root: Expr) -> Expr:
        for node in postorder([root], self._lowered):
            args = [self._lowered[arg] for arg in node.args]
            self._lowered[node] = self._call(node.op, args) if args else self._leaf(node)
        return self._lowered[root]

    def convert(self, node: Expr, kind: Kind) -> Expr:
        own = self._kinds[node]
        if own >= kind:
            return node
        if kind == Kind.COMPLEX:
            node = self.convert(node, Kind.FLOATING)
        elif own == Kind.INTEGER and self.kind >= Kind.FLOATING and not node.uniform:
            return self._count_in_floats(node)
        return self._finish(call(f"to_{kind.label}", node), own, kind)

    def _count_in_floats(self, root: Expr) -> Expr:
        """Small integers, as in `(x > 0) * 2 - 1`, would stop a float kernel from vectorising."""
        floats: dict[Expr, Expr] = {}
        for node in postorder([root]):
            if self._kinds[node] > Kind.INTEGER:
                continue
            if node.uniform or node.op not in (*_EXACT_IN_FLOATS, "where"):
                converted = call("to_floating", node)
                floats[node] = self._finish(converted, self._kinds[node], Kind.FLOATING)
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
        else:
            kind = Kind.BOOL if node.op == "present" or node.name in self.masks else self.kind
        self._kinds[node] = kind
        return node

    def _finish(self, node: Expr, common: Kind, result: Kind) -> Expr:
        simpler = simplify(node, common)
        if simpler is not node:
            return self.lower(simpler)
        self._kinds[node] = result
        self._lowered[node] = node
        return node

    def _where(self, condition: Expr, *branches: Expr) -> Expr:
        if self._kinds[condition] != Kind.BOOL:
            raise _RefusedError("the condition of `where` must be a bool, as `x != 0` is")
        kind = max(self._kinds[branch] for branch in branches)
        converted = [self.convert(branch, kind) for branch in branches]
        return self._finish(call("where", condition, *converted), kind, kind)

    def _call(self, op: str, args: list[Expr]) -> Expr:
        if op == "where":
            return self._where(*args)
        function = lookup(op)
        kind = max(function.least, *(self._kinds[arg] for arg in args))
        if op == "pow" and kind == Kind.INTEGER and _looks_negative(args[1]):
            if not args[0].uniform:
                raise _RefusedError("integers have no negative powers")
            kind = Kind.FLOATING  # `2 ** -n` means what it does in Python
        if kind in function.refuses:
            raise _RefusedError(f"`{op}` does not take {kind.label} values")
        args = [self.convert(arg, kind) for arg in args]
        if op in CONVERSIONS and op != "rounded":
            return args[0]
        if definition := function.definitions.get(kind):
            return self.lower(expand(definition, args))
        if op in COMPARISONS and kind == self.kind >= Kind.FLOATING:
            args = [self._compared(args[0], args[1]), self._compared(args[1], args[0])]
        return self._finish(call(op, *args), kind, min(kind, function.gives))

    def _compared(self, node: Expr, other: Expr) -> Expr:
        """`x == 0.1` must hold for the half-precision `x` that is nearest to 0.1."""
        exact = node.op == "rounded" or (node.op == "constant" and node.value in (0, 1))
        if exact or not node.uniform or other.op != "tensor":
            return node
        return self._finish(call("rounded", node), self.kind, self.kind)


def _looks_negative(node: Expr) -> bool:
    return node.value.real < 0 if node.op == "constant" else node.op == "negative" and node.uniform


@dataclass(frozen=True, slots=True)
class Program:
    """A formula, lowered for one dtype class."""

    outputs: tuple[Expr, ...]
    typer: Typer
    names: Mapping[Expr, str]

    @property
    def output_kinds(self) -> tuple[Kind, ...]:
        return tuple(map(self.typer.kind_of, self.outputs))

    @property
    def varying(self) -> list[Expr]:
        """The nodes that are computed for each element."""
        return [node for node in postorder(self.outputs) if not node.uniform]


def leaf_names(roots: tuple[Expr, ...], *ops: str) -> set[str]:
    return {node.name for node in postorder(roots) if node.op in ops}


def _find_masks(formula: Formula, kind: Kind) -> frozenset[str]:
    """The tensors that are used as conditions, and so must be bools."""
    nodes = postorder(formula.outputs)
    conditions = {node.args[0] for node in nodes if node.op == "where"}
    if kind >= Kind.FLOATING:
        # Floats have no bits, so whatever meets a comparison in `&` is a bool too.
        tests: set[Expr] = set()
        for node in nodes:
            if node.op in _LOGIC and not tests.isdisjoint(node.args):
                conditions.add(node)
            if (
                node.op in COMPARISONS
                or node.op.startswith(("is", "logical"))
                or node in conditions
            ):
                tests.add(node)
    for node in reversed(nodes):
        if node in conditions and node.op in _LOGIC:
            conditions.update(node.args)
    return frozenset(node.name for node in conditions if node.op == "tensor")


def lower(formula: Formula, kind: Kind, attributes: AttributeKinds) -> Program:
    typer = Typer(kind, attributes, _find_masks(formula, kind))
    names = {}
    for node in postorder(formula.outputs):
        try:
            lowered = typer.lower(node)
        except _RefusedError as refusal:
            raise MistakeError(
                "formula-type",
                f"with {kind.label} operands, {refusal}",
                formula.spans.get(node, formula.span),
                f"change the formula, give `expr` a `{kind.label}` case, or set `kernel.dtypes`",
            ) from None
        if node in formula.names and lowered.args:
            names[lowered] = formula.names[node]
    return Program(tuple(map(typer.lower, formula.outputs)), typer, names)
