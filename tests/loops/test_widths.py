"""Narrow lanes and listed dtypes give the values of the wide ones."""

from itertools import product

import pytest
import torch

pytestmark = [pytest.mark.xdist_group("tries"), pytest.mark.slow]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5, 3), (64, 1001), (3001, 9)])
def test_each_listed_dtype_is_read_exactly(tries, dtype, shape):
    w, scale = torch.randn(shape).to(dtype), torch.randn(shape[0])
    for given in (w, w.T.contiguous().T):
        assert torch.equal(tries.from_fp8(given, scale), w.float() * scale[:, None])


@pytest.mark.parametrize("words", [3, 8, 61])
def test_eight_values_in_each_word(tries, words):
    w = torch.randint(-(2**31), 2**31, [50, words], dtype=torch.int32)
    scale, codes = torch.randn(50, 8 * words), w[..., None] >> torch.arange(0, 32, 4) & 15
    for given in (scale, scale.T.contiguous().T):
        assert torch.equal(tries.from_words(w, given), (codes.flatten(1) - 8) * scale)


def shifted(value, count):
    return value >> count if 0 <= count < 64 else -(value < 0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_integers_at_the_ends_of_their_dtypes(tries, dtype):
    limits = torch.iinfo(dtype)
    triples = [
        *product(
            [0, 1, 31, 99, 100, 131, 132, 255],
            [limits.min, -1, 0, 1, 2, 4, limits.max],
            [-(2**31), -(2**24) - 1, -1, 0, 3, 2**31 - 1],
        )
    ]
    columns = zip(zip(*triples, strict=True), (torch.uint8, dtype, torch.int32), strict=True)
    found = tries.integers(*(torch.tensor(each, dtype=own) for each, own in columns))
    expected = [
        [(a << 4 | a >> 4) * b - (a & b) + b // 3 + b % 7 for a, b, _ in triples],
        [c * b + (c << (a & 31)) - abs(c) for a, b, c in triples],
        [shifted(c, a - 100) + shifted(c, b**3) for a, b, c in triples],
        torch.tensor([c * c + a for a, _, c in triples]).float().tolist(),
    ]
    assert [each.tolist() for each in found] == expected


def test_a_plain_copy_of_every_second_element(tries):
    x = torch.randn(7, 400)
    assert torch.equal(tries.evens(x), x[:, ::2])
