"""Exports to ONNX, and runs the result on onnxruntime."""

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from support import tensor_ops as cases
from support.deployment import Calling, everything, writing
from support.layers import each_layer
from support.nested import of_flat_tensors, tensors_in
from support.routes import on_onnxruntime
from support.tensors import assert_same

# onnxscript is slow to import, so one process does it.
pytestmark = pytest.mark.xdist_group("onnx")


def test_formulas_with_a_dynamic_batch(ops, tensor_ops):
    (model, inputs), batch = everything(ops, tensor_ops), {0: torch.export.Dim("batch", min=2)}
    run = on_onnxruntime(Calling(model), *inputs(4), dynamic_shapes=((batch, None, batch),))
    for given in map(inputs, (4, 7)):
        assert_same(run(*given), tensors_in(model(*given)))
    x, weight, label = inputs(4)
    with pytest.raises((Fail, InvalidArgument), match=r"[Oo]ut of (range|data bounds)"):
        run(x, weight, torch.full_like(label, -3))


def test_invoked_and_hand_written_ops_of_a_program_that_is_exported_already(ops, by_hand):
    def layers(x, weight):
        normed = ops.softmax(ops.layer_norm(x, weight[0]))
        out, _ = ops.fused_gemm_epilogue(normed, weight, weight[1], activation="relu")
        return ops.sum(by_hand.straight_through(out * 9), [0]), ops.softmax_(x * 2)

    inputs = torch.randn(3, 4), torch.randn(4, 4)
    exported = torch.export.export(Calling(layers), inputs)
    assert_same(on_onnxruntime(exported, *inputs)(*inputs), list(layers(*inputs)))


@pytest.mark.slow
def test_writes_and_lists(serving):
    def with_cache(x, y):
        serving.write_rows(cache := x.clone(), y[:2], torch.tensor([2, 0]))
        return cache, *writing(serving)(x, y)

    inputs = torch.rand(3, 4), torch.rand(3, 4)
    assert_same(on_onnxruntime(Calling(with_cache), *inputs)(*inputs), list(with_cache(*inputs)))


def test_a_form_in_place_and_a_float_from_a_dynamic_size(ops):
    def scaled(x):
        return ops.rms_norm(ops.relu_(x * 1), x[0], x.shape[0] ** -0.5)

    shapes = (({0: torch.export.Dim("batch", min=2)},),)
    run, x = (
        on_onnxruntime(Calling(scaled), torch.randn(4, 3), dynamic_shapes=shapes),
        torch.randn(16, 3),
    )
    assert_same(run(x), [scaled(x)])


def test_an_op_with_no_reference_is_named(by_hand):
    with pytest.raises(torch.onnx.OnnxExporterError, match="running_sum"):
        on_onnxruntime(Calling(by_hand.running_sum), torch.ones(3))


def assert_exports(function, arguments):
    call, tensors = (
        of_flat_tensors(function, arguments),
        [x.detach() for x in tensors_in(arguments)],
    )
    assert_same(on_onnxruntime(Calling(call), *tensors)(*tensors), list(call(*tensors)))


@pytest.mark.long
@pytest.mark.parametrize("name", cases.NAMES)
def test_each_tensor_formula(tensor_ops, name):
    assert_exports(getattr(tensor_ops, name), cases.case(name)[1])


@pytest.mark.long
@each_layer(lambda layer: layer.name != "cast")  # ONNX has no complex numbers
def test_each_layer(ops, layer):
    assert_exports(layer.ours(ops), layer.inputs(torch.float32))
