"""`check` refuses a formula from which a reader who knows torch would expect another meaning."""

import pytest

from support.projects import assert_one_mistake, entry, problems, write_files

AUTO = "backward : auto"
XW, OPTIONAL = "Tensor x, Tensor w", "optional : w"
FP8 = "scale : float8_e8m0fnu"


def formula(expr, axes="... n -> ... n", args="Tensor x", dtypes_of="", more="", **options):
    meta = f'infer_meta : {{axes : "{axes}", dtypes : {{{dtypes_of}}}}}'
    return entry(expr, args, more=f"{meta}\n{more}", **options)


def quantiser(expr, dtypes_of=FP8):
    output = "Tensor(q), Tensor(scale)"
    return formula(expr, "... n -> ... n, ...", dtypes_of=dtypes_of, output=output)


def backward(expr, forward="Tensor x", more="", op="f"):
    kernel = f"kernel : {{expr : '{expr}'}}" if expr else ""
    return f"""\
- backward_op : {op}_grad
  forward : {op} ({forward}) -> Tensor(out)
  args : (Tensor out_grad, {forward})
  output : Tensor(x_grad)
  {kernel}{more}
"""


SOFTMAX = formula("exp(x - logsumexp(x, over=n))", name="softmax")
CENTRE = formula("x - mean(x, over=...)", name="centre")
SHIFT = formula("take(x, 0, over=n) + x", name="shift")
MODE = 'x * 2 if mode == "double" else x'
SCALED = entry(MODE, 'Tensor x, str mode = "single"', name="scaled")
WRITER = "- op : f\n  args : (Tensor p, Tensor m)\n  mutates : p\n  kernel : {{expr : [{}]}}\n"

