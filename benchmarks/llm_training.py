"""The training ops of examples/llm_ops in plain torch, written as model code writes them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from passes import Function

WIDTH, HEAD = 4096, 128
#: Makes a random tensor of the dtype under test, from its sizes.
Maker = Callable[..., Tensor]


@dataclass(frozen=True)
class Contest:
    name: str
    ours: Function
    plain: Function
    #: For training, the tensors that get a gradient. For serving, all that are passed.
    inputs: Sequence[Tensor]
    #: What Inductor gets, if it cannot compile `plain`.
    compilable: Function | None = None


def unit(x: Tensor, eps: float = 1e-6) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return weight * unit(x.float()).to(x.dtype)


def add_rms_norm(x: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return rms_norm(total := x + y, weight), total


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The tables have one row for each token, and half the entries that are turned."""
    size, cos, sin = 2 * cos.shape[-1], cos.unsqueeze(-2), sin.unsqueeze(-2)
    a, b = x[..., :size].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., size:]], -1)


def turned_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def packed_swiglu(x: Tensor) -> Tensor:
    return swiglu(*x.chunk(2, -1))


def _poly_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    wide = x.float()
    terms = weight[0] * unit(wide**3) + weight[1] * unit(wide**2) + weight[2] * unit(wide)
    return (terms + bias).to(x.dtype)


