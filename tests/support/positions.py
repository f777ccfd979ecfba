"""The formulas of tests/fixtures/positions in plain torch, with arguments for them."""

import math

import torch

from support.products import leaf
from support.projects import ROOT

FOLDER = ROOT / "tests" / "fixtures" / "positions"


def _segments(x, i, n):
    def reduced(function, empty):
        rows = (x[i == at] for at in range(n))
        return torch.stack(
            [function(r, 0) if len(r) else x.new_full(x.shape[1:], empty) for r in rows]
        )

    return tuple(
        map(
            reduced,
            (torch.sum, torch.mean, torch.amax, torch.amin),
            (0, math.nan, -math.inf, math.inf),
        )
    )


def _segment_softmax(x, i, n):
    together = i[..., :, None] == i[..., None, :]
    return (x - x[..., None, :].where(together, -math.inf).logsumexp(-1)).exp()


def _penalties(logits, token, frequency, presence):
    counts = (token[..., None] == torch.arange(logits.shape[1])).sum(1)
    return logits - frequency * counts - presence * (counts > 0)


def _with_values(x, y, i, keep):
    out = x.clone()
    for row in range(len(x)):
        for at in (i[row] + 1).tolist():
            out[row, at : at + 1] = -1
        for term in keep.nonzero()[:, 0]:
            out[row, i[row, term]] = y[row, term]
    return out


def _squares_after(x, y, i):
    out = x.clone()
    for at, row in zip(i, y, strict=True):
        out[at] = row
    return out.square().sum(0)


def best(x, k, dim=-1):
    return tuple(each.narrow(dim, 0, k) for each in x.sort(dim=dim, descending=True, stable=True))


def _router(logits, k):
    share, expert = best(logits.softmax(-1), k)
    return share / share.sum(-1, keepdim=True), expert


def tied(*shape):
    return (leaf(*shape).detach() * 2).round().requires_grad_()


def _routed(*shape):
    return torch.randint(-1, 9, shape)


#: For each op: its twin, and a function that makes arguments for both.
CASES = {
    "segments": (_segments, lambda: (tied(40, 11), _routed(40), 12)),
    "segment_softmax": (_segment_softmax, lambda: (leaf(3, 21), _routed(3, 21).abs(), 12)),
    "penalties": (_penalties, lambda: (leaf(3, 19), _routed(3, 13), 0.5, 0.25)),
    "with_values": (
        _with_values,
        lambda: (leaf(3, 9), leaf(3, 13), _routed(3, 13).abs(), torch.arange(13) % 3 > 0),
    ),
    "squares_after": (_squares_after, lambda: (leaf(9, 5), leaf(13, 5), _routed(13).abs())),
    "best": (best, lambda: (tied(2, 3, 37), 5)),
    "best_rows": (lambda x, k: best(x, k, 0), lambda: (tied(21, 11), 3)),
    "router": (_router, lambda: (leaf(7, 24), 4)),
    "sorted_line": (lambda x: best(x, len(x)), lambda: (tied(77),)),
}
