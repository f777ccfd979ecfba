"""Rows that make sums lose digits, and the measure of what may be lost."""

import torch

from support.nested import results_and_gradients

FEW = 4
#: The shape, the mean and the deviation of `x`.
ROWS = {
    "constant": ((3, 768), 1000.1, 0),
    "offset": ((3, 768), 1000.1, 1),
    "wide": ((1, 10**6), 0.5, 1),
    "wide_constant": ((1, 10**6), 0.1, 0),
    "wide_offset": ((1, 10**6), 1e4, 1),
    "many": ((10**6, 4), 3, 1),
}


def assert_as_accurate(ours, theirs, shape, mean, deviation, dtype):
    """Both are functions of `x` and of a weight for each column. float64 gives the truth."""
    inputs = [torch.randn(shape) * deviation + mean, torch.rand(shape[1]) + 0.5]
    inputs = [each.to(dtype).requires_grad_() for each in inputs]
    found = results_and_gradients(ours, inputs)
    peers = results_and_gradients(theirs, inputs)
    exact = results_and_gradients(theirs, [each.double() for each in inputs])
    limits = torch.finfo(dtype)
    for index, (value, peer, truth) in enumerate(zip(found, peers, exact, strict=True)):
        truth = truth.detach().where(truth.abs() <= limits.max, truth.sign() * torch.inf)  # noqa: PLW2901
        error, allowed = ((x - truth).where(x != truth, 0).abs().max() for x in (value, peer))
        rounding = limits.eps * max(truth.nan_to_num(0, 0, 0).abs().max(), limits.tiny)
        assert error <= FEW * max(allowed.nan_to_num(0, 0), rounding), index
