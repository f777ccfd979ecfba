"""What the compiler chooses to save for a backward. Nothing is compiled."""

import pytest

from opwright.project import open_project
from opwright.spec.link.saved_reductions import with_readers
from support.projects import entry, write_project

NORM = "rsqrt(mean(total * total, over=n)) * total"


def backward_of(folder, text, axes, more="", **options):
    more = f'infer_meta : {{axes : "{axes}"{more}}}\nbackward : auto'
    spec = entry(text, "Tensor x, Tensor y, bool flag", more=more, **options)
    return with_readers(open_project(write_project(folder, spec)).read()[0]).ops[-1].backward


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y * rsqrt(mean(x * x, over=n))", ["mean"]),
        ("y * (x - logsumexp(x, over=n))", ["peak", "sum"]),
        ("y * exp(x - logsumexp(x, over=n))", ["peak", "sum"]),
        ("y * rsqrt(mean(x * x, over=n)) if flag else x", ["mean"]),
        # The gradient of a sum does not read it.
        ("x + sum(x * y, over=n)", []),
        # The backward tests each element against the maximum.
        ("y / max(x, over=n)", []),
        ("x / sum(exp(x - max(x, over=n)), over=n)", ["sum"]),
        # The backward would sum `y` in an order of its own, and so shift other terms.
        ("x * logsumexp(x * sum(y, over=n), over=n)", []),
        # The forward skips the later rows.
        ("where(index(r) < 2, y * rsqrt(mean(x * x, over=n)), 0)", []),
    ],
)
def test_saved_reductions(tmp_path, text, expected):
    reader = backward_of(tmp_path, text, "r n, n -> r n").reader
    assert [node.op.name for node in (reader.reductions.values() if reader else ())] == expected


def test_the_scores_of_an_attention_are_not_saved(tmp_path):
    text = "logsumexp(sum(x * y, over=d), over=k)"
    assert backward_of(tmp_path, text, "q d, k d -> q").reader is None


@pytest.mark.parametrize(
    ("text", "dtypes", "expected"),
    [
        (f"total = x + y\nout = {NORM}", "", {"total"}),
        (f"total = cast(x + y, x.dtype)\nout = {NORM}", "", {"total"}),
        # The output has fewer digits than torch's sum would.
        (f"total = x + y\nout = {NORM}", "total : bfloat16", {"x", "y"}),
        (f"total = x + y\nout = {NORM}", "y : [x, accumulate]", {"x", "y"}),
        # It would spare nothing.
        (f"total = x * y\nout = {NORM}", "", {"x", "y"}),
        (f"total = x + 1\nout = y * {NORM}", "", {"x", "y"}),
        # A last result stays free to be overwritten.
        ("total = x + y\nout = exp(x - y)", "", {"x", "y"}),
    ],
)
def test_a_returned_sum_is_saved_for_its_addends(tmp_path, text, dtypes, expected):
    axes, more = "r n, r n -> r n, r n", f", dtypes : {{{dtypes}}}" if dtypes else ""
    backward = backward_of(tmp_path, text, axes, more, output="Tensor(out), Tensor(total)")
    needs = set().union(*(each.needs for each in backward.gradients))
    assert needs - backward.taken("output_grad").keys() == expected
