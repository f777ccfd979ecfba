"""The policy losses of examples/llm_ops, and infinite log-probabilities."""

from functools import partial

import pytest
import torch

from support.llm_ops import load_part
from support.nested import results_and_gradients
from support.tensors import assert_same

pytestmark = pytest.mark.xdist_group("llm_ops")


@pytest.mark.long
def test_infinities_give_a_number_and_nan_stays_nan():
    ops, one = load_part("jsd", "grpo_loss", "merge_attention"), torch.ones(1, 1)
    log_q, log_p = torch.tensor([[0.5, 0.5], [1, 0]]).log()
    assert_same(ops.jsd(log_q, log_p, 0), -log_q[0])
    assert_same(ops.jsd(log_q, log_p), 0.75 * torch.tensor(4 / 3).log())
    assert ops.grpo_loss(-100 * one, one[0], one.bool(), reference=-one) == -1
    ops.merge_attention(out := one * 0, one[0] * 0, one, one[0] * torch.nan, one, one[0])
    assert out.isnan()


def gains(log_p, ratio, advantage):
    heat = torch.where(advantage > 0, 1, 1.05)
    return {
        "grpo_loss": torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage),
        "cispo_loss": ratio.clamp(max=5).detach() * advantage * log_p,
        "sapo_loss": 4 / heat * (heat * (ratio - 1)).sigmoid() * advantage,
        "vespo_loss": advantage * log_p,
    }


@pytest.mark.long
@pytest.mark.parametrize("name", ["grpo_loss", "cispo_loss", "sapo_loss", "vespo_loss"])
def test_a_policy_loss_is_the_published_one(name):
    op = getattr(load_part(name), name)
    old, reference, factor, log_p = torch.randn(4, 6, 37)
    advantage, mask = torch.randn(6), torch.rand(6, 37) > 0.3
    given = {"reference": reference, "factor": factor, "beta": 0.1}
    given |= {} if name == "vespo_loss" else {"old": old}

    def plain(log_p):
        gain, drift = gains(log_p, (log_p - old).exp(), advantage[:, None])[name], reference - log_p
        return (0.1 * (drift.exp() - drift - 1) - factor * gain) * mask

    ours, inputs = partial(op, advantage=advantage, mask=mask, **given), [log_p.requires_grad_()]
    assert_same(*(results_and_gradients(f, inputs) for f in (ours, plain)))
