"""The formulas of tests/fixtures/products in plain torch, with arguments for them."""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch.nn import functional

from opwright.runtime.planning import block_sizes, blocks
from support.projects import ROOT

FOLDER = ROOT / "tests" / "fixtures" / "products"


@contextmanager
def tiny_blocks(scratch=600, few_rows=0):
    """Lets small tensors take the way of large ones, in blocks of about so many bytes."""
    limits = replace(block_sizes.CPU, least=0, most=scratch, step=0)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(blocks, LEAST_WORK=0, FEW_ROWS=few_rows))
        stack.enter_context(mock.patch.multiple(block_sizes, CPU=limits, GPU=limits, _SMALL=0))
        yield


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def labels(classes, *shape):
    chosen = torch.randint(classes, shape)
    return chosen.masked_fill(torch.arange(chosen.numel()).view(shape) % 4 == 1, -100)


def token_loss(hidden, weight, label):
    logits = (hidden @ weight.T).flatten(0, -2)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(logits, label.flatten().long(), reduction="none").view(
        label.shape
    )


def mean_loss(hidden, weight, label):
    return token_loss(hidden, weight, label).sum() / (label != -100).sum()


def preference_loss(hidden, weight, label):
    chosen, rejected = token_loss(hidden, weight, label).sum(1).chunk(2)
    return -functional.logsigmoid(0.1 * (rejected - chosen)).mean()


def expected_reward(hidden, weight, reward):
    return functional.logsigmoid(((hidden @ weight.T).softmax(-1) @ reward).sum(1)).mean()


def focal_loss(hidden, weight, label):
    own = (hidden * weight[label.clamp(min=0)]).sum(-1)
    each = token_loss(hidden, weight, label * ((own > 0) | (label == -100)))
    return ((-each).expm1().square() * each).sum(1).sqrt().mean()


def mlp(x, gate, up, down):
    return functional.linear(
        functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down
    )


def sigmoid_attention(query, key, value):
    return torch.sigmoid(query @ key.mT - math.log(key.shape[-2])).tril() @ value


def grouped_attention(query, key, value, heads, cap=3):
    key, value = (x.unflatten(-1, (heads, 1, -1)).permute(0, 2, 3, 1, 4) for x in (key, value))
    query = query.unflatten(-1, (heads, -1, key.shape[-1])).permute(0, 2, 3, 1, 4)
    z = cap * torch.tanh(query @ key.mT / math.sqrt(key.shape[-1]) / cap)
    is_seen = torch.ones_like(z, dtype=torch.bool).tril(z.shape[-1] - z.shape[-2])
    weights = z.masked_fill(~is_seen, -math.inf).softmax(-1)
    return (weights @ value).permute(0, 3, 1, 2, 4).flatten(2)


def int4_linear(x, weight, scale, zero):
    codes = torch.stack([weight & 15, weight >> 4], -1).view(*scale.shape, -1)
    return functional.linear(x, (codes * scale[..., None] + zero[..., None]).flatten(1))


def contrastive_loss(a, b):
    z, own = a @ b.T, torch.arange(len(a))
    return functional.cross_entropy(z, own) + functional.cross_entropy(z.T, own)


def nearest(a, b):
    z = torch.tanh(a @ b.T / 8)
    return z.argmax(1), z.argmax(0), z.amax(1), z.amax(0)


def normed_twice(x, weight):
    z = (x * x.square().mean(1, keepdim=True).rsqrt()) @ weight
    z = z - z.mean(0)
    return (z - z.mean(1, keepdim=True)).square().sum(1)


def _loss_arguments():
    return leaf(3, 7, 5), leaf(19, 5), labels(19, 3, 7)


def _mlp_arguments():
    return leaf(2, 9, 5), leaf(23, 5), leaf(23, 5), leaf(5, 23)


def _layer_arguments():
    return leaf(2, 11, 6), leaf(13, 6), leaf(13)


def _packed(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


#: For each op, its reference and a function that makes arguments.
CASES = {
    "token_loss": (token_loss, _loss_arguments),
    "mean_loss": (mean_loss, _loss_arguments),
    "preference_loss": (
        preference_loss,
        lambda: (leaf(4, 7, 5), leaf(19, 5), torch.randint(19, (4, 7))),
    ),
    "expected_reward": (expected_reward, lambda: (leaf(3, 7, 5), leaf(19, 5), leaf(19))),
    "focal_loss": (focal_loss, lambda: (leaf(3, 7, 5), leaf(19, 5), labels(19, 3, 7))),
    "linear": (functional.linear, _layer_arguments),
    "linear_gelu": (lambda *given: functional.gelu(functional.linear(*given)), _layer_arguments),
    "mlp": (mlp, _mlp_arguments),
    "saving_mlp": (mlp, _mlp_arguments),
    "sigmoid_attention": (
        sigmoid_attention,
        lambda: (leaf(2, 3, 13, 4), leaf(2, 1, 17, 4), leaf(2, 3, 17, 5)),
    ),
    "grouped_attention": (
        grouped_attention,
        lambda: (leaf(2, 11, 24), leaf(2, 14, 8), leaf(2, 14, 8), 2),
    ),
    "int4_linear": (int4_linear, lambda: (leaf(10, 24), _packed(9, 12), leaf(9, 3), leaf(9, 3))),
    "contrastive_loss": (contrastive_loss, lambda: (leaf(21, 4), leaf(21, 4))),
    "strided_conv": (
        lambda x, weight, stride: functional.conv1d(x, weight, stride=stride, padding=1),
        lambda: (leaf(2, 3, 30), leaf(7, 3, 4), 2),
    ),
    "nearest": (nearest, lambda: (leaf(21, 4), leaf(18, 4))),
    "normed_twice": (normed_twice, lambda: (leaf(22, 5), leaf(5, 17))),
}
