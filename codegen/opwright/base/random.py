"""The generator of random numbers, and the floats that stochastic rounding picks among.

include/opwright/forms/philox.h has the same for kernels.
"""

from typing import Any, NamedTuple

_WORD = 0xFFFFFFFF


def _product(word: Any, factor: int) -> tuple[Any, Any]:
    """Return its high and its low word. The factor is made negative, so that no int64 overflows."""
    product = word * (factor - 2**32)
    return (product >> 32) + word, product & _WORD


def philox(counter: tuple[Any, Any, Any, Any], key: Any) -> tuple[Any, Any, Any, Any]:
    """Philox4x32-10 (Salmon et al., 2011), on Python's integers or on int64 tensors."""
    (a, b, c, d), first, second = counter, key & _WORD, (key >> 32) & _WORD
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = _product(a, 0xD2511F53), _product(c, 0xCD9E8D57)
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
        first, second = (first + 0x9E3779B9) & _WORD, (second + 0xBB67AE85) & _WORD
    return a, b, c, d


class Grid(NamedTuple):
    """The values of a dtype. They have so many `bits` after the leading one."""

    bits: int
    least_normal: float
    largest: float


GRIDS = {
    "float32": Grid(23, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    "bfloat16": Grid(7, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    "float16": Grid(10, 2.0**-14, 65504.0),
    "float8_e4m3fn": Grid(3, 2.0**-6, 448.0),
    "float8_e4m3fnuz": Grid(3, 2.0**-7, 240.0),
    "float8_e5m2": Grid(2, 2.0**-14, 57344.0),
    "float8_e5m2fnuz": Grid(2, 2.0**-15, 57344.0),
    "float8_e8m0fnu": Grid(0, 2.0**-127, 2.0**127),
    "float4_e2m1fn": Grid(1, 1.0, 6.0),
}
