"""A mask on `index` shortens a loop, and changes nothing else."""

import pytest
import torch

from support.first_tries import PLAIN, SPEC
from support.projects import run_cli, write_project

pytestmark = [pytest.mark.xdist_group("tries"), pytest.mark.slow]


@pytest.mark.timeout(300, method="thread")  # no signal stops a kernel
def test_what_a_mask_hides_is_never_walked(tries):
    endless = torch.ones(2, 1).expand(2, 2**50)
    assert tries.live_sum(endless, torch.tensor([100, 0])).tolist() == [2.0**49, 2.0**49]


@pytest.mark.parametrize("length", [-(2**63), -1, 0, 1, 39, 40, 41, 2**63 - 1])
def test_a_length_may_be_any_number(tries, length):
    x, lengths = torch.randn(3, 40), torch.full([3], length)
    torch.testing.assert_close(tries.live_sum(x, lengths), PLAIN["live_sum"](x, lengths))


@pytest.mark.parametrize("poisoned", ["key", "value"])
def test_a_hidden_nan_counts_exactly_where_the_formula_reads_it(tries, poisoned):
    given = {"query": torch.randn(3, 16), "key": torch.randn(3, 50, 16)}
    given |= {"value": torch.randn(3, 50, 24), "length": torch.tensor([20, 45, 0])}
    given[poisoned][:, 40, 3] = torch.nan
    torch.testing.assert_close(tries.attend(**given), PLAIN["attend"](**given), equal_nan=True)


def test_a_shifted_load_stays_inside_its_row(tries):
    x = torch.full([4, 60], torch.nan)
    x[:, 10:50] = torch.randn(4, 40)
    taps = torch.randn(4, 12)
    expected = PLAIN["convolve"](x[:, 10:50], taps)
    torch.testing.assert_close(tries.convolve(x[:, 10:50], taps), expected)


@pytest.mark.parametrize("name", PLAIN)
def test_explain_shows_tiles_bounds_and_sorts(capsys, tmp_path, name):
    expected = {"matmul": "for each n tile", "combine": "groups over t k", "attend": ", before %"}
    arguments = "explain", name, write_project(tmp_path, SPEC), "--package=tries"
    runs = [run_cli(capsys, *arguments, *flags) for flags in ([], ["--ir"])]
    assert [status for status, _, _ in runs] == [0, 0]
    assert expected.get(name, f"kernel    {name}_grad") in runs[0][1] + runs[1][1]


def test_a_masked_mean_over_axes_that_share_a_loop(tries):
    x = torch.randn(12, 5, 30)
    expected = (x - x.amax(0)).mean((1, 2)) * (torch.arange(12) < 7)
    torch.testing.assert_close(tries.live_means(x, 7), expected)
