"""Every elementwise function: its derivative, its value and its types.

Derivatives and definitions are formulas themselves. In them, `x`, `y` and `z` are the arguments,
`out` is the result and `g` is its gradient. Derivatives follow torch at ties, poles and NaNs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Set
from functools import partial
from typing import TYPE_CHECKING, Any

from opwright.compiler.forms.leaves import TRUE, ZERO
from opwright.compiler.forms.pointwise import Gradients, Only, Pointwise
from opwright.compiler.ir import ieee
from opwright.compiler.ir.expr import Expr, Kind

if TYPE_CHECKING:
    from opwright.compiler.loops.elements import Elements
    from opwright.compiler.passes.types import Typer
    from opwright.compiler.syntax.form_calls import FormCall


_BOOL, _INTEGER, _FLOATING, _COMPLEX = Kind
_ONE: Gradients = (None,)
_TWO: Gradients = (None, None)


class _Where(Pointwise):
    def parse(self, call: FormCall) -> Expr:
        condition, *branches = call.operands(self)
        return self(BOOL(condition) if condition.uniform else condition, *branches)

    def infer(self, node: Expr, args: list[Expr], typer: Typer) -> Expr:
        return typer.where(*args)

    def uses(self, node: Expr, used: Expr) -> list[Expr]:
        return [used, AND(used, node.args[0]), AND(used, NOT(node.args[0]))]


class _OnePlusErf(Pointwise):
    def to_torch(self, node: Expr, args: list[str]) -> str:
        return f"(1.0 + {ERF.to_torch(node, args)})"


class _Detach(Pointwise):
    def lower(self, node: Expr, args: list[Expr], loops: Elements) -> Expr:
        return args[0]


def _analytic(
    name: str, gradient: str, value: Callable[[float], float] | None = None, **options: Any
) -> Pointwise:
    evaluate = ieee.total(value or getattr(math, name))
    return Pointwise(name, (gradient,), evaluate, least=_FLOATING, cost=10, **options)


def _traced(name: str, gradient: str, value: Any = None, **options: Any) -> Pointwise:
    return _analytic(name, gradient, value, has_own_trace=True, **options)


def _of_two_reals(name: str, gradients: Gradients, value: Any, **options: Any) -> Pointwise:
    return Pointwise(name, gradients, value, refuses=(_BOOL, _COMPLEX), cost=10, **options)


def _division(name: str, gradients: Gradients, value: Any) -> Pointwise:
    return _of_two_reals(name, gradients, value, has_own_trace=True)


def _rounding(name: str, value: Callable[[float], int]) -> Pointwise:
    definitions = {_INTEGER: "x"}
    return Pointwise(
        name, _ONE, ieee.rounding(value), refuses=(_BOOL, _COMPLEX), definitions=definitions
    )


def _comparison(name: str, value: Any, for_bools: str, *refuses: Kind) -> Pointwise:
    return Pointwise(
        name, _TWO, value, refuses=refuses, gives=_BOOL, definitions={_BOOL: for_bools}
    )


def _extremum(name: str, beats: str, loses: str, for_bools: str, value: Any) -> Pointwise:
    gradients = tuple(Only(f"~(x {sign} y)", "where(x == y, g / 2, g)") for sign in (loses, beats))
    definitions = {_BOOL: for_bools}
    return Pointwise(
        name, gradients, value, refuses=(_COMPLEX,), definitions=definitions, has_own_trace=True
    )


def _bitwise(name: str, gradients: Gradients, value: Any) -> Pointwise:
    return Pointwise(name, gradients, value, refuses=(_FLOATING, _COMPLEX))


def _shift(name: str, value: Any) -> Pointwise:
    return Pointwise(name, _TWO, value, refuses=(_BOOL, _FLOATING, _COMPLEX), has_own_trace=True)


def _defined(name: str, text: str, arity: int = 1, **options: Any) -> Pointwise:
    """The typer replaces such a function, so it needs no rules of its own."""
    definitions = dict.fromkeys(Kind, text) | options.pop("definitions", {})
    return Pointwise(name, _ONE * arity, WHERE.never, definitions=definitions, **options)


def _of_reals(name: str, text: str) -> Pointwise:
    return _defined(name, text, least=_FLOATING, refuses=(_COMPLEX,))


def _test(name: str, real: str, complex_: str, exact: str) -> Pointwise:
    return _defined(name, exact, definitions={_FLOATING: real, _COMPLEX: complex_})


def _part(name: str, gradient: str, value: Any, text: str, **options: Any) -> Pointwise:
    """It is a node only for a complex argument."""
    definitions = dict.fromkeys((_BOOL, _INTEGER, _FLOATING), text)
    return Pointwise(name, (gradient,), value, definitions=definitions, linear=((0,),), **options)


# Choices
WHERE = _Where("where", (None, Only("x"), Only("~x")), ieee.where, linear=((1, 2),))
MAXIMUM = _extremum("maximum", ">", "<", "x | y", ieee.maximum)
MINIMUM = _extremum("minimum", "<", ">", "x & y", ieee.minimum)
CLAMP = Pointwise(
    "clamp",
    (Only("(x >= y) & (x <= z)"), Only("(x < y) & (y < z)"), Only("(x > z) | (z < y)")),
    lambda x, low, high: ieee.minimum(ieee.maximum(x, low), high),
    refuses=(_BOOL, _COMPLEX),
    has_own_trace=True,
)
RELU = Pointwise("relu", (Only("~(x <= 0)"),), partial(ieee.maximum, 0), refuses=(_BOOL, _COMPLEX))

# Arithmetic
ADD = Pointwise("add", ("g", "g"), operator.add, definitions={_BOOL: "x | y"}, linear=((0, 1),))
SUBTRACT = Pointwise("subtract", ("g", "-g"), operator.sub, refuses=(_BOOL,), linear=((0, 1),))
MULTIPLY = Pointwise(
    "multiply",
    ("g * conj(y)", "g * conj(x)"),
    operator.mul,
    definitions={_BOOL: "x & y"},
    linear=((0,), (1,)),
)
DIVIDE = Pointwise(
    "divide",
    ("g / conj(y)", "-g * conj(out / y)"),
    ieee.divide,
    least=_FLOATING,
    linear=((0,),),
    cost=3,
)
NEGATIVE = Pointwise("negative", ("-g",), operator.neg, refuses=(_BOOL,), linear=((0,),))
FLOOR_DIVIDE = _division("floor_divide", _TWO, ieee.floor_divide)
REMAINDER = _division("remainder", ("g", "-g * (x // y)"), ieee.remainder)
FMOD = _division("fmod", ("g", "-g * trunc(x / y)"), ieee.fmod)
POW = Pointwise(
    "pow",
    (
        Only("y != 0", "g * conj(y * x ** (y - 1))"),
        "g * conj(where((x == 0) & (imag(y) == 0) & (real(y) >= 0), 0, out * log(x)))",
    ),
    ieee.power,
    refuses=(_BOOL,),
    cost=20,
    has_own_trace=True,
)
SQUARE = _defined("square", "x * x", least=_INTEGER)
RECIPROCAL = _defined("reciprocal", "1 / x")
ABS = Pointwise("abs", ("g * sign(x)",), abs, refuses=(_BOOL,), gives=_FLOATING)
SIGN = Pointwise(
    "sign",
    _ONE,
    lambda x: type(x)((x > 0) - (x < 0)),
    complex_gradients=("where(x == 0, 0, (g - out * out * conj(g)) / (2 * abs(x)))",),
    definitions={_BOOL: "x"},
)
COPYSIGN = _of_two_reals(
    "copysign", ("g * where(x == 0, 0, sign(x) * sign(out))", None), math.copysign, least=_FLOATING
)
HYPOT = _of_two_reals("hypot", ("g * (x / out)", "g * (y / out)"), math.hypot, least=_FLOATING)
FLOOR, CEIL = _rounding("floor", math.floor), _rounding("ceil", math.ceil)
ROUND, TRUNC = _rounding("round", round), _rounding("trunc", math.trunc)

# Powers and logarithms
SQRT = _analytic("sqrt", "g / (2 * conj(out))")
RSQRT = _analytic(
    "rsqrt", "-0.5 * g * conj(out * out * out)", lambda x: ieee.divide(1, math.sqrt(x))
)
EXP = _traced("exp", "g * conj(out)")
EXP2 = _analytic(
    "exp2",
    f"g * conj(out) * {math.log(2)}",
    partial(math.pow, 2),
    definitions={_COMPLEX: f"exp(x * {math.log(2)})"},
)
EXPM1 = _traced("expm1", "g * conj(exp(x))")
LOG = _analytic("log", "g / conj(x)", ieee.with_pole(math.log, 0))
LOG2 = _analytic("log2", f"g / (conj(x) * {math.log(2)})", ieee.with_pole(math.log2, 0))
LOG10 = _analytic("log10", f"g / (conj(x) * {math.log(10)})", ieee.with_pole(math.log10, 0))
LOG1P = _analytic("log1p", "g / conj(x + 1)", ieee.with_pole(math.log1p, -1))

# Trigonometry
SIN = _analytic("sin", "g * conj(cos(x))")
COS = _analytic("cos", "g * -conj(sin(x))")
TAN = _analytic("tan", "g * conj(1 + out * out)")
ASIN = _analytic("asin", "g * conj(rsqrt(1 - x * x))")
ACOS = _analytic("acos", "g * -conj(rsqrt(1 - x * x))")
ATAN = _analytic("atan", "g / conj(x * x + 1)")
_OFF_ORIGIN = "where((x == 0) & (y == 0), 0, g * {} / (x * x + y * y))"
ATAN2 = _of_two_reals(
    "atan2", tuple(map(_OFF_ORIGIN.format, ("y", "-x"))), math.atan2, least=_FLOATING
)
SINH = _traced("sinh", "g * conj(cosh(x))", lambda x: math.copysign(ieee.total(math.sinh)(x), x))
COSH = _traced("cosh", "g * conj(sinh(x))")
TANH = _traced("tanh", "g * conj(1 - out * out)")
ASINH = _traced("asinh", "g * conj(rsqrt(x * x + 1))")
ACOSH = _traced("acosh", "g * conj(rsqrt(x + 1) * rsqrt(x - 1))")
ATANH = _traced(
    "atanh", "g / conj(1 - x * x)", lambda x: x * math.inf if abs(x) == 1 else math.atanh(x)
)

# Activations
SIGMOID = _traced("sigmoid", "g * conj((1 - out) * out)", lambda x: 1 / (1 + EXP.evaluate(-x)))
ERF = _traced("erf", f"g * {2 / math.sqrt(math.pi)} * exp(-(x * x))", refuses=(_COMPLEX,))
ERFC = _analytic("erfc", f"g * {-2 / math.sqrt(math.pi)} * exp(-(x * x))", refuses=(_COMPLEX,))
SILU = _defined("silu", "x * sigmoid(x)", least=_FLOATING)
SOFTPLUS = _defined("softplus", "where(x > 20, x, log1p(exp(x)))", least=_FLOATING)
GELU = _of_reals("gelu", f"0.5 * x * (1 + erf(x * {math.sqrt(0.5)}))")
# With `min` and `abs`, its second derivative would be wrong at 0.
LOGSIGMOID = _of_reals("logsigmoid", "where(x < 0, x, 0) - log1p(exp(where(x < 0, x, -x)))")

# Comparisons
EQUAL = _comparison("equal", operator.eq, "~(x ^ y)")
NOT_EQUAL = _comparison("not_equal", operator.ne, "x ^ y")
LESS = _comparison("less", operator.lt, "~x & y", _COMPLEX)
LESS_EQUAL = _comparison("less_equal", operator.le, "~x | y", _COMPLEX)
GREATER = _comparison("greater", operator.gt, "x & ~y", _COMPLEX)
GREATER_EQUAL = _comparison("greater_equal", operator.ge, "x | ~y", _COMPLEX)
ISNAN = _test("isnan", "x != x", "x != x", "False")
ISINF = _test("isinf", "abs(x) == inf", "isinf(real(x)) | isinf(imag(x))", "False")
ISFINITE = _test("isfinite", "abs(x) < inf", "isfinite(real(x)) & isfinite(imag(x))", "True")

# Bits and truth
AND = _bitwise("bitwise_and", _TWO, operator.and_)
OR = _bitwise("bitwise_or", _TWO, operator.or_)
XOR = _bitwise("bitwise_xor", _TWO, operator.xor)
NOT = _bitwise("bitwise_not", _ONE, lambda x: not x if isinstance(x, bool) else ~x)
SHIFT_LEFT = _shift("shift_left", operator.lshift)
SHIFT_RIGHT = _shift("shift_right", operator.rshift)
LOGICAL_AND = _defined("logical_and", "bool(x) & bool(y)", 2)
LOGICAL_OR = _defined("logical_or", "bool(x) | bool(y)", 2)
LOGICAL_XOR = _defined("logical_xor", "bool(x) ^ bool(y)", 2)
LOGICAL_NOT = _defined("logical_not", "~bool(x)")

# Conversions
DETACH = _Detach("detach", _ONE, operator.pos, linear=((0,),), cost=0)
BOOL = _defined("bool", "x != 0", definitions={_BOOL: "x"})
FLOAT = _of_reals("float", "x")
REAL = _part("real", "g", operator.attrgetter("real"), "x", gives=_FLOATING)
IMAG = _part("imag", "g * 1j", operator.attrgetter("imag"), "0.0", least=_FLOATING, gives=_FLOATING)
CONJ = _part("conj", "conj(g)", operator.methodcaller("conjugate"), "x")

#: What formulas can call, by name.
FUNCTIONS = {each.name: each for each in list(globals().values()) if isinstance(each, Pointwise)}
ALIASES = {"max": MAXIMUM, "min": MINIMUM, "clip": CLAMP, "neg": NEGATIVE, "sgn": SIGN}
BY_NAME = FUNCTIONS | ALIASES

# passes/simplify.py makes this of `1 + erf(x)`, as in gelu. It costs the CPU less than `erf` alone.
ONE_PLUS_ERF = _OnePlusErf(
    "one_plus_erf", ERF.gradients, lambda x: 1 + math.erf(x), least=_FLOATING, cost=ERF.cost
)

# Only the typer makes these. passes/integers.py explains the last four.
TO_INTEGER = Pointwise("to_integer", _ONE, int, least=_INTEGER)
TO_FLOATING = Pointwise("to_floating", _ONE, float, least=_FLOATING, linear=((0,),))
TO_COMPLEX = Pointwise("to_complex", ("real(g)",), complex, least=_COMPLEX, linear=((0,),))
ROUNDED = Pointwise("rounded", _ONE, operator.pos)
TRUNCATED = Pointwise(
    "truncated", _ONE, lambda x: int(x) if math.isfinite(x) else 0, gives=_INTEGER
)
TO_LONG = Pointwise("to_long", _ONE, int, least=_INTEGER)
WRAPPED = Pointwise("wrapped", _ONE, ieee.wrapped)
FITTED = Pointwise("fitted", _ONE, int)
FITS = Pointwise("fits", _ONE, lambda x: x == ieee.wrapped(x), gives=_BOOL)

TO_KIND = {_INTEGER: TO_INTEGER, _FLOATING: TO_FLOATING, _COMPLEX: TO_COMPLEX}
PROMOTIONS = frozenset({*TO_KIND.values(), TO_LONG})
CONVERSIONS = PROMOTIONS | {ROUNDED, TRUNCATED, WRAPPED, FITTED, FITS}
COMPARISONS = frozenset({EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL})
TESTS = COMPARISONS | {ISNAN, ISINF, ISFINITE, LOGICAL_AND, LOGICAL_OR, LOGICAL_XOR, LOGICAL_NOT}
DIVISIONS = frozenset({FLOOR_DIVIDE, REMAINDER, FMOD})
BITWISE = frozenset({AND, OR, XOR, NOT})

#: For integers that attributes alone decide, so that those need only Python's operators.
#: A negative power may have made a fraction of one.
NUMBER_DEFINITIONS = {
    ABS: "-x if x < 0 else x",
    SIGN: "(x > 0) - (x < 0)",
    MAXIMUM: "y if y > x else x",
    MINIMUM: "y if y < x else x",
    CLAMP: "minimum(maximum(x, y), z)",
    RELU: "maximum(x, 0)",
    FMOD: "sign(x) * (abs(x) % abs(y))",
    FLOOR: "x // 1",
    CEIL: "-(-x // 1)",
    TRUNC: "floor(x) if x > 0 else ceil(x)",
    ROUND: "(2 * x + 1) // 2 - ((2 * x + 1) % 4 == 2)",
}


def split_mask(axes: Set[str], condition: Expr) -> tuple[Expr, Expr]:
    """Return two tests that both hold where it does. Only the second varies along `axes`."""
    parts, waiting, seen = [TRUE, TRUE], [condition], set[Expr]()
    while waiting:
        if (node := waiting.pop()).op is AND and node not in seen:
            waiting += reversed(node.args)
        elif node not in seen:
            varies = not node.axes.isdisjoint(axes)
            parts[varies] = AND(parts[varies], node)
        seen.add(node)
    return parts[0], parts[1]


def split_condition(axes: Set[str], condition: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    """Move the part of a gradient's condition that varies along `axes` into its value."""
    if condition.axes.isdisjoint(axes):
        return condition, gradient
    steady, varying = split_mask(axes, condition)
    return steady, WHERE(varying, gradient, ZERO)
