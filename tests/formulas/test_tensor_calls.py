"""What a tensor formula does with bad arguments, empty tensors, and values at the edges."""

import pytest
import torch

from support import tensor_ops as plain
from support.nested import results_and_gradients
from support.tensors import allocations, assert_same, leaf

# These stay on the CPU, since a bad index on a GPU ends the process's use of it.
pytestmark = pytest.mark.xdist_group("tensor_ops")
NAN, INF = torch.nan, torch.inf


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("silu_and_mul", [ones(2, 7)], r"`x` of shape \[2, 7\], which is not a multiple of 2"),
        ("quantize", [torch.ones(2, 100)], "`x` of shape .*not a multiple of 128"),
        ("quantize", [torch.ones(2, 4), 0], "group"),
        ("quantize", [torch.ones(2, 4), -2], "group"),
        ("rms_norm", [ones(2, 3), ones(4)], r"`weight` of shape \[4\]"),
        ("rms_norm", [ones(2, 3), ones(3).half()], "`weight`"),
        ("rms_norm", [ones(), ones(1)], "`x`"),
        ("unit", [ones(2, 3).cfloat()], "complex64|ComplexFloat"),
        ("cross_entropy", [ones(2, 3), ones(2)], "`label`"),
        ("cross_entropy", [ones(2, 3), torch.tensor([0, 3])], "`label` is 3, .* out of range"),
        ("cross_entropy", [ones(2, 3), torch.tensor([-1, 0])], "`label` is -1, .* out of range"),
        ("lookup", [ones(0, 3), torch.tensor([0])], "`ids` is 0, .* out of range"),
        ("row_extremes", [ones(2, 0)], "is empty"),
    ],
)
def test_refusals(tensor_ops, name, arguments, message):
    with pytest.raises((RuntimeError, IndexError), match=f"{name}.*({message})"):
        getattr(tensor_ops, name)(*arguments)


def test_compiled_code_checks_an_index(tensor_ops, on_cpu):
    compiled = torch.compile(tensor_ops.cross_entropy, fullgraph=True)
    assert compiled(ones(2, 3), torch.tensor([-100, 2]))[0] == 0
    with pytest.raises((RuntimeError, IndexError), match="`label` is 3"):
        compiled(ones(2, 3), torch.tensor([0, 3]))


def test_a_bad_index_is_found_before_anything_is_written(tensor_ops, on_cpu):
    x = ones(3, 2, 4)
    with pytest.raises(IndexError, match="`position` is 9"):
        tensor_ops.rotate_(x, torch.tensor([0, 1, 9]), ones(2, 2), ones(2, 2))
    assert (x == 1).all()


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)], ids=str)
def test_empty_tensors(tensor_ops, shape):
    arguments = [leaf(*shape), leaf(shape[1])]
    assert_same(*(results_and_gradients(op.rms_norm, arguments) for op in (tensor_ops, plain)))
    assert_same(tensor_ops.batch_statistics(arguments[0])[0], arguments[0].mean(0))
    assert_same(tensor_ops.kl_divergence(arguments[0], arguments[0]), ones(shape[0]) * 0)


def test_ties_and_nans_follow_amax(tensor_ops):
    x = torch.tensor([[1, 3, 3, -2], [1, NAN, 5, NAN], [-INF] * 4]).double().repeat(1, 9)
    reference = plain.case("row_extremes")[0]
    found, expected = (
        results_and_gradients(op, [x.requires_grad_()])
        for op in (tensor_ops.row_extremes, reference)
    )
    assert_same(found, expected)


def test_infinite_logits(tensor_ops):
    logits = torch.tensor([[0, -INF, 1], [-INF] * 3, [INF, 0, 0], [NAN, 0, 0]]).double()
    label = torch.tensor([0, -100, 1, -100])
    loss, gradient = results_and_gradients(
        tensor_ops.cross_entropy, [logits.requires_grad_(), label]
    )
    assert_same(loss[[0, 2]], (logits.logsumexp(-1) - logits[:, 0].nan_to_num(0, 0))[[0, 2]])
    assert not loss[[1, 3]].any()
    assert not gradient[[1, 3]].any()
    assert gradient[0].isfinite().all()


def test_more_than_2_to_the_31_elements(tensor_ops):
    storage = torch.empty(2**31 + 64, dtype=torch.uint8)  # few of its pages are touched
    rows = storage.as_strided((3, 5), (2**30 + 8, 1)).copy_(torch.arange(15).view(3, 5))
    assert tensor_ops.row_extremes(rows)[0].tolist() == [4, 9, 14]
    count = 2**31 + 5
    average = tensor_ops.batch_statistics(torch.tensor([[3.0]]).expand(count // 64, 64))[0]
    assert (average == 3).all()


def test_no_temporary_is_as_large_as_an_input(tensor_ops):
    arguments = [leaf(*shape, dtype=torch.float32) for shape in ((512, 256), (256,), (256,))]
    cotangent = torch.ones(512, 256)
    sizes = allocations(
        lambda: torch.autograd.grad(tensor_ops.layer_norm(*arguments), arguments, cotangent)
    )
    saved_for_each_row = [512 * 4] * 2
    assert [each for each in sizes if each > 1024] == [512 * 1024, *saved_for_each_row, 512 * 1024]
