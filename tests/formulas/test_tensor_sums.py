"""The sums of a tensor formula are accurate, and give the same bits however they are shared out."""

import pytest
import torch

from support import tensor_ops as plain
from support.nested import results_and_gradients
from support.sums import ROWS, assert_as_accurate
from support.tensors import assert_same, leaf

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("tensor_ops")]


def first_labels(x):
    return torch.zeros(len(x), dtype=torch.int64)


#: Functions of a library, of `x`, and of a weight for each column.
USES = {
    "layer_norm": lambda ops, x, w: ops.layer_norm(x, w, w),
    "rms_norm": lambda ops, x, w: ops.rms_norm(x, w),
    "softmax": lambda ops, x, w: ops.causal_softmax(x[:, None])[:, 0] * w,
    "cross_entropy": lambda ops, x, w: ops.cross_entropy(x * w, first_labels(x)),
    "batch_statistics": lambda ops, x, w: [each * w for each in ops.batch_statistics(x)],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", USES)
def test_errors_are_within_a_few_times_torchs(tensor_ops, name, rows, dtype):
    ours, theirs = (lambda x, w, ops=ops: USES[name](ops, x, w) for ops in (tensor_ops, plain))
    assert_as_accurate(ours, theirs, *ROWS[rows], dtype)


@pytest.mark.parametrize("value", [1000.1, -0.1, 3e30])
@pytest.mark.parametrize("size", [3, 768, 100_003])
def test_constants_have_no_deviation(tensor_ops, value, size):
    x = torch.full((1, size), value)
    assert not tensor_ops.layer_norm(x, eps=1e-12).any()
    assert not tensor_ops.batch_statistics(x.T)[1].any()


def test_a_probability_that_rounds_to_one(tensor_ops):
    logits, label = torch.tensor([[30.0, 0, 1], [1e4, 1e4 - 20, 0]]), torch.tensor([0, 0])
    found, peers, exact = (
        results_and_gradients(op, [logits.to(dtype).requires_grad_(), label])
        for op, dtype in (
            (tensor_ops.cross_entropy, torch.float32),
            (plain.cross_entropy, torch.float32),
            (plain.cross_entropy, torch.float64),
        )
    )
    for ours, peer, truth in zip(found, peers, exact, strict=True):
        assert ((ours - truth).abs() <= 4 * (peer - truth).abs() + 1e-6 * truth.abs()).all()


@pytest.mark.parametrize("shape", [(1, 300_001), (3, 70_001), (700, 515), (50_000, 5)], ids=str)
@pytest.mark.parametrize("name", USES)
def test_bits_do_not_depend_on_threads(tensor_ops, name, shape):
    inputs = [leaf(*shape, dtype=torch.float32), leaf(shape[1], dtype=torch.float32)]
    weight = inputs[1] if name in ("layer_norm", "rms_norm") else inputs[1].detach()
    found, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            use = USES[name]
            found.append(
                results_and_gradients(lambda *a, f=use: f(tensor_ops, *a), [inputs[0], weight])
            )
    finally:
        torch.set_num_threads(before)
    assert_same(found[1:], found[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("width", [5, 515, 70_001])
def test_a_row_does_not_depend_on_the_others(tensor_ops, width):
    x, weight, cotangent = torch.randn(9, width), torch.randn(width), torch.randn(9, width)

    def last_row(count):
        rows = x[-count:].clone().requires_grad_()
        out = tensor_ops.layer_norm(rows, weight)
        return out[-1], torch.autograd.grad(out, rows, cotangent[-count:])[0][-1]

    assert_same([last_row(1), last_row(2)], [last_row(9)] * 2, rtol=0, atol=0)
