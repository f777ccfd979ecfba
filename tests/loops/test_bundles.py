"""A product of lines runs in bundles of rows, and the size of a bundle changes no bit."""

import pytest
import torch

pytestmark = [pytest.mark.xdist_group("tries"), pytest.mark.slow]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("groups", "k"), [(1, 1), (40, 3), (3, 13), (9, 64), (2, 300)])
def test_packed_weights_in_every_bundle(tries, dtype, groups, k):
    w = torch.randint(256, [11, groups * k], dtype=torch.uint8)
    x, (scale, zero) = (
        torch.randn(9, groups * k * 2).to(dtype),
        torch.randn(2, 11, groups).to(dtype),
    )
    codes = torch.stack([w & 15, w >> 4], -1).view(11, groups, -1)
    weights = (codes * scale.double()[..., None] + zero[..., None]).flatten(1)
    whole, exact = tries.packed(x, w, scale, zero), x.double() @ weights.T
    allowed = 4 * torch.finfo(dtype).eps * exact.abs().max().item()
    torch.testing.assert_close(whole.double(), exact, rtol=0, atol=allowed)
    for rows, n in [(0, 11), (1, 11), (2, 5), (3, 2), (8, 3), (6, 1), (1, 1), (4, 0)]:
        part = tries.packed(x[:rows], w[:n], scale[:n], zero[:n])
        assert torch.equal(part, whole[:rows, :n])


def test_spare_lanes_and_rows_add_nothing(tries):
    x, w = torch.ones(5, 22), torch.ones(3, 11, dtype=torch.uint8)
    scale, zero = torch.ones(3, 1), torch.tensor([[0], [torch.inf], [0]])
    assert tries.packed(x, w, scale, zero).tolist() == [[11, torch.inf, 11]] * 5


def test_the_error_of_a_long_product_does_not_grow(tries):
    x, column = torch.full([2, 2**21], 0.1), torch.ones(2**21, 1)
    torch.testing.assert_close(tries.matmul(x, column), x[:, :1] * 2**21, rtol=1e-6, atol=0)
