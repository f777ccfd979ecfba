"""The parts of the formula language that go beyond calling functions."""

import inspect
import math
import typing

import pytest
import torch
from torch.autograd import gradgradcheck

import opwright
from support.projects import entry, write_project
from support.tensors import assert_same, gradients, leaf, random

pytestmark = pytest.mark.usefixtures("on_device")


def test_each_output_has_its_own_dtype(samples):
    x, y = random((5,), torch.int32, positive=True), random((5,), torch.int32)
    assert_same(samples.several(x, y), (x.sqrt(), 2 * x * y, x > y))
    assert_same(samples.several(x, 1.5), (x.sqrt(), 3.0 * x, x > 1.5))


def test_a_formula_for_each_dtype_class(samples):
    x, y = torch.tensor([7, -7], dtype=torch.int32), torch.tensor([2, 2], dtype=torch.int32)
    assert_same(samples.by_class(x, y), x // y)
    assert_same(samples.by_class(x, y.float()), x / y)
    assert_same(samples.by_class(x > 0, y > 0), x < 0)


def test_dtypes_for_each_device(samples):
    x = torch.ones(1, dtype=torch.float16, device="cpu")
    with pytest.raises(
        NotImplementedError, match=r"(?s)no cpu kernel for float16.*cuda: .*float16"
    ):
        samples.by_class(x, x)


def test_listed_integers_stay_exact_until_a_float_is_needed(samples):
    x, y = torch.tensor([2**60 + 7, 0]), torch.tensor([2**60 + 1, 3])
    expected = (x - y) / 4, (x & 6) << 1, torch.where(x > 0.5, x, y), x * 4
    assert_same(samples.mixed(x, y), expected)
    x, y = torch.tensor([1, 200], dtype=torch.uint8), torch.tensor([2, 3], dtype=torch.uint8)
    assert_same(samples.mixed(x, y)[::3], ((x - y) / 4, x * 4))
    with pytest.raises(RuntimeError, match="negative integer powers"):
        samples.mixed(x, y, -1)


def test_conditions_count_and_attributes_keep_their_precision(samples):
    x, y = torch.tensor([-1.0, 0.1, 2.0]), torch.zeros(3)
    gap, bits, count, rest = samples.mixed(x, y)
    assert_same((gap, bits, count), (x.abs(), (x > 0.1).float(), (x > 0) * 3 + 2))
    assert_same(rest, x * 2.5e-7, rtol=1e-6, atol=0)
    assert_same(samples.mixed(x.half(), y.half())[1], (x.half() > 0.1).half())


def test_optional_tensors(samples):
    x, bias, keep = leaf(2, 3), leaf(3), random((2, 3), torch.bool)
    assert_same(samples.biased(x), 2 * x)
    assert_same(samples.biased(x, 1.5), x + 1.5)
    assert_same(samples.biased(x, keep=keep), 2 * x * keep)
    ours = gradients(lambda x, bias: samples.biased(x, bias, keep), x, bias)
    assert_same(ours, gradients(lambda x, bias: (x + bias) * keep, x, bias))
    assert gradgradcheck(lambda x: samples.biased(x, None, keep), x)


def test_a_branch_that_is_not_taken_gives_no_nan(tmp_path):
    spec = entry("where(x > 0, sqrt(x), 2 * x)", dtypes="float32", more="backward : auto")
    library = opwright.load(write_project(tmp_path, spec), package="branches")
    x = torch.tensor([-1.0, 0.0, 4.0], requires_grad=True)
    library.f(x).sum().backward()
    assert x.grad.tolist() == [2.0, 2.0, 0.25]


def test_keywords_as_names(samples):
    x, y = leaf(3), leaf(3)
    function = getattr(samples, "lambda")
    assert function is samples.lambda_
    ours = gradients(lambda x, y: function(class_=x, errno=y, lambda_=3.0, default=2), x, y)
    assert_same(ours, gradients(lambda x, y: (3 * x + 2) * y, x, y))
    assert_same(samples.lambda__(x.clone(), y, T=False, high=0.5), (2 * x + 1).clamp(max=0.5))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(gradients(compiled, x, y), gradients(function, x, y))


def test_wrappers_are_typed_and_documented(samples):
    assert samples.lambda_.__doc__.startswith('Keywords """ and \\ stay text. */ \\\n')
    assert "x * sigmoid(beta * x) * y" in samples.swish_gate.__doc__
    parameters = inspect.signature(samples.lambda_).parameters
    assert (parameters["note"].default, parameters["high"].default) == ('a,"b\\', math.inf)
    # An op named `float` does not hide the type.
    hints = typing.get_type_hints(samples.swish_gate)
    assert (hints["beta"], hints["return"]) == (float, torch.Tensor)
