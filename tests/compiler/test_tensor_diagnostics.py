"""`check` points at the token of a mistake in a tensor formula, and `explain` shows its loops."""

import pytest

from support.projects import ROOT, assert_one_mistake, entry, run_cli

ROW, TO_ONE = "... n -> ... n", "... n -> ..."
IMAGE = "b h w c -> b h w c"


def formula(expr, axes=ROW, args="Tensor x", **options):
    return entry(expr, args, more=f'infer_meta : {{axes : "{axes}"}}', **options)


@pytest.mark.parametrize(
    ("spec", "code", "hint"),
    [
        (formula("«x * 2", TO_ONE), "formula-axes", "over=n"),
        (formula("x", "... «a*b -> ... a*b"), "bad-axes", "nothing fixes the size of `a` or `b`"),
        (formula("x", "... n -> ... n «m"), "bad-axes", "`int m`"),
        (
            formula("take(x, «y, over=n)", "... n, ... -> ...", "Tensor x, Tensor y"),
            "formula-type",
            "y : [int32, int64]",
        ),
        (formula("x - «x.mean(-1)"), "formula-syntax", "write `mean(x, over=n)`"),
        (formula("x - «torch.mean(x, -1)"), "formula-syntax", "write `mean(x, over=n)`"),
        (formula("x - mean(x, «-1)"), "formula-syntax", "write `mean(x, over=n)`"),
        (formula("x - mean(x, «dim=-1)"), "formula-syntax", "write `mean(x, over=n)`"),
        (formula("x - «mean(x)"), "formula-syntax", "needs `over=`"),
        (formula("max(x, «-1)", TO_ONE), "formula-axes", "max(x, over=n)"),
        (formula("x / «x.shape[-1]"), "formula-syntax", "size(n)"),
        (formula("x - «x.mean(0)", IMAGE), "formula-syntax", "write `mean(x, over=b)`"),
        (formula("x - mean(x, «dim=(1, -2))", IMAGE), "formula-syntax", "mean(x, over=(h, w))"),
        (formula("x - «x.mean()", IMAGE), "formula-syntax", "among `b`, `h`, `w`, `c`"),
        (formula("x - «x.mean(0)"), "formula-syntax", "among `...`, `n`"),
        (formula("x / «x.shape[1]", IMAGE), "formula-syntax", "size(h)"),
        (formula("«x.to(torch.bfloat16)"), "formula-syntax", "cast(v, bfloat16)"),
        (formula("«(x * 2).to(x.dtype)"), "formula-syntax", "cast(v, x.dtype)"),
        (formula("«torch.rsqrt(x)"), "formula-syntax", "write `rsqrt(x)`"),
        (formula("«x.var(-1)"), "formula-syntax", "(size(n) - 1)"),
        (formula("«x @ x"), "formula-syntax", "dot(a, b, over=k)"),
        (formula("«gelu(x, approximate='tanh')"), "formula-syntax", "0.044715"),
        (formula("«clamp(x, min=1)"), "formula-syntax", "maximum(v, low)"),
        (formula("«exp(x, 2)"), "formula-syntax", "what the other arguments did"),
        (formula("x + «arange(n)"), "unknown-function", "index(n)"),
        (formula("«x ^ 2"), "formula-type", "x ** 2"),
        (formula("where(x > «0 & x < 1, x, 0)"), "formula-type", "(x > 0) & (x < 1)"),
        (formula("return «x"), "formula-syntax", "drop `return`"),
        (formula("stack(x, x, over=«2)", "d -> 2*d"), "formula-axes", "give that factor a name"),
        (formula("stack(x, x, over=«half)", "d -> 2*d"), "formula-axes", "give that factor a name"),
        (formula("«x.half()"), "formula-syntax", "cast(v, float16)"),
        (formula("«softmax(x, over=n)"), "unknown-function", "exp(v - logsumexp(v, over=n))"),
        (formula("take(x, «-1, over=n)"), "formula-axes", "size(n) - 1"),
        (formula("stack(«[x, x], over=m)", "n -> n m"), "formula-syntax", "stack(a, b, over=half)"),
        (formula("«x[..., :2]"), "formula-syntax", "unstack(x, over=half)"),
        (formula("x - mean(x, over=«m)"), "formula-axes", "`m` is not an axis"),
        (formula("sum(sum(x, over=n), over=«n)"), "formula-axes", "does not have the axis `n`"),
        (formula("argmax(x, over=«(..., n))"), "formula-syntax", "takes one axis"),
        (formula("cast(x, «flaot16)"), "unknown-dtype", "float16"),
        (formula("x", "«d+tail -> d"), "bad-axes", "nothing fixes the size of `d`"),
        (formula("x", "d+tail «n -> d n"), "bad-axes", "only the last dim"),
        (formula("x", "d -> «d+tail"), "bad-axes", "whose tail"),
        (formula("x", "«n n -> n"), "bad-axes", "twice"),
        (entry("x - mean(x, over=«n)"), "formula-axes", "infer_meta"),
        (entry("x - «x.mean(-1)"), "formula-syntax", "mean(x, over=n)"),
        (
            formula("«g(x)", "n*k -> n*k", "Tensor x, int k")
            + formula("max(x, over=k)", "n*k -> n*k", "Tensor x, int k = 2", name="g"),
            "formula-call",
            "pass `k=k`",
        ),
        (entry("«f(x)"), "formula-call", "f -> f"),
        (entry("g(x)") + entry("«f(x)", name="g"), "formula-call", "f -> g -> f"),
        (
            entry("«g(x)") + entry("x * k", "Tensor x, float k", name="g"),
            "formula-call",
            "needs `k`",
        ),
        (entry("«g(x)") + formula("x - mean(x, over=n)", name="g"), "formula-axes", "axis `n`"),
    ],
    ids=lambda value: value[:0],
)
def test_mistakes(capsys, tmp_path, spec, code, hint):
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": spec}, code, hint)


