"""Takes `specs/ops.yaml` to a forward and a backward pass, and compares them with plain torch."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import opwright

HERE = Path(__file__).parent
Gate = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]


def plain_gate(x: torch.Tensor, y: torch.Tensor, beta: float) -> torch.Tensor:
    return x * torch.sigmoid(beta * x) * y


def main() -> None:
    print((HERE / "specs" / "ops.yaml").read_text())
    print("The first run compiles the runtime and two kernels. Later runs use the cache.")
    ops = opwright.load(HERE, package="demo_ops")

    x, y = (torch.randn(4096, 4096, requires_grad=True) for _ in range(2))
    out_grad = torch.randn(4096, 4096)

    def both_passes(gate: Gate) -> tuple[torch.Tensor, ...]:
        out = gate(x, y, 1.5)
        return out, *torch.autograd.grad(out, (x, y), out_grad)

    torch.testing.assert_close(both_passes(ops.swish_gate), both_passes(plain_gate))
    print("On 4096x4096 float32, the result and both gradients match torch's.")

    def milliseconds(gate: Gate) -> float:
        start = time.perf_counter()
        both_passes(gate)
        return (time.perf_counter() - start) * 1e3

    rounds = [(milliseconds(plain_gate), milliseconds(ops.swish_gate)) for _ in range(5)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"Forward and backward: torch {theirs:.0f} ms, Opwright {ours:.0f} ms.")
    print(f"Speed-up: {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
