"""The cost of a call, and the speed of a fused formula."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import opwright
from measure import Row, in_turns

SWISH_GATE = Path(__file__).resolve().parents[1] / "examples" / "swish_gate"


def calls(device: str) -> Iterator[Row]:
    import opwright_ops as ops

    for label, requires_grad in (("no gradient", False), ("recording a gradient", True)):
        x, y = (torch.randn(8, device=device, requires_grad=requires_grad) for _ in range(2))
        ours, peer = partial(ops.multiply, x, y), partial(torch.mul, x, y)
        torch.testing.assert_close(ours(), peer())
        yield Row(f"call on 8 elements, {label}, to torch.mul", "cost", 1.6, *in_turns(ours, peer))


def _plain_gate(x: torch.Tensor, y: torch.Tensor, beta: float) -> torch.Tensor:
    return x * torch.sigmoid(beta * x) * y


def fused(device: str) -> Iterator[Row]:
    ops = opwright.load(SWISH_GATE, package="bench_ops")
    compiled = torch.compile(_plain_gate, dynamic=False)
    for dtype in ("float32", "bfloat16"):
        x, y = torch.randn(2, 4 << 20, device=device, dtype=getattr(torch, dtype))
        ours = partial(ops.swish_gate, x, y, 1.5)
        torch.testing.assert_close(ours(), _plain_gate(x.float(), y.float(), 1.5).to(x.dtype))
        for label, peer, target in (("eager", _plain_gate, 1.5), ("Inductor", compiled, 0.9)):
            name = f"swish_gate on 4M {dtype}, to {label}"
            yield Row(name, "speed", target, *in_turns(ours, partial(peer, x, y, 1.5)))
