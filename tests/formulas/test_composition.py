"""A formula that calls another means what the two ops would mean if Python composed them."""

import pytest
import torch
from torch.nn import functional

from opwright.project import open_project
from opwright.testing.evaluator.formulas import evaluate
from support.nested import decomposed, results_and_gradients
from support.projects import ROOT
from support.tensors import assert_same, gradients, leaf

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("meanings")]


def leaves(*shapes):
    return [leaf(*shape, dtype=torch.float32) for shape in shapes]


def fake_quantize(ops, x, s):
    return ops.ste(x / s) * s


def nested(ops, x, s):
    return fake_quantize(ops, fake_quantize(ops, x, s) * x, s) * x.round()


def clipped_twice(ops, x, s):
    return (ops.clip_gradient(x) + ops.clip_gradient(x)) * s


def peaks(ops, x, weight):
    return (ops.soft_peak(x * 2, weight) ** 2).sum(1)


COMPOSED = [
    (fake_quantize, [(4, 5), (5,)]),
    (nested, [(4, 5), (4, 1)]),
    (clipped_twice, [(4, 5), (5,)]),
    (peaks, [(2, 3, 5), (5,)]),
]
composed = pytest.mark.parametrize(("plain", "shapes"), COMPOSED, ids=lambda value: "")


@pytest.fixture(scope="module")
def oracle():
    library = open_project(ROOT / "tests" / "fixtures" / "meanings").generate().library
    ops = {op.name: op for op in library.ops}

    def evaluated(name, *inputs):
        return evaluate(ops[name], dict(zip(ops[name].passable, inputs, strict=False)), ops).outputs

    return evaluated


def test_a_straight_through_gradient(meanings):
    x = torch.tensor([0.3, 2.6], requires_grad=True)
    assert torch.autograd.grad(meanings.fake_quantize(x, 0.5).sum(), x)[0].tolist() == [1, 1]


@composed
def test_a_callee_has_the_gradient_of_its_backward_entry(meanings, oracle, plain, shapes):
    inputs, ours = leaves(*shapes), getattr(meanings, plain.__name__)
    expected = gradients(lambda *given: plain(meanings, *given), *inputs)
    close = {"rtol": 1e-4, "atol": 1e-4}
    assert_same(gradients(ours, *inputs), expected, **close)
    assert_same(decomposed(lambda *given: gradients(ours, *given), *inputs), expected, **close)
    found = gradients(lambda *given: oracle(plain.__name__, *given)[0], *inputs)
    assert_same(found, expected, check_dtype=False, **close)


@pytest.mark.parametrize(("plain", "shapes"), [COMPOSED[1], COMPOSED[3]], ids=lambda value: "")
def test_the_second_order_and_forward_mode_follow_the_entry(meanings, plain, shapes):
    def derivatives(function):
        first = torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), inputs)
        return *second, torch.func.jvp(function, tuple(inputs), tuple(map(torch.cos, inputs)))[1]

    inputs = leaves(*shapes)
    expected = derivatives(lambda *given: plain(meanings, *given))
    for found, wanted in zip(derivatives(getattr(meanings, plain.__name__)), expected, strict=True):
        assert_same(found, wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


def test_an_entry_that_invokes_a_formula_and_leaves_out_a_gradient(meanings):
    x, y = leaves((3,), (3,))
    assert_same(torch.autograd.grad(meanings.reversed(x, y.detach()).sum(), x)[0], -6 * x)
    with pytest.raises(RuntimeError, match="`y`"):
        meanings.reversed(x, y).sum().backward()


def test_an_entry_that_clips_raises_if_its_result_was_broadcast(meanings):
    with pytest.raises(RuntimeError, match="`clip_gradient` is not linear"):
        gradients(meanings.clipped_twice, *leaves((5,), (4, 5)))


def test_axes_and_prefixes_say_which_is_meant(meanings, oracle):
    x = torch.randn(3, 4)
    expected = [
        *(x.softmax(1), x.softmax(0), x.flatten().softmax(0).view(3, 4), x - x.mean()),
        *(functional.gelu(x), x * (1.702 * x).sigmoid()),
    ]
    assert_same(meanings.with_axes(x), expected)
    assert_same(oracle("with_axes", x), expected)


@pytest.mark.parametrize("shape", [(2, 2), (3, 4)], ids=str)
def test_a_backward_formula_has_the_axes_of_a_hand_written_forward(meanings, oracle, shape):
    x, s = leaves(shape, shape[:1])
    expected = results_and_gradients(lambda x, s: x * s[:, None], [x, s])
    assert_same(results_and_gradients(meanings.scale_rows, [x, s]), expected)
    assert_same(
        oracle("scale_rows_grad", x, s, x),
        [x * s[:, None], (x * x).sum(1)],
        check_dtype=False,
        rtol=1e-6,
        atol=1e-6,
    )
