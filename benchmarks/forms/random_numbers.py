"""Ops that draw random numbers. To verify an op, its plain code gets our numbers as `draw`."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
import yaml
from torch import Tensor
from torch.nn import functional

from cliffs.cases import BOTH, FORWARD, Case, Maker, load_ops, run_passes, verify
from measure import Row, in_turns, is_chosen
from opwright.runtime.inductor.random import random_uniform
from passes import Function, compiled

_ENTRIES = {
    entry["op"]: entry
    for entry in yaml.safe_load((Path(__file__).parent / "specs" / "random.yaml").read_text())
}
Draw = Callable[[Tensor], Tensor]


@cache
def _numbers(count: int, stream: int, device: torch.device) -> Tensor:
    torch.manual_seed(0)
    key, positions = torch.randint(2**62, (), device=device), torch.arange(count, device=device)
    return random_uniform(key, torch.tensor(stream), positions, torch.float32)


def _our_uniform(x: Tensor, stream: int = 0) -> Tensor:
    return _numbers(x.numel(), stream, x.device).view(x.shape)


def _our_normal(x: Tensor) -> Tensor:
    return (-2 * (1 - _our_uniform(x)).log()).sqrt() * (math.tau * _our_uniform(x, 1)).cos()


def _our_dropout(x: Tensor) -> Tensor:
    return x * (_our_uniform(x) >= 0.1) / 0.9


def _our_low_bits(x: Tensor) -> Tensor:
    return 0xFFFF - (_our_uniform(x) * 0x10000).int()


def _torch_dropout(x: Tensor) -> Tensor:
    return functional.dropout(x, 0.1)


def _torch_low_bits(x: Tensor) -> Tensor:
    return torch.randint_like(x, 0x10000, dtype=torch.int32)


def _dropout(x: Tensor, draw: Draw = _torch_dropout) -> Tensor:
    return draw(x)


def _norm(x: Tensor, residual: Tensor, weight: Tensor, draw: Draw = _torch_dropout) -> Tensor:
    return functional.rms_norm(draw(x) + residual, weight.shape, weight, 1e-6)


def _round(x: Tensor, draw: Draw = _torch_low_bits) -> Tensor:
    return ((x.float().view(torch.int32) + draw(x)) & -0x10000).view(torch.float32).bfloat16()


def _sample(logits: Tensor, draw: Draw = torch.rand_like) -> Tensor:
    return (logits / 0.8 - draw(logits).log().neg().log()).argmax(-1)


def _multinomial(logits: Tensor) -> Tensor:
    return torch.multinomial((logits / 0.8).softmax(-1), 1)[:, 0]


def _add_noise(x: Tensor, draw: Draw = torch.randn_like) -> Tensor:
    return torch.add(x, draw(x), alpha=0.1)


def _case(name: str, op: str, plain: Function, *shapes: Sequence[int]) -> Case:
    def make_inputs(make: Maker) -> list[Tensor]:
        return [make(*shape) for shape in shapes]

    return Case(name, _ENTRIES[op], plain, make_inputs, target=0.95)


_ROWS, _LONG = (2048, 2048), (1 << 22,)
_NORM = _case("dropout, add and norm, 2048 x 2048", "dropout_add_norm", _norm, _ROWS, _ROWS, [2048])
_SAMPLE = _case("Gumbel sampling, 64 x 50257", "gumbel_sample", _sample, (64, 50257))
_CASES: list[tuple[str, Case, Draw]] = [
    ("forms", _NORM, _our_dropout),
    ("forms", replace(_NORM, dtype="bfloat16"), _our_dropout),
    ("forms", _case("stochastic rounding, 4M", "round_at_random", _round, _LONG), _our_low_bits),
    ("forms", replace(_SAMPLE, builtin=_multinomial), _our_uniform),
    ("random", _case("dropout, 4M", "dropout", _dropout, _LONG), _our_dropout),
    ("random", _case("Gaussian noise, 4M", "add_noise", _add_noise, _LONG), _our_normal),
]


def _row(title: str, case: Case, draw: Draw, device: str, which: str) -> Row:
    (op,), (inputs, grads) = load_ops([(case, ())], device), case.operands(device, which)

    def seeded(*given: Tensor) -> object:
        torch.manual_seed(0)
        return op(*given)

    verify([seeded], partial(case.plain, draw=draw), inputs, grads)
    peers = {"eager": case.plain, "Inductor": compiled(case.plain)}
    if case.builtin:
        peers["torch's own op"] = case.builtin
    own, *times = in_turns(*(partial(run_passes, f, inputs, grads) for f in (op, *peers.values())))
    peer, fastest = min(zip(peers, times, strict=True), key=lambda pair: statistics.median(pair[1]))
    return Row(title, f"{case.label}, {which}", peer, "speed", case.target, own, fastest)


def random_numbers(device: str) -> Iterator[Row]:
    for title, case, draw in _CASES:
        for which in (FORWARD, BOTH) if "backward" in case.entry else (FORWARD,):
            if is_chosen(case.label, which):
                yield _row(title, case, draw, device, which)
