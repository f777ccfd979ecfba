"""The MLP, mixture, state space and weight-only layers of examples/llm_ops, against plain torch."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from support.llm_ops import load_part
from support.nested import assert_rounds_from_float64
from support.tensors import assert_same

pytestmark = [pytest.mark.xdist_group("llm_ops"), pytest.mark.usefixtures("on_cpu")]


def trained(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_twins(ours, plain, *inputs):
    assert_rounds_from_float64(ours, plain, inputs, torch.float32)


@pytest.mark.long
def test_gated_mlp():
    gated_mlp = load_part("gated_mlp").gated_mlp

    def plain(activate, x, gate, up, down):
        return (activate(x @ gate.T) * (x @ up.T)) @ down.T

    gelu = partial(functional.gelu, approximate="tanh")
    for name, activate in (("silu", functional.silu), ("gelu_tanh", gelu)):
        inputs = trained((3, 19, 24), (70, 24), (70, 24), (24, 70))
        assert_twins(partial(gated_mlp, activation=name), partial(plain, activate), *inputs)


@pytest.mark.long
def test_dropout_add_rms_norm():
    op = load_part("dropout_add_rms_norm").dropout_add_rms_norm
    x, residual, weight = trained((40, 250), (40, 250), 250)

    def ours(*inputs, p=0.25):
        torch.manual_seed(1)
        return op(*inputs, p)

    def plain(x, residual, weight):
        total = x * is_kept / 0.75 + residual
        return functional.rms_norm(total, [250], weight, 1e-6), total

    is_kept = ours(torch.ones_like(x), torch.zeros_like(x), weight)[1] != 0
    assert is_kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert len(is_kept.unique(dim=0)) == len(x)
    assert_twins(ours, plain, x, residual, weight)
    assert_same(ours(x, residual, weight, p=1.0)[1], residual)
    with pytest.raises(ValueError, match="`p` must lie between 0 and 1"):
        ours(x, residual, weight, p=1.5)


@pytest.mark.long
def test_route():
    route = load_part("route").route

    def plain(logits, k, bias, scoring, renormalise):
        score = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
        expert = (score if bias is None else score + bias).topk(k).indices
        weight = score.gather(-1, expert)
        return weight / weight.sum(-1, keepdim=True) if renormalise else weight, expert

    for bias in (None, torch.randn(20) / 5):
        for scoring, renormalise in (("softmax", False), ("softmax", True), ("sigmoid", True)):
            options = {"k": 3, "bias": bias, "scoring": scoring, "renormalise": renormalise}
            assert_twins(partial(route, **options), partial(plain, **options), *trained((37, 20)))


@pytest.mark.long
def test_permute_and_unpermute():
    ops, expert = load_part("permute", "unpermute"), torch.randint(1, 6, (37, 3))

    def permute(x):
        order = expert.flatten().argsort(stable=True)
        return x[order // 3], order.argsort().view(37, 3), expert.flatten().bincount(minlength=7)

    x, rows, weight = trained((37, 20), (111, 20), (37, 3))
    assert_twins(lambda x: ops.permute(x, expert, 7), permute, x)
    place = permute(x)[1]
    assert_twins(
        lambda rows, weight: ops.unpermute(rows, place, weight),
        lambda rows, weight: torch.einsum("tkd,tk->td", rows[place], weight),
        rows,
        weight,
    )
    with pytest.raises(IndexError):
        ops.permute(x, expert, 5)


@pytest.mark.long
def test_causal_conv():
    causal_conv = load_part("causal_conv").causal_conv

    def plain(x, weight, bias=None, start=None, activate=False):
        padded = functional.pad(x, (3, 0)) if start is None else torch.cat([start, x], -1)
        out = functional.conv1d(padded, weight[:, None], bias, groups=len(weight))
        return functional.silu(out) if activate else out, padded[..., -3:]

    for length in (37, 1):
        inputs = trained((2, 5, length), (5, 4), 5, (2, 5, 3))
        assert_twins(causal_conv, plain, *inputs[:2])
        assert_twins(partial(causal_conv, activate=True), partial(plain, activate=True), *inputs)


def recurrence(u, step, a, b, c, state):
    outputs = []
    for t in range(u.shape[-1]):
        now = step[..., t, None]
        state = (now * a).exp() * state + now * u[..., t, None] * b[:, None, :, t]
        outputs.append((state * c[:, None, :, t]).sum(-1))
    return torch.stack(outputs, -1), state


@pytest.mark.long
def test_selective_scan():
    selective_scan = load_part("selective_scan").selective_scan
    u, delta, gate = trained(*[(2, 5, 37)] * 3)
    b, c, skip, bias, start = trained((2, 6, 37), (2, 6, 37), 5, 5, (2, 5, 6))
    a, step = (-torch.rand(5, 6)).requires_grad_(), torch.rand_like(u, requires_grad=True)

    def plain(u, delta, a, b, c, skip, gate, bias, start):
        y, last = recurrence(u, functional.softplus(delta + bias[:, None]), a, b, c, start)
        return (y + skip[:, None] * u) * functional.silu(gate), last

    assert_twins(selective_scan, partial(recurrence, state=0), u, step, a, b, c)
    ours = partial(selective_scan, positive=True)
    assert_twins(ours, plain, u, delta, a, b, c, skip, gate, bias, start)


@pytest.mark.long
def test_int8_weights():
    ops, weight = load_part("to_int8", "int8_linear"), torch.randn(37, 96)
    weight[0] = 0
    q, scale = ops.to_int8(weight)
    assert q.abs().amax(1).tolist() == [0] + [127] * 36
    assert ((q * scale[:, None] - weight).abs() <= 0.5001 * scale[:, None]).all()
    for rows in (1, 40):  # a generated kernel, and the BLAS
        assert_twins(
            lambda x, scale, bias: ops.int8_linear(x, q, scale, bias),
            lambda x, scale, bias: functional.linear(x, q * scale[:, None], bias),
            *trained((rows, 96), 37, 37),
        )


@pytest.mark.long
def test_int4_weights():
    ops, weight = load_part("to_int4", "int4_linear"), torch.randn(37, 96)
    weight[0] = 3
    q, scale, low = ops.to_int4(weight)
    codes = torch.stack([q % 16, q // 16], -1).view(37, 3, 32)

    def restored(scale, low):
        return codes * scale[..., None] + low[..., None]

    assert (codes[1:].amin(-1) == 0).all()
    assert (codes[1:].amax(-1) == 15).all()
    assert ((restored(scale, low) - weight.view_as(codes)).abs() <= 0.5001 * scale[..., None]).all()
    for rows in (1, 40):
        assert_twins(
            lambda x, scale, low, bias: ops.int4_linear(x, q, scale, low, bias),
            lambda x, scale, low, bias: functional.linear(x, restored(scale, low).flatten(1), bias),
            *trained((rows, 96), (37, 3), (37, 3), 37),
        )
    with pytest.raises(RuntimeError, match="group"):
        ops.to_int4(weight, 3)
