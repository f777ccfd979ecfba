"""Inductor sees a formula as torch's own ops, and gets what the kernel gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._inductor.compile_fx import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import opwright
from support.bundled import each_case
from support.nested import decomposed
from support.projects import entry, output_of, write_project
from support.tensors import (
    FLOATS,
    INTEGERS,
    SPECIAL,
    assert_same,
    gradients,
    leaf,
    operands,
    shapes,
)

pytestmark = pytest.mark.usefixtures("on_device")


@each_case()
def test_values_and_gradients(ops, case):
    for dtype in (case.dtype, *[torch.bfloat16] * case.dtype.is_floating_point):
        inputs = case.inputs(dtype, requires_grad=True)

        def function(*tensors):
            ours = case.ours(ops)
            return gradients(ours, *tensors) if case.differentiable else ours(*tensors)

        assert_same(decomposed(function, *inputs), function(*inputs))


@settings(max_examples=40)
@given(data=st.data(), shape=shapes())
def test_any_layout_and_dtype(ops, data, shape):
    x, y = (data.draw(operands(shape, [*FLOATS, *INTEGERS, torch.bool])) for _ in range(2))
    number = data.draw(st.sampled_from([0.1, 3, True]))

    def function(x, y):
        return ops.multiply(x, y), ops.divide(number, y), ops.equal(ops.scale(x, 0, number), number)

    found, expected = decomposed(function, x, y, wholly=0 not in shape), function(x, y)
    assert_same(found, expected)
    for traced, real in zip(found, expected, strict=True):
        assert traced.squeeze().stride() == real.squeeze().stride() or not real.numel()


def test_attributes_absent_tensors_and_special_values(samples):
    x = torch.tensor(SPECIAL)
    for function in (
        lambda x: samples.swish_gate(x, 2, 0.3),
        lambda x: samples.biased(x, None, x > 1),
        lambda x: samples.several(x, x.flip(0)),
    ):
        assert_same(decomposed(function, x), function(x))


def test_what_inductor_would_get_wrong_stays_opaque(ops):
    def function(integers, complexes):
        return ops.elementwise_pow(integers, -1), ops.cos(complexes)

    traced = make_fx(function, select_decomp_table(), "fake")(torch.tensor([2]), torch.tensor([1j]))
    assert all(node.target.namespace == "opwright_ops" for node in list(traced.graph.nodes)[2:-1])


def test_a_call_that_stays_opaque_still_compiles(ops):
    x = torch.randn(3, 2, dtype=torch.complex64).T
    assert_same(torch.compile(ops.cos, fullgraph=True)(x), x.cos(), check_stride=True)


def test_a_chain_becomes_one_kernel_each_way(ops, samples, device):
    def chain(x, y):
        return ops.add(ops.gelu(samples.swish_gate(x, y, 0.5) * 2, True), ops.exp(y))

    x, y = leaf(4, 8), leaf(4, 8)
    found, codes = run_and_get_code(gradients, torch.compile(chain, fullgraph=True), x, y)
    assert_same(found, gradients(chain, x, y))
    launch = "cpp_pybinding(" if device == "cpu" else "async_compile.triton("
    assert [code.count(launch) for code in codes] == [1, 1]
    assert not any("= torch.ops.opwright_ops" in code for code in codes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_mask_is_saved_for_the_backward(tmp_path, dtype):
    expr = "where(abs(x - y) < 1, (x - y) ** 2, where(x * 2 >= y, x, y * y))"
    spec = entry(expr, "Tensor x, Tensor y", dtypes="float32, bfloat16", more="backward : auto")
    op = opwright.load(write_project(tmp_path, spec), package="branching").f
    compiled = torch.compile(op, fullgraph=True)
    x, y = (torch.randn(64, dtype=dtype, requires_grad=True) for _ in range(2))
    assert_same(gradients(compiled, x, y), gradients(op, x, y))
    result = compiled(x, y)
    saved = result.grad_fn.saved_tensors
    assert saved
    assert torch.bool not in [each.dtype for each in saved]


def test_ops_that_are_imported_before_inductor_decompose():
    output = output_of("""
        import sys, torch, opwright_ops
        assert "torch._inductor.lowering" not in sys.modules
        from torch._inductor.compile_fx import select_decomp_table
        print(torch.ops.opwright_ops.cos.default in select_decomp_table())
    """)
    assert output.strip() == "True"
