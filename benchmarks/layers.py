"""The bundled layers, at the sizes of LLaMA 3 8B on 512 tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from measure import Row, peak_bytes
from passes import Function, both_passes, compiled, outputs, timed, verify

TOKENS, WIDTH, MLP_WIDTH, HEADS, KEY_HEADS, HEAD_DIM = 512, 4096, 14336, 32, 8, 128


@dataclass(frozen=True)
class _Contest:
    name: str
    ours: Function
    plain: Function
    inputs: Sequence[Tensor]
    #: The least speed beside the plain code, and beside Inductor on it if that is a peer.
    to_eager: float
    to_inductor: float | None = None


def _plain_rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    """The steps of transformers' LlamaRMSNorm."""
    wide = x.float()
    return scale * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _contests(device: str, dtype: torch.dtype) -> Iterator[_Contest]:
    import opwright_ops as ops

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    lead = 1.1 if device == "cpu" else 0.95
    x, scale, bias = random(TOKENS, WIDTH), random(WIDTH), random(WIDTH)
    yield _Contest("rms_norm", ops.rms_norm, _plain_rms_norm, (x, scale), 2, lead)

    half = HEAD_DIM // 2
    angles = torch.randn(TOKENS, half, device=device).repeat(1, 2)
    sin, cos = angles.sin().to(dtype), angles.cos().to(dtype)

    def our_rotary(q: Tensor, k: Tensor) -> Any:
        return ops.fused_rotary_position_embedding(q, k, None, sin, cos, None, False)[:2]

    def plain_rotary(*heads: Tensor) -> Any:
        turned = (torch.cat([-each[..., half:], each[..., :half]], -1) for each in heads)
        return tuple(
            a * cos[:, None] + b * sin[:, None] for a, b in zip(heads, turned, strict=True)
        )

    heads = [random(1, TOKENS, count, HEAD_DIM) for count in (HEADS, KEY_HEADS)]
    yield _Contest("rotary", our_rotary, plain_rotary, heads, 2, lead)

    gates = [random(TOKENS, MLP_WIDTH) for _ in range(2)]
    yield _Contest("swiglu", ops.swiglu, lambda x, y: functional.silu(x) * y, gates, 1, lead)

    def layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, (WIDTH,), scale, bias)

    yield _Contest("layer_norm", ops.layer_norm, layer_norm, (x, scale, bias), 0.9)
    yield _Contest("softmax", ops.softmax, partial(torch.softmax, dim=-1), (x,), 0.9)


def _rows(contest: _Contest, dtype: str, device: str) -> Iterator[Row]:
    name, inputs, pair = contest.name, contest.inputs, [contest.ours, contest.plain]
    grads = [torch.randn_like(each) for each in outputs(contest.ours, inputs)]
    verify(contest.ours, contest.plain, inputs, grads)
    functions = [*pair, compiled(contest.plain)] if contest.to_inductor else pair
    for which, (mine, eager, *inductor) in timed(functions, inputs, grads):
        yield Row(name, f"{which}, {dtype}", "eager", "speed", contest.to_eager, mine, eager)
        if contest.to_inductor:
            yield Row(
                name,
                f"{which}, {dtype}",
                "Inductor",
                "speed",
                contest.to_inductor,
                mine,
                inductor[0],
            )
    first, second = (peak_bytes(partial(both_passes, f, inputs, grads), device) for f in pair)
    yield Row("peak memory", f"{name}, {dtype}", "eager", "cost", 1, [first], [second], "B")


def layers(device: str) -> Iterator[Row]:
    for label in ("float32", "bfloat16"):
        for contest in _contests(device, getattr(torch, label)):
            yield from _rows(contest, label, device)
