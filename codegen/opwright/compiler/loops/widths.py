"""Finds the integers of a tensor formula that 32 bits hold, so that a vector has twice as many."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.bits import BITS_OF
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import LOAD
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.forms.stack import STACK
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.passes.integers import MODULAR, UNBOUNDED, Range, range_of
from opwright.compiler.passes.types import Typer

# Their arguments need not fit, if the result does.
_ANY_ARGUMENTS = MODULAR | {fn.WHERE, fn.TO_LONG, CAST, LOAD}


def dtype_range(name: str) -> Range:
    if name not in DTYPES or DTYPES[name].kind != Kind.INTEGER or DTYPES[name].itemsize == 8:
        return UNBOUNDED
    count = 256 ** DTYPES[name].itemsize
    return (0, count - 1) if name.startswith("u") else (-count // 2, count // 2 - 1)


def fits_32_bits(ends: Iterable[float]) -> bool:
    return all(-(2**31) <= each < 2**31 for each in ends)


def _hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _bits(x: Range, y: Range) -> Range:
    ends = (*x, *y)
    if not fits_32_bits(ends):
        return UNBOUNDED
    top = 2 ** max(int(each if each >= 0 else -each - 1).bit_length() for each in ends)
    return -top * (min(ends) < 0), top - 1


def _and(x: Range, y: Range) -> Range:
    tops = [high for low, high in (x, y) if low >= 0]
    return (0, min(tops)) if tops else _bits(x, y)


def _shifted(x: Range, count: Range, sign: int) -> Range:
    if not (count[0] >= 0 and count[1] < 32 and fits_32_bits(x)):
        return UNBOUNDED if sign > 0 else _hull(x, (-(x[0] < 0), 0))
    ends = [int(end * 2.0 ** (sign * each) // 1) for end in x for each in count]
    return min(ends), max(ends)


def _ends(pick: Callable[..., float], x: Range, y: Range) -> Range:
    return pick(x[0], y[0]), pick(x[1], y[1])


_RULES: Mapping[Primitive, Callable[..., Range]] = {
    STACK: _hull,
    fn.AND: _and,
    fn.OR: _bits,
    fn.XOR: _bits,
    fn.SHIFT_LEFT: partial(_shifted, sign=1),
    fn.SHIFT_RIGHT: partial(_shifted, sign=-1),
    fn.MAXIMUM: partial(_ends, max),
    fn.MINIMUM: partial(_ends, min),
    fn.CLAMP: lambda x, low, high: _ends(min, _ends(max, x, low), high),
    fn.ABS: lambda x: (0, max(map(abs, x))) if fits_32_bits(x) else UNBOUNDED,
    fn.FLOOR_DIVIDE: lambda x, y: _hull(x, (0, 0)) if y[0] > 0 else UNBOUNDED,
    fn.REMAINDER: lambda _, y: (0, y[1] - 1) if y[0] > 0 else UNBOUNDED,
}


def integer_ranges(
    roots: Iterable[Expr], typer: Typer, own_dtypes: Iterable[str]
) -> dict[Expr, Range]:
    """Bound each integer and bool. The kernel is compiled for each of `own_dtypes`."""
    ranges, own = dict[Expr, Range](), list(own_dtypes)

    def stored_as(word: str) -> Range:
        words = typer.frame.words(word)
        return _hull(*(dtype_range(name) for each in words for name in ([each] if each else own)))

    for node in postorder(roots):
        if (kind := typer.kind_of(node)) == Kind.BOOL:
            ranges[node] = (0, 1)
        elif kind == Kind.INTEGER and node.op in (INPUT, CAST):
            ranges[node] = stored_as(node.text or node.name)
        elif node.op is BITS_OF:
            bits = int(node.value.real)
            ranges[node] = dtype_range(f"int{bits}") if bits > 16 else (0, 2**bits - 1)
        elif kind == Kind.INTEGER and node.op is LOAD:
            ranges[node] = ranges[node.args[0]] if node.args[0].op is INPUT else UNBOUNDED
        elif kind == Kind.INTEGER:
            given = [ranges.get(arg, UNBOUNDED) for arg in node.args]
            ranges[node] = _RULES[node.op](*given) if node.op in _RULES else range_of(node, ranges)
    return ranges


def narrow_nodes(roots: Iterable[Expr], typer: Typer, own_dtypes: Iterable[str]) -> set[Expr]:
    """Return the nodes that work in 32 bits."""
    nodes, narrow = postorder(roots), set[Expr]()
    ranges = integer_ranges(nodes, typer, own_dtypes)
    for node in (each for each in nodes if each.op is not INPUT):
        # The count of a right shift may have any width.
        args = node.args[: 1 if node.op is fn.SHIFT_RIGHT else None]
        needed = [node] if node.op in _ANY_ARGUMENTS else [node, *args]
        needed = [
            each for each in needed if typer.kind_of(each) == Kind.INTEGER and not node.uniform
        ]
        if needed and all(fits_32_bits(ranges.get(each, UNBOUNDED)) for each in needed):
            narrow.add(node)
    return narrow
