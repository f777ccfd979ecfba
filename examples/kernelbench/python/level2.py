"""The twins and the inputs of the ops in specs/level2_ops.yaml."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import (
    avg_pool1d,
    batch_norm,
    dropout,
    gelu,
    group_norm,
    hardtanh,
    instance_norm,
    leaky_relu,
    linear,
    max_pool1d,
    mish,
    silu,
)

from .problem import Function, Problem

__all__ = ["PROBLEMS"]

#: The rows, the input features and the output features.
_SIZES = {"b": 32, "k": 8192, "n": 8192}
_SMALL_SIZES = {"b": 19, "k": 37, "n": 96, "h": 41}


def _problem(twin: Function, *patterns: str, small_n: int = 96, **sizes: int) -> Problem:
    """A pattern has a letter for each dim, or a 1. A weight's last dim is `k` or `h`."""

    def shapes(known: dict[str, int]) -> list[list[int]]:
        return [[1 if dim == "1" else known[dim] for dim in each] for each in patterns]

    def prepare(x: Tensor, *others: Tensor) -> list[Tensor]:
        # As in a new layer, so that the activations do not saturate.
        pairs = zip(others, patterns[1:], strict=True)
        return [x, *(w / w.shape[1] ** 0.5 if own in ("nk", "hk", "nh") else w for w, own in pairs)]

    return Problem(twin, shapes(_SIZES | sizes), shapes(_SMALL_SIZES | {"n": small_n}), prepare)


def _layer(rest: Function, *patterns: str, **sizes: int) -> Problem:
    """A linear layer, and then `rest` of its result and of the tensors that `patterns` describe."""

    def twin(x: Tensor, weight: Tensor, bias: Tensor, *others: Tensor) -> Tensor:
        return rest(linear(x, weight, bias), *others)

    return _problem(twin, "bk", "nk", "n", *patterns, **sizes)


