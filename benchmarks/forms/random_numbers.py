"""Ops that draw random numbers. Their peers draw others, so each is verified by its statistics."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import yaml
from torch import Tensor
from torch.nn import functional

from cliffs.cases import BOTH, FORWARD, Case, Maker, load_ops, run_passes
from measure import Row, in_turns, is_chosen
from passes import Function, compiled

_ENTRIES = {
    entry["op"]: entry
    for entry in yaml.safe_load((Path(__file__).parent / "specs" / "random.yaml").read_text())
}


def _dropout(x: Tensor) -> Tensor:
    return functional.dropout(x, 0.1)


def _dropout_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(_dropout(x) + residual, weight.shape, weight, 1e-6)


def _round_stochastically(x: Tensor) -> Tensor:
    noise = torch.randint_like(x, 1 << 16, dtype=torch.int32)
    return ((x.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32).bfloat16()


def _gumbel_sample(logits: Tensor) -> Tensor:
    return (logits / 0.8 - torch.rand_like(logits).log().neg().log()).argmax(-1)


def _multinomial(logits: Tensor) -> Tensor:
    return torch.multinomial((logits / 0.8).softmax(-1), 1)[:, 0]


def _add_noise(x: Tensor) -> Tensor:
    return torch.add(x, torch.randn_like(x), alpha=0.1)


def _case(name: str, op: str, plain: Function, make: Callable[[Maker], Sequence[Tensor]]) -> Case:
    return Case(name, _ENTRIES[op], plain, make, target=0.95)


_NORM = _case(
    "dropout, add and norm, 2048 x 2048",
    "dropout_add_norm",
    _dropout_add_norm,
    lambda make: (make(2048, 2048), make(2048, 2048), make(2048)),
)
_ROUNDING = _case(
    "stochastic rounding, 4M", "round_stochastically", _round_stochastically, lambda m: [m(1 << 22)]
)
_SAMPLING = _case(
    "Gumbel sampling, 64 x 50257", "gumbel_sample", _gumbel_sample, lambda m: [m(64, 50257)]
)
_CASES = [
    ("forms", _NORM),
    ("forms", replace(_NORM, dtype="bfloat16")),
    ("forms", _ROUNDING),
    ("forms", replace(_SAMPLING, builtin=_multinomial)),
    ("random", _case("dropout, 4M", "dropout", _dropout, lambda make: [make(1 << 22)])),
    ("random", _case("Gaussian noise, 4M", "add_noise", _add_noise, lambda make: [make(1 << 22)])),
]


def _verify(op: Function, case: Case, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """Our results must be as far from the plain code's as those of two plain calls are."""
    draws = (run_passes(each, inputs, grads) for each in (op, case.plain, case.plain))
    for ours, first, second in zip(*draws, strict=True):
        assert (ours.shape, ours.dtype) == (first.shape, first.dtype)
        own, usual = ((each.double() - first).abs().mean().item() for each in (ours, second))
        assert abs(own - usual) <= usual * 8 / first.numel() ** 0.5 + 0.01 * usual, (own, usual)


def _row(title: str, case: Case, op: Function, device: str, which: str) -> Row:
    inputs, grads = case.operands(device, which)
    peers = {"eager": case.plain, "Inductor": compiled(case.plain)}
    if case.builtin:
        peers["torch's own op"] = case.builtin
    _verify(op, case, inputs, grads)
    own, *times = in_turns(*(partial(run_passes, f, inputs, grads) for f in (op, *peers.values())))
    peer, fastest = min(zip(peers, times, strict=True), key=lambda pair: statistics.median(pair[1]))
    return Row(title, f"{case.label}, {which}", peer, "speed", case.target, own, fastest)


def random_numbers(device: str) -> Iterator[Row]:
    for title, case in _CASES:
        passes = (FORWARD, BOTH) if "backward" in case.entry else (FORWARD,)
        for which in (each for each in passes if is_chosen(case.label, each)):
            (op,) = load_ops([(case, ())], device)
            yield _row(title, case, op, device, which)
