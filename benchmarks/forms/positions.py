"""Scatters, writes to a cache, and selection."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from cliffs.cases import FORWARD, Case, Maker, chosen_rows, load_ops, read_entries
from measure import Row, in_turns, is_chosen

_OPS = read_entries(str(Path(__file__).resolve().parent / "specs" / "positions.yaml"))
_NODES, _EDGES, _VOCABULARY = 16384, 131072, 32768


def _penalties(logits: Tensor, token: Tensor) -> Tensor:
    is_token = (token >= 0).to(logits.dtype)
    counts = torch.zeros_like(logits).scatter_add_(1, token.clamp(0), is_token)
    return logits - 0.5 * counts - 0.25 * (counts > 0)


def _segment_sum(x: Tensor, target: Tensor) -> Tensor:
    return x.new_zeros(_NODES, x.shape[1]).index_add_(0, target, x)


def _segment_softmax(x: Tensor, target: Tensor) -> Tensor:
    places, start = target[:, None].expand_as(x), x.new_full((_NODES, x.shape[1]), -torch.inf)
    power = (x - start.scatter_reduce_(0, places, x.detach(), "amax").index_select(0, target)).exp()
    return power / _segment_sum(power, target).index_select(0, target)


def _router(logits: Tensor) -> tuple[Tensor, Tensor]:
    best, expert = logits.topk(8)
    return best.softmax(-1), expert


def _top_p(logits: Tensor) -> Tensor:
    p = logits.softmax(-1)
    best, token = p.sort(descending=True)
    is_cut = best.cumsum(-1) - best > 0.9
    kept = p.masked_fill(is_cut.scatter(1, token, is_cut), 0)
    return kept / kept.sum(-1, keepdim=True)


def _graph(width: int, make: Maker) -> list[Tensor]:
    return [make(_EDGES, width), make.integers(_NODES, _EDGES)]


_CASES = [
    Case(name, _OPS[op], plain, make_inputs, target=0.95)
    for name, op, plain, make_inputs in (
        (
            "penalties",
            "penalties",
            _penalties,
            lambda make: [make(32, _VOCABULARY), make.integers(_VOCABULARY, 32, 512) - 1],
        ),
        ("segment sum", "segment_sum", _segment_sum, partial(_graph, 64)),
        ("segment softmax", "segment_softmax", _segment_softmax, partial(_graph, 8)),
        ("a router's top 8", "router", _router, lambda make: [make(4096, 128)]),
        ("top-p", "top_p", _top_p, lambda make: [make(8, _VOCABULARY) * 4]),
    )
]


def _cache_writes(device: str) -> Iterator[Row]:
    case = Case("a write of 16 rows", _OPS["write_cache"], torch.index_copy, lambda _: [])
    if not is_chosen(case.label):
        return
    (write,) = load_ops([(case, [FORWARD])], device)
    for slots, title in ((1024, "forms"), (131072, "forms, with a large cache")):
        ours, theirs = (torch.zeros(slots, 8, 128, device=device) for _ in range(2))
        key = torch.randn(16, 8, 128, device=device)
        slot = torch.randperm(slots, device=device)[:16]
        runs = partial(write, ours, key, slot), partial(theirs.index_copy_, 0, slot, key)
        own, peer = in_turns(*runs)
        assert torch.equal(ours, theirs)
        yield Row(title, f"{case.label}, {slots} slots", "index_copy_", "speed", 1, own, peer)


def positions(device: str) -> Iterator[Row]:
    yield from _cache_writes(device)
    yield from chosen_rows("forms", _CASES, device)
