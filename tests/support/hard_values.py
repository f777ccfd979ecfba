"""Values at which two implementations of a function are apt to differ."""

import math

import torch

_FLOATS = [
    *(0.0, 1e-30, 1e-8, 1e-4, 0.1, 0.5, 0.99999, 1.0, 1.00001, 2.5, 4.0, 8.0, 20.0, 80.0, 89.0),
    *(1000.0, 65520.0, 2.0**29, 1e20, 3e38, math.inf),
]
_INTEGERS = [1, 2, 7, 9, 63, 64, 127, 2**15, 2**24 + 1, 2**31, 2**53 + 1, 2**62 + 3, 2**63 - 1]


def hard_values(dtype):
    if not dtype.is_floating_point:
        return torch.tensor([0, *_INTEGERS, *(-n for n in _INTEGERS), -(2**63)]).to(dtype)
    sizes = [*_FLOATS, *[1e-300, 710.0, 1e300] * (dtype == torch.float64)]
    return torch.tensor([*sizes, *(-x for x in sizes), math.nan], dtype=dtype)


def hard_pairs(dtype):
    values = hard_values(dtype)
    return [each.clone() for each in torch.cartesian_prod(values, values).T.contiguous()]


def assert_within_ulps(found, expected, ulps=16):
    """Small values count as much as large ones, down to the least normal number."""
    assert len(found) == len(expected)
    for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        limits = torch.finfo(theirs.dtype) if theirs.is_floating_point() else None
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=ulps * limits.eps if limits else 0,
            atol=limits.tiny if limits else 0,
            equal_nan=True,
            msg=lambda text, at=at: f"result {at}: {text}",
        )
