"""The emulator catches the faults that it is there for, planted in the real headers.

`make test-asan` plants a read past the end of a tensor.
"""

import pytest
import torch

from support.on_host import ROW_SUM, load_emulated, planted
from support.projects import write_project


def test_a_missing_barrier_gives_a_wrong_result(tmp_path):
    headers = planted("teams.cuh", "__syncthreads();\n    own = of_warp[0];", "own = of_warp[0];")
    op = load_emulated(write_project(tmp_path, ROW_SUM), "unguarded", headers).f
    x = torch.arange(4 * 2048.0).view(4, 2048) % 7
    assert not torch.equal(op(x), x - x.sum(-1, keepdim=True))


def test_a_barrier_that_some_threads_skip_is_an_error(tmp_path):
    right = "    __syncthreads();  // the next"
    headers = planted("teams.cuh", right, f"if (thread() > 0) {right}")
    op = load_emulated(write_project(tmp_path, ROW_SUM), "divergent", headers).f
    with pytest.raises(RuntimeError, match="wait at a barrier"):
        op(torch.ones(4, 2048))
    assert op(torch.ones(4, 8)).eq(-7).all()
