"""The formulas of tests/fixtures/scans in plain torch, with arguments for them."""

import torch

from support.projects import ROOT

FOLDER = ROOT / "tests" / "fixtures" / "scans"


def running(x, dim=-1, *, reverse=False):
    x = x.flip(dim) if reverse else x
    found = x.cumsum(dim), x.cumprod(dim), x.cummax(dim)[0], x.cummin(dim)[0], x.logcumsumexp(dim)
    return [each.flip(dim) if reverse else each for each in found]


def recurrence(a, b, start, dim=-1):
    states = [start]
    for factor, term in zip(a.unbind(dim), b.unbind(dim), strict=True):
        states.append(factor * states[-1] + term)
    return torch.stack(states[1:], dim)


def returns(reward, gamma):
    return recurrence(torch.full_like(reward, gamma), reward.flip(0), 0, 0).flip(0)


def selective_scan(u, delta, rates, into, out_of):
    terms = (delta * u)[..., None] * into[:, :, None]
    states = recurrence((delta[..., None] * rates).exp(), terms, 0, 1)
    return (states * out_of[:, :, None]).sum(-1)


def _leaves(*tensors):
    return [each.requires_grad_() for each in tensors]


def tied(*shape, dtype=torch.float32):
    """Few different values, whose products stay near 1."""
    values = torch.tensor([-1.125, -1, -0.875, 0.875, 1, 1.125], dtype=dtype)
    return values[torch.randint(6, shape)].requires_grad_()


def recurrence_arguments(length, dtype=torch.float32):
    a, b = torch.randn(2, 3, length, dtype=dtype)
    return _leaves(a.tanh(), b, torch.randn(3, dtype=dtype))


def selective_arguments(length, width=11, states=5, batch=2):
    u, delta = torch.randn(2, batch, length, width)
    into, out_of = torch.randn(2, batch, length, states)
    return _leaves(u, delta.sigmoid(), -torch.rand(width, states) - 0.5, into, out_of)


#: For each op: its twin, and a function from the length of the scan to arguments for both.
CASES = {
    "along_rows": (
        lambda x, reverse: running(x, reverse=reverse),
        lambda length: [tied(3, length), length % 2 == 1],
    ),
    "along_columns": (
        lambda x: running(x, 0),
        lambda length: [tied(length, 11, dtype=torch.float64)],
    ),
    "recurrence": (recurrence, recurrence_arguments),
    "returns": (returns, lambda length: [*_leaves(torch.randn(length, 19)), 0.9375]),
    "selective_scan": (selective_scan, selective_arguments),
}
