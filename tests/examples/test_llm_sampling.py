"""`sample` of examples/llm_ops, against the distribution that transformers would draw from."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from support.llm_ops import load_part
from support.tensors import assert_same

pytestmark = [pytest.mark.xdist_group("llm_ops"), pytest.mark.usefixtures("on_cpu")]

LOGITS = torch.tensor([0.3, 2.0, -torch.inf, 1.2, -0.5, 0.9, 1.7, 0.0, -1.0])
DRAWS = 40_000


@pytest.fixture(scope="module")
def sample():
    return load_part("sample").sample


@pytest.mark.slow
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (2.0, 3, 1.0), (0.7, 0, 0.8), (1.5, 5, 0.7), (1.0, 50, 0.01)],
)
def test_the_tokens_have_the_right_frequencies(sample, temperature, top_k, top_p):
    kept = TopKLogitsWarper(top_k or len(LOGITS))(None, LOGITS[None] / temperature)
    expected = TopPLogitsWarper(top_p)(None, kept)[0].softmax(0)
    tokens = sample(LOGITS.repeat(DRAWS, 1), temperature, top_k, top_p)
    found = tokens.bincount(minlength=len(LOGITS)) / DRAWS
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / DRAWS).sqrt()).all()


@pytest.mark.slow
def test_a_temperature_of_zero_is_greedy(sample):
    logits = torch.randn(50, 37)
    assert_same(sample(logits, 0.0, 5, 0.9), logits.argmax(-1))


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"temperature": -1.0}, {"top_k": -1}, {"top_p": 0.0}])
def test_an_option_out_of_range_is_refused(sample, option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        sample(LOGITS, **option)