REFUSED = [
    # The axes of a call
    (formula("«softmax(x)", "n e -> n e") + SOFTMAX, "formula-axes", "`axes=dict(n=n)`"),
    (formula("«softmax(x * 2)", "n e -> n e") + SOFTMAX, "formula-axes", "`axes=dict(n=e)`"),
    (formula("«shift(x)", "n e -> n e") + SHIFT, "formula-axes", "`axes=dict(n=e)`"),
    (formula("«softmax(x)", "t e -> t e") + SOFTMAX, "formula-axes", "`axes=dict(n=e)`"),
    (formula("«softmax(x) * w", "e, n -> e n", XW) + SOFTMAX, "formula-axes", "lacks"),
    (formula("«centre(x)", "... t n -> ... t n") + CENTRE, "formula-axes", "{...: (..., t)}"),
    (formula("«centre(x)", "... t n -> ... t n") + CENTRE, "formula-axes", "{...: ...}"),
    (formula("«centre(x)", "b e -> b e") + CENTRE, "formula-axes", "`axes={...: b}`"),
    (formula("«centre(x)", "... n e -> ... n e") + CENTRE, "formula-axes", "{...: (..., n)}"),
    (formula("«centre(x)", "... -> ...") + CENTRE, "formula-axes", "name those dims"),
    (formula("«softmax(x)", "t 4 -> t 4") + SOFTMAX, "formula-axes", "once that dim has a name"),
    (formula("softmax(x, «dim=-1)") + SOFTMAX, "formula-call", "`axes=dict(n=e)`"),
    (formula("softmax(x, axes=dict(«k=n))") + SOFTMAX, "formula-axes", "not an axis of `softmax`"),
    (formula("softmax(x, axes=dict(n=«k))") + SOFTMAX, "formula-axes", "not an axis of this op"),
    (formula("«shift(x, axes=dict(n=(a, b)))", "a b -> a b") + SHIFT, "formula-axes", "one axis"),
    # A name that is both built in and the library's
    (entry("«gelu(x)") + entry("x * sigmoid(1.702 * x)", name="gelu"), "formula-call", "ops.gelu"),
    (entry("«relu(x)") + entry("clamp(x, 0, 6)", name="relu"), "formula-call", "builtin.relu"),
    (entry("«relu(x)") + entry("relu(detach(x))", name="relu"), "formula-call", "ops.relu"),
    (entry("«exp(x)") + entry("cast(exp(x), float16)", name="exp"), "formula-call", "ops.exp"),
    # Optionals
    (entry("«x * w if w is None else x", XW, more=OPTIONAL), "formula-type", "never tests"),
    (entry("«(x if w is None else x * w) * w", XW, more=OPTIONAL), "formula-type", "never tests"),
    (entry("«where(w, x, 0)", XW, more=OPTIONAL), "formula-type", "`True if w is None else w`"),
    (entry("«x * w", XW, more=OPTIONAL), "formula-type", "`1 if w is None else w`"),
    (
        entry("«x * w", "Tensor x, float w", more=OPTIONAL),
        "formula-type",
        "`0 if w is None else w`",
    ),
    (entry("x + «2 * w", XW, more=OPTIONAL), "formula-type", "never tests"),
    (entry("«where(w, x, 0)", XW, more=OPTIONAL), "formula-type", "never tests"),
    (entry("«g(x, w)", XW, more=OPTIONAL) + entry("x * w", XW, name="g"), "formula-type", "never"),
    # Choices
    (entry(f"«{MODE}", "Tensor x, str mode"), "missing-key", "choices : {mode : [double, other]}"),
    (entry(f"«{MODE}", 'Tensor x, str mode = "double"'), "missing-key", "no call takes"),
    (
        entry('x if «mode == "B" else -x', "Tensor x, str mode", more="choices : {mode : [a, b]}"),
        "unknown-name",
        "did you mean `b`?",
    ),
    (entry("x", 'Tensor x, str s = "c"', more="choices : {s : «[a, b]}"), "bad-default", "`c`"),
    (entry("x", more="choices : {«x : [a]}"), "unknown-key", "`str` attributes"),
    (entry('scaled(x, «"Double")') + SCALED, "formula-call", "did you mean `double`?"),
    # Requirements
    (entry('require(«x > 0, "positive")\nx'), "formula-type", "cannot read a tensor"),
    (entry("«require(k > 0, k)\nx", "Tensor x, int k"), "formula-syntax", "a condition and a text"),
    # A value that torch would take for a dim
    (formula("x - max(x, «1)"), "formula-axes", "`maximum(x, 1)`"),
    (formula("x - min(x, «0)", "b n -> b n"), "formula-axes", "`min(x, over=b)`"),
    (formula("x - max(x, «-1)"), "formula-axes", "`max(x, over=n)`"),
    (entry("x - max(x, «-1)"), "formula-axes", "`maximum(x, -1)`"),
    (entry("x - max(x, «dim)", "Tensor x, int dim"), "formula-axes", "`maximum(x, dim)`"),
    (entry("x - min(x, «d)", "Tensor x, int d = -1"), "formula-axes", "`minimum(x, d)`"),
    (entry("x - max(x, «dim - 1)", "Tensor x, int dim"), "formula-axes", "`maximum(x, dim - 1)`"),
    # A write that is none
    (WRITER.format("«m = 0.9 * m, p -= m"), "formula-output", "list `m` under `mutates`"),
    # An output that is read before it is rounded
    (quantiser("scale = «max(x, over=n)\nq = x / scale"), "formula-output", "cast(..., float8_e8"),
    (quantiser("s = «max(x, over=n)\nx * (1 / s), s"), "formula-output", "unrounded"),
    (quantiser("scale = «max(x, over=n)\nq = x - scale", "scale : int8"), "formula-output", "int8"),
    # Hints
    (entry("x * «rand()"), "unknown-function", "uniform()"),
    (entry("«ldexp(x, 2)"), "unknown-function", "v * exp2(k)"),
    (entry("«erfinv(x)"), "unknown-function", "hand-written"),
    (entry("x * «0x9E3779B97F4A7C15", dtypes="int64"), "formula-type", "`-0x61C8864680B583EB`"),
]

REFUSED_WITH_BACKWARD = [
    (
        entry("x if w is None else x * w", XW, more=f"{OPTIONAL}\nbackward : f_grad"),
        backward("«out_grad * w", XW),
        ("formula-type", "`w` may be None"),
    ),
    (
        entry(MODE, 'Tensor x, str mode = "single"', more="backward : f_grad"),
        backward('out_grad * 2 if «mode == "Double" else out_grad', "Tensor x, str mode"),
        ("unknown-name", "`mode` is never `Double`"),
    ),
    (
        entry("«round(x)") + entry("round(x)", name="round", more="backward : round_grad"),
        backward("out_grad * 1", op="round"),
        ("formula-call", "ops.round"),
    ),
    (
        entry("g(x)", more="backward : «auto") + entry("x * x", name="g", more="backward : g_grad"),
        backward("", more="invoke : aten::mul.Tensor(out_grad, x)", op="g"),
        ("bad-backward", "`backward=auto`"),
    ),
    *(
        (
            formula("«g(x) * x", axes, more=AUTO)
            + formula("x", name="g", more="backward : g_grad"),
            backward(gradient, op="g"),
            ("formula-axes", "`axes=dict(n=e)`"),
        )
        for axes in ("n e -> n e", "t e -> t e")
        for gradient in ("out_grad - mean(out_grad, over=n)", "out_grad / size(n)")
    ),
]

