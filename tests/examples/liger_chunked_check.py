"""The linear losses of examples/llm_ops beside Liger's `chunked_loss`, which is plain torch."""

from importlib import import_module

import pytest
import torch

from support.heads import head, labels
from support.llm_ops import load_part
from support.nested import results_and_gradients
from support.tensors import assert_same

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture(scope="module")
def ops():
    losses = (f"linear_{name}_loss" for name in ("dpo", "cpo", "orpo", "simpo", "kto", "grpo"))
    return load_part("linear_log_probability", "linear_jsd", *losses)


def liger(name, **options):
    module = import_module("liger_kernel.chunked_loss")
    return getattr(module, f"LigerFusedLinear{name}Loss")(compiled=False, **options)


def assert_agree(ours, theirs, layer):
    found, expected = (results_and_gradients(each, layer) for each in (ours, theirs))
    assert all(each.abs().max() > 1e-3 for each in expected)
    assert_same(found, expected, rtol=1e-4, atol=1e-6)


def near(layer):
    return [each.detach() + 0.02 * torch.randn_like(each) for each in layer]


def token_logs(ops, layer, label, temperature=1.0):
    return ops.linear_log_probability(*layer[:2], label, layer[2], temperature)[0]


def loss_and_scores(results):
    loss, (chosen, rejected, *_) = results
    return loss, torch.cat([chosen, rejected]).detach()


@pytest.mark.parametrize("nll_weight", [0.0, 0.3])
def test_dpo(ops, nll_weight):
    label, other = labels(), near(layer := head())
    reference = token_logs(ops, other, label).sum(-1)
    theirs = liger("DPO", beta=0.2, alpha=nll_weight, compute_nll_loss=True)
    assert_agree(
        lambda x, w, bias: ops.linear_dpo_loss(x, w, label, reference, bias, 0.2, 0.0, nll_weight),
        lambda x, w, bias: loss_and_scores(theirs(w, x, label, bias, *other)),
        layer,
    )


@pytest.mark.parametrize(
    ("name", "options", "their_options"),
    [
        ("CPO", {"smoothing": 0.2, "nll_weight": 0.3}, {"label_smoothing": 0.2, "alpha": 0.3}),
        ("SimPO", {"smoothing": 0.2, "nll_weight": 1.0}, {"label_smoothing": 0.2}),
        ("ORPO", {"beta": 0.7}, {"beta": 0.7}),
    ],
)
def test_a_loss_of_pairs_with_no_reference(ops, name, options, their_options):
    ours, theirs = getattr(ops, f"linear_{name.lower()}_loss"), liger(name, **their_options)
    label = labels()
    assert_agree(
        lambda x, w, bias: ours(x, w, label, bias, **options),
        lambda x, w, bias: loss_and_scores(theirs(w, x, label, bias)),
        head(),
    )


def test_kto(ops):
    label, other, kl = labels(), near(layer := head()), torch.tensor(1.5)
    is_chosen = torch.tensor([True, False, False, True, True, True])
    reference, theirs = token_logs(ops, other, label).sum(-1), liger("KTO", use_ref_model=True)
    assert_agree(
        lambda x, w, bias: ops.linear_kto_loss(x, w, label, is_chosen, reference, kl, bias)[0],
        lambda x, w, bias: theirs(x, w, label, bias, is_chosen, *other, kl)[0],
        layer,
    )


@pytest.mark.parametrize("normaliser", ["grpo", "bnpo", "dapo", "dr_grpo"])
def test_grpo(ops, normaliser):
    label, layer = labels(), head()
    token, mask, advantage = label.clamp(min=0), label != -100, torch.randn(len(label))
    old, other, factor = (
        token_logs(ops, near(layer), token, 0.8),
        near(layer),
        torch.rand(mask.shape),
    )
    share = import_module("llm_ops.losses").sequence_weights(mask, normaliser)
    given = token, advantage, mask, share, old, token_logs(ops, other, token, 0.8), factor
    options = {"loss_type": normaliser, "max_completion_length": mask.shape[1], "temperature": 0.8}
    theirs = liger("GRPO", epsilon_low=0.1, epsilon_high=0.3, delta=1.5, beta=0.2, **options)
    assert_agree(
        lambda x, w, bias: ops.linear_grpo_loss(x, w, *given, bias, 0.1, 0.3, 1.5, 0.2, 0.8)[0],
        lambda x, w, bias: theirs(x, w, token, mask, advantage, bias, None, old, *other, factor)[0],
        layer,
    )


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_jsd(ops, beta):
    label, (other, weight, bias) = labels().flatten(), (each.detach() for each in head(width=40))
    teacher, count = (other.flatten(0, 1), weight, label), (label != -100).sum()
    theirs = liger("JSD", beta=beta, temperature=2.0, weight_soft_loss=0.6, weight_hard_loss=0.3)

    assert_agree(
        lambda x, w, own: ops.linear_jsd(
            x.flatten(0, 1), w, *teacher, own, bias, beta, 2, 0.6, 0.3
        ),
        lambda x, w, own: count * theirs(x.flatten(0, 1), w, *teacher, own, bias),
        head(),
    )
