"""Recurrences beside the best plain torch, and bare scans beside a copy."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cliffs.cases import BOTH, FORWARD, Case, Maker, load_ops, read_entries, run_passes, verify
from measure import Row, gained_bytes, in_turns, is_chosen
from passes import Function, compiled

_OPS = read_entries(str(Path(__file__).resolve().parent / "specs" / "scans.yaml"))
_BATCH, _LENGTH, _WIDTH, _STATES = 2, 1024, 512, 16

#: Computes `h[t] = a[t] * h[t-1] + b[t]` along dim 1.
_Scan = Callable[[Tensor, Tensor], Tensor]


def _in_steps(a: Tensor, b: Tensor) -> Tensor:
    states = [torch.zeros_like(b[:, 0])]
    for factor, term in zip(a.unbind(1), b.unbind(1), strict=True):
        states.append(torch.addcmul(term, factor, states[-1]))
    return torch.stack(states[1:], 1)


def _in_pairs(a: Tensor, b: Tensor) -> Tensor:
    """The parallel scan, for a length that is a power of two."""
    if b.shape[1] == 1:
        return b
    (a0, a1), (b0, b1) = (each.unflatten(1, (-1, 2)).unbind(2) for each in (a, b))
    odd = _in_pairs(a0 * a1, torch.addcmul(b1, a1, b0))
    before = torch.cat([torch.zeros_like(odd[:, :1]), odd[:, :-1]], 1)
    return torch.stack([torch.addcmul(b0, a0, before), odd], 2).flatten(1, 2)


def _gated(scan: _Scan, gate: Tensor, x: Tensor) -> Tensor:
    z = gate.sigmoid()
    return scan(1 - z, z * x)


def _gae(scan: _Scan, reward: Tensor, value: Tensor, done: Tensor) -> Tensor:
    discount = (~done).to(value.dtype) * 0.99
    delta = reward + discount * torch.nn.functional.pad(value[:, 1:], (0, 1)) - value
    return scan((discount * 0.95).flip(1), delta.flip(1)).flip(1)


def _mamba_by_token(scan: _Scan, u: Tensor, delta: Tensor, *matrices: Tensor) -> Tensor:
    rates, into, out_of = matrices
    states = scan((delta[..., None] * rates).exp(), (delta * u)[..., None] * into[:, :, None])
    return (states @ out_of[..., None]).squeeze(-1)


def _mamba(scan: _Scan, *inputs: Tensor) -> Tensor:
    given = (each.mT.contiguous() if each.dim() == 3 else each for each in inputs)
    return _mamba_by_token(scan, *given).mT


def _mamba_by_token_inputs(make: Maker) -> list[Tensor]:
    u, delta = (make(_BATCH, _LENGTH, _WIDTH) for _ in range(2))
    into, out_of = (make(_BATCH, _LENGTH, _STATES) for _ in range(2))
    return [u, delta.sigmoid() / 8, -make(_WIDTH, _STATES).exp(), into, out_of]


def _mamba_inputs(make: Maker) -> list[Tensor]:
    return [x.mT.contiguous() if x.dim() == 3 else x for x in _mamba_by_token_inputs(make)]


#: For each op: its name in a row, its maths, and its inputs.
_RECURRENCES: dict[str, tuple[str, Callable[..., Tensor], Callable[[Maker], Sequence[Tensor]]]] = {
    "gated_recurrence": (
        "gated recurrence",
        _gated,
        lambda make: [make(4, _LENGTH, _WIDTH) for _ in range(2)],
    ),
    "gae": (
        "GAE",
        _gae,
        lambda make: [make(512, _LENGTH), make(512, _LENGTH), make(512, _LENGTH) > 2],
    ),
    "selective_scan": ("Mamba's scan", _mamba, _mamba_inputs),
    "selective_scan_by_token": ("Mamba's scan by token", _mamba_by_token, _mamba_by_token_inputs),
}


_BARE: dict[str, Function] = {
    "sum": lambda x: x.cumsum(1),
    "scan": _in_pairs,
    "returns": lambda x: _in_pairs(torch.full_like(x, 0.9375), x.flip(1)).flip(1),
}


def _recurrence_rows(name: str, device: str) -> Iterator[Row]:
    label, maths, make_inputs = _RECURRENCES[name]
    case = Case(label, _OPS[name], partial(maths, _in_steps), make_inputs)
    for which in (each for each in (FORWARD, BOTH) if is_chosen(case.label, each)):
        (op,), (inputs, grads) = load_ops([(case, [which])], device), case.operands(device, which)
        verify([op], case.plain, inputs, grads)
        # Inductor would unroll the loop over the steps.
        peers: dict[str, Function] = {"a loop": case.plain, "eager": partial(maths, _in_pairs)}
        peers["Inductor"] = compiled(peers["eager"])
        runs = [partial(run_passes, each, inputs, grads) for each in (op, *peers.values())]
        ours, *times = in_turns(*runs)
        peer, best = min(zip(peers, times, strict=True), key=lambda e: statistics.median(e[1]))
        yield Row("forms", f"{case.label}, {which}", peer, "speed", 0.95, ours, best)
        if name == "selective_scan" and device == "cpu":
            held, states = [gained_bytes(runs[0])], [4 * _STATES * inputs[0].numel()]
            yield Row(
                "scan memory", f"{label}, {which}", "its states", "cost", 0.5, held, states, "B"
            )


def _bandwidth_row(name: str, shape: Sequence[int], device: str) -> Iterator[Row]:
    """The copy moves as many bytes as the scan does, into memory that is mapped already."""
    count, label = _OPS[name]["args"].count("Tensor"), f"{name}, {'x'.join(map(str, shape))}"
    if not is_chosen(label):
        return
    plain = _BARE[name.partition("_")[0]]
    case = Case(label, _OPS[name], plain, lambda make: [make(*shape).tanh() for _ in range(count)])
    (op,), (inputs, _) = load_ops([(case, [FORWARD])], device), case.operands(device, FORWARD)
    verify([op], plain, inputs, [])
    source, target = torch.ones(2, inputs[0].numel() * (count + 1) // 2, device=device)
    ours, copy = in_turns(partial(op, *inputs), partial(target.copy_, source))
    yield Row("scan bandwidth", label, "a copy", "speed", 0.5, ours, copy)


def scans(device: str) -> Iterator[Row]:
    for name in _RECURRENCES:
        yield from _recurrence_rows(name, device)
    for kind in ("sum", "scan"):
        yield from _bandwidth_row(f"{kind}_of_rows", (1024, 4096), device)
        yield from _bandwidth_row(f"{kind}_of_columns", (8, 1024, 512), device)
        yield from _bandwidth_row(f"{kind}_of_columns", (1, 4096, 1024), device)
    yield from _bandwidth_row("returns_of_rows", (1024, 4096), device)
