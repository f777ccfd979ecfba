"""The time of kernels alone, on tensors larger than a GPU's cache, beside Inductor and a copy."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from formulas import PLAIN, library
from measure import Row, kernels_in_turns
from passes import Function, compiled, outputs, verify

_WIDTH, _HEAD_DIM = 4096, 128
# In bfloat16, that is 128 MB. The CPU only rehearses.
_ROWS = {"cuda": 16384, "cpu": 256}

#: A name, our op, the same in plain torch, and their inputs.
_Contest = tuple[str, Function, Function, Sequence[Tensor]]


def _rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (low, high), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def _contests(device: str, dtype: torch.dtype) -> Iterator[_Contest]:
    random, ours = partial(torch.randn, device=device, dtype=dtype, requires_grad=True), library()
    x, y = random(_ROWS[device], _WIDTH), random(_ROWS[device], _WIDTH)
    weight, bias = random(_WIDTH), random(_WIDTH)
    for name, inputs in (("swish_gate", (x, y)), ("bias_gelu", (x, bias)), ("soft_cap", (x,))):
        yield name, getattr(ours, name), PLAIN[name], inputs
    yield (
        "rms_norm",
        ours.rms_norm,
        lambda x, w: functional.rms_norm(x, [_WIDTH], w, 1e-6),
        (x, weight),
    )
    layer_norm = lambda x, *others: functional.layer_norm(x, [_WIDTH], *others)  # noqa: E731
    yield "layer_norm", ours.layer_norm, layer_norm, (x, weight, bias)
    yield "softmax", ours.softmax, lambda x: x.softmax(-1), (x,)
    half = _WIDTH // 2
    yield "swiglu", ours.swiglu, lambda x: functional.silu(x[:, :half]) * x[:, half:], (x,)
    tables = [random(len(x), _HEAD_DIM // 2).detach() for _ in range(2)]
    yield (
        "rotary",
        lambda x: ours.rotate_halves(x, *tables),
        lambda x: _rotate_halves(x, *(each.to(x.dtype) for each in tables)),
        [random(len(x), _WIDTH // _HEAD_DIM, _HEAD_DIM)],
    )


def _rows(contest: _Contest, dtype: str, has_targets: bool) -> Iterator[Row]:
    name, ours, plain, inputs = contest
    grads = [torch.randn_like(each) for each in outputs(ours, inputs)]
    verify(ours, plain, inputs, grads)
    functions, source, target = (
        (ours, compiled(plain)),
        inputs[0].detach(),
        torch.empty_like(inputs[0]),
    )
    forwards = (partial(each, *inputs) for each in functions)
    mine, inductor, copy = kernels_in_turns(*forwards, partial(target.copy_, source))
    case, level = f"{name}, forward, {dtype}", 0.95 * has_targets
    yield Row("kernel", case, "Inductor", "speed", level, mine, inductor)
    share = sum(each.nbytes for each in (*inputs, *grads)) / (2 * source.nbytes)
    as_many_bytes = [seconds * share for seconds in copy]
    yield Row("kernel", case, "copy_", "speed", 0.85 * has_targets, mine, as_many_bytes)
    differentiate = partial(torch.autograd.grad, retain_graph=True)
    backwards = [partial(differentiate, outputs(each, inputs), inputs, grads) for each in functions]
    mine, inductor = kernels_in_turns(*backwards)
    yield Row("kernel", f"{name}, backward, {dtype}", "Inductor", "speed", level, mine, inductor)


def kernels(device: str) -> Iterator[Row]:
    for dtype in ("float32", "bfloat16"):
        for contest in _contests(device, getattr(torch, dtype)):
            yield from _rows(contest, dtype, device == "cuda")
