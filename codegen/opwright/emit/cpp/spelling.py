"""Writes lowered formulas as C++ statements."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from opwright.axes.model import ELLIPSIS
from opwright.base.names import unused_name
from opwright.base.random import GRIDS
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.bits import BITS_OF, FROM_BITS
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.functions import CONVERSIONS
from opwright.compiler.forms.random import ROUNDED_AT_RANDOM
from opwright.compiler.ir.dtypes import DTYPES, FLOAT4, PLAIN_DTYPES
from opwright.compiler.ir.expr import Expr, Kind, Number, postorder
from opwright.compiler.passes.branches import DearBranch, dear_branches, lane_tests
from opwright.compiler.passes.types import Typer
from opwright.emit.statements import INFIX, Layout, Statements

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
_OWN_NAMES = """
    add_one any_lane apply are_dense are_plain as_some attributes call check_index copy_line device
    ends_block for_each for_each_row for_each_task for_each_where for_lanes for_lanes_backward
    for_lanes_in_order for_lanes_in_step for_pack grid lanes lanes_before lanes_from launch_phases
    launch_stages look_ahead math number_as only_lane own_pack padded piece rounded row run share
    stage std task team tensor threads tile to_floats total_of
"""
_RESERVED = frozenset({*_KEYWORDS_AND_MACROS.split(), *_OWN_NAMES.split()})
# Names with capitals, and some families of system names, may be macros or types.
_SAFE = re.compile(r"(?!s[ait]_|sigev_|\w*_t$)[a-z][a-z0-9_]*")
_WRAPPING = frozenset({fn.ADD, fn.SUBTRACT, fn.MULTIPLY})
_PLAIN = re.compile(r"[A-Za-z0-9_ `.]")

#: The C++ type of each kind: for one element or vector, and for what attributes alone decide.
ELEMENT_TYPES = dict(zip(Kind, ("Bool", "Int", "Float", "Complex"), strict=True))
UNIFORM_TYPES = dict(zip(Kind, ("bool", "Integer", "double", "c10::complex<double>"), strict=True))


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


def axis_word(axis: str) -> str:
    word = axis.replace(ELLIPSIS, "rest").replace(" ", "_").replace("*", "_")
    return f"axis{word}" if word[0].isdigit() else word


def literal(value: Number) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, complex):
        return f"c10::complex<double>({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, int) and value == -(2**63):  # C++ would negate a number that is too large
        return "INT64_MIN"
    if math.isfinite(value):
        return repr(value)
    return "math::kNaN" if math.isnan(value) else "-" * (value < 0) + "math::kInfinity"


def string_literal(text: str) -> str:
    parts = (chr(b) if _PLAIN.fullmatch(chr(b)) else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(parts)}"'


class CppStatements(Statements):
    """`dtypes` has the variable with the dtype of each tensor that a value is cast like."""

    def __init__(
        self,
        typer: Typer,
        types: Mapping[Kind, str],
        given: Callable[[Expr], str | None],
        namer: Namer,
        dtypes: Mapping[str, str],
    ) -> None:
        super().__init__(typer, given, namer.fresh)
        self._types = types
        self._dtypes = dtypes
        #: Whether the scope has the parameter `any_lane` of vector_skips.h, and whether it uses it.
        self.may_skip = self.skips = False

    def _type(self, node: Expr) -> str:
        is_long = self._typer.is_long(node) and not node.uniform
        return "int64_t" if is_long else self._types[self._typer.kind_of(node)]

    def _constant(self, node: Expr, name: str, text: str) -> str:
        return f"const {self._type(node)} {name} = {text};"

    def _declare(self, node: Expr, name: str, text: str) -> str:
        return self._constant(node, name, text)

    def _write(self, nodes: Sequence[Expr], layout: Layout) -> None:
        tests = lane_tests(nodes, layout.roots, self._typer) if self.may_skip else {}
        if not (branches := dear_branches(tests)):
            return super()._write(nodes, layout)
        # These may be wrong in the lanes that do not need them, so no later statement may use them.
        partial = {node for node in nodes if tests[node]}

        def write(roots: Iterable[Expr]) -> None:
            for node in postorder(roots, self._is_known):
                self._write_node(node, layout, self._constant if node in partial else self._declare)

        layout.uses.update(condition for each in branches for condition, _ in each.tests)
        for branch in branches:
            inside = set(branch.nodes)
            write(condition for condition, _ in branch.tests)
            write(arg for node in branch.nodes for arg in node.args if arg not in inside)
            self._write_branch(branch, layout)
        write(layout.roots)
        for node in partial:
            del self._text[node]
        return None

    def _write_branch(self, branch: DearBranch, layout: Layout) -> None:
        """Write an `if` that skips it. Its results are then zeros, which no lane selects."""
        own_uses = Counter(arg for node in branch.nodes for arg in node.args)
        before, self.lines = self.lines, []
        for node in branch.nodes:
            if layout.uses[node] == own_uses[node]:
                self._write_node(node, layout, self._constant)
                continue
            text, name = self._spell(node), self._name(node, layout)
            before.append(f"{self._type(node)} {name}(0);")
            self.lines.append(f"{name} = {text};")
        tests = [
            self._text[condition] if holds else f"math::logical_not({self._text[condition]})"
            for condition, holds in branch.tests
        ]
        lanes = tests[0] if len(tests) == 1 else f"Bool({' & '.join(tests)})"
        inside = (f"  {line}" for line in self.lines)
        self.lines, self.skips = [*before, f"if (any_lane({lanes})) {{", *inside, "}"], True

    def _conversion(self, node: Expr, value: str) -> str:
        op, type_, given = node.op, self._type(node), self._typer.kind_of(node.args[0])
        if op is fn.ROUNDED:
            return f"{type_}(rounded<T>({value}))"
        if given == Kind.BOOL and not node.uniform:
            return f"math::where({value}, {type_}(1), {type_}(0))"
        if op is fn.TO_LONG:
            return f"math::fitted<int64_t>({value})"
        is_cast = op in (*fn.PROMOTIONS, fn.TRUNCATED) or (op is fn.WRAPPED and not node.uniform)
        return f"{type_}({value})" if is_cast else f"math::{op}<Int>({value})"

    def _cast(self, node: Expr, value: str) -> str:
        if node.text == FLOAT4:
            return f"math::round_to_float4({value})"
        if self._typer.frame.choice_of(node.name):
            return f"math::round_as_chosen<T>({value}, {self._dtypes[node.name]})"
        verb = "wrap" if self._typer.kind_of(node) == Kind.INTEGER else "round"
        words = (
            self._typer.frame.words(node.name) if self._typer.frame.has_axes and node.name else {""}
        )
        only = node.text or (next(iter(words)) if len(words) == 1 else "")
        if node.name and only not in DTYPES:
            return (
                f"math::{verb}_like{'<T>' * (verb == 'round')}({value}, {self._dtypes[node.name]})"
            )
        return f"math::{verb}_to<{DTYPES[only].cpp if only else 'T'}>({value})"

    def _grid(self, node: Expr) -> str:
        if grid := GRIDS.get(node.text):
            return f"{{{2**grid.bits}, {literal(grid.least_normal)}, {literal(grid.largest)}}}"
        dtype = f"kDType<{DTYPES[node.text].cpp if node.text else 'T'}>"
        return f"math::grid_of({self._dtypes[node.name] if node.name else dtype})"

    def _bits(self, node: Expr, value: str) -> str:
        """A tensor that gives the dtype has a float of that width, since the call checks that."""
        floats = (each for each in PLAIN_DTYPES.values() if each.kind == Kind.FLOATING)
        fitting = [each for each in floats if 8 * each.itemsize == node.value]
        *others, last = [DTYPES[node.text]] if node.text else fitting
        call = f"math::{node.op}<{{}}{', Real' * (node.op is FROM_BITS)}>"
        tests = (
            f"{self._dtypes[node.name]} == kDType<{each.cpp}> ? {call.format(each.cpp)}({value}) : "
            for each in others
        )
        return f"{self._type(node)}({''.join(tests)}{call.format(last.cpp)}({value}))"

    def _spell(self, node: Expr) -> str:
        op, type_, kind = node.op, self._type(node), self._typer.kind_of(node)
        args = [self._text[arg] for arg in node.args]
        if op is CAST:
            return self._cast(node, args[0])
        if op in (BITS_OF, FROM_BITS):
            return self._bits(node, args[0])
        if op is ROUNDED_AT_RANDOM:
            return f"math::{op}({', '.join(args)}, {self._grid(node)})"
        if op is fn.DETACH:
            return self._bracketed(node.args[0], args[0])
        if (
            op in _WRAPPING
            and kind == Kind.INTEGER
            and not (node.uniform or self._typer.frame.has_axes)
        ):
            return f"math::{op}<{type_}>({', '.join(args)})"
        if op in INFIX:
            text = self._infix(INFIX[op], node.args, args)
            # C++ widens bools and small integers to int. Wrap around as the dtype does.
            if (kind == Kind.INTEGER and not node.uniform) or op in fn.BITWISE:
                return f"{type_}({text})"
            self._outer_symbol[node] = INFIX[op]
            return text
        if op is fn.NOT and kind == Kind.BOOL:
            return f"math::logical_not({args[0]})"
        if op is fn.NOT or (op is fn.NEGATIVE and self._typer.is_number(node)):
            symbol = "-" if op is fn.NEGATIVE else "~"
            return f"{type_}({symbol}{self._bracketed(node.args[0], args[0])})"
        if op in CONVERSIONS:
            return self._conversion(node, args[0])
        if op is fn.POW and kind == Kind.FLOATING and node.args[1].uniform and not node.uniform:
            return f"math::pow({args[0]}, math::uniform({args[1]}))"
        if node.uniform and op is fn.WHERE:
            return "({} ? {} : {})".format(*args)
        return f"{'Integer' if self._typer.is_number(node) else 'math'}::{op}({', '.join(args)})"
