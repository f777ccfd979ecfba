"""Tensor formulas beside the bundled library's hand-written kernels for the same ops."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from formulas import library
from measure import Row, in_turns
from passes import Function, both_passes, outputs, timed, verify

# The rows of LLaMA 3 8B on 512 tokens, and as many elements in short rows and in one.
_ROWS = ((512, 4096), (16384, 128), (1, 2**21))
_TOKENS, _MLP_WIDTH, _HEADS, _HEAD_DIM = 512, 14336, 32, 128
# If each result is dropped at once, glibc hands one op the same block again and another op two in
# turn. The first then finds its output in the cache, which says nothing about its kernel.
_KEPT = 4

#: A name, the formula, the hand-written op, and their inputs.
_Contest = tuple[str, Function, Function, Sequence[Tensor]]


def _rotations(x: Tensor) -> Iterator[_Contest]:
    import opwright_ops as ops

    angles, position = torch.randn(_TOKENS, _HEAD_DIM // 2), torch.arange(_TOKENS)[None]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    rotate, ours = ops.fused_rotary_position_embedding, library()

    def halves(x: Tensor) -> Tensor:
        wide_sin, wide_cos = (each.to(x.dtype) for each in repeated)
        return rotate(x, None, None, wide_sin, wide_cos, None, False)[0]

    def pairs(x: Tensor) -> Tensor:
        wide_sin, wide_cos = (each.to(x.dtype) for each in doubled)
        return rotate(x, None, None, wide_sin, wide_cos, position, True)[0]

    repeated = [each.repeat(1, 2) for each in (sin, cos)]
    doubled = [each.repeat_interleave(2, 1) for each in (sin, cos)]
    yield (
        "rotary, halves",
        lambda x: ours.rotate_halves(x, cos.to(x.dtype), sin.to(x.dtype)),
        halves,
        [x],
    )
    yield (
        "rotary, pairs by position",
        lambda x: ours.rotate_pairs(x, position, cos.to(x.dtype), sin.to(x.dtype)),
        pairs,
        [x],
    )


def _contests(dtype: torch.dtype) -> Iterator[_Contest]:
    import opwright_ops as ops

    random, ours = partial(torch.randn, dtype=dtype, requires_grad=True), library()
    for rows, width in _ROWS:
        x, weight, bias = random(rows, width), random(width), random(width)
        shape = f"{rows}x{width}"
        yield f"rms_norm, {shape}", ours.rms_norm, ops.rms_norm, (x, weight)
        yield f"layer_norm, {shape}", ours.layer_norm, ops.layer_norm, (x, weight, bias)
        yield f"softmax, {shape}", ours.softmax, ops.softmax, (x,)
    yield "swiglu", ours.swiglu, ops.swiglu, (random(_TOKENS, 2 * _MLP_WIDTH),)
    yield from _rotations(random(1, _TOKENS, _HEADS, _HEAD_DIM))


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _peak_memory(name: str, *shapes: Sequence[int]) -> Row:
    """What the process gains at its peak, so that a kernel's own buffers count too."""
    function = getattr(library(), name)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grads = [torch.randn_like(each) for each in outputs(function, inputs)]
    needed = sum(each.nbytes for each in (*inputs, *grads, *both_passes(function, inputs, grads)))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _resident_bytes("VmRSS")
    both_passes(function, inputs, grads)
    peak = _resident_bytes("VmHWM") - before + sum(each.nbytes for each in (*inputs, *grads))
    return Row("peak memory", f"{name} formula", "its tensors", "cost", 1.05, [peak], [needed], "B")


def tensor_formulas(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    for case, requires_grad in (("no gradient", False), ("recording a gradient", True)):
        x, weight = (torch.randn(shape, requires_grad=requires_grad) for shape in ([1, 64], [64]))
        ours, peer = in_turns(
            *(partial(each, x, weight) for each in (library().rms_norm, torch.mul))
        )
        yield Row("norm of one short row", case, "torch.mul", "cost", 1.5, ours, peer)
    yield _peak_memory("rms_norm", (4096, 4096), (4096,))
    yield _peak_memory("layer_norm", (4096, 4096), (4096,), (4096,))
    yield _peak_memory("softmax", (4096, 4096))
    for dtype in ("float32", "bfloat16"):
        for name, formula, by_hand, inputs in _contests(getattr(torch, dtype)):
            grads = [torch.randn_like(each) for each in outputs(formula, inputs)]
            verify(formula, by_hand, inputs, grads)
            for which, (ours, peer) in timed([formula, by_hand], inputs, grads, _KEPT):
                case = f"{name}, {which}, {dtype}"
                yield Row("tensor formula", case, "by hand", "speed", 0.95, ours, peer)
