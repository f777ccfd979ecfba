"""The bundled ops that are not formulas, in every mode that torch has."""

import io

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from opwright.runtime.calling.values import map_tensors
from support.layers import LAYERS, each_layer
from support.nested import (
    assert_rounds_from_float64,
    of_flat_tensors,
    results_and_gradients,
    tensors_in,
)
from support.tensors import FLOATS, assert_same

pytestmark = pytest.mark.usefixtures("on_device")

ONE_OF_EACH = list({layer.name: layer for layer in LAYERS}.values())


@each_layer()
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_values_and_gradients(ops, layer, dtype):
    inputs = layer.inputs(dtype)
    assert_rounds_from_float64(layer.ours(ops), layer.theirs, inputs, dtype, roundings=2)
    if layer.name != "cast":
        assert {each.dtype for each in tensors_in(layer.ours(ops)(*inputs))} == {dtype}


@each_layer()
def test_opcheck(ops, layer):
    op = getattr(torch.ops.opwright_ops, layer.name).default
    torch.library.opcheck(op, (*layer.inputs(), *layer.attributes))


@each_layer()
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_gradcheck(ops, layer):
    inputs = layer.inputs()
    function, tensors = of_flat_tensors(layer.ours(ops), inputs), tensors_in(inputs)
    assert gradcheck(function, tensors)
    assert gradgradcheck(function, tensors, fast_mode=True)


@each_layer(lambda layer: len(tensors_in(layer.inputs())) > 1)
def test_each_gradient_alone(ops, layer):
    inputs = layer.inputs()
    for wanted in [each for each in tensors_in(inputs) if each.requires_grad]:
        alone = map_tensors(lambda x, w=wanted: x.detach().requires_grad_(x is w), inputs)
        assert_same(*(results_and_gradients(f, alone)[-1] for f in (layer.ours(ops), layer.theirs)))


@each_layer()
def test_vmap_of_each_tensor_and_of_all(ops, layer):
    samples = [tensors_in(layer.inputs()) for _ in range(3)]
    function, count = of_flat_tensors(layer.ours(ops), layer.inputs()), len(samples[0])
    for batched in {tuple(range(count)), *((index,) for index in range(count))}:
        rows = [[(s if i in batched else samples[0])[i] for i in range(count)] for s in samples]
        stacked = [
            torch.stack(each, -1) if i in batched else each[0]
            for i, each in enumerate(zip(*rows, strict=True))
        ]
        in_dims = tuple(-1 if index in batched else None for index in range(count))
        expected = tuple(map(torch.stack, zip(*(function(*row) for row in rows), strict=True)))
        assert_same(torch.vmap(function, in_dims)(*stacked), expected)


@each_layer(lambda layer: layer.name != "cast")
def test_per_sample_gradients(ops, layer):
    inputs = layer.inputs()
    wanted = tuple(i for i, each in enumerate(tensors_in(inputs)) if each.requires_grad)
    samples = [tensors_in(layer.inputs()) for _ in range(2)]
    stacked = [torch.stack(each).detach() for each in zip(*samples, strict=True)]

    def gradients(function):
        flat = of_flat_tensors(function, inputs)
        return torch.func.grad(lambda *xs: sum(out.sin().sum() for out in flat(*xs)), wanted)

    expected = [gradients(layer.theirs)(*sample) for sample in samples]
    assert_same(
        torch.vmap(gradients(layer.ours(ops)))(*stacked),
        tuple(map(torch.stack, zip(*expected, strict=True))),
    )


@each_layer()
def test_meta_tensors(ops, layer):
    inputs = layer.inputs(torch.bfloat16)
    real, meta = (
        results_and_gradients(layer.ours(ops), each)
        for each in (inputs, map_tensors(lambda x: x.to("meta"), inputs))
    )
    assert [(x.shape, x.dtype) for x in meta] == [(x.shape, x.dtype) for x in real]


class Everything(torch.nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.layers = [layer for layer in ONE_OF_EACH if layer.name != "cast"]
        self.functions = [layer.ours(ops) for layer in self.layers]

    def inputs(self):
        return [layer.inputs(torch.float32) for layer in self.layers]

    def forward(self, *inputs):
        return [function(*each) for function, each in zip(self.functions, inputs, strict=True)]


@pytest.mark.parametrize("options", [{}, {"backend": "aot_eager", "dynamic": True}], ids=str)
def test_compile(ops, options):
    model = Everything(ops)
    inputs, compiled = model.inputs(), torch.compile(model, fullgraph=True, **options)
    assert_same(results_and_gradients(compiled, inputs), results_and_gradients(model, inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_export_survives_saving_and_decomposing(ops, strict):
    model, file = Everything(ops), io.BytesIO()
    torch.export.save(torch.export.export(model, tuple(model.inputs()), strict=strict), file)
    program, inputs = torch.export.load(file), model.inputs()
    for each in (program, program.run_decompositions()):
        assert_same(tensors_in(each.module()(*inputs)), tensors_in(model(*inputs)))


def test_checkpointing_and_compiled_autograd(ops):
    model = Everything(ops)
    inputs = model.inputs()
    expected = results_and_gradients(model, inputs)

    def checkpointed(*inputs):
        return torch.utils.checkpoint.checkpoint(model, *inputs, use_reentrant=False)

    assert_same(results_and_gradients(checkpointed, inputs), expected)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        assert_same(results_and_gradients(model, inputs), expected)


@each_layer(lambda layer: layer in ONE_OF_EACH)
def test_inference_mode(ops, layer):
    with torch.inference_mode():
        inputs = map_tensors(torch.Tensor.detach, layer.inputs())
        assert_same(tensors_in(layer.ours(ops)(*inputs)), tensors_in(layer.theirs(*inputs)))
