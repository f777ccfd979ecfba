"""Fused formulas beside eager torch and Inductor, alone and in a compiled chain."""

import math
import operator
from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opwright
from measure import Row, mean_speed, on_threads
from passes import Function, compiled, timed, verify

_WIDTH = 1024
SIZES = {"4K": 2**12, "64K": 2**16, "1M": 2**20, "16M": 2**24}

#: The formulas of library/, operation for operation.
PLAIN: dict[str, Function] = {
    "swish_gate": lambda x, y: x * torch.sigmoid(1.5 * x) * y,
    "bias_gelu": lambda x, bias: 0.5 * (s := x + bias) * (1 + torch.erf(s * math.sqrt(0.5))),
    "geglu": lambda x, y: (
        0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) * y
    ),
    "soft_cap": lambda x: 30 * torch.tanh(x / 30),
    "squared_relu_gate": lambda x, y: torch.relu(x) ** 2 * y,
    "blend": lambda x, y, weight: x + weight * (y - x),
    "huber": lambda x, y: torch.where((a := (d := x - y).abs()) < 1, 0.5 * d**2, a - 0.5),
}


@cache
def library() -> ModuleType:
    return opwright.load(Path(__file__).with_name("library"), package="bench_ops")


def _inputs(name: str, size: int, dtype: str, device: str) -> list[Tensor]:
    names = PLAIN[name].__code__.co_varnames[: PLAIN[name].__code__.co_argcount]
    shapes = ([_WIDTH] if each == "bias" else [size // _WIDTH, _WIDTH] for each in names)
    kind = getattr(torch, dtype)
    return [torch.randn(shape, dtype=kind, device=device, requires_grad=True) for shape in shapes]


def _rows(name: str, size: str, dtype: str, device: str) -> Iterator[Row]:
    inputs, ours = _inputs(name, SIZES[size], dtype, device), getattr(library(), name)
    grads = [torch.randn_like(inputs[0])]
    verify(ours, PLAIN[name], inputs, grads)
    functions = ours, PLAIN[name], compiled(PLAIN[name])
    times = dict(timed(functions, inputs, grads))
    times["both passes"] = [
        list(map(operator.add, *pair)) for pair in zip(*times.values(), strict=True)
    ]
    for which, (mine, eager, inductor) in times.items():
        case = f"{name}, {size} {dtype}, {torch.get_num_threads()} thread(s)"
        # Eager code saves what we compute again, so the backward has no target by itself.
        least = (0, 0) if which == "backward" else (1.5, 0.95)
        yield Row(f"formula, {which}", case, "eager", "speed", least[0], mine, eager)
        yield Row(f"formula, {which}", case, "Inductor", "speed", least[1], mine, inductor)


def fused(device: str) -> Iterator[Row]:
    rows = []
    for threads in (1, 2) if device == "cpu" else (1,):
        with on_threads(threads):
            for case in product(PLAIN, SIZES, ("float32", "bfloat16")):
                for row in _rows(*case, device):
                    is_large = (
                        SIZES[case[1]] >= 2**20
                    )  # below that, the call takes most of the time
                    rows += [row] * (row.peer_name == "Inductor" and row.target > 0 and is_large)
                    yield row
    yield mean_speed("formulas", rows, 1.3 if device == "cpu" else 0.95)


def _dear_chain(ops: Any, x: Tensor, y: Tensor) -> Any:
    return ops.add(ops.silu(ops.soft_cap(ops.swish_gate(x, y)) * 2), ops.multiply(x, y))


def _cheap_chain(ops: Any, x: Tensor, y: Tensor) -> Any:
    return ops.squared_relu_gate(ops.blend(x, y, ops.multiply(x, x)), y) * 2


def _branching_chain(ops: Any, x: Tensor, y: Tensor) -> Any:
    return ops.bias_gelu(ops.huber(x, y), y)


def chain(device: str) -> Iterator[Row]:
    """Both are compiled, so ours must fuse with each other and with torch's ops."""
    import opwright_ops

    own = {name: getattr(library(), name) for name in PLAIN}
    bundled = {name: getattr(opwright_ops, name) for name in ("add", "multiply", "silu")}
    ours = SimpleNamespace(**own, **bundled)
    plain = SimpleNamespace(**PLAIN, add=torch.add, multiply=torch.mul, silu=functional.silu)
    chains = {
        "exp and tanh": _dear_chain,
        "arithmetic": _cheap_chain,
        "branch and erf": _branching_chain,
    }
    for name, size, dtype in product(chains, ("64K", "1M"), ("float32", "bfloat16")):
        inputs = _inputs("swish_gate", SIZES[size], dtype, device)
        functions = [partial(compiled(chains[name]), each) for each in (ours, plain)]
        grads = [torch.randn_like(inputs[0])]
        verify(functions[0], partial(chains[name], plain), inputs, grads)
        for which, (mine, theirs) in timed(functions, inputs, grads):
            case = f"{name}, {which}, {size} {dtype}"
            yield Row("compiled chain", case, "Inductor", "speed", 0.95, mine, theirs)
