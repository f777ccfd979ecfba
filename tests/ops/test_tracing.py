"""Fake tensors, torch.compile, torch.export and compiled autograd."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from support.bundled import each_case
from support.tensors import COMMON_DTYPES, assert_same, gradients, leaf, operands, random, shapes

pytestmark = pytest.mark.usefixtures("on_device")


@each_case()
def test_opcheck(ops, case):
    namespace = torch.ops.opwright_ops
    inputs = case.inputs(requires_grad=True)
    torch.library.opcheck(getattr(namespace, case.name).default, (*inputs, *case.attributes))
    if case.in_place:
        inputs = (*case.inputs(), *case.attributes)
        torch.library.opcheck(getattr(namespace, f"{case.name}_").default, inputs)


def test_opcheck_of_other_overloads(ops, samples):
    x, y = leaf(2, 3, positive=True), leaf(3)
    torch.library.opcheck(torch.ops.opwright_ops.divide.Scalar_Tensor, (2, x))
    torch.library.opcheck(torch.ops.opwright_ops.divide_grad.default, (x, y, x))
    torch.library.opcheck(torch.ops.samples.several.default, (x, y))
    torch.library.opcheck(torch.ops.samples.biased.default, (x, None, x > 1))


@given(data=st.data(), shape=shapes(), symbolic=st.booleans())
def test_fake_results_have_the_real_layout(ops, data, shape, symbolic):
    inputs = [data.draw(operands(shape, COMMON_DTYPES)) for _ in range(2)]
    real = ops.multiply(*inputs)
    with FakeTensorMode(shape_env=ShapeEnv() if symbolic else None) as mode:
        fake = ops.multiply(*map(mode.from_tensor, inputs))
    assert (fake.dtype, fake.device, fake.shape) == (real.dtype, real.device, real.shape)
    if real.numel():
        assert all(fake.stride(d) == real.stride(d) for d in range(real.dim()) if real.size(d) > 1)


def test_meta_tensors(ops):
    x = torch.empty(4, 1, dtype=torch.int32, device="meta")
    out = ops.divide(x, torch.empty(5, device="meta", dtype=torch.int8))
    assert (out.shape, out.dtype, out.is_meta) == ((4, 5), torch.float32, True)
    assert ops.add_(x, torch.tensor(1, device="cpu")) is x
    with pytest.raises(RuntimeError, match="can't be cast"):
        ops.cos_(x)


def model(ops, samples):
    def forward(x, y):
        hidden = samples.swish_gate(x, y, 0.5) + samples.biased(x, y)
        ops.cos_(hidden[:, 1:])
        ops.multiply_(hidden, y)
        root, product, larger = samples.several(ops.exp(hidden), y.detach())
        return ops.where(larger, ops.divide(2, root), ops.scale(product, x.size(0)))

    return forward


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_once_for_all_sizes(ops, samples, backend):
    forward = model(ops, samples)
    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend=backend)
    for rows, columns, stance in ((3, 5, "default"), (8, 4, "fail_on_recompile")):
        x, y = leaf(columns, rows).T, leaf(columns)
        with torch.compiler.set_stance(stance):
            assert_same(gradients(compiled, x, y), gradients(forward, x, y))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_mutates_its_input(ops, backend):
    def step(x, y):
        ops.add_(x[1:], y)
        return ops.equal_(y, 1) + ops.cos_(x).sum()

    x, y = torch.randn(4), torch.ones(3)
    copies = x.clone(), y.clone()
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    assert_same((compiled(x, y), x, y), (step(*copies), *copies))


def test_sizes_that_depend_on_data(ops):
    def forward(x):
        chosen = x[x > 0]
        return ops.multiply(ops.add(chosen, chosen)[:, None], x).sum()

    x = torch.randn(9)
    assert_same(torch.compile(forward, fullgraph=True, backend="aot_eager")(x), forward(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(ops, samples, strict):
    forward = model(ops, samples)

    class Module(torch.nn.Module):
        def forward(self, x, y):
            return forward(x, y)

    inputs = random((3, 5), torch.float64), random((5,), torch.float64)
    dynamic = ({0: torch.export.Dim("rows")}, None)
    program = torch.export.export(Module(), inputs, dynamic_shapes=dynamic, strict=strict)
    assert torch.ops.samples.swish_gate.default in {node.target for node in program.graph.nodes}
    file = io.BytesIO()
    torch.export.save(program.run_decompositions(), file)
    file.seek(0)
    larger = random((7, 5), torch.float64), inputs[1]
    for each in (program, torch.export.load(file)):
        assert_same(each.module()(*larger), forward(*larger))


def test_compiled_autograd(ops, samples):
    counter = CompileCounterWithBackend("aot_eager")

    def loss(x, y, beta):
        hidden = ops.cos_(samples.swish_gate(x, y, beta))
        return ops.divide(ops.exp(hidden), beta).sum() + samples.several(x * x, y)[1].sum()

    for beta in (1.5, 2.5, 2):
        x, y = leaf(2, 3), leaf(3)
        expected = torch.autograd.grad(loss(x, y, beta), (x, y))
        with compiled_autograd._enable(torch.compile(backend=counter, fullgraph=True)):
            loss(x, y, beta).backward()
        assert_same((x.grad, y.grad), expected)
    assert counter.frame_count >= 1


def test_subclasses_and_modes_see_the_op(ops):
    seen = []

    class Subclass(torch.Tensor):
        pass

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class Dispatches(TorchDispatchMode):
        __torch_dispatch__ = Functions.__torch_function__

    x = torch.ones(2)
    assert type(ops.cos(x.as_subclass(Subclass))) is Subclass
    for mode in (Functions, Dispatches):
        with mode():
            ops.add(x, 1)
    assert seen == [torch.ops.opwright_ops.add.Tensor_Scalar] * 2
    assert_same(torch.fx.symbolic_trace(lambda x: ops.add(x, 2))(x), x + 2)
