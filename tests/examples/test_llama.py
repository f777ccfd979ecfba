"""examples/llama.py against transformers: on a tiny random model, or with `make test-llama`."""

import json
import runpy
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from support.projects import ROOT


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "llama.py")))


@pytest.fixture(scope="module")
def folder(request, example, tmp_path_factory):
    if name := request.config.getoption("--llama"):
        return example.find_model(name)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=211,
        hidden_size=48,
        intermediate_size=100,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rope_theta=500.0,
        initializer_range=0.2,
    )
    model, path = LlamaForCausalLM(config), tmp_path_factory.mktemp("llama")
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def models(example, folder):
    return example.Llama.load(folder), LlamaForCausalLM.from_pretrained(folder).float()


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


def test_a_model_that_would_give_other_numbers_is_refused(example, folder, tmp_path):
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = {"rope_type": "llama3", "factor": 8.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="cannot run `rope_type` = 'llama3'"):
        example.Llama.load(tmp_path)
