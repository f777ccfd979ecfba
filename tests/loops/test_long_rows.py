"""A long row is read once for its mean and its variance, and the variance keeps its digits."""

from math import fsum

import pytest
import torch

from opwright.runtime.planning.nestings import NestingPicker

pytestmark = [pytest.mark.xdist_group("tries"), pytest.mark.slow]


def hard_rows(n, dtype):
    noise = torch.randn(n, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    at = torch.arange(n)
    far = 0.01 / torch.finfo(dtype).eps
    outliers = (noise + far * is_far for is_far in (at == 0, at < 8, at == 9, at == n - 1))
    steps = (noise + far * (at >= first) for first in (33, n // 4, n // 2))
    return torch.stack([noise, noise + far, noise * 1e15, noise + at, *outliers, *steps]).to(dtype)


def exact_variances(x):
    def variance(row):
        mean = fsum(row) / len(row)
        distances = [each - mean for each in row]
        return (fsum(d * d for d in distances) - fsum(distances) ** 2 / len(row)) / len(row)

    return torch.tensor([*map(variance, x.tolist())], dtype=torch.float64)


def normalised(tries, x):
    return tries.layer_norm(x, torch.ones(x.shape[-1], dtype=x.dtype))


@pytest.mark.parametrize(("n", "axes"), [(4096, ()), (2**15 + 1, ("n",))])
def test_only_a_long_row_takes_one_pass(tries, monkeypatch, n, axes):
    picked, pick = [], NestingPicker.pick

    def recorded(picker, *call):
        loops = pick(picker, *call)
        picked.append(picker._kernel.nestings[loops.nesting].long)
        return loops

    monkeypatch.setattr(NestingPicker, "pick", recorded)
    normalised(tries, torch.ones(3, n))
    assert picked == [axes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [2**15, 300_007])
def test_the_variance_keeps_its_digits(tries, n, dtype):
    x = hard_rows(n, dtype)
    results = [torch.stack([*map(tries.standardise, x)])]
    results += [normalised(tries, x)] if dtype == torch.float32 else []
    variance = exact_variances(x)
    expected = variance / (variance + 1e-5)
    # The result's own variance is blind to the rounding of the mean.
    for found in map(exact_variances, results):
        torch.testing.assert_close(found, expected, rtol=6 * torch.finfo(dtype).eps, atol=0)


def test_equal_terms_and_terms_that_are_not_finite(tries):
    x = torch.tensor([[0.1], [3e38], [1], [1], [1], [1]]).repeat(1, 70_001)
    x[2, 0], x[3, 500], x[4, 0], x[5, -1] = torch.inf, -torch.inf, torch.nan, torch.nan
    result = normalised(tries, x)
    assert (result[:2] == 0).all() and result[2:].isnan().all()


def test_a_rows_bits_depend_on_no_other_row_and_no_thread(tries):
    x, threads = hard_rows(300_007, torch.float32), torch.get_num_threads()
    whole = normalised(tries, x)
    try:
        for count, rows in enumerate([slice(None), slice(1), slice(4, 7)], 1):
            torch.set_num_threads(count)
            assert torch.equal(normalised(tries, x[rows]), whole[rows])
    finally:
        torch.set_num_threads(threads)
