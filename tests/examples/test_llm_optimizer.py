"""The optimizer ops of examples/llm_ops, against those of torch."""

import pytest
import torch

from support.llm_ops import load_part
from support.tensors import assert_same

pytestmark = [pytest.mark.xdist_group("llm_ops"), pytest.mark.usefixtures("on_cpu")]


def tensors():
    return [torch.randn(shape) for shape in ((37, 5), (300,), ())]


def moments(params):
    return [[torch.zeros_like(each) for each in params] for _ in range(2)]


@pytest.mark.long
@pytest.mark.parametrize("name", ["adamw", "stochastic_adamw"])
def test_a_float32_step_is_that_of_torch(name):
    op, params = getattr(load_part(name), name), tensors()
    expected, state = [each.clone() for each in params], moments(params)
    optimizer = torch.optim.AdamW(expected, 0.1, (0.8, 0.9), 0.01, 0.2)
    for step in (1, 2, 3):
        op(params, grads := tensors(), *state, step, 0.1, 0.8, 0.9, 0.01, 0.2)
        for each, grad in zip(expected, grads, strict=True):
            each.grad = grad
        optimizer.step()
    assert_same(params, expected)


@pytest.mark.long
def test_stochastic_rounding_keeps_updates_that_bfloat16_would_lose():
    ops = load_part("adamw", "stochastic_adamw", dtypes=("float32", "bfloat16"))

    def means(op, dtype):
        """Each of the three moves by about a thousandth in a step, and their spacing is 1/128."""
        param, grad, m, v = (torch.full([4096], x, dtype=dtype) for x in (1.5, 0.25, 1.25, 1.5))
        for step in range(10_000, 10_100):
            op([param], [grad], [m], [v], step, beta1=0.999)
        return torch.stack([param, m, v]).float().mean(1)

    assert means(ops.adamw, torch.bfloat16).tolist() == [1.5, 1.25, 1.5]
    expected = means(ops.adamw, torch.float32)
    # A mean of 4,096 walks of 100 steps has a standard deviation of 0.0005.
    assert_same(means(ops.stochastic_adamw, torch.bfloat16), expected, rtol=0, atol=0.002)


@pytest.mark.long
def test_clip_grad_norm():
    clip_grad_norm = load_part("clip_grad_norm").clip_grad_norm
    for limit in (0.5, 1000.0):
        params, grads = tensors(), tensors()
        for each, grad in zip(params, grads, strict=True):
            each.grad = grad.clone()
        assert_same(clip_grad_norm(grads, limit), torch.nn.utils.clip_grad_norm_(params, limit))
        assert_same(grads, [each.grad for each in params])