def _batch_norm(y: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return batch_norm(y, None, None, gamma, beta, training=True)


def _group_norm(y: Tensor, width: int, gamma: Tensor, beta: Tensor) -> Tensor:
    return group_norm(y, y.shape[1] // width, gamma, beta)


def _scale_batch_norm(**sizes: int) -> Problem:
    problem = _layer(
        lambda y, scale, *affine: _batch_norm(y * scale, *affine), "n", "n", "n", **sizes
    )

    def prepare(*noise: Tensor) -> list[Tensor]:
        # The norm undoes the scale. Near 0, that leaves few digits of the scale's gradient.
        x, weight, bias, scale, *affine = problem.prepare(*noise)
        return [x, weight, bias, scale + scale.sign(), *affine]

    return replace(problem, prepare=prepare)


def _four_idle_reductions(y: Tensor) -> Tensor:
    total = y.sum(1, keepdim=True).amax(1, keepdim=True).mean(1, keepdim=True)
    return total.logsumexp(1, keepdim=True).logsumexp(1, keepdim=True)


def _clamp_logsumexp_mish(y: Tensor) -> Tensor:
    scaled = y * 2
    total = (scaled + scaled).clamp(-10, 10).logsumexp(1, keepdim=True)
    return total * mish(total)


def _subtract_mean_gelu_residual(x: Tensor, weight: Tensor, bias: Tensor, shift: Tensor) -> Tensor:
    average = (linear(x, weight, bias) - shift).mean(1, keepdim=True)
    return gelu(average.logsumexp(1, keepdim=True)) + x.detach()


def _group_norm_leaky_relu_double(y: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    z = leaky_relu(_group_norm(y, 16, gamma, beta))
    return z + z


def _max_centre_gelu(y: Tensor) -> Tensor:
    top = y.amax(1, keepdim=True)
    return gelu(top - top.mean(1, keepdim=True))


def _with_mask_of(op: Function) -> Function:
    def twin(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # With all logits at 1, those that the op keeps get more than an even share of its softmax.
        one = torch.ones(len(bias), device=bias.device)
        shares = op(one.new_zeros(x.shape), one.new_zeros(weight.shape), one)
        return (linear(x, weight, bias) * (shares > 1 / len(bias)) / 0.8).softmax(1)

    return twin


PROBLEMS = {
    "p9_shift_scale_relu": _layer(lambda y: ((y - 2) * 1.5).relu()),
    "p12_scale_leaky_relu": _layer(lambda y: leaky_relu(y * 2, 0.1)),
    "p14_halve_sum_scale": _problem(
        lambda x, weight: (x @ weight.T / 2).sum(1, keepdim=True) * 1.5, "bk", "nk"
    ),
    "p18_sum": _layer(_four_idle_reductions),
    "p22_clamp_logsumexp_mish": _layer(_clamp_logsumexp_mish),
    "p28_instance_norm_add_multiply": _layer(
        lambda y, other: (instance_norm(y[:, None])[:, 0] + other) * other, "bn"
    ),
    "p29_mish_mish": _layer(lambda y: mish(mish(y))),
    "p30_group_norm_hardtanh": _layer(
        lambda y, *affine: hardtanh(_group_norm(y, 512, *affine), -2, 2), "n", "n", small_n=1024
    ),
    "p33_scale_batch_norm": _scale_batch_norm(),
    "p37_swish_add_group_norm": _layer(
        lambda y, shift, *affine: _group_norm(silu(y) + shift, 64, *affine),
        *"nnn",
        small_n=128,
        b=512,
        k=1024,
        n=4096,
    ),
    "p39_scale_batch_norm": _scale_batch_norm(b=128, k=4096, n=4096),
    "p40_scale_residual": _layer(lambda y: y * 0.5 + y.detach(), b=128, k=4096, n=4096),
    "p41_batch_norm_gelu_relu": _layer(
        lambda y, *affine: gelu(_batch_norm(y, *affine)).relu(), "n", "n", b=128, k=4096, n=4096
    ),
    "p45_sigmoid_linear_logsumexp": _problem(
        lambda x, w, b, *last: linear(linear(x, w, b).sigmoid(), *last).logsumexp(1),
        *("bk", "hk", "h", "nh", "n"),
        b=128,
        k=2048,
        h=4096,
        n=1024,
    ),
    "p51_subtract_mean_gelu_residual": _problem(_subtract_mean_gelu_residual, "bk", "nk", "n", "n"),
    "p53_scale_hardtanh_gelu": _layer(lambda y: gelu(hardtanh(y * 0.5, -2, 2))),
    "p55_max_pool_sum_scale": _layer(lambda y: max_pool1d(y, 2).sum(1) * 0.5),
    "p56_sigmoid_sum": _layer(lambda y: y.sigmoid().sum(1, keepdim=True)),
    "p59_swish_scale": _layer(lambda y: silu(y) * 2),
    "p62_group_norm_leaky_relu_double": _layer(_group_norm_leaky_relu_double, "n", "n"),
    "p63_relu_divide": _layer(lambda y: y.relu() / 2),
    "p64_logsumexp_activations": _layer(
        lambda y: gelu(gelu(leaky_relu(leaky_relu(y.logsumexp(1, keepdim=True)))))
    ),
    "p66_dropout_softmax": replace(
        _layer(lambda y: dropout(y, 0.2).softmax(1)), replay=_with_mask_of
    ),
    "p68_minimum_subtract": _layer(lambda y, limit: y.minimum(limit) - limit, ""),
    "p70_sigmoid_scale_residual": _layer(lambda y: y.sigmoid() * 2 + y),
    "p75_group_norm_min_add": _layer(
        lambda y, gamma, beta, shift: _group_norm(y, 16, gamma, beta).amin(1, keepdim=True) + shift,
        *("n", "n", "1n11"),
    ),
    "p76_relu": _layer(torch.relu),
    "p80_max_centre_gelu": _layer(_max_centre_gelu),
    "p81_swish_clamp_tanh": _layer(lambda y: (silu(y) / 2).clamp(-1, 1).tanh().clamp(-1, 1)),
    "p84_batch_norm_scale_softmax": _layer(
        lambda y, gamma, beta, scale: (scale * _batch_norm(y, gamma, beta)).softmax(1),
        *("n", "n", "1"),
    ),
    "p86_divide_gelu": _layer(lambda y: gelu(y / 10)),
    "p88_group_norm_swish_scale_swish": _layer(
        lambda y, gamma, beta, scale: silu(silu(_group_norm(y, 32, gamma, beta)) * scale),
        *("n", "n", "n"),
    ),
    "p94_add_hardtanh_mish_group_norm": _layer(
        lambda y, shift, *affine: _group_norm(mish(hardtanh(y + shift)), 32, *affine), "n", "n", "n"
    ),
    "p95_add_activations": _layer(lambda y, shift: hardtanh(gelu(silu(y + shift).tanh())), "n"),
    "p97_batch_norm_add_divide_swish": _layer(
        lambda y, gamma, beta, shift: silu((_batch_norm(y, gamma, beta) + shift) / 1.0),
        *("n", "n", "1"),
    ),
    "p98_mean_pool_gelu_scale_max": _layer(lambda y: (gelu(avg_pool1d(y, 16)) * 2).amax(1)),
    "p99_gelu_softmax": _layer(lambda y: gelu(y).softmax(1)),
}
