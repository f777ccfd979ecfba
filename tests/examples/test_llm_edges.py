"""The losses and quantisers of examples/llm_ops on infinities, NaN and empty batches."""

from math import inf, log, nan

import pytest
import torch

from support.llm_ops import load_part
from support.tensors import assert_same

pytestmark = pytest.mark.xdist_group("llm_ops")

# Where `exp` is ordinary, subnormal in float32, zero in float32, and exactly zero.
LOGS = [0.0, -1.0, -30.0, -95.0, -103.0, -200.0, -inf]
POLICIES = [
    "sapo_loss",
    *(
        pytest.param(name, marks=pytest.mark.long)
        for name in ("grpo_loss", "cispo_loss", "vespo_loss")
    ),
]


def value_and_gradients(function, *inputs):
    inputs = [each.clone().requires_grad_() for each in inputs]
    result = function(*inputs)
    return [result.detach(), *torch.autograd.grad(result.sum(), inputs, materialize_grads=True)]


def all_pairs():
    """Rows of one element each."""
    return torch.cartesian_prod(*[torch.tensor(LOGS)] * 2)[..., None].unbind(1)


def kl_terms(log_p, log_q):
    """Return `p * log(p / q)` and its slopes by `log_p` and `log_q`, in float64."""
    p, gap = log_p.double().exp(), log_p.double() - log_q
    return [torch.where(p == 0, 0, each) for each in (p * gap, p * (gap + 1), -p)]


def assert_near(actual, expected):
    assert_same(
        [x.flatten() for x in actual], [x.float().flatten() for x in expected], rtol=1e-5, atol=1e-7
    )


def test_kl_div_down_to_minus_infinity():
    kl_div, (log_q, log_p) = load_part("kl_div").kl_div, all_pairs()
    assert kl_div(torch.tensor([[0, -inf]]), torch.tensor([[1.0, 0]])).tolist() == [0]
    term, _, slope = kl_terms(log_p, log_q)
    assert_near(value_and_gradients(lambda x: kl_div(x, log_p, True), log_q), [term, slope])
    term, _, slope = kl_terms((target := log_p.exp()).double().log(), log_q)
    assert_near(value_and_gradients(lambda x: kl_div(x, target), log_q), [term, slope])


@pytest.mark.long
@pytest.mark.parametrize("beta", [0, 0.1, 0.5, 1])
def test_jsd_down_to_minus_infinity(beta):
    jsd, (log_q, log_p) = load_part("jsd").jsd, all_pairs()
    if beta == 0:
        term, by_p, by_q = kl_terms(log_p, log_q)
    elif beta == 1:
        term, by_q, by_p = kl_terms(log_q, log_p)
    else:
        mixture = torch.logaddexp(log_p.double() + log(beta), log_q.double() + log(1 - beta))
        by_p, by_q = beta * kl_terms(log_p, mixture)[0], (1 - beta) * kl_terms(log_q, mixture)[0]
        term = by_p + by_q
    found = value_and_gradients(lambda q, p: jsd(q, p, beta), log_q, log_p)
    # An infinite loss has no slope by the side that `exp` has rounded to zero.
    is_compared = term.isfinite() | ((log_p if beta == 0 else log_q).exp() > 0)
    assert_near(found[:1], [term])
    assert_near([x[is_compared] for x in found[1:]], [by_q[is_compared], by_p[is_compared]])


@pytest.mark.long
def test_distillation_ignores_a_class_that_both_rule_out():
    distillation, label = load_part("distillation").distillation, torch.tensor([1, -100])
    student, teacher = torch.randn(2, 2, 4, generator=torch.Generator().manual_seed(0))
    student[:, 3] = teacher[:, 3] = student[1] = -inf
    found = value_and_gradients(lambda x: sum(distillation(x, teacher, label)), student)
    expected = value_and_gradients(
        lambda x: sum(distillation(x, teacher[:1, :3], label[:1])), student[:1, :3]
    )
    pad = torch.nn.functional.pad
    assert_same(found, [pad(expected[0], (0, 1)), pad(expected[1], (0, 1, 0, 1))])


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_loss_ignores_what_masked_tokens_hold(name):
    op, generator = getattr(load_part(name), name), torch.Generator().manual_seed(0)
    mask = torch.tensor([[True, False, True], [False, True, True], [False, False, False]])
    tensors, advantage = torch.randn(4, 3, 3, generator=generator), torch.tensor([1.0, -1, 1])

    def results(fill, **options):
        def loss(advantage, log_p, old, reference, factor):
            given = {} if name == "vespo_loss" else {"old": old, **options}
            return op(log_p, advantage, mask, reference=reference, factor=factor, beta=0.1, **given)

        return value_and_gradients(
            loss, advantage.where(mask.any(1), fill), *tensors.where(mask, fill)
        )

    for per_sequence in (False, True):
        expected = results(0, per_sequence=per_sequence)
        for fill in (-inf, nan):
            assert_same(results(fill, per_sequence=per_sequence), expected)


@pytest.mark.parametrize(
    ("name", "advantages", "losses"),
    [
        ("sapo_loss", [1.0, 0, -1], [-4, 0, 4 / 1.05]),
        pytest.param("grpo_loss", [1.0, 0], [-1.2, 0], marks=pytest.mark.long),
    ],
)
def test_a_ratio_that_overflows_has_no_gradient(name, advantages, losses):
    op, old = getattr(load_part(name), name), torch.full((len(losses), 1), -120.0)
    found = value_and_gradients(lambda x: op(x, torch.tensor(advantages), old < 0, old), old * 0)
    assert_same(found, [torch.tensor(losses)[:, None], torch.zeros_like(old)])


def test_per_tensor_fp8_takes_no_tokens():
    quantize, scale = load_part("per_tensor_fp8").per_tensor_fp8, torch.tensor(nan)
    for x in (torch.empty(0, 8), torch.zeros(2, 8), torch.empty(3, 0, 8)):
        quantize(torch.empty_like(x, dtype=torch.float8_e4m3fn), x, scale.fill_(nan))
        assert_same(scale, torch.tensor(1e-10) / 448, atol=0, rtol=1e-6)
    quantize(
        out := torch.empty(1, 2, dtype=torch.float8_e4m3fn), torch.tensor([[-896.0, 2]]), scale
    )
    assert (out.float().tolist(), scale.item()) == ([[-448, 1]], 2)


@pytest.mark.parametrize("name", POLICIES)
def test_beta_needs_a_reference(name):
    op, log_p = getattr(load_part(name), name), -torch.ones(1, 2)
    given = (log_p, torch.ones(1), log_p < 0, log_p)
    assert op(*given).isfinite().all()
    with pytest.raises(ValueError, match="`beta` needs a `reference`"):
        op(*given, beta=0.1)


def test_adamw_refuses_step_0_before_it_writes():
    adamw, state = load_part("adamw").adamw, [[torch.ones(2)] for _ in range(4)]
    with pytest.raises(ValueError, match="`step` counts from 1"):
        adamw(*state, 0)
    assert_same(state, [[torch.ones(2)]] * 4)