def test_explain(capsys):
    folder = ROOT / "tests" / "fixtures" / "tensors"
    printed = run_cli(capsys, "explain", "rms_norm", folder, "--itemsize=2")[1]
    assert printed.split("\n\n", 1)[1].splitlines() == [
        "kernel    rms_norm",
        "stage 1   for each ...",
        "            pass 1 along n: reads x; adds to mean over n",
        "            pass 2 along n: reads x, weight; writes out",
        "            once: writes saved_mean",
        "bytes     4 x [... n] + 4 x [...] + 4 x [n], at 2 an element",
        "saves     x, weight",
        "          and in an eager call, for long rows: saved_mean",
        "",
        "kernel    rms_norm_grad",
        "stage 1   for each ...",
        "            pass 1 along n: reads x, out_grad, weight; adds to mean over n, sum over n",
        "            pass 2 along n: reads out_grad, x, weight; adds to sum over ...; "
        "writes x_grad",
        "stage 2   pass 1 along n: writes weight_grad",
        "bytes     6 x [... n] + 16 x [n], at 2 an element",
        "",
        "kernel    _reading_rms_norm_grad",
        "stage 1   for each ...",
        "            pass 1 along n: reads out_grad, weight, x, saved_mean; "
        "adds to sum over n, sum over ...",
        "            pass 2 along n: reads out_grad, weight, saved_mean, x; writes x_grad",
        "stage 2   pass 1 along n: writes weight_grad",
        "bytes     6 x [... n] + 4 x [...] + 16 x [n], at 2 an element",
        "",
        "on shards rms_norm",
        "          stage 1 gives sum [...]",
        "            all-reduce of sum, if n is sharded",
        "          stage 2 gives the results",
        "",
        "on shards rms_norm_grad",
        "          has sum from the forward",
        "          stage 1 gives sum2 [...]",
        "            all-reduce of sum2, if n is sharded",
        "          stage 2 gives the results",
    ]
    assert (
        "3 x [... g group] + 4 x [... g]"
        in run_cli(capsys, "explain", "quantize", folder, "--itemsize=2")[1]
    )
