"""What to write in the place of torch's forms. A hint must keep the meaning of what was written."""

import ast
from collections.abc import Sequence

from opwright.axes.model import ELLIPSIS
from opwright.compiler.checks.exponents import EXACT_EXPONENTS
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.random import NORMAL, STOCHASTIC_CAST, UNIFORM
from opwright.compiler.forms.table import FORMS
from opwright.compiler.ir.dtypes import DTYPES, FLOAT4, GROUPS, PACKED_FLOAT4
from opwright.compiler.ir.expr import Expr
from opwright.compiler.syntax.snippet import Snippet

_TORCH_NAMES = {
    "amax": "max",
    "amin": "min",
    "arange": "index",
    "gather": "take",
    "cat": "stack",
    **dict.fromkeys(("to", "type", "type_as"), "cast"),
    **dict.fromkeys(("chunk", "split", "unbind"), "unstack"),
    **dict.fromkeys(("bit_cast", "bitcast_convert_type", "reinterpret_cast"), "bitcast"),
}
_DTYPE_WORDS = {*DTYPES, *GROUPS, "dtype"}
_VARIANCE = "sum((v - mean(v, over=n)) ** 2, over=n) / (size(n) - 1)"
_BIASED = "for the biased one of a norm, divide by `size(n)`"
_SPELT_OUT = {
    "cbrt": "copysign(abs(v) ** (1 / 3), v)",
    "celu": "where(v > 0, v, alpha * expm1(v / alpha))",
    "elu": "where(v > 0, v, alpha * expm1(v))",
    "exp10": "10.0 ** v",
    "fmax": "where(isnan(a) | (b > a), b, a)",
    "fmin": "where(isnan(a) | (b < a), b, a)",
    "frac": "v - trunc(v)",
    "glu": "a * sigmoid(b)",
    "hardsigmoid": "clamp(v / 6 + 0.5, 0, 1)",
    "hardswish": "v * clamp(v / 6 + 0.5, 0, 1)",
    "hardtanh": "clamp(v, -1, 1)",
    "isneginf": "v == -inf",
    "isposinf": "v == inf",
    "ldexp": "v * exp2(k)",
    "leaky_relu": "where(v > 0, v, slope * v)",
    "lerp": "a + weight * (b - a)",
    "logaddexp": "where(a == b, a + log(2), maximum(a, b) + log1p(exp(-abs(a - b))))",
    "logit": "log(v / (1 - v))",
    "mish": "v * tanh(softplus(v))",
    "nan_to_num": "where(isnan(v), 0, clamp(v, -largest, largest))",
    "nanmean": "sum(where(isnan(v), 0, v), over=n) / sum(~isnan(v), over=n)",
    "nansum": "sum(where(isnan(v), 0, v), over=n)",
    "prelu": "where(v > 0, v, weight * v)",
    "relu6": "clamp(v, 0, 6)",
    "selu": "1.0507009873554805 * where(v > 0, v, 1.6732632423543772 * expm1(v))",
    "signbit": "copysign(1, v) < 0",
    "sinc": "where(v == 0, 1, sin(pi * v) / (pi * v))",
    "softsign": "v / (1 + abs(v))",
    "tanhshrink": "v - tanh(v)",
    "xlogy": "where(a == 0, 0, a * log(b))",
}
_PRODUCTS = ("addmm", "bmm", "einsum", "inner", "linear", "matmul", "mm", "mv", "tensordot")
_SCATTERS = ("index_add", "index_reduce", "scatter_add", "scatter_reduce", "segment_reduce")
_WRITE_PUT = "write `put(target, v, i, over=s)`"
_WRITE_SORT = "write `best, position = topk(v, over=n, into=n)`"
_RANDOM = {
    **dict.fromkeys(("rand", "rand_like", "random", "uniform"), "uniform()"),
    **dict.fromkeys(("randn", "randn_like", "normal"), "normal()"),
    **dict.fromkeys(("randint", "randint_like"), "low + cast(uniform() * (high - low), int64)"),
    "bernoulli": "uniform() < p",
    "dropout": "where(uniform() >= p, v / (1 - p), 0)",
    "exponential": "-log(1 - uniform())",
    "gumbel": "-log(-log(uniform()))",
    "gumbel_softmax": "z = (v - log(-log(uniform()))) / tau`, and `exp(z - logsumexp(z, over=n))",
    "multinomial": "argmax(log(v) - log(-log(uniform())), over=n)",
    "randperm": "_, order = topk(uniform(), over=n, into=n)",
    "rrelu": "where(v >= 0, v, v * (lower + (upper - lower) * uniform()))",
    "stochastic_round": STOCHASTIC_CAST,
}
_HAND_WRITTEN = "digamma", "erfcx", "erfinv", "gamma", "lgamma"
#: For the functions of torch that a formula lacks. The nearest name would mean something else.
LACKING = {
    "softmax": "write `exp(v - logsumexp(v, over=n))`",
    "log_softmax": "write `v - logsumexp(v, over=n)`",
    "var": f"write `{_VARIANCE}`; {_BIASED}",
    "std": f"write `sqrt({_VARIANCE})`; {_BIASED}",
    "norm": "write `sqrt(sum(v * v, over=n))`, or in general `sum(abs(v) ** p, over=n) ** (1 / p)`",
    **dict.fromkeys(
        _PRODUCTS, "write `dot(a, b, over=k)`, where `k` is the axis that the two share"
    ),
    "frexp": f"for the exponent of a positive `v`, write `{EXACT_EXPONENTS['floor']} + 1`",
    **dict.fromkeys(_SCATTERS, "write `sum(v, over=t, by=i, into=n)`, or `mean`, `max` or `min`"),
    **dict.fromkeys(("index_copy", "index_put", "index_fill", "scatter"), _WRITE_PUT),
    **dict.fromkeys(("sort", "argsort", "msort"), f"{_WRITE_SORT}; to ascend, negate `v`"),
    **dict.fromkeys(("median", "kthvalue"), f"{_WRITE_SORT}, and `take` one of `best`"),
    "bincount": "write `sum(1, over=t, by=i, into=n)`",
    "one_hot": "write `i == index(n)`, or to add up such rows, `sum(1, over=t, by=i, into=n)`",
    **dict.fromkeys(("associative_scan", "lfilter"), "write `scan(a, b, over=t)`"),
    "flip": "write `take(v, size(n) - 1 - index(n), over=n)`, or give a scan `reverse=true`",
    "masked_fill": "write `where(mask, value, v)`",
    "int": "write `cast(v, int64)`",
    **{
        name: f"write `{FORMS[own].usage.format(v='v', n='n')}`"
        for name, own in _TORCH_NAMES.items()
    },
    **{name: f"write `{text}`" for name, text in (_SPELT_OUT | _RANDOM).items()},
    **dict.fromkeys(_HAND_WRITTEN, "an op that needs it takes a hand-written kernel"),
    "require": "`require(...)` gives no value, and stands on a line of its own",
}
#: For the functions to which torch gives more arguments than a formula does.
_OPTIONS = {
    "clamp": "write `clamp(v, low, high)`, `maximum(v, low)` or `minimum(v, high)`",
    "gelu": "`gelu(v)` is the exact form; the approximate one is "
    "`0.5 * v * (1 + tanh(sqrt(2 / pi) * (v + 0.044715 * v ** 3)))`",
    "round": "write `round(v)`, or for two decimals `round(v * 100) / 100`",
    "softplus": "write `softplus(v)`, or with a `beta`, `softplus(beta * v) / beta`",
}
_NEED_NO_AXES = {"cast", "bitcast", "uniform", "normal"}
ADD_AXES = 'name the axes under `infer_meta`, as in `axes : "... n -> ... n"`'
PACK = f"write `cast(v, {FLOAT4})`, and list the output as {PACKED_FLOAT4} in `infer_meta.dtypes`"
NAME_THE_FACTOR = "give that factor a name in `axes`, as in `half*d`, and unstack it"


