"""The emulator catches the faults that it is there for, planted in the real headers.

`make test-asan` plants a read past the end of a tensor.
"""

import pytest
import torch

from support.on_host import ROW_SUM, load_emulated, planted
from support.projects import entry, write_project

LONG_ROWS = torch.arange(4 * 2048.0).view(4, 2048) % 7  # a whole block takes each row
EXPECTED = LONG_ROWS - LONG_ROWS.sum(-1, keepdim=True)


def test_the_real_headers_give_the_right_result(tmp_path):
    op = load_emulated(write_project(tmp_path, ROW_SUM), "unplanted").f
    assert torch.equal(op(LONG_ROWS), EXPECTED)


def test_a_missing_barrier_gives_a_wrong_result(tmp_path):
    headers = planted("teams.cuh", "__syncthreads();\n    own = of_warp", "own = of_warp")
    op = load_emulated(write_project(tmp_path, ROW_SUM), "unguarded", headers).f
    assert not torch.equal(op(LONG_ROWS), EXPECTED)


def test_a_barrier_that_some_threads_skip_is_an_error(tmp_path):
    right = "    __syncthreads();  // the next"
    headers = planted("teams.cuh", right, f"if (thread() > 0) {right}")
    op = load_emulated(write_project(tmp_path, ROW_SUM), "divergent", headers).f
    with pytest.raises(RuntimeError, match="wait at a barrier"):
        op(LONG_ROWS)
    assert op(torch.ones(4, 8)).eq(-7).all()


@pytest.mark.slow
def test_a_call_is_planned_as_on_a_gpu(tmp_path):
    """The CPU's nesting for short rows saves no mean, and so has one operand less."""
    more = 'infer_meta : {axes : "... n -> ... n"}\nbackward : auto'
    spec = entry("(x - mean(x, over=n)) / sum(x * x, over=(..., n))", dtypes="float32", more=more)
    # conftest.py leaves all its nestings to a package of such a name.
    op = load_emulated(write_project(tmp_path, spec), "random_tensors_with_short_rows").f
    x = torch.arange(128.0).view(16, 8) % 5
    torch.testing.assert_close(op(x), (x - x.mean(-1, keepdim=True)) / x.square().sum())
