"""The model of `make bench-cuda-model` counts right, and flags faults that are planted in the real
headers. It needs nvcc, but no GPU."""

import pytest
import torch

from cuda_model.budgets import Cost
from cuda_model.launches import Model
from support.on_host import planted
from support.projects import entry, write_project

SPEC = entry(
    "x * rsqrt(mean(x * x, over=n))",
    dtypes="bfloat16",
    more='infer_meta : {axes : "... n -> ... n"}',
)


def modelled(folder, package, headers=None):
    model = Model(write_project(folder, SPEC), package, lambda _: "c10::BFloat16", headers)
    model.build(["f"])
    return model


def cost_of(model, x):
    launches = model.launches(lambda: model.ops.f(x))
    return Cost.of(launches, 2 * x.nbytes, launches), launches


@pytest.fixture
def x():
    return torch.zeros(272, 4096, dtype=torch.bfloat16)


def test_the_real_headers_hold_their_budgets(tmp_path, x):
    model = modelled(tmp_path, "modelled")
    cost, (launch,) = cost_of(model, x)
    assert not cost.misses(most_launches=1)
    # Each element is read twice and written once, and only the first read goes to memory.
    assert (launch.issued_bytes, launch.bytes) == (3 * x.nbytes, 2 * x.nbytes)
    assert cost_of(model, x.t().contiguous().t())[0].misses() >= {"wide", "used"}
    long_rows, launches = cost_of(model, torch.zeros(2, 2**20, dtype=torch.bfloat16))
    assert (len(launches), long_rows.misses()) == (2, {"bytes"})


def test_an_uncoalesced_read_is_flagged(tmp_path, x):
    apart = "first = span.begin + (2 * own & (step - 1)) + (2 * own >= step) * kWidth;"
    headers = planted("loops.cuh", "first = span.begin + own;", apart)
    assert cost_of(modelled(tmp_path, "uncoalesced", headers), x)[0].misses() == {"used"}


def test_a_serial_loop_is_flagged(tmp_path, x):
    headers = planted("grid.cuh", "teams = std::min(slots, ", "teams = std::min(int64_t{8}, ")
    assert cost_of(modelled(tmp_path, "serial", headers), x)[0].misses() == {"blocks"}
