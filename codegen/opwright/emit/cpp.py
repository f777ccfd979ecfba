"""Writes lowered formulas as C++ statements."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from opwright.formula.expr import Expr, Kind, Number, postorder
from opwright.formula.lower import Typer
from opwright.names import unused_name

_KEYWORDS_AND_MACROS = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr
    constinit continue decltype default delete do double dynamic_cast else enum errno explicit
    export extern false float for friend goto i386 if import inline int linux long
    math_errhandling module mutable namespace new noexcept not not_eq nullptr operator or or_eq
    private protected public register reinterpret_cast requires restrict return sched_priority
    short signed sizeof static static_assert static_cast stderr stdin stdout struct switch
    template this thread_local throw true try typedef typeid typename typeof union unix unsigned
    using virtual void volatile while xor xor_eq
"""
_OWN_NAMES = "apply attributes number_as rounded"
_RESERVED = frozenset({*_KEYWORDS_AND_MACROS.split(), *_OWN_NAMES.split()})
# Names with capitals, and some families of system names, may be macros or types.
_SAFE = re.compile(r"(?!s[ait]_|sigev_|\w*_t$)[a-z][a-z0-9_]*")

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}
_LONGEST_INLINE = 56

#: The C++ type of each kind: for one element or vector, and for what attributes alone decide.
ELEMENT_TYPES = dict(zip(Kind, ("Bool", "Int", "Float", "Complex"), strict=True))
UNIFORM_TYPES = dict(zip(Kind, ("bool", "int64_t", "double", "c10::complex<double>"), strict=True))


class Namer:
    """Hands out identifiers that are distinct, and safe in C++."""

    def __init__(self, taken: frozenset[str] = _RESERVED) -> None:
        self._taken = set(taken)

    def fresh(self, wanted: str) -> str:
        is_safe = _SAFE.fullmatch(wanted) and wanted not in _RESERVED
        name = unused_name(wanted if is_safe else f"v_{wanted}", self._taken)
        self._taken.add(name)
        return name

    def scope(self) -> "Namer":
        return Namer(frozenset(self._taken))


def literal(value: Number) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, complex):
        return f"c10::complex<double>({literal(value.real)}, {literal(value.imag)})"
    if math.isfinite(value):
        return repr(value)
    return "math::kNaN" if math.isnan(value) else "-" * (value < 0) + "math::kInfinity"


def _infix(symbol: str, sides: Sequence[str], bare: Sequence[str | None]) -> str:
    (left, right), own = sides, _PRECEDENCE.get(symbol, 0)
    # Floating-point arithmetic is not associative, so the right side keeps its brackets.
    if bare[0] and not (bare[0] in _PRECEDENCE and _PRECEDENCE[bare[0]] >= own):
        left = f"({left})"
    if bare[1] and not (bare[1] in _PRECEDENCE and _PRECEDENCE[bare[1]] > own):
        right = f"({right})"
    return f"{left} {symbol} {right}"


class Block:
    """The statements that compute some nodes. `given` spells the nodes that it starts from."""

    def __init__(
        self,
        typer: Typer,
        types: Mapping[Kind, str],
        given: Callable[[Expr], str | None],
        namer: Namer,
    ) -> None:
        self._typer = typer
        self._types = types
        self._given = given
        self._namer = namer
        self._text: dict[Expr, str] = {}
        self._outer_symbol: dict[Expr, str] = {}
        self.statements: list[str] = []

    def compute(self, roots: Sequence[Expr], names: Mapping[Expr, str]) -> list[str]:
        """An expression for each root, which may need `statements` to come first."""
        for node in postorder(roots):
            if text := self._given(node):
                self._text[node] = text
        nodes = postorder(roots, self._text)
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        for node in nodes:
            text = self._text[node] = self._spell(node)
            stands_alone = node in names or len(text) > _LONGEST_INLINE
            if uses[node] > 1 or (stands_alone and node not in roots):
                name = self._text[node] = self._namer.fresh(names.get(node, "t"))
                self._outer_symbol.pop(node, None)
                self.statements.append(f"const {self._type(node)} {name} = {text};")
        return [self._text[root] for root in roots]

    def _type(self, node: Expr) -> str:
        return self._types[self._typer.kind_of(node)]

    def _spell(self, node: Expr) -> str:
        op, type_, kind = node.op, self._type(node), self._typer.kind_of(node)
        args = [self._text[arg] for arg in node.args]
        if op in _INFIX:
            symbol = _INFIX[op]
            text = _infix(symbol, args, [self._outer_symbol.get(arg) for arg in node.args])
            # C++ widens bools and small integers to int. Wrap around as the dtype does.
            if kind == Kind.INTEGER or op.startswith("bitwise"):
                return f"{type_}({text})"
            self._outer_symbol[node] = symbol
            return text
        if op == "bitwise_not":
            return f"math::logical_not({args[0]})" if kind == Kind.BOOL else f"{type_}(~{args[0]})"
        if op == "rounded":
            return f"{type_}(rounded<T>({args[0]}))"
        if op.startswith("to_") and self._typer.kind_of(node.args[0]) == Kind.BOOL:
            return f"math::where({args[0]}, {type_}(1), {type_}(0))"
        if op.startswith("to_"):
            return f"{type_}({args[0]})"
        if node.uniform and op == "where":
            return "({} ? {} : {})".format(*args)  # `n // k if k else 0` must not divide
        if node.uniform and op == "pow" and kind == Kind.INTEGER:
            op = "natural_pow"
        return f"math::{op}({', '.join(args)})"
