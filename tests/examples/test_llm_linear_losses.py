"""The linear losses of examples/llm_ops, against the same maths on whole logits."""

from functools import partial
from importlib import import_module

import pytest
import torch
from torch.nn import functional

from support.heads import CLASSES, head, labels
from support.llm_ops import load_part
from support.nested import assert_rounds_from_float64

pytestmark = [pytest.mark.xdist_group("llm_ops"), pytest.mark.usefixtures("on_cpu")]


def op(name):
    return getattr(load_part(name), name)


def assert_twins(ours, plain, *inputs):
    assert_rounds_from_float64(ours, plain, inputs, torch.float32)


def token_logs(logits, label):
    """Return the log-probability of each label, or 0 if it is ignored."""
    return -functional.cross_entropy(logits.mT, label, reduction="none")


@pytest.mark.long
def test_cross_entropy_with_all_its_options():
    label = labels().flatten()
    class_weight, row_weight = torch.rand(CLASSES) + 0.5, torch.rand(len(label))
    linear_cross_entropy = op("linear_cross_entropy")

    def ours(hidden, weight, bias, *weights):
        rows = hidden.flatten(0, 1)
        return linear_cross_entropy(rows, weight, label, bias, *weights, -100, 0.1, 3.0, 0.01)

    def plain(hidden, weight, bias, class_weight, row_weight):
        z = 3 * torch.tanh(functional.linear(hidden, weight, bias).flatten(0, 1) / 3)
        own = functional.cross_entropy(
            z, label, class_weight, reduction="none", label_smoothing=0.1
        )
        return (own + 0.01 * z.logsumexp(-1) ** 2 * (label != -100)) @ row_weight

    assert_twins(ours, plain, *head(), class_weight, row_weight)


@pytest.mark.long
def test_log_probability_and_entropy_with_a_class_ruled_out():
    label, (hidden, weight, bias) = labels().clamp(max=CLASSES - 2), head()
    bias.detach()[-1] = -torch.inf
    linear_log_probability = op("linear_log_probability")

    def ours(hidden, weight, bias):
        return linear_log_probability(hidden, weight, label, bias, 0.7)

    def plain(*layer):
        z = functional.linear(*layer)[..., :-1] / 0.7
        entropy = torch.special.entr(z.softmax(-1)).sum(-1)
        return token_logs(z, label), entropy * (label != -100)

    assert_twins(ours, plain, hidden, weight, bias)


def divergence(p, q):
    return (p * (p / q).log()).sum(-1)


@pytest.mark.long
def test_jsd():
    label, linear_jsd = labels().flatten(), op("linear_jsd")
    teacher = [each.detach() for each in head(width=40)]

    def ours(beta, hidden, weight, bias, other, *teacher):
        heads = hidden.flatten(0, 1), weight, other.flatten(0, 1), teacher[0]
        return linear_jsd(*heads, label, bias, teacher[1], beta, 2.0, 0.6, 0.3)

    def plain(beta, *layers):
        z, other = (functional.linear(*each).flatten(0, 1) for each in (layers[:3], layers[3:]))
        q, p = (z / 2).softmax(-1), (other / 2).softmax(-1)
        mixed = beta * p + (1 - beta) * q
        both = beta * divergence(p, mixed) + (1 - beta) * divergence(q, mixed)
        soft = {0: divergence(p, q), 1: divergence(q, p)}.get(beta, both)[label != -100].sum()
        return 0.6 * soft + 0.3 * functional.cross_entropy(z, label, reduction="sum")

    for beta in (0, 0.3, 1):
        assert_twins(partial(ours, beta), partial(plain, beta), *head(), *teacher)


@pytest.mark.long
def test_kl_div():
    label, linear_kl_div = labels().flatten(), op("linear_kl_div")

    def ours(hidden, weight, bias, target):
        return linear_kl_div(hidden.flatten(0, 1), weight, target, label, bias, 2.0)

    def plain(hidden, weight, bias, target):
        q = (functional.linear(hidden, weight, bias).flatten(0, 1) / 2).softmax(-1)
        return divergence(target, q)[label != -100].sum()

    assert_twins(ours, plain, *head(), torch.randn(len(label), CLASSES).softmax(-1))


def scores(layer, label):
    """Return the sum and the mean of each sequence's logs, and the chosen ones' cross entropy."""
    logits, pairs = functional.linear(*layer), len(label) // 2
    total = token_logs(logits, label).sum(-1)
    nll = functional.cross_entropy(logits[:pairs].mT, label[:pairs])
    return total, total / (label != -100).sum(-1), nll


def margins(score):
    return torch.sub(*score.chunk(2))


def logistic(margin, smoothing):
    wanted = torch.full_like(margin, 1 - smoothing)
    return functional.binary_cross_entropy_with_logits(margin, wanted)


def near_the_policy(layer, label):
    """A reference that is far from it would saturate each sigmoid."""
    return scores(layer, label)[0].detach() + 5 * torch.randn(len(label))


@pytest.mark.long
def test_dpo():
    label, layer, linear_dpo_loss = labels(), head(), op("linear_dpo_loss")

    def ours(reference, hidden, weight, bias):
        return linear_dpo_loss(hidden, weight, label, reference, bias, 0.2, 0.1, 0.3)

    def plain(reference, *layer):
        total, _, nll = scores(layer, label)
        return logistic(0.2 * margins(total - reference), 0.1) + 0.3 * nll, total.detach()

    assert_twins(ours, plain, near_the_policy(layer, label), *layer)


