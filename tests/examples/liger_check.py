"""examples/llm_ops beside those of Liger's Triton kernels that run in Triton's interpreter."""

from functools import partial
from importlib import import_module

import pytest
import torch

from support.llm_ops import load_part
from support.nested import results_and_gradients
from support.tensors import assert_same

ROWS, CLASSES = 6, 37
LABEL = torch.tensor([3, -100, 36, 0, 3, -100])


@pytest.fixture(scope="module")
def ops():
    torch.manual_seed(0)
    linear = "linear_cross_entropy", "linear_kl_div"
    return load_part("softmax", "cross_entropy", "kl_div", "jsd", "tvd", "rope", *linear)


@pytest.fixture(scope="module")
def losses(ops):
    return import_module("llm_ops.losses")


def liger(module, name):
    return getattr(import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function").apply


def assert_agree(ours, theirs, *inputs):
    """Liger overwrites some of its inputs and gradients, so it gets copies."""
    inputs = [each.requires_grad_() for each in inputs]
    expected = results_and_gradients(lambda *x: theirs(*map(torch.clone, x)), inputs)
    assert all(each.abs().max() > 1e-3 for each in expected)
    assert_same(results_and_gradients(ours, inputs), expected, rtol=1e-4, atol=1e-6)


def logs():
    return torch.randn(ROWS, CLASSES).log_softmax(-1)


def test_softmax(ops):
    assert_agree(ops.softmax, liger("softmax", "Softmax"), torch.randn(ROWS, CLASSES))


@pytest.fixture
def _with_tanh(monkeypatch):
    tl = import_module("triton.language")  # the interpreter lacks libdevice's tanh
    monkeypatch.setattr(
        "liger_kernel.ops.cross_entropy.tanh", lambda x: 1 - 2 / (tl.exp(2 * x) + 1)
    )


@pytest.mark.usefixtures("_with_tanh")
@pytest.mark.parametrize(
    "weight", [None, torch.linspace(0.5, 2, CLASSES)], ids=["even", "weighted"]
)
@pytest.mark.parametrize(("z", "smoothing", "cap"), [(0.0, 0.0, None), (0.01, 0.1, 2.0)])
def test_cross_entropy(losses, weight, z, smoothing, cap):
    def theirs(x):
        return liger("cross_entropy", "CrossEntropy")(
            x, LABEL, weight, -100, z, smoothing, "mean", cap
        )[0]

    options = {"label": LABEL, "weight": weight, "smoothing": smoothing, "softcap": cap}
    assert_agree(partial(losses.mean_cross_entropy, **options, z_weight=z), theirs, logs())


@pytest.mark.usefixtures("_with_tanh")
def test_linear_cross_entropy(ops):
    weights = torch.linspace(0.5, 2, CLASSES)
    theirs = liger("fused_linear_cross_entropy", "FusedLinearCrossEntropy")
    assert_agree(
        lambda x, w, b: ops.linear_cross_entropy(x, w, LABEL, b, weights, None, -100, 0.1, 2, 0.01),
        lambda x, w, b: theirs(x, w, LABEL, b, weights, -100, 0.01, 0.1, "sum", 2.0)[0],
        torch.randn(ROWS, 16),
        torch.randn(CLASSES, 16) / 4,
        torch.randn(CLASSES),
    )


@pytest.fixture
def boolean_comparisons(monkeypatch):
    """The interpreter of Triton 3.8 takes `s < 2.0` for a float, so `&` fails on its broadcast."""
    builder = import_module("triton.runtime.interpreter").InterpreterBuilder
    plain = builder.binary_op

    def binary_op(*arguments):
        if (result := plain(*arguments)).data.dtype == bool:
            result.dtype = import_module("triton.language").int1
        return result

    monkeypatch.setattr(builder, "binary_op", binary_op)


@pytest.mark.usefixtures("boolean_comparisons")
def test_linear_kl_div(ops):
    target, theirs = logs().exp(), liger("fused_linear_kl_div", "FusedLinearKLDiv")
    assert_agree(
        lambda x, w: ops.linear_kl_div(x, w, target, LABEL, temperature=2.0),
        lambda x, w: theirs(x, w, target, LABEL, "sum", -100, 2.0),
        torch.randn(ROWS, 16),
        torch.randn(CLASSES, 16) / 4,
    )


@pytest.mark.parametrize("is_log", [False, True])
def test_kl_div(ops, is_log):
    target, theirs = logs() if is_log else logs().exp(), liger("kl_div", "KLDivLoss")
    assert_agree(
        lambda x: ops.kl_div(x, target, is_log).mean(),
        lambda x: theirs(x, target, "batchmean", is_log),
        logs(),
    )


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_jsd(ops, losses, beta):
    target = logs()
    assert_agree(
        lambda x: losses.mean_of_rows(ops.jsd(x, target, beta), LABEL),
        lambda x: liger("jsd", "JSD")(x, target, LABEL, beta),
        logs(),
    )


def test_tvd(ops, losses):
    q = logs().exp()
    assert_agree(
        lambda p: losses.mean_of_rows(ops.tvd(p, q), LABEL),
        lambda p: liger("tvd", "TVDLoss")(p, q, LABEL),
        logs().exp(),
    )


@pytest.mark.parametrize("turned", [16, 8])
def test_rope(ops, turned):
    angles = torch.randn(1, 5, turned // 2)

    def theirs(q, k):
        tables = (each.repeat(1, 1, 2) for each in (angles.cos(), angles.sin()))
        found = liger("rope", "Rope")(
            q.transpose(1, 2), k.transpose(1, 2), *tables, None, 1, turned
        )
        return [each.transpose(1, 2) for each in found]

    ours = partial(ops.rope, cos=angles.cos(), sin=angles.sin())
    assert_agree(ours, theirs, torch.randn(2, 5, 4, 16), torch.randn(2, 5, 2, 16))
