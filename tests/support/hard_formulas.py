"""Random formulas whose results are well defined even for infinities, NaN and huge integers.

Only operations that round in one possible way are nested, so all routes must agree on their bits.
A function or a sum that may round otherwise comes last, where nothing magnifies its error.
"""

import random

import torch

from support.hard_values import hard_values
from support.projects import entry

OUTPUTS = 8
_CONSTANTS = ["1e-8", "1e-30", "1.000001", "0.999999", "0.1", "3", "1e30", "inf", "alpha"]
_SIZES = [
    *("sqrt(size(b))", "size(a) ** -0.5", "(1 / size(b))", "(size(...) // 2)"),
    *("(2 if size(b) > 5 else 0.5)", "min(size(a), 4)", "log2(size(b))"),
]
# A divisor has no sign, since nothing says whether the larger of 0 and -0 is negative.
_OF_FLOATS = [
    *("({f} + {f})", "({f} - {f})", "({f} + {c})", "({f} - {c})", "({f} * {c})", "({f} / {c})"),
    *("({f} * {f})", "({f} / abs({f}))", "({f} * {s})", "({f} / {s})", "sqrt({f})", "abs({f})"),
    *("maximum({f}, {f})", "minimum({f}, {c})", "clamp({f}, -1, {f})", "relu({f})", "sign({f})"),
    *("floor({f})", "round({f})", "trunc({f})", "copysign({f}, y)", "where({t}, {f}, {f})"),
    *("where({t}, {f}, {c})", "cast({f}, float16)", "(-cast({f}, bfloat16))", "({f} + {i})"),
    *("max({F}, over=b)", "min({F}, over=a)", "max({F}, over=(a, b))", "max({F}, over=...)"),
    *("take({F}, argmax({F}, over=b), over=b)", "take({F}, size(a) - 1 - index(a), over=a)"),
]
_OF_INTEGERS = [
    *("({i} + {i})", "({i} * {i})", "({i} ^ {i})", "({i} - size(a))", "maximum({i}, {i})"),
    *("where({t}, {i}, 7)", "sum({I}, over=b)", "max({I}, over=a)", "min({I}, over=b)"),
    *("argmax({F}, over=b)", "argmin({F}, over=a)", "argmax({I}, over=a)", "abs({i})"),
]
# With one of these, `torch.compile` calls the kernel, so only some formulas have them.
_DIVISIONS = {
    "f": ["({f} // abs({f}))", "({f} % {f})", "fmod({f}, {c})"],
    "i": ["({i} // 7)", "({i} // ({i} | 1))", "({i} % ({i} | 1))", "({i} >> {i})", "({i} << 3)"],
}
_TESTS = [
    *("({f} < {f})", "({f} == {f})", "({f} >= {c})", "isnan({f})", "isinf({f})", "({i} > {i})"),
    *("({i} == 16777217)", "({t} & ~{t})", "any({F} > 1, over=b)", "all({F} != 0, over=a)"),
    *("(x == max(x, over=b))", "(index(b) < size(b) // 2)"),
]
_FUNCTIONS = [
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "sin", "cos", "tan"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "sigmoid"),
    *("erf", "erfc", "softplus", "logsigmoid"),
]
_LAST = [
    *(f"{name}({{f}})" for name in _FUNCTIONS),
    *("hypot({f}, {f})", "atan2(x, y)", "(abs({f}) ** {f})", *["{f}"] * 6, *["{i}"] * 6),
    *("sum({S}, over=b)", "mean({S}, over=a)", "mean({S}, over=...)", "logsumexp({S}, over=b)") * 2,
]


class HardFormula:
    """In a form, `f` is a float, `i` an integer, `t` a test, `c` a constant and `s` a size.

    `F` and `I` have every axis, and so has `S`, whose finite terms cannot cancel or overflow.
    """

    def __init__(self, seed, *, divides):
        self._rng, self._lines = random.Random(seed), []
        self._forms = {"f": _OF_FLOATS, "i": _OF_INTEGERS, "t": _TESTS}
        for kind, forms in _DIVISIONS.items() if divides else ():
            self._forms[kind] = self._forms[kind] + 2 * forms
        for at, form in enumerate(self._rng.sample(_LAST, OUTPUTS)):
            self._lines.append(f"out{at} = {self._filled(form, 3)}")

    def _filled(self, form, depth):
        first, *rest = form.split("{")
        return first + "".join(self._term(part[0], depth - 1) + part[2:] for part in rest)

    def _term(self, kind, depth):
        rng = self._rng
        if kind in "cs":
            return rng.choice(_CONSTANTS if kind == "c" else _SIZES)
        if kind in "FI":
            return (
                f"where(k != 9, {self._term(kind.lower(), depth)}, {'x' if kind == 'F' else 'k'})"
            )
        if kind == "S":
            self._lines.append(f"v{len(self._lines)} = {self._term('F', depth)}")
            name = self._lines[-1].split()[0]
            return f"where(isinf({name}), {name}, minimum(abs({name}), 1e30))"
        if depth > 0 and rng.random() < 0.85:
            return self._filled(rng.choice(self._forms[kind]), depth)
        return rng.choice({"f": "xxy", "i": "k", "t": ["(x > y)"]}[kind])

    def entry(self, name):
        axes = f"... a b, b, ... a b -> {', '.join(['... a b'] * OUTPUTS)}"
        return entry(
            "\n".join(self._lines),
            "Tensor x, Tensor y, Tensor k, float alpha = 1e-9",
            name=name,
            output=", ".join(f"Tensor(out{at})" for at in range(OUTPUTS)),
            dtypes="float32",
            more=f'infer_meta :\n  axes : "{axes}"\n  dtypes : {{k : int64}}',
        )


def hard_arguments(shape, seed):
    """Few values are drawn many times, so there are ties. Half of the rows are finite."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(dtype, shape):
        values = hard_values(dtype)
        return values[torch.randint(len(values), shape, generator=generator)]

    x = drawn(torch.float32, shape)
    x[::2] = x[::2].nan_to_num(1, 1, -1)
    return x, drawn(torch.float32, shape[-1:]), drawn(torch.int64, shape)
