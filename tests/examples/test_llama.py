"""examples/llama.py against transformers: on a tiny random model, or with `make test-llama`."""

import json
import math

import pytest
import torch
from transformers import LlamaForCausalLM

from support.llama import save_tiny_model
from support.projects import example

llama = example("llama")


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    if name := request.config.getoption("--llama"):
        return llama.find_model(name)
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def models(folder):
    return llama.Llama.load(folder), LlamaForCausalLM.from_pretrained(folder).float()


@pytest.fixture
def tokens():
    return torch.randint(3, 211, (2, 24), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def test_logits(models, tokens):
    ours, theirs = models
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, rtol=0, atol=1e-3)


def test_greedy_tokens(models, tokens):
    ours, theirs = models
    expected = theirs.generate(tokens[:1], max_new_tokens=32, do_sample=False, eos_token_id=-1)
    assert expected.shape[1] == 24 + 32
    assert list(ours.generate(tokens[0].tolist(), 32)) == expected[0, 24:].tolist()


def test_gradients_of_a_training_step(models, tokens):
    ours, theirs = models
    losses = ours.loss(tokens), theirs(tokens, labels=tokens).loss
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    for loss in losses:
        loss.backward()
    expected = {name.removeprefix("model."): each.grad for name, each in theirs.named_parameters()}
    actual = {name: each.grad for name, each in ours.named_parameters()}
    assert actual.keys() == expected.keys()
    for name, grad in expected.items():
        assert (actual[name] - grad).abs().max() < 1e-3 * grad.abs().max(), name


def rounded(weight, bits):
    if bits == 8:
        step = weight.abs().amax(1, keepdim=True) / 127
        return (weight / step).round() * step
    groups = weight.view(-1, math.gcd(weight.shape[1], 32))
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    return (((groups - low) / step).round() * step + low).view_as(weight)


@pytest.mark.parametrize(
    "bits", [pytest.param(8, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.long)]
)
@torch.no_grad()
def test_quantised_weights_act_as_rounded_ones(folder, tokens, bits):
    ours = llama.Llama.load(folder).quantise(bits)
    theirs = LlamaForCausalLM.from_pretrained(folder).float()
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(rounded(layer.weight, bits))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, rtol=0, atol=1e-3)
    expected = theirs.generate(tokens[:1], max_new_tokens=8, do_sample=False, eos_token_id=-1)
    assert list(ours.generate(tokens[0].tolist(), 8)) == expected[0, 24:].tolist()


def test_a_model_that_would_give_other_numbers_is_refused(folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = {"rope_type": "llama3", "factor": 8.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="cannot run `rope_type` = 'llama3'"):
        llama.Llama.load(tmp_path)


def test_a_rotary_base_must_be_positive(folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = {"rope_theta": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="`rope_theta` must be positive"):
        llama.Llama.load(tmp_path)
