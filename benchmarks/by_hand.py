"""Tensor formulas beside the hand-written kernels that the bundled library once had."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import opwright
from formulas import library
from layers import HEAD_DIM, HEADS, MLP_WIDTH, TOKENS, WIDTH
from measure import Row
from passes import Function, outputs, timed, verify

_RELEASE = "6ed584e"
# If each result is dropped at once, glibc hands one op the same block again and another op two in
# turn. The first then finds its output in the cache, which says nothing about its kernel.
_KEPT = 4

#: A name, the op that is a formula, the hand-written op, and their inputs.
_Contest = tuple[str, Function, Function, Sequence[Tensor]]


def _released(folder: str) -> Any:
    archive = ["git", "-C", str(Path(__file__).parents[1]), "archive", _RELEASE]
    files = subprocess.check_output(archive, timeout=60)
    subprocess.run(["tar", "-x", "-C", folder], input=files, timeout=60, check=True)
    return opwright.load(folder, package="by_hand_ops")


def _contests(old: Any, dtype: torch.dtype) -> Iterator[_Contest]:
    import opwright_ops as bundled

    random, short = partial(torch.randn, dtype=dtype, requires_grad=True), library()
    x, weight, bias = random(TOKENS, WIDTH), random(WIDTH), random(WIDTH)
    for name, inputs in (
        ("rms_norm", [x, weight]),
        ("layer_norm", [x, weight, bias]),
        ("softmax", [x]),
        ("swiglu", [random(TOKENS, 2 * MLP_WIDTH)]),
    ):
        yield f"plain {name}", getattr(short, name), getattr(old, name), inputs
        yield f"bundled {name}", getattr(bundled, name), getattr(old, name), inputs

    angles = torch.randn(TOKENS, HEAD_DIM // 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    whole, heads = [each.repeat(1, 2) for each in (sin, cos)], [random(1, TOKENS, HEADS, HEAD_DIM)]

    def rotary(ops: Any, x: Tensor) -> Any:
        tables = (each.to(x.dtype) for each in whole)
        return ops.fused_rotary_position_embedding(x, None, None, *tables, None, False)[0]

    yield (
        "plain rotary",
        partial(short.rotate_halves, cos=cos, sin=sin),
        partial(rotary, old),
        heads,
    )
    yield "bundled rotary", partial(rotary, bundled), partial(rotary, old), heads


def by_hand(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    with tempfile.TemporaryDirectory() as folder:
        old = _released(folder)
        for dtype in ("float32", "bfloat16"):
            for name, formula, peer, inputs in _contests(old, getattr(torch, dtype)):
                grads = [torch.randn_like(each) for each in outputs(formula, inputs)]
                verify(formula, peer, inputs, grads)
                for which, (ours, theirs) in timed([formula, peer], inputs, grads, _KEPT):
                    yield Row(name, f"{which}, {dtype}", "by hand", "speed", 0.95, ours, theirs)