@pytest.mark.long
@pytest.mark.parametrize(
    ("bias", "label"),
    [([0, 0, -torch.inf], [0, 2]), ([0, 0, -torch.inf], [2, 0]), ([-3e38] * 3, [0, 1])],
)
def test_dpo_with_classes_that_are_ruled_out(bias, label):
    bias, label = torch.tensor(bias), torch.tensor(label)
    log_p = bias.log_softmax(0)[label]
    found = op("linear_dpo_loss")(
        torch.zeros(2, 1, 2), torch.zeros(3, 2), label[:, None], None, bias
    )
    torch.testing.assert_close(found, (-functional.logsigmoid(0.1 * margins(log_p))[0], log_p))


@pytest.mark.long
@pytest.mark.parametrize("wrong", [-1, CLASSES])
def test_dpo_refuses_a_label_out_of_range(wrong):
    label, (hidden, weight, bias) = labels(), head()
    label[1, 1] = wrong
    with pytest.raises(IndexError, match=f"`label` is {wrong}"):
        op("linear_dpo_loss")(hidden, weight, label, None, bias)


def cpo(total, _, nll):
    return logistic(0.1 * margins(total), 0.2) + nll, total.detach()


def simpo(_, mean, nll):
    return logistic(2 * margins(mean) - 0.5, 0.2) + 0.3 * nll, mean.detach()


def orpo(_, mean, nll):
    return nll + 0.7 * logistic(margins(mean.exp().logit()), 0), mean.detach()


@pytest.mark.long
@pytest.mark.parametrize(
    ("twin", "options"),
    [
        (cpo, {"smoothing": 0.2}),
        (simpo, {"beta": 2, "smoothing": 0.2, "nll_weight": 0.3}),
        (orpo, {"beta": 0.7}),
    ],
)
def test_a_loss_of_pairs_with_no_reference(twin, options):
    label, loss = labels(), op(f"linear_{twin.__name__}_loss")
    assert_twins(
        lambda hidden, weight, bias: loss(hidden, weight, label, bias, **options),
        lambda *layer: twin(*scores(layer, label)),
        *head(),
    )


@pytest.mark.long
def test_orpo_stays_finite_beside_a_sequence_with_no_labels():
    label, layer = labels(), head()
    label[0] = -100
    loss, _ = op("linear_orpo_loss")(*layer[:2], label, layer[2])
    assert all(each.isfinite().all() for each in (loss, *torch.autograd.grad(loss, layer)))


@pytest.mark.long
@pytest.mark.parametrize("lead", [8, 14, 20])
def test_orpo_keeps_its_digits_for_a_nearly_certain_sequence(lead):
    label, hidden = torch.tensor([[0], [1]]), torch.tensor([[[1.0, 0]], [[0, lead]]])

    def results(loss, hidden):
        found = loss(hidden.requires_grad_(), torch.eye(2, dtype=hidden.dtype))
        return [each.float() for each in (*found, *torch.autograd.grad(found[0], hidden))]

    found = results(partial(op("linear_orpo_loss"), label=label, beta=0.7), hidden.clone())
    expected = results(lambda *layer: orpo(*scores(layer, label)), hidden.double())
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.long
def test_kto():
    label, layer, linear_kto_loss = labels(), head(), op("linear_kto_loss")
    is_chosen = torch.tensor([True, False, False, True, True, True])

    def ours(reference, kl, hidden, weight, bias):
        return linear_kto_loss(hidden, weight, label, is_chosen, reference, kl, bias, 0.2)

    def plain(reference, kl, *layer):
        total = scores(layer, label)[0]
        gain = 0.2 * (total - reference - kl)
        return 1 - gain.where(is_chosen, -gain).sigmoid().mean(), total.detach()

    assert_twins(ours, plain, near_the_policy(layer, label), torch.tensor(1.5), *layer)


@pytest.mark.long
def test_grpo():
    label, layer, linear_grpo_loss = labels(), head(), op("linear_grpo_loss")
    mask, advantage = label != -100, torch.randn(len(label))
    share = import_module("llm_ops.losses").sequence_weights(mask)
    start = token_logs(functional.linear(*layer).detach() / 0.8, label)
    old, reference = start + 0.3 * torch.randn(2, *label.shape)
    factor, token = torch.rand(label.shape), label.where(mask, CLASSES)  # padding may be any number

    def ours(hidden, weight, bias):
        given = token, advantage, mask, share, old, reference, factor, bias
        return linear_grpo_loss(hidden, weight, *given, 0.1, 0.3, 1.5, 0.2, 0.8)

    def plain(*layer):
        log_p, gain = token_logs(functional.linear(*layer) / 0.8, label), advantage[:, None]
        ratio, drift = (log_p - old).exp(), reference - log_p
        gain = torch.minimum(ratio.clamp(max=1.5) * gain, ratio.clamp(0.9, 1.3) * gain)
        each = (0.2 * (drift.exp() - drift - 1) - factor * gain) * mask
        return (each.sum(-1) / mask.sum(-1)).mean(), log_p.detach()

    assert_twins(ours, plain, *layer)
    with pytest.raises(ValueError, match="`beta` needs a `reference`"):
        linear_grpo_loss(*layer[:2], token, advantage, mask, share, beta=0.1)
