"""Formulas with `dot`, beside eager torch, Inductor and torch's own fused ops."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from cliffs.cases import BOTH, FORWARD, Case, Maker, load_ops, read_entries, run_passes
from cliffs.packed_weights import packed_weights
from measure import Row, Work, in_turns, is_chosen, peak_bytes
from passes import Function, compiled

_ENTRIES = read_entries("products.yaml")
_MB, _CAP = 2**20, 30
_TOKENS, _WIDTH, _CLASSES = 2048, 576, 49152
#: The rounds for a call that takes seconds.
_FEW = 3


def _mean_loss(hidden: Tensor, weight: Tensor, label: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), label)


def _capped_loss(hidden: Tensor, weight: Tensor, label: Tensor) -> Tensor:
    return functional.cross_entropy(
        _CAP * torch.tanh(functional.linear(hidden, weight).float() / _CAP), label
    )


def _token_loss(hidden: Tensor, weight: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    log_p = functional.linear(hidden, weight).float().log_softmax(-1)
    return functional.nll_loss(log_p, label, reduction="none"), -(log_p.exp() * log_p).sum(-1)


def _chunked_loss(hidden: Tensor, weight: Tensor, label: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions()
    return functional.linear_cross_entropy(hidden, weight, label, options=options)


def _attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    z = _CAP * torch.tanh(query @ key.mT / query.shape[-1] ** 0.5 / _CAP)
    positions = torch.arange(z.shape[-1], device=z.device)
    return z.masked_fill(positions > positions[:, None], -torch.inf).softmax(-1) @ value


def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias))


def _mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return functional.linear(
        functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down
    )


def _loss_inputs(make: Maker, tokens: int = _TOKENS) -> list[Tensor]:
    return [make(tokens, _WIDTH), make(_CLASSES, _WIDTH) / 24, make.integers(_CLASSES, tokens)]


def _mlp_inputs(make: Maker) -> list[Tensor]:
    weights = make(2816, 1024), make(2816, 1024), make(1024, 2816)
    return [make(_TOKENS, 1024), *(each / 32 for each in weights)]


def _op(name: str, dtype: str, device: str, which: str = BOTH) -> Function:
    return load_ops([(Case(name, _ENTRIES[name], torch.mm, lambda _: (), dtype), [which])], device)[
        0
    ]


def _both_passes(function: Function, inputs: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """A single number gets the gradient 1, as from `backward()`."""
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
    trained = [each for each in inputs if each.requires_grad]
    grads: list[Tensor] = []

    def work() -> list[Tensor]:
        returned = function(*inputs)
        results = returned if isinstance(returned, tuple) else (returned,)
        if not grads:
            torch.manual_seed(1)
            grads.extend(torch.randn_like(x) if x.dim() else torch.ones_like(x) for x in results)
        return [*results, *torch.autograd.grad(results, trained, grads)]

    return work


def _verify(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for own, other in zip(found, expected, strict=True):
        unit = 2**-6 if torch.bfloat16 in (own.dtype, other.dtype) else 1e-4
        gap, largest = (own.detach() - other.detach()).abs_().max(), other.detach().abs().max()
        assert gap <= unit * largest, (gap, largest)


def _speeds(
    case: str, ours: Work, peers: Mapping[str, Work], targets: Mapping[str, float], rounds: int = 0
) -> Iterator[Row]:
    """A target is for the peer of its name, or for "the faster peer"."""
    own, *others = in_turns(ours, *peers.values(), rounds=rounds)
    times = dict(zip(peers, others, strict=True))
    times["the faster peer"] = min(others, key=statistics.median)
    for peer, target in targets.items():
        yield Row("products", case, peer, "speed", target, own, times[peer])


def _memory(case: str, work: Work, device: str, most: float) -> Row:
    """Count tensors and scratch. The level field's heap may not reuse what a forward has freed."""
    peak = peak_bytes(work, device)
    return Row("peak memory", case, "its budget", "cost", 1, [peak], [most], "B")