def _layers(ops: Any, make: Maker, rows: int) -> Iterator[Contest]:
    x, y, weight, bias = make(rows, WIDTH), make(rows, WIDTH), make(WIDTH), make(WIDTH)
    yield Contest("relu_squared", ops.relu_squared, lambda x: x.relu().square(), [x])
    yield Contest("swiglu", ops.swiglu, swiglu, [x, y])
    yield Contest("packed_swiglu", ops.packed_swiglu, packed_swiglu, [make(rows, 2 * WIDTH)])
    yield Contest(
        "geglu", ops.geglu, lambda x, y: functional.gelu(x, approximate="tanh") * y, [x, y]
    )
    yield Contest(
        "dyt", ops.dyt, lambda x, a, g, b: g * (a * x).tanh() + b, [x, make(1), weight, bias]
    )
    yield Contest("softmax", ops.softmax, lambda x: x.softmax(-1), [x])
    yield Contest("rms_norm", ops.rms_norm, rms_norm, [x, weight])
    yield Contest("add_rms_norm", ops.add_rms_norm, add_rms_norm, [x, y, weight])
    yield Contest(
        "modulated_rms_norm",
        ops.modulated_rms_norm,
        lambda x, scale, w, shift: rms_norm(x, w) * (1 + scale[:, None]) + shift[:, None],
        [make(4, rows // 4, WIDTH), make(4, WIDTH), weight, make(4, WIDTH)],
    )
    yield Contest(
        "layer_norm",
        ops.layer_norm,
        lambda x, w, b: functional.layer_norm(x, [WIDTH], w, b),
        [x, weight, bias],
    )
    yield Contest("poly_norm", ops.poly_norm, _poly_norm, [x, make(3), make()])
    yield Contest(
        "group_norm",
        partial(ops.group_norm, groups=32),
        lambda x, w, b: functional.group_norm(x, 32, w, b),
        [make(rows // 32, 128, 1024), make(128), make(128)],
    )


def _positions(ops: Any, make: Maker, rows: int) -> Iterator[Contest]:
    heads = [make(rows, 32, HEAD), make(rows, 8, HEAD)]
    for name, op, turn, columns in (
        ("rope", ops.rope, turned, HEAD // 2),
        ("rope on half a head", ops.rope, turned, HEAD // 4),
        ("interleaved_rope", ops.interleaved_rope, turned_pairs, HEAD // 2),
    ):
        tables = {"cos": make(rows, columns), "sin": make(rows, columns)}
        plain = partial(lambda q, k, f, **both: (f(q, **both), f(k, **both)), f=turn, **tables)
        yield Contest(name, partial(op, **tables), plain, heads)
    cos, sin = make(rows, 3, HEAD // 2), make(rows, 3, HEAD // 2)

    def multimodal(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        runs = (enumerate(each.split([16, 24, 24], -1)) for each in (cos, sin))
        c, s = (torch.cat([run[:, at] for at, run in each], -1) for each in runs)
        return turned(q, c, s), turned(k, c, s)

    ours = partial(ops.multimodal_rope, cos=cos, sin=sin, time_columns=16, height_columns=24)
    yield Contest("multimodal_rope", ours, multimodal, heads)
    ids = torch.randint(4 * rows, [rows], device=cos.device)
    yield Contest(
        "embedding",
        partial(ops.embedding, ids=ids),
        partial(functional.embedding, ids),
        [make(4 * rows, WIDTH)],
    )


def _jsd(log_q: Tensor, log_p: Tensor) -> Tensor:
    p, q = log_p.float().exp(), log_q.float().exp()
    log_mixed = torch.lerp(q, p, 0.5).log()
    return (0.5 * p * (log_p - log_mixed) + 0.5 * q * (log_q - log_mixed)).sum(-1)


def _losses(ops: Any, make: Maker, rows: int) -> Iterator[Contest]:
    rows, classes = rows // 8, 8 * WIDTH
    x, other = make(rows, classes), make(rows, classes)
    logs, label = other.log_softmax(-1), torch.randint(classes, [rows], device=x.device)
    target = logs.exp()
    # No class has nearly the same probability in both, where one rounding would decide a sign.
    teacher = x + other.sign()

    def cross_entropy(x: Tensor) -> Tensor:
        return functional.cross_entropy(x.float(), label, reduction="none")

    def distillation(x: Tensor) -> tuple[Tensor, Tensor]:
        gaps = x.float().softmax(-1) - teacher.float().softmax(-1)
        return cross_entropy(x), 0.5 * gaps.abs().sum(-1)

    def kl_div(x: Tensor) -> Tensor:
        return (target.float() * (target.float().clamp(min=1e-10).log() - x)).sum(-1)

    yield Contest("cross_entropy", lambda x: ops.cross_entropy(x, label)[0], cross_entropy, [x])
    yield Contest("distillation", lambda x: ops.distillation(x, teacher, label), distillation, [x])
    yield Contest(
        "log_probability",
        lambda x: ops.log_probability(x, label[None], 0.7),
        lambda x: (x.float() / 0.7).log_softmax(-1).gather(-1, label[None, :, None])[..., 0],
        [x[None]],
    )
    own = x.log_softmax(-1)
    yield Contest("kl_div", lambda x: ops.kl_div(x, target), kl_div, [own])
    yield Contest("jsd", lambda x: ops.jsd(x, logs), lambda x: _jsd(x, logs), [own])
    yield Contest(
        "tvd",
        lambda p: ops.tvd(p, target),
        lambda p: 0.5 * (p.float() - target).abs().sum(-1),
        [own.exp()],
    )
    old, reference, advantage = (make(*shape) / 8 for shape in ([rows, classes],) * 2 + ([rows],))
    mask = other > -1
    # On this grid no ratio is near a clip, where one rounding would decide the gradient.
    old, log_p = ((each * 1024).round() / 1024 for each in (old, x / 8))

    def grpo_loss(log_p: Tensor) -> Tensor:
        ratio, drift, gain = (
            (log_p.float() - old).exp(),
            reference - log_p.float(),
            advantage[:, None],
        )
        clipped = torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
        return ((0.1 * (drift.exp() - drift - 1) - clipped) * mask).to(log_p.dtype)

    ours = partial(ops.grpo_loss, advantage=advantage, mask=mask, old=old, reference=reference)
    yield Contest("grpo_loss", partial(ours, beta=0.1), grpo_loss, [log_p])


def training_contests(ops: Any, make: Maker, rows: int) -> Iterator[Contest]:
    """Each has about `rows * WIDTH` elements."""
    for group in (_layers, _positions, _losses):
        yield from group(ops, make, rows)


def chain_contests(ops: Any, make: Maker, rows: int) -> Iterator[Contest]:
    x, y, weight = make(rows, WIDTH), make(rows, WIDTH), make(WIDTH)
    cos, sin = make(2, rows, HEAD // 2)
    label = torch.randint(WIDTH, [rows], device=x.device)
    plain = SimpleNamespace(
        rms_norm=rms_norm,
        add_rms_norm=add_rms_norm,
        swiglu=swiglu,
        rope=lambda q, k, *tables: (turned(q, *tables), turned(k, *tables)),
        cross_entropy=lambda x, y: [functional.cross_entropy(x.float(), y, reduction="none")],
    )

    def gate(f: Any, x: Tensor, y: Tensor, weight: Tensor) -> Any:
        normed, total = f.add_rms_norm(x, y, weight)
        return f.swiglu(normed, y) + total

    def heads(f: Any, x: Tensor, y: Tensor, weight: Tensor) -> Any:
        q, k = (f.rms_norm(each.view(rows, -1, HEAD), weight[:HEAD]) for each in (x, y))
        return tuple(f.rope(q * HEAD**-0.5, k, cos, sin))

    def loss(f: Any, x: Tensor, y: Tensor, weight: Tensor) -> Any:
        return f.cross_entropy(f.rms_norm(x + y, weight), label)[0].mean().to(x.dtype)

    for name, chain in (("norm and gate", gate), ("norm and rope", heads), ("norm and loss", loss)):
        yield Contest(name, partial(chain, ops), partial(chain, plain), [x, y, weight])
