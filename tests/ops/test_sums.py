"""Long sums and offset rows are within a few times torch's error, as float64 measures it."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from support.on_host import emulated_library
from support.sums import FEW, ROWS, assert_as_accurate

pytestmark = pytest.mark.usefixtures("on_device")

#: Ours and torch's, as functions of `x` and of a weight for each column.
OPS = {
    "layer_norm": (
        lambda ops, x, w: ops.layer_norm(x, w, w),
        lambda x, w: functional.layer_norm(x, w.shape, w, w),
    ),
    "rms_norm": (
        lambda ops, x, w: ops.rms_norm(x, w),
        lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
    ),
    "softmax": (lambda ops, x, w: ops.softmax(x) * w, lambda x, w: x.softmax(-1) * w),
    "softmax_of_columns": (lambda ops, x, w: ops.softmax(x, 0) * w, lambda x, w: x.softmax(0) * w),
    "multiply": (lambda ops, x, w: ops.multiply(x, w), torch.mul),
}


def pytest_generate_tests(metafunc):
    on_cpu = metafunc.config.getoption("--device") == "cpu"
    metafunc.parametrize(
        "kernels",
        ["native", *[pytest.param("cuda_on_host", marks=pytest.mark.long)] * on_cpu],
        indirect=True,
    )


@pytest.fixture(scope="module")
def kernels(request, ops):
    return ops if request.param == "native" else emulated_library()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", OPS)
def test_errors_are_within_a_few_times_torchs(kernels, ops, name, rows, dtype):
    (shape, mean, deviation), (ours, theirs) = ROWS[rows], OPS[name]
    if kernels is not ops:  # the host waits at a barrier for each row
        shape = min(shape[0], 20_000), shape[1]
    assert_as_accurate(partial(ours, kernels), theirs, shape, mean, deviation, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("value", [1000.1, -0.1, 3e30])
@pytest.mark.parametrize("size", [3, 768, 100_003])
def test_a_constant_row_normalises_to_zero(kernels, dtype, value, size):
    x = torch.full((1, size), value, dtype=dtype)
    assert not kernels.layer_norm(x, epsilon=1e-12).any()


def test_a_gradient_of_one_sign_over_very_many_rows(kernels, ops):
    x = torch.rand(10**6 if kernels is ops else 10**5, 4) + 1
    scale = torch.ones(4, requires_grad=True)
    (found,) = torch.autograd.grad(kernels.rms_norm(x, scale).sum(), scale)
    exact = functional.rms_norm(x.double(), (4,), eps=1e-6).sum(0)
    assert ((found - exact) / exact).abs().max() <= FEW * torch.finfo(torch.float32).eps