ACCEPTED = [
    formula("softmax(x)", "b t n -> b t n") + SOFTMAX,
    formula("softmax(x)", "... g*n, g -> ... g*n", XW) + SOFTMAX,
    formula("softmax(x)", "... n*g, g -> ... n*g", XW) + SOFTMAX,
    formula("softmax(sum(x, over=e))", "n e -> n") + SOFTMAX,
    formula("centre(x)") + CENTRE,
    entry("silu(x)") + entry("x / (1 + exp(-x))", name="silu"),
    entry("gelu(x)") + entry("gelu(x) * k", "Tensor x, float k = 1.0", name="gelu"),
    entry("exp(x)") + entry("exp(x * k)", "Tensor x, float k", name="exp"),
    entry("require(x) + 1") + entry("x * 2", name="require"),
    entry("g(x, axes=2)") + entry("x * axes", "Tensor x, int axes", name="g"),
    entry("-w + x * (1 + w) - cast(w, float16)", XW, more=OPTIONAL),
    entry("g(x, w)", XW, more=OPTIONAL)
    + entry("x if w is None else x * w", XW, name="g", more=OPTIONAL),
    entry("where(w is None or w > 0, x, 0)", XW, more=OPTIONAL),
    entry("x * w + (w is None) * x", XW, more=OPTIONAL),
    entry("(x + w) * (1 if w is None else w)", XW, more=OPTIONAL),
    entry("where((x > 0) & (w is not None), x * w, x)", XW, more=OPTIONAL),
    formula(
        "x * 2, w * 2", "t, n -> t, n", XW, more=f"{OPTIONAL}, b", output="Tensor(a), Tensor(b)"
    ),
    formula("centre(x, axes={...: b})", "b e -> b e") + CENTRE,
    formula("centre(x)", "... e -> ... e") + CENTRE,
    entry(MODE, "Tensor x, str mode", more="optional : mode"),
    entry("scaled(x, mode)", "Tensor x, str mode") + SCALED,
    entry("max(x, 0) + min(x, 1) + max(x, -128) + min(x, most)", "Tensor x, int most"),
    formula("min(x, 448) + max(x, 0.0) + max(index(n) - 1, 0) + x / max(sum(x > 0, over=n), 1)"),
    entry("x = x + 1\nx * x"),
    quantiser("scale = cast(max(x, over=n), float8_e8m0fnu)\nq = x / scale"),
    quantiser("scale = max(x, over=n)\nq = x / scale", "q : float8_e4m3fn, scale : float32"),
    quantiser("scale = clamp(round(max(x, over=n)), -128, 127)\nq = x - scale", "scale : int8"),
    entry("x * -0x61C8864680B583EB", dtypes="int64"),
]


@pytest.mark.parametrize(("spec", "code", "hint"), REFUSED, ids=lambda value: value[:0])
def test_refused(capsys, tmp_path, spec, code, hint):
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": spec}, code, hint)


@pytest.mark.parametrize(("ops", "entries", "mistake"), REFUSED_WITH_BACKWARD, ids=lambda _: "")
def test_refused_with_a_backward_entry(capsys, tmp_path, ops, entries, mistake):
    files = {"specs/ops.yaml": ops, "specs/backward.yaml": entries}
    assert_one_mistake(capsys, tmp_path, files, *mistake)


@pytest.mark.parametrize("axes", ["n n, n -> n n", "n n, n -> n"])
def test_a_backward_formula_cannot_inherit_an_axis_that_occurs_twice(capsys, tmp_path, axes):
    ops = f"""\
- op : f
  args : ({XW})
  output : Tensor(out)
  infer_meta : {{axes : "{axes}"}}
  kernel : {{python : "kernels:f"}}
  backward : f_grad
"""
    files = {
        "specs/ops.yaml": ops,
        "specs/backward.yaml": backward("out_grad * w", XW).replace("f_grad", "«f_grad"),
        "python/kernels.py": "def f(x, w): ...",
    }
    assert_one_mistake(capsys, tmp_path, files, "bad-axes", "`infer_meta.axes` of its own")


@pytest.mark.parametrize("spec", ACCEPTED, ids=lambda value: value[:0])
def test_accepted(capsys, tmp_path, spec):
    assert problems(capsys, write_files(tmp_path, {"specs/ops.yaml": spec})) == []


def test_a_backward_entry_may_call_its_forward_and_that_forward_s_callers(capsys, tmp_path):
    ops = entry("g(x) * 2", more=AUTO) + entry("exp(x)", name="g", more="backward : g_grad")
    files = {"specs/ops.yaml": ops, "specs/backward.yaml": backward("out_grad * f(x) / 2", op="g")}
    assert problems(capsys, write_files(tmp_path, files)) == []
