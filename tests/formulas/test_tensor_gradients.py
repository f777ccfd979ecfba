"""Gradients whose loops are unlike a norm's: scatters across rows, column sums, and empty sums."""

import pytest
import torch

import opwright
from opwright.runtime.library import build_all
from support.nested import results_and_gradients
from support.projects import entry, write_project
from support.tensors import assert_same, leaf

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.xdist_group("tensor_gradients"),
    pytest.mark.slow,
]

#: The axes, the formula, plain torch, and the shapes of `x` and `y`.
CASES = {
    "scatter_along_a_strided_line": (
        "b c, a b -> a b",
        "take(x, index(a) // 2, over=c) * y",
        lambda x, y: x.T[torch.arange(5) // 2] * y,
        [(17, 300), (5, 17)],
    ),
    # With AVX-512, g++ 12 once turned the loop that finishes these sums into a wrong one.
    "column_sums_with_a_last_short_vector": (
        "... a b c, c -> ... b*c",
        "mean(y * detach(x) * (index(c) % 3 - 0.5) - x, over=a)",
        lambda x, y: (y * x.detach() * (torch.arange(33) % 3 - 0.5) - x).mean(0).flatten(),
        [(2, 2, 33), (33,)],
    ),
    "axes_that_share_a_loop_keep_their_sizes": (
        "a b c d, a -> a b c d",
        "x * y * size(c) / mean(x * x, over=(b, c, d))",
        lambda x, y: x * y.view(-1, 1, 1, 1) * 4 / (x * x).mean((1, 2, 3), keepdim=True),
        [(2, 3, 4, 5), (2,)],
    ),
    "reversed_rows": (
        "... n, ... n -> ... n",
        "take(x, size(n) - 1 - index(n), over=n)",
        lambda x, y: x.flip(-1) + 0 * y,
        [(3, 19), (3, 19)],
    ),
    "empty_logsumexp": (
        "b, a b -> b",
        "logsumexp(x - y, over=a)",
        lambda x, y: (x - y).logsumexp(0),
        [(3,), (0, 3)],
    ),
    "empty_mean": (
        "a, a b -> a",
        "mean(x + y, over=b)",
        lambda x, y: (x[:, None] + y).mean(1),
        [(3,), (3, 0)],
    ),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory, device):
    more = 'infer_meta : {{axes : "{}"}}\nbackward : auto'
    spec = "".join(
        entry(text, "Tensor x, Tensor y", name=name, dtypes="float64", more=more.format(axes))
        for name, (axes, text, *_) in CASES.items()
    )
    loaded = opwright.load(write_project(tmp_path_factory.mktemp("loops"), spec), "other_loops")
    build_all("other_loops", device)
    return loaded


def test_a_compiled_result_may_overwrite_what_it_was_gathered_from(library):
    x = leaf(40, 40).detach()
    expected = x.flip(-1)
    overwrite = torch.compile(lambda x: x.copy_(library.reversed_rows(x, x)), fullgraph=True)
    assert_same(overwrite(x), expected)


@pytest.mark.parametrize("name", CASES)
def test_as_torch(library, name):
    *_, plain, shapes = CASES[name]
    arguments = [leaf(*shape) for shape in shapes]
    assert_same(*(results_and_gradients(f, arguments) for f in (getattr(library, name), plain)))
