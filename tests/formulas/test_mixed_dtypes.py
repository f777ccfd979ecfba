"""Integer tensors keep their digits in a call whose kernel is one for floats."""

import pytest
import torch

from support.nested import decomposed
from support.tensors import assert_same, gradients

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("meanings")]

LARGE = [50256, 2**24, 2**53, 2**63 - 2]


@pytest.mark.parametrize("pad", LARGE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_comparison_is_exact(on_each_device, dtype, pad):
    x, ids = torch.ones(2, dtype=dtype, requires_grad=True), torch.tensor([pad, pad + 1])
    expected = gradients(lambda x: torch.where(ids == pad, 0, x), x)
    assert_same(gradients(lambda x: on_each_device.unpadded(x, ids, pad), x), expected)
    assert on_each_device.unpadded_(x.detach().clone(), ids, pad).tolist() == [0, 1]


@pytest.mark.parametrize("pad", LARGE)
def test_each_way_to_call_is_exact(meanings, pad):
    x, ids = torch.ones(3, 2, dtype=torch.bfloat16), torch.tensor([pad, pad + 1])
    expected = torch.where(ids == pad, 0, x)
    assert_same(meanings.unpadded_by_scalar(x, ids, pad), expected)
    assert_same(meanings.unpadded(x, ids[1], pad), x)
    assert_same(meanings.unpadded(x, pad + 1, pad), x)
    assert_same(meanings.unpadded(x, ids[0], pad), 0 * x)
    assert_same(meanings.unpadded(x, pad, pad), 0 * x)
    assert_same(torch.vmap(meanings.unpadded, (0, 0, None))(x[0], ids, pad), expected[0])
    assert_same(torch.vmap(meanings.unpadded, (0, None, None))(x, ids, pad), expected)
    assert_same(decomposed(lambda x, ids: meanings.unpadded(x, ids, pad), x, ids), expected)
    tangent = torch.func.jvp(lambda x: meanings.unpadded(x, ids, pad), (x,), (x,))[1]
    assert_same(tangent, expected)
    meanings.unpadded_lists([x], [ids], pad)
    assert_same(x, expected)


def test_floats_are_still_compared_in_their_own_dtype(meanings):
    x = torch.ones(2, dtype=torch.bfloat16)
    near = torch.tensor([0.1, 0.2], dtype=torch.bfloat16)
    assert meanings.unpadded_by_scalar(x, near, 0.1).tolist() == [0, 1]
    assert meanings.unpadded_by_scalar(x, torch.tensor([50256, 50257]), 50256.0).tolist() == [0, 1]


@pytest.mark.parametrize("pad", LARGE)
def test_a_tensor_formula_that_does_not_list_its_integers(on_each_device, pad):
    x, ids = torch.ones(3, 2, requires_grad=True), torch.tensor([pad, pad + 1]).expand(3, 2)

    def ours(x, ids):
        return on_each_device.unpadded_rows(x, ids, pad)

    expected = gradients(lambda x: torch.where(ids == pad, 0, x).sum(-1), x)
    assert_same(gradients(ours, x, ids), expected)
    assert_same(gradients(torch.vmap(ours), x, ids), expected)
    assert_same(decomposed(ours, x.detach(), ids), expected[0])


@pytest.mark.parametrize("start", [-(2**24) - 5, 2**31, 1_700_000_000_000_000_000 // 3])
def test_differences_and_remainders(meanings, start):
    a, b, x = start + torch.arange(5), torch.full((5,), start + 2), torch.rand(5)
    expected = torch.where(a < b, x, -x), x * (a - b), x * ((a * 3 + 1) % 2)
    assert_same(meanings.of_two_integers(x, a, b), expected)


@pytest.mark.parametrize("single", [int, torch.tensor])
def test_an_integer_operand_of_one_element(on_each_device, single):
    a, b, x = 2**24 + torch.arange(3), single(2**24 + 1), torch.rand(3)
    expected = torch.where(a < b, x, -x), x * (a - b), x * ((a * 3 + 1) % 2)
    assert_same(on_each_device.of_two_integers(x, a, b), expected)


def test_only_some_of_the_candidates_are_integers(meanings):
    a, b, x = 2**24 + torch.arange(5), torch.full((5,), 0.5), torch.rand(5)
    expected = torch.where(a < b, x, -x), x * (a - b), x * ((a * 3 + 1) % 2)
    assert_same(meanings.of_two_integers(x, a, b), expected)


def test_integers_alone_that_promote_to_floats(meanings):
    assert meanings.is_padding(2**53 + torch.arange(3)).tolist() == [0, 1, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_function_of_an_integer_beside_halves(on_each_device, dtype):
    x, position = torch.ones(3, dtype=dtype, requires_grad=True), torch.tensor([1001, 4099, 70001])
    expected = gradients(lambda x: (x * position.sin()).to(dtype), x)
    assert_same(gradients(on_each_device.waved, x, position), expected)
    assert_same(decomposed(on_each_device.waved, x.detach(), position), expected[0])
