"""A tiny LLaMA, and what transformers makes of a model in one process."""

import json

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def save_tiny_model(path):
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
    model = LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.save_pretrained(path)
    return path


def expected_of(folder):
    """32 greedy tokens, and the losses of five steps of SGD."""
    model = LlamaForCausalLM.from_pretrained(folder).float()
    batch = torch.randint(3, 211, (2, 24), generator=torch.Generator().manual_seed(0))
    tokens = model.generate(batch[:1], max_new_tokens=32, do_sample=False, eos_token_id=-1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(5):
        losses.append(model(batch, labels=batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    losses = [each.item() for each in losses]
    return {"batch": batch.tolist(), "tokens": tokens[0, 24:].tolist(), "losses": losses}


def save_expected(folder):
    (folder / "expected.json").write_text(json.dumps(expected_of(folder)))
