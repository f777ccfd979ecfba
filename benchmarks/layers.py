"""The hand-written kernels, at the sizes of LLaMA 3 8B on 512 tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from measure import Row, in_turns

_TOKENS, _WIDTH, _HEADS, _KEY_HEADS, _HEAD_DIM = 512, 4096, 32, 8, 128

Function = Callable[..., Any]


@dataclass(frozen=True)
class _Contest:
    name: str
    peer_name: str
    target: float
    ours: Function
    peer: Function
    inputs: Sequence[Tensor]


def _plain_rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    """The steps of transformers' LlamaRMSNorm, for a machine that lacks the package."""
    wide = x.float()
    return scale * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _plain_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    half = _HEAD_DIM // 2
    return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))


def _llama_peers() -> tuple[str, Function, Function]:
    try:
        from transformers.models.llama import modeling_llama as llama
    except ImportError:
        return "plain torch", _plain_rms_norm, _plain_rotary
    norm = llama.LlamaRMSNorm(_WIDTH, eps=1e-6)

    def rms_norm(x: Tensor, scale: Tensor) -> Any:
        vars(norm)["weight"] = scale
        return norm.forward(x)

    return "transformers", rms_norm, llama.apply_rotary_pos_emb


def _contests(device: str, dtype: torch.dtype) -> Iterator[_Contest]:
    import opwright_ops as ops

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    source, rms_norm, rotary = _llama_peers()
    x, scale, bias = random(_TOKENS, _WIDTH), random(_WIDTH), random(_WIDTH)
    yield _Contest("rms_norm", source, 2, ops.rms_norm, rms_norm, (x, scale))

    angles = torch.randn(_TOKENS, _HEAD_DIM // 2, device=device).repeat(1, 2)
    sin, cos = angles.sin().to(dtype), angles.cos().to(dtype)

    def our_rotary(q: Tensor, k: Tensor) -> Any:
        return ops.fused_rotary_position_embedding(q, k, None, sin, cos, None, False)[:2]

    def their_rotary(q: Tensor, k: Tensor) -> Any:
        turned = rotary(q.transpose(1, 2), k.transpose(1, 2), cos[None], sin[None])
        return tuple(each.transpose(1, 2) for each in turned)

    heads = [random(1, _TOKENS, count, _HEAD_DIM) for count in (_HEADS, _KEY_HEADS)]
    yield _Contest("rotary", source, 2, our_rotary, their_rotary, heads)

    def layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, (_WIDTH,), scale, bias)

    yield _Contest("layer_norm", "ATen", 0.9, ops.layer_norm, layer_norm, (x, scale, bias))
    yield _Contest("softmax", "ATen", 0.9, ops.softmax, partial(torch.softmax, dim=-1), (x,))


def _peak_bytes(work: Callable[[], object], device: str) -> int:
    """The most memory that tensors made by `work` hold at one time."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    recorded: Any = profile.profiler
    events = sorted(recorded.kineto_results.events(), key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in events)))


def _rows(contest: _Contest, label: str, device: str) -> Iterator[Row]:
    inputs = contest.inputs

    def outputs(function: Function, inputs: Sequence[Tensor] = inputs) -> tuple[Tensor, ...]:
        results = function(*inputs)
        return results if isinstance(results, tuple) else (results,)

    grads = [torch.randn_like(each) for each in outputs(contest.ours)]

    def both_passes(function: Function) -> tuple[Tensor, ...]:
        results = outputs(function)
        return *results, *torch.autograd.grad(results, inputs, grads)

    def backward(function: Function) -> Callable[[], object]:
        return partial(torch.autograd.grad, outputs(function), inputs, grads, retain_graph=True)

    wide = [each.detach().float().requires_grad_() for each in inputs]
    exact = outputs(contest.peer, wide)
    exact += torch.autograd.grad(exact, wide, [grad.float() for grad in grads])
    for ours, expected in zip(both_passes(contest.ours), exact, strict=True):
        allowed = max(torch.finfo(ours.dtype).eps, 1e-5) * expected.abs().max().item()
        torch.testing.assert_close(ours.float(), expected, rtol=0, atol=allowed)

    pair, name = (contest.ours, contest.peer), f"{contest.name} {label}"
    times = {
        "forward": in_turns(*(partial(function, *inputs) for function in pair)),
        "backward": in_turns(*map(backward, pair)),
    }
    for which, (mine, theirs) in times.items():
        yield Row(f"{name} {which}, to {contest.peer_name}", "speed", contest.target, mine, theirs)
    first, second = (_peak_bytes(partial(both_passes, function), device) for function in pair)
    yield Row(f"{name} peak memory, to {contest.peer_name}", "cost", 1, [first], [second], "B")


def layers(device: str) -> Iterator[Row]:
    for label in ("float32", "bfloat16"):
        for contest in _contests(device, getattr(torch, label)):
            yield from _rows(contest, label, device)
