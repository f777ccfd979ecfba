"""The time of kernels alone, on tensors larger than a GPU's cache, beside Inductor and a copy."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import opwright
from formulas import PLAIN, library
from llm import llm_library, verify_writes
from llm_serving import optimizer_contest, serving_contests
from measure import Row, is_chosen, kernels_in_turns
from passes import Function, both_passes, compiled, outputs, verify

_WIDTH, _HEAD_DIM = 4096, 128
# In bfloat16, that is 128 MB. The CPU only rehearses.
_ROWS = {"cuda": 16384, "cpu": 256}
_CLASSES = {"cuda": 2**17, "cpu": 2**10}
_DECODED_TOKENS = 16
_LINEAR_LOSS = """
- op : linear_loss
  args : (Tensor hidden, Tensor weight, Tensor label)
  output : Tensor(loss)
  infer_meta :
    axes : "t k, v k, t -> ()"
    dtypes : {label : int64, loss : accumulate}
  kernel :
    expr : |
      z = dot(hidden, weight, over=k)
      loss = mean(logsumexp(z, over=v) - take(z, label, over=v), over=t)
    dtypes : [bfloat16]
  backward : auto
"""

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


def _losses(device: str) -> Iterator[_Contest]:
    """A loss on a large vocabulary, and one that is fused with its product."""
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    tokens, classes = _ROWS[device] // 16, _CLASSES[device]
    label, ops = torch.randint(classes, [tokens], device=device), llm_library(device)
    yield (
        "cross_entropy",
        lambda x: ops.cross_entropy(x, label)[0],
        lambda x: functional.cross_entropy(x.float(), label, reduction="none"),
        [random(tokens, classes).requires_grad_()],
    )
    fused = opwright.load(text=_LINEAR_LOSS, package="gpu_products").linear_loss
    yield (
        "linear_loss",
        lambda x, weight: fused(x, weight, label),
        lambda x, weight: functional.cross_entropy(functional.linear(x, weight).float(), label),
        [(random(rows, _WIDTH) / 8).requires_grad_() for rows in (tokens, classes)],
    )


def _training_rows(device: str, target: float) -> Iterator[Row]:
    for name, ours, plain, inputs in _losses(device):
        if is_chosen(name):
            grads = [torch.randn_like(each) for each in outputs(ours, inputs)]
            verify(ours, plain, inputs, grads, roundings=2)
            works = (partial(both_passes, f, inputs, grads) for f in (ours, compiled(plain)))
            mine, inductor = kernels_in_turns(*works)
            case = f"{name}, both passes, bfloat16"
            yield Row("kernel", case, "Inductor", "speed", target, mine, inductor)


def _writing_rows(device: str, target: float) -> Iterator[Row]:
    """A quantiser and an optimizer on large tensors, and the ops of one step of decoding."""
    make, ops = partial(torch.randn, device=device, dtype=torch.bfloat16), llm_library(device)
    large, decoding = _ROWS[device] // 4, ("rotary_embedding", "add_rms_norm_in_place")
    contests = [
        *((x, large) for x in serving_contests(ops, make, large) if x.name == "per_group_fp8"),
        (optimizer_contest(ops, make, large), large),
        *(
            (x, _DECODED_TOKENS)
            for x in serving_contests(ops, make, _DECODED_TOKENS)
            if x.name in decoding
        ),
    ]
    for contest, tokens in (pair for pair in contests if is_chosen(pair[0].name)):
        verify_writes(contest)
        functions = contest.ours, compiled(contest.compilable or contest.plain)
        mine, inductor = kernels_in_turns(*(partial(f, *contest.inputs) for f in functions))
        case = f"{contest.name}, {tokens} rows, bfloat16"
        yield Row("kernel", case, "Inductor", "speed", target, mine, inductor)


def kernels(device: str) -> Iterator[Row]:
    """The cases that models run come first, since the time on a GPU may be short."""
    has_targets = device == "cuda"
    yield from _training_rows(device, 0.95 * has_targets)
    yield from _writing_rows(device, 0.95 * has_targets)
    for dtype in ("bfloat16", "float32"):
        for contest in _contests(device, getattr(torch, dtype)):
            if is_chosen(contest[0], dtype):
                yield from _rows(contest, dtype, has_targets)
