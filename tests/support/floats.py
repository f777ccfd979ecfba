"""Samples of all float32 values, and comparisons that count the last bits."""

import math

import torch

_SIZES = [0, 1e-45, 1e-39, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 2, 3, 2**24 - 1, 2**31, 3.4028234e38]
#: Where exp, sinh and exp2 overflow, and where exp2 and erfc reach zero.
_LIMITS = [88.72283, 88.72284, 89.41598, 89.41599, 127.99999, 128, 149.5, 150, 10.05, 10.06]
EDGES = torch.tensor(
    [sign * x for x in (*_SIZES, *_LIMITS, math.inf, math.nan) for sign in (1.0, -1.0)]
)


def spread_floats():
    """Floats of every sign and exponent, and as many again of the usual sizes."""
    bits = torch.arange(-(2**31), 2**31, 65_521).int()
    quiet = bits.view(torch.float32) * 1  # C's pow treats a signalling NaN otherwise
    return torch.cat([quiet, torch.randn(len(bits)) * 3])


def assert_within_ulps(found, exact, ulps):
    """`exact` is in float64. Infinities, NaNs and the signs of zeros must be the same."""
    rounded = exact.float()
    assert torch.equal(found.isnan(), rounded.isnan())
    assert torch.equal(found[rounded.isinf()], rounded[rounded.isinf()])
    assert torch.equal(found.signbit()[rounded == 0], rounded.signbit()[rounded == 0])
    spacing = (exact.abs().log2().floor() - 23).clamp(min=-149).exp2()
    assert ((found - exact).abs() / spacing)[rounded.isfinite()].max() <= ulps


def assert_same_bits(found, expected):
    """All NaNs count as one."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit()[found == 0], expected.signbit()[found == 0])