def function_hint(written: str, given: int) -> str:
    """For a call of an elementwise function that has `given` arguments."""
    name, arity = fn.BY_NAME[written].name, fn.BY_NAME[written].arity
    rest = ", and spell out what the other arguments did" * (given > arity)
    return _OPTIONS.get(name, f"write `{written}({', '.join('xyz'[:arity])})`{rest}")


def lacking_hint(snippet: Snippet, name: str) -> str | None:
    """For a function of torch that a formula lacks. A draw in the hint gets the op's own axes."""
    hint = LACKING.get(name)
    for draw in (UNIFORM, NORMAL):
        hint = hint and hint.replace(f"{draw.name}()", draw.likely_call(snippet.scope))
    return hint


def integer_hint(value: int) -> str:
    """For a constant beyond int64. One that has 64 bits is usually a hash's, and so no float."""
    if value >= 2**64:
        return "write it as a float"
    same_bits = "-2 ** 63" if value == 2**63 else f"-0x{2**64 - value:X}"
    return f"write `{same_bits}`, which has the same 64 bits"


def _dims(nodes: Sequence[ast.expr]) -> list[int]:
    """The first of these that is an integer, or several."""
    for node in nodes:
        items = node.elts if isinstance(node, ast.Tuple | ast.List) else [node]
        texts = [ast.unparse(each) for each in items if _is_number(each)]
        if len(texts) == len(items):
            return list(map(int, texts))
    return []


