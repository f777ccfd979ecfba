"""Every function of the formula language: its types, its meaning and its derivative.

Definitions and derivatives are formulas themselves. In them, `x`, `y` and `z` are the arguments,
`out` is the result and `g` is its gradient. Derivatives follow torch at ties, poles and NaNs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from opwright.formula.expr import Kind, Number

BOOL, INTEGER, FLOATING, COMPLEX = Kind


class Only(NamedTuple):
    """A derivative that counts only where a condition holds.

    Elsewhere the argument is unused, as in a branch that `where` did not take.
    """

    condition: str
    gradient: str = "g"


@dataclass(frozen=True, slots=True)
class Function:
    arity: int
    #: One for each argument, or None for a zero. If empty, all are zero.
    gradients: tuple[str | Only | None, ...] = ()
    complex_gradients: tuple[str | Only | None, ...] = ()
    #: Arguments are promoted to a common kind, which is at least this one.
    least: Kind = BOOL
    refuses: tuple[Kind, ...] = ()
    #: The result's kind is the common kind, but at most this one.
    gives: Kind = COMPLEX
    #: What it stands for, by common kind. Otherwise it is an operator or in math.h.
    definitions: Mapping[Kind, str] = field(default_factory=dict)
    #: Roughly, its time as a multiple of an addition's.
    cost: int = 1


def _analytic(gradient: str, *, real_only: bool = False, **definitions: str) -> Function:
    return Function(
        1,
        (gradient,),
        least=FLOATING,
        refuses=(COMPLEX,) if real_only else (),
        definitions={Kind[kind.upper()]: text for kind, text in definitions.items()},
        cost=10,
    )


def _real_pair(*gradients: str | None, least: Kind = BOOL) -> Function:
    return Function(2, gradients, least=least, refuses=(BOOL, COMPLEX), cost=10)


def _rounding() -> Function:
    return Function(1, refuses=(BOOL, COMPLEX), definitions={INTEGER: "x"})


def _ordering(for_bools: str) -> Function:
    return Function(2, refuses=(COMPLEX,), gives=BOOL, definitions={BOOL: for_bools})


def _extremum(beats: str, loses: str, for_bools: str) -> Function:
    gradients = tuple(Only(f"~(x {sign} y)", "where(x == y, g / 2, g)") for sign in (loses, beats))
    return Function(2, gradients, refuses=(COMPLEX,), definitions={BOOL: for_bools})


def _defined(arity: int, definition: str, least: Kind = BOOL) -> Function:
    return Function(arity, least=least, definitions=dict.fromkeys(Kind, definition))


def _of_reals(definition: str) -> Function:
    return Function(1, least=FLOATING, refuses=(COMPLEX,), definitions={FLOATING: definition})


def _test(real: str, complex_: str, exact: str) -> Function:
    return Function(1, definitions={BOOL: exact, INTEGER: exact, FLOATING: real, COMPLEX: complex_})


_BITWISE = Function(2, refuses=(FLOATING, COMPLEX))
_SHIFT = Function(2, refuses=(BOOL, FLOATING, COMPLEX))
_NOT_COMPLEX = (BOOL, INTEGER, FLOATING)

FUNCTIONS: dict[str, Function] = {
    # Arithmetic
    "add": Function(2, ("g", "g"), definitions={BOOL: "x | y"}),
    "subtract": Function(2, ("g", "-g"), refuses=(BOOL,)),
    "multiply": Function(2, ("g * conj(y)", "g * conj(x)"), definitions={BOOL: "x & y"}),
    "divide": Function(2, ("g / conj(y)", "-g * conj(out / y)"), least=FLOATING, cost=3),
    "negative": Function(1, ("-g",), refuses=(BOOL,)),
    "floor_divide": _real_pair(),
    "remainder": _real_pair("g", "-g * (x // y)"),
    "fmod": _real_pair("g", "-g * trunc(x / y)"),
    "pow": Function(
        2,
        (
            Only("y != 0", "g * conj(y * x ** (y - 1))"),
            "g * conj(where((x == 0) & (imag(y) == 0) & (real(y) >= 0), 0, out * log(x)))",
        ),
        refuses=(BOOL,),
        cost=20,
    ),
    "square": _defined(1, "x * x", INTEGER),
    "reciprocal": _defined(1, "1 / x"),
    "abs": Function(1, ("g * sign(x)",), refuses=(BOOL,), gives=FLOATING),
    "sign": Function(
        1,
        complex_gradients=("where(x == 0, 0, (g - out * out * conj(g)) / (2 * abs(x)))",),
        definitions={BOOL: "x"},
    ),
    "copysign": _real_pair("g * where(x == 0, 0, sign(x) * sign(out))", None, least=FLOATING),
    "hypot": _real_pair("g * (x / out)", "g * (y / out)", least=FLOATING),
    "floor": _rounding(),
    "ceil": _rounding(),
    "round": _rounding(),
    "trunc": _rounding(),
    # Choices
    "where": Function(3),
    "maximum": _extremum(">", "<", "x | y"),
    "minimum": _extremum("<", ">", "x & y"),
    "clamp": Function(
        3,
        (
            Only("(x >= y) & (x <= z)"),
            Only("(x < y) & (y < z)"),
            Only("(x > z) | (z < y)"),
        ),
        refuses=(BOOL, COMPLEX),
    ),
    "relu": Function(1, (Only("~(x <= 0)"),), refuses=(BOOL, COMPLEX)),
    # Powers and logarithms
    "sqrt": _analytic("g / (2 * conj(out))"),
    "rsqrt": _analytic("-0.5 * g * conj(out * out * out)"),
    "exp": _analytic("g * conj(out)"),
    "exp2": _analytic(f"g * conj(out) * {math.log(2)}", complex=f"exp(x * {math.log(2)})"),
    "expm1": _analytic("g * conj(exp(x))"),
    "log": _analytic("g / conj(x)"),
    "log2": _analytic(f"g / (conj(x) * {math.log(2)})"),
    "log10": _analytic(f"g / (conj(x) * {math.log(10)})"),
    "log1p": _analytic("g / conj(x + 1)"),
    # Trigonometry
    "sin": _analytic("g * conj(cos(x))"),
    "cos": _analytic("g * -conj(sin(x))"),
    "tan": _analytic("g * conj(1 + out * out)"),
    "asin": _analytic("g * conj(rsqrt(1 - x * x))"),
    "acos": _analytic("g * -conj(rsqrt(1 - x * x))"),
    "atan": _analytic("g / conj(x * x + 1)"),
    "atan2": _real_pair(
        "where((x == 0) & (y == 0), 0, g * y / (x * x + y * y))",
        "where((x == 0) & (y == 0), 0, g * -x / (x * x + y * y))",
        least=FLOATING,
    ),
    "sinh": _analytic("g * conj(cosh(x))"),
    "cosh": _analytic("g * conj(sinh(x))"),
    "tanh": _analytic("g * conj(1 - out * out)"),
    "asinh": _analytic("g * conj(rsqrt(x * x + 1))"),
    "acosh": _analytic("g * conj(rsqrt(x + 1) * rsqrt(x - 1))"),
    "atanh": _analytic("g / conj(1 - x * x)"),
    # Activations
    "sigmoid": _analytic("g * conj((1 - out) * out)"),
    "erf": _analytic(f"g * {2 / math.sqrt(math.pi)} * exp(-(x * x))", real_only=True),
    "erfc": _analytic(f"g * {-2 / math.sqrt(math.pi)} * exp(-(x * x))", real_only=True),
    "silu": _defined(1, "x * sigmoid(x)", FLOATING),
    "softplus": _defined(1, "where(x > 20, x, log1p(exp(x)))", FLOATING),
    "gelu": _of_reals(f"0.5 * x * (1 + erf(x * {math.sqrt(0.5)}))"),
    # With `min` and `abs`, its second derivative would be wrong at 0.
    "logsigmoid": _of_reals("where(x < 0, x, 0) - log1p(exp(where(x < 0, x, -x)))"),
    # Comparisons
    "equal": Function(2, gives=BOOL, definitions={BOOL: "~(x ^ y)"}),
    "not_equal": Function(2, gives=BOOL, definitions={BOOL: "x ^ y"}),
    "less": _ordering("~x & y"),
    "less_equal": _ordering("~x | y"),
    "greater": _ordering("x & ~y"),
    "greater_equal": _ordering("x | ~y"),
    "isnan": _test("x != x", "x != x", "False"),
    "isinf": _test("abs(x) == inf", "isinf(real(x)) | isinf(imag(x))", "False"),
    "isfinite": _test("abs(x) < inf", "isfinite(real(x)) & isfinite(imag(x))", "True"),
    # Bits and truth
    "bitwise_and": _BITWISE,
    "bitwise_or": _BITWISE,
    "bitwise_xor": _BITWISE,
    "bitwise_not": Function(1, refuses=(FLOATING, COMPLEX)),
    "shift_left": _SHIFT,
    "shift_right": _SHIFT,
    "logical_and": _defined(2, "bool(x) & bool(y)"),
    "logical_or": _defined(2, "bool(x) | bool(y)"),
    "logical_xor": _defined(2, "bool(x) ^ bool(y)"),
    "logical_not": _defined(1, "~bool(x)"),
    # Conversions
    "detach": Function(1, cost=0),
    "bool": Function(1, definitions={**dict.fromkeys(Kind, "x != 0"), BOOL: "x"}),
    "float": _of_reals("x"),
    "real": Function(1, ("g",), gives=FLOATING, definitions=dict.fromkeys(_NOT_COMPLEX, "x")),
    "imag": Function(1, ("g * 1j",), gives=FLOATING, definitions={FLOATING: "0.0"}, least=FLOATING),
    "conj": Function(1, ("conj(g)",), definitions=dict.fromkeys(_NOT_COMPLEX, "x")),
}

#: What the type checker inserts. Formulas cannot name these.
CONVERSIONS: dict[str, Function] = {
    "to_integer": Function(1, least=INTEGER),
    "to_floating": Function(1, least=FLOATING),
    "to_complex": Function(1, ("real(g)",), least=COMPLEX),
    "rounded": Function(1),
    "truncated": Function(1, gives=INTEGER),
    # formula/integers.py explains these.
    "to_long": Function(1, least=INTEGER),
    "wrapped": Function(1),
    "fitted": Function(1),
    "fits": Function(1, gives=BOOL),
}

#: For integers that attributes alone decide, so that those need only Python's operators.
#: A negative power may have made a fraction of one.
NUMBER_DEFINITIONS = {
    "abs": "-x if x < 0 else x",
    "sign": "(x > 0) - (x < 0)",
    "maximum": "y if y > x else x",
    "minimum": "y if y < x else x",
    "clamp": "minimum(maximum(x, y), z)",
    "relu": "maximum(x, 0)",
    "fmod": "sign(x) * (abs(x) % abs(y))",
    "floor": "x // 1",
    "ceil": "-(-x // 1)",
    "trunc": "floor(x) if x > 0 else ceil(x)",
    "round": "(2 * x + 1) // 2 - ((2 * x + 1) % 4 == 2)",
}

ALIASES = {"max": "maximum", "min": "minimum", "clip": "clamp", "neg": "negative", "sgn": "sign"}

CONSTANTS: dict[str, Number] = {
    "pi": math.pi,
    "e": math.e,
    "inf": math.inf,
    "nan": math.nan,
    "true": True,
    "false": False,
}

COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})


_CAST = Function(1, ("g",), cost=2)
# derive.py and the typer have the rules of the forms that name axes.
_ALONG_AXES = Function(1)


def lookup(op: str) -> Function:
    return FUNCTIONS.get(op) or CONVERSIONS.get(op) or (_CAST if op == "cast" else _ALONG_AXES)
