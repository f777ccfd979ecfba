"""The last layer of a small language model, and labels for it."""

import torch

SEQUENCES, LENGTH, CLASSES = 6, 23, 211


def head(width=48):
    """Return the hidden states, the weight and the bias, which all require a gradient."""
    hidden, weight = torch.randn(SEQUENCES, LENGTH, width), torch.randn(CLASSES, width) / 5
    return [each.requires_grad_() for each in (hidden, weight, torch.randn(CLASSES))]


def labels():
    """Each sequence starts with an ignored prompt of another length."""
    is_prompt = torch.arange(LENGTH) < torch.randperm(SEQUENCES)[:, None]
    return torch.randint(CLASSES, (SEQUENCES, LENGTH)).masked_fill(is_prompt, -100)
