"""The serving ops of examples/llm_ops in plain torch. Both sides write to the same buffers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llm_training import (
    HEAD,
    WIDTH,
    Contest,
    Maker,
    add_rms_norm,
    packed_swiglu,
    rms_norm,
    turned,
    turned_pairs,
    unit,
)

_GROUP, _POSITIONS = 128, 32768


def _gelu_and_mul(out: Tensor, x: Tensor) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(functional.gelu(gate) * up)


def _clamped_swiglu(out: Tensor, x: Tensor) -> None:
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    out.copy_(gate * torch.sigmoid(1.702 * gate) * (up + 1))


def _static_fp8(out: Tensor, x: Tensor, scale: Tensor) -> None:
    out.copy_((x.float() * scale.reciprocal()).clamp(-448, 448))


def _per_tensor_fp8(out: Tensor, x: Tensor, scale: Tensor) -> None:
    _static_fp8(out, x, scale.copy_(x.abs().amax().float().clamp(min=1e-10) / 448))


def _dynamic_fp8(out: Tensor, x: Tensor, scale: Tensor) -> None:
    """With one scale for each token, or for each group."""
    rows = x.view(*scale.shape, -1)
    scale.copy_(rows.abs().amax(-1).float().clamp(min=1e-10) / 448)
    _static_fp8(out.view(rows.shape), rows, scale[..., None])


def _static_int8(out: Tensor, x: Tensor, scale: Tensor) -> None:
    out.copy_((x.float() * scale.reciprocal()).round().clamp(-128, 127))


def _dynamic_int8(out: Tensor, x: Tensor, scale: Tensor) -> None:
    rows = x.view(*scale.shape, -1)
    scale.copy_((rows.abs().amax(-1).float() / 127).clamp(min=1e-12))
    _static_int8(out.view(rows.shape), rows, scale[..., None])


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    x.copy_(rms_norm(residual.add_(x), weight))


def _rotary(position: Tensor, q: Tensor, k: Tensor, table: Tensor, turn: Any = turned) -> None:
    cos, sin = table[position].chunk(2, -1)
    q.copy_(turn(q, cos, sin))
    k.copy_(turn(k, cos, sin))


def _norm_and_rotary(
    position: Tensor, q: Tensor, k: Tensor, table: Tensor, q_weight: Tensor, k_weight: Tensor
) -> None:
    cos, sin = table[position].chunk(2, -1)
    q.copy_(turned(unit(q.float()) * q_weight, cos, sin))
    k.copy_(turned(unit(k.float()) * k_weight, cos, sin))


def _merge(out: Tensor, lse: Tensor, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> None:
    lse.copy_(torch.logaddexp(a_lse, b_lse))
    out.copy_(a * (a_lse - lse).exp()[..., None] + b * (b_lse - lse).exp()[..., None])


def _write_cache(keys: Tensor, values: Tensor, key: Tensor, value: Tensor, slot: Tensor) -> None:
    keys.index_copy_(0, slot, key)
    values.index_copy_(0, slot, value)


def _adamw(param: Tensor, grad: Tensor, m: Tensor, v: Tensor) -> None:
    """The steps of `torch.optim.AdamW`, at its seventh."""
    m.lerp_(grad, 0.1)
    v.mul_(0.999).addcmul_(grad, grad, value=0.001)
    spread = (v.sqrt() / (1 - 0.999**7) ** 0.5).add_(1e-8)
    param.mul_(1 - 1e-5).addcdiv_(m, spread, value=-1e-3 / (1 - 0.9**7))


def serving_contests(ops: Any, make: Maker, rows: int) -> Iterator[Contest]:
    def contest(name: str, plain: Any, *inputs: Tensor) -> Contest:
        return Contest(name, getattr(ops, name), plain, inputs)

    x, packed, out, weight = (
        make(rows, WIDTH),
        make(rows, 2 * WIDTH),
        make(rows, WIDTH),
        make(WIDTH),
    )
    fp8, int8 = x.to(torch.float8_e4m3fn), x.to(torch.int8)
    one = x.new_full((), 0.05, dtype=torch.float32)
    tokens, groups = one.new_ones(rows), one.new_ones(rows, WIDTH // _GROUP)

    yield contest("silu_and_mul", lambda out, x: out.copy_(packed_swiglu(x)), out, packed)
    yield contest("gelu_and_mul", _gelu_and_mul, out, packed)
    yield contest("clamped_swiglu", _clamped_swiglu, out, packed)
    yield contest(
        "silu_and_mul_fp8",
        lambda out, x, s: _static_fp8(out, packed_swiglu(x), s),
        fp8,
        packed,
        one,
    )
    yield contest("static_fp8", _static_fp8, fp8, x, one)
    yield contest("per_tensor_fp8", _per_tensor_fp8, fp8, x, one.clone())
    yield contest("per_token_fp8", _dynamic_fp8, fp8, x, tokens)
    yield contest("per_group_fp8", _dynamic_fp8, fp8, x, groups)
    yield contest("static_int8", _static_int8, int8, x, one)
    yield contest("per_token_int8", _dynamic_int8, int8, x, tokens)
    yield contest("per_group_int8", _dynamic_int8, int8, x, groups)
    in_place = contest("add_rms_norm_in_place", _add_rms_norm, out, make(rows, WIDTH), weight)
    # Inductor's CPU backend fails on the two writes, so it gets to return two new tensors.
    yield replace(in_place, compilable=add_rms_norm)
    for name, quantize, scale in (
        ("rms_norm_static_fp8", _static_fp8, one),
        ("rms_norm_per_token_fp8", _dynamic_fp8, tokens),
        ("rms_norm_per_group_fp8", _dynamic_fp8, groups),
    ):
        plain = partial(lambda out, x, w, s, f: f(out, rms_norm(x, w), s), f=quantize)
        yield contest(name, plain, fp8, x, weight, scale)

    q, k, position = (
        make(rows, 32, HEAD),
        make(rows, 8, HEAD),
        torch.randperm(rows, device=x.device),
    )
    angles = make(_POSITIONS, HEAD // 2).float()
    rotated = position, q, k, torch.cat([angles.cos(), angles.sin()], -1).to(x.dtype)
    yield contest("rotary_embedding", _rotary, *rotated)
    yield contest("interleaved_rotary_embedding", partial(_rotary, turn=turned_pairs), *rotated)
    yield contest("norm_and_rotary_embedding", _norm_and_rotary, *rotated, *make(2, HEAD) / 8 + 1)
    yield contest(
        "sum_experts",
        lambda out, x, w: out.copy_((x * w[..., None]).sum(-2)),
        *(out, make(rows, 4, WIDTH), make(rows, 4)),
    )
    states = [each for _ in range(3) for each in (make(rows, 32, HEAD), make(rows, 32).float())]
    yield contest("merge_attention", _merge, *states)
    caches = (make(2 * rows, 32, HEAD) for _ in range(2))
    yield contest(
        "write_cache", _write_cache, *caches, q.clone(), make(rows, 32, HEAD), 2 * position
    )


def optimizer_contest(ops: Any, make: Maker, rows: int) -> Contest:
    param, grad, m, v = (make(rows, WIDTH) for _ in range(4))
    return Contest(
        "adamw", lambda *x: ops.adamw(*([each] for each in x), 7), _adamw, [param, grad, m, v.abs()]
    )