def _loss(name: str, plain: Function, peer: str, target: float, device: str) -> Iterator[Row]:
    inputs = _loss_inputs(Maker(device, torch.float32))
    if not is_chosen(name, "float32") and not is_chosen(name, "bfloat16"):
        return
    ours = _both_passes(op := _op(name, "float32", device), inputs)
    if is_chosen(name, "float32"):
        peers = {peer: _both_passes(compiled(plain) if peer == "Inductor" else plain, inputs)}
        targets = {peer: target}
        _verify(ours(), peers[peer]())
        if plain is _mean_loss and hasattr(functional, "linear_cross_entropy"):
            peers["chunked"], targets["chunked"] = _both_passes(_chunked_loss, inputs), 2.5
        yield from _speeds(f"{name}, float32", ours, peers, targets, _FEW)
        yield _memory(name, ours, device, 215 * _MB)
        (traced := _both_passes(compiled(op), inputs))()
        yield _memory(f"{name}, compiled", traced, device, 215 * _MB)
    if is_chosen(name, "bfloat16"):
        halves = [each.bfloat16() if each.is_floating_point() else each for each in inputs]
        narrow = _both_passes(_op(name, "bfloat16", device), halves)
        widened = [each.float() if each.is_floating_point() else each for each in halves]
        _verify(narrow(), _both_passes(op, widened)())
        peers = {"our float32": ours}
        if _has_fast_bfloat16(device):
            peers["eager"] = _both_passes(plain, halves)
        yield from _speeds(f"{name}, bfloat16", narrow, peers, {"the faster peer": 0.95}, _FEW)


def _has_fast_bfloat16(device: str) -> bool:
    """Without it, torch's own loss would take minutes, and could not be the faster peer."""
    a = torch.randn(512, 512, device=device)
    wide, narrow = in_turns(*(partial(torch.mm, x, x) for x in (a, a.bfloat16())), rounds=_FEW)
    return min(narrow) < 2 * min(wide)


def _many_tokens(device: str) -> Iterator[Row]:
    """Only the gradient of `hidden` may grow with the tokens."""
    if is_chosen(case := "mean_loss, ten times the tokens"):
        op, make = _op("mean_loss", "float32", device), Maker(device, torch.float32)
        _both_passes(op, _loss_inputs(make))()
        work = _both_passes(op, _loss_inputs(make, 10 * _TOKENS))
        yield _memory(case, work, device, 215 * _MB + 9 * _TOKENS * _WIDTH * 4)


def _layer(
    name: str, plain: Function, inputs: Sequence[Tensor], targets: Mapping[str, float], device: str
) -> Iterator[Row]:
    if is_chosen(name):
        ours = _both_passes(_op(name, "float32", device), inputs)
        peers = {"Inductor": _both_passes(compiled(plain), inputs)}
        peers |= {} if "Inductor" in targets else {"eager": _both_passes(plain, inputs)}
        _verify(ours(), peers["Inductor"]())
        yield from _speeds(name, ours, peers, targets, 2 * _FEW)
        if plain is _attention:
            yield _memory(name, ours, device, 64 * _MB)


def _plain(rows: int, width: int, device: str) -> Iterator[Row]:
    if is_chosen(case := f"product, {rows} x {width} x {width}"):
        make = Maker(device, torch.float32)
        given, op = (
            (make(rows, width), make(width, width)),
            _op("product", "float32", device, FORWARD),
        )
        _verify(*(run_passes(each, given, []) for each in (op, torch.mm)))
        yield from _speeds(
            case, partial(op, *given), {"mm": partial(torch.mm, *given)}, {"mm": 0.95}
        )


def products(device: str) -> Iterator[Row]:
    make, faster = Maker(device, torch.float32), "the faster peer"
    yield from _loss("mean_loss", _mean_loss, "eager", 0.95, device)
    yield from _loss("capped_loss", _capped_loss, "Inductor", 1, device)
    yield from _loss("token_loss", _token_loss, "Inductor", 0.9, device)
    yield from _many_tokens(device)
    heads = [make(16, _TOKENS, 64) for _ in range(3)]
    yield from _layer("capped_attention", _attention, heads, {"Inductor": 2}, device)
    layer = [make(_TOKENS, 1024), make(4096, 1024) / 32, make(4096)]
    yield from _layer("linear_gelu", _linear_gelu, layer, {faster: 0.95}, device)
    yield from _layer("gated_mlp", _mlp, _mlp_inputs(make), {faster: 0.8}, device)
    yield from _layer("saving_mlp", _mlp, _mlp_inputs(make), {faster: 0.95}, device)
    yield from packed_weights(device)
    for rows in (1, 8, 64, 2048):
        for width in (1024, 4096):
            yield from _plain(rows, width, device)