def _is_number(node: ast.expr) -> bool:
    is_negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub)
    value = node.operand if isinstance(node, ast.UnaryOp) and is_negated else node
    return isinstance(value, ast.Constant) and type(value.value) is int


def _axis_at(axes: Sequence[str], dim: int) -> str | None:
    """None if `...` stands in the way, since it has any number of dims."""
    passed = axes[: dim + 1] if dim >= 0 else axes[dim:]
    return axes[dim] if -len(axes) <= dim < len(axes) and ELLIPSIS not in passed else None


def operands(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def _axes_of(snippet: Snippet, operand: ast.expr | None) -> tuple[str, ...]:
    """Those of the widest argument in it, or else the op's."""
    nodes = ast.walk(operand) if operand else ()
    names = (snippet.name(each) for each in nodes if isinstance(each, ast.Name))
    leaves = filter(None, map(snippet.scope.arguments.get, names))
    return max((leaf.over for leaf in leaves), key=len, default=()) or snippet.scope.axes


def form_hint(
    snippet: Snippet,
    name: str,
    given: Sequence[ast.expr],
    parsed: Expr | None = None,
    usage: str = "",
) -> str:
    """`given` is the value, and then what may say which dims were meant."""
    operand, usage = next(iter(given), None), usage or FORMS[name].usage
    value = snippet.name(operand) if isinstance(operand, ast.Name) else "v"
    if not snippet.scope.has_axes:
        rest = f", and {ADD_AXES}" * (not name.endswith("cast"))
        if snippet.scope.lists and FORMS[name].takes_several and name != "dot":
            rest += f"; for one number from all the tensors, `{name}({value}, over=list)`"
        return f"write `{usage.format(v=value, n='n')}`{rest}"
    axes = tuple(a for a in _axes_of(snippet, operand) if not parsed or a in parsed.axes)
    meant = [_axis_at(axes, dim) for dim in _dims(given[1:])] or [*axes] * (len(axes) == 1)
    if meant and all(meant):
        over = meant[0] if len(meant) == 1 else f"({', '.join(map(str, meant))})"
        return f"write `{usage.format(v=value, n=over)}`"
    choice = f", with an axis among {', '.join(f'`{each}`' for each in axes)}"
    several = ", or several in parentheses" * FORMS[name].takes_several
    rest = (choice + several) * ("{n}" in usage)
    return f"write `{usage.format(v=value, n='axis')}`{rest}"


def _for_method(snippet: Snippet, method: str, given: Sequence[ast.expr]) -> str | None:
    name = _TORCH_NAMES.get(method, method.rstrip("_") if method.startswith("cum") else method)
    match name, given:
        case "cast" | "view", [_, ast.Attribute(attr=word)] if word == PACKED_FLOAT4:
            return PACK
        case "view", [value, ast.Attribute(attr=word) | ast.Name(id=word)] if word in _DTYPE_WORDS:
            own = snippet.name(value) if isinstance(value, ast.Name) else "v"
            target = snippet.source(given[1]).removeprefix("torch.")
            rest = f", where `{own}` is a tensor or a `cast`" * (own not in snippet.scope.arguments)
            return f"write `bitcast({own}, {target})`{rest}"
        case "cast", [_, ast.Name() as kind] if snippet.name(kind) in snippet.scope.data_types:
            return f"write `cast(v, {snippet.name(kind)})`"
        case "cast", [_, ast.Name() as like] if method == "type_as":
            return f"write `cast(v, {snippet.name(like)}.dtype)`"
        case "cast", [_, ast.Attribute(value=ast.Name() as owner, attr=word)]:
            dtype = f"{snippet.name(owner)}.dtype" if word == "dtype" else word
            return f"write `cast(v, {dtype})`"
        case "max" | "min", [_, other] if not _is_number(other):
            return function_hint(name, 2)
    if name in FORMS.keys() - _RANDOM.keys():
        return form_hint(snippet, name, given)
    if dtypes := GROUPS.get(method, [method] * (method in DTYPES)):
        return f"write `cast(v, {dtypes[0]})`"
    return (
        function_hint(method, len(given))
        if method in fn.BY_NAME
        else lacking_hint(snippet, method.rstrip("_"))
    )


def assignment_hint(snippet: Snippet, statement: ast.stmt) -> str:
    """For a line that is no plain assignment, such as `cache[slot] = key`."""
    match statement:
        case (
            ast.Assign(targets=[ast.Subscript(value=ast.Name() as target, slice=at)], value=value)
            | ast.AugAssign(target=ast.Subscript(value=ast.Name() as target, slice=at), value=value)
        ):
            name, axes = snippet.name(target), _axes_of(snippet, target)
            items = at.elts if isinstance(at, ast.Tuple) else [at]
            dim = next((n for n, each in enumerate(items) if isinstance(each, ast.Name)), None)
            axis = "s" if dim is None else _axis_at(axes, dim) or _axis_at(axes, dim - len(items))
            index, given = "i" if dim is None else snippet.source(items[dim]), snippet.source(value)
            new = f"put({name}, {given}, {index}, over={axis or 's'})"
            if isinstance(statement, ast.AugAssign):
                new = f"{name} + sum({given}, over=t, by={index}, into={axis or 's'})"
            return f"write `{name} = {new}`, and list `{name}` under `mutates`"
    return "write `name = formula`; only the last line may be a bare formula"


def refuse_running_positions(snippet: Snippet, call: ast.Call) -> None:
    """Raise if `call` is a `cummax` or a `cummin`, of which the formula expects two results."""
    name = ast.unparse(call.func).rpartition(".")[2]
    if name in ("cummax", "cummin"):
        hint = (
            f"write `best = {name}(v, over=n)`, "
            "and for torch's positions `cummax(where(v == best, index(n), 0), over=n)`"
        )
        raise snippet.mistake("formula-syntax", f"`{name}` gives only the values", call, hint)


def refuse_torch_form(snippet: Snippet, node: ast.expr) -> None:
    """Raise for `x.mean(-1)`, `torch.sum(x)`, `x[..., :d]` and `x @ w`."""
    message, hint = "", None
    if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Call):
        refuse_running_positions(snippet, node.value)
    match node:
        case ast.Call(func=ast.Attribute(value=owner, attr=method)):
            is_module = ast.unparse(owner).partition(".")[0] in ("torch", "F", "np", "math")
            hint = _for_method(snippet, method, [owner] * (not is_module) + operands(node))
            message = f"a formula has functions, and no {'modules' if is_module else 'methods'}"
            is_form = _TORCH_NAMES.get(method, method) in FORMS.keys() - _NEED_NO_AXES
            message += ", and this one is elementwise" * (is_form and not snippet.scope.has_axes)
        case ast.Subscript(value=ast.Attribute(value=owner, attr="shape"), slice=dim):
            message, hint = "a value has no shape", form_hint(snippet, "size", [owner, dim])
        case ast.Subscript(value=operand):
            unstack = form_hint(snippet, "unstack", [operand])
            parts = unstack.replace("`,", "` on a dim `half*d`,", 1)
            message = "a formula has no slices"
            hint = f"{parts}; for one position, write `take(v, i, over=n)`"
        case ast.BinOp(op=ast.MatMult()):
            message, hint = "a formula has no `@`", LACKING["matmul"]
    if hint:
        raise snippet.mistake("formula-syntax", message, node, hint)
