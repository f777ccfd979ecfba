"""Rewrites of typed calls that keep their values, up to rounding."""

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import CONSTANT, FALSE, NOTHING, TRUE, constant
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.forms.stack import STACK, UNSTACK
from opwright.compiler.ir.expr import Expr, Kind
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.syntax.parse import expand

_FOLDED = frozenset(
    {fn.ADD, fn.SUBTRACT, fn.MULTIPLY, fn.NEGATIVE, fn.EQUAL, fn.NOT_EQUAL, fn.LESS, fn.GREATER}
    | set(fn.TO_KIND.values())
)
_ONE = constant(1.0)
_IDENTITIES: dict[Primitive, tuple[Expr, ...]] = {
    fn.MULTIPLY: (constant(1), _ONE),
    fn.ADD: (constant(0), NOTHING),
}

# torch treats the same exponents specially.
_POWERS: dict[complex, str] = {
    1: "x",
    2: "x * x",
    3: "x * x * x",
    0.5: "sqrt(x)",
    -0.5: "rsqrt(x)",
    -1: "1 / x",
    -2: "1 / (x * x)",
}


def _of_longs(node: Expr) -> Expr | None:
    """A window's default stride and padding then leave an index that loops can follow."""
    zero, one = (fn.TO_LONG(constant(each)) for each in (0, 1))
    if node.op is fn.REMAINDER and node.args[1] is one:
        return zero
    is_sum = node.op in (fn.ADD, fn.SUBTRACT)
    neutral = zero if is_sum else one
    if (is_sum or node.op in (fn.MULTIPLY, fn.FLOOR_DIVIDE)) and node.args[1] is neutral:
        return node.args[0]
    return node.args[1] if node.op in (fn.ADD, fn.MULTIPLY) and node.args[0] is neutral else None


def simplify(node: Expr, kind: Kind) -> Expr:
    """A cheaper form of `node`, or `node` itself. `kind` is that of its arguments."""
    op, args = node.op, node.args
    if op is fn.EQUAL and node.uniform:  # as for a position along a stacked axis
        args = tuple(arg.args[0] if arg.op is fn.TO_LONG else arg for arg in args)
    if isinstance(op, Pointwise) and op in _FOLDED and all(arg.op is CONSTANT for arg in args):
        value = op.evaluate(*(arg.value for arg in args))
        is_lossy = op is fn.TO_FLOATING and value != args[0].value  # mixed.py needs the digits
        is_wide = isinstance(value, int) and abs(value) >= 2**63
        return node if is_lossy or is_wide else constant(value)
    if op is fn.WHERE and (args[0].op is CONSTANT or args[1] is args[2]):
        return args[2] if args[0] is FALSE else args[1]
    if op is fn.POW and args[1].op is CONSTANT and args[1].value in _POWERS:
        return expand(_POWERS[args[1].value], args)
    if op in _IDENTITIES:
        for one, other in (args, args[::-1]):
            if one in _IDENTITIES[op]:
                return other
    if kind == Kind.INTEGER and (found := _of_longs(node)):
        return found
    if op is fn.ADD and all(each.op is STACK and each.over == args[0].over for each in args):
        pairs = zip(args[0].args, args[1].args, strict=True)
        return args[0].with_args(fn.ADD(*pair) for pair in pairs)
    if op is UNSTACK and args[0].op is STACK and args[0].over == node.over:
        return args[0].args[int(node.value.real)]
    if (op is UNSTACK and node.over[0] not in args[0].axes) or (op is fn.DETACH and node.uniform):
        return args[0]
    if op is fn.ADD:
        for one, other in (args, args[::-1]):
            if other.op is fn.NEGATIVE:
                return fn.SUBTRACT(one, *other.args)
            if other.op is fn.ERF and one is _ONE and not node.uniform:
                return fn.ONE_PLUS_ERF(*other.args)
    if op is fn.ONE_PLUS_ERF and node.uniform:  # a branch has left only attributes in it
        return fn.ADD(_ONE, fn.ERF(*args))
    return _simplify_logic(node) if kind == Kind.BOOL else node


def _simplify_logic(node: Expr) -> Expr:
    op, args = node.op, node.args
    if op is fn.NOT and args[0].op is CONSTANT:
        return constant(not args[0].value)
    if op is fn.NOT and args[0].op is op:
        return args[0].args[0]
    if op in (fn.AND, fn.OR):
        neutral, decisive = (TRUE, FALSE) if op is fn.AND else (FALSE, TRUE)
        for one, other in (args, args[::-1]):
            if one is neutral or one is other:
                return other
            if one is decisive or one is fn.NOT(other):
                return decisive
    return node
