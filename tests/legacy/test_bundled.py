"""The bundled ops under their legacy names."""

import json
import runpy

import pytest
import torch

from opwright import LegacyError
from support.bundled import each_case
from support.layers import each_layer
from support.nested import results_and_gradients, tensors_in
from support.projects import ROOT, shared_file
from support.tensors import assert_same, gradients, leaf

RENAMED = {
    "add": "elementwise_add",
    "subtract": "elementwise_sub",
    "multiply": "elementwise_mul",
    "divide": "elementwise_div",
    "matmul": "matmul_v2",
    "embedding": "lookup_table_v2",
    "sum": "reduce_sum",
    "mean": "reduce_mean",
    "max": "reduce_max",
    "reshape": "reshape2",
    "transpose": "transpose2",
    "cross_entropy_with_softmax": "softmax_with_cross_entropy",
}


def assert_runs_as_legacy(ops, name, inputs, attributes):
    op_type = RENAMED.get(name, name)
    signature, function = ops.legacy.signature(op_type), getattr(ops, name)

    def as_legacy(*inputs):
        slots = dict(zip(signature.inputs, inputs, strict=True))
        results = ops.legacy.run(
            op_type, slots, dict(zip(signature.attrs, attributes, strict=False))
        )
        count = len(tensors_in(function(*inputs, *attributes)))
        return tensors_in([results[slot] for slot in signature.outputs])[:count]

    if any(each.requires_grad for each in tensors_in(inputs)):
        expected = results_and_gradients(lambda *xs: function(*xs, *attributes), inputs)
        assert_same(results_and_gradients(as_legacy, inputs), expected)
    else:
        assert_same(as_legacy(*inputs), [function(*inputs, *attributes)])


@each_case()
def test_each_formula(ops, case):
    assert_runs_as_legacy(ops, case.name, case.inputs(requires_grad=True), case.attributes)


@each_layer()
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_each_layer(ops, layer):
    assert_runs_as_legacy(ops, layer.name, layer.inputs(), layer.attributes)


def test_forward_signatures_are_paddles(ops):
    recorded = json.loads(shared_file("reference/argument-mappings.json").read_text())
    # Our rms_norm has fewer arguments, and the old `mean` is `mean_all` there.
    types = {each for each in ops.legacy.op_types() if "grad" not in each} - {"rms_norm", "mean"}
    assert len(types & recorded.keys()) > 10
    for op_type in types & recorded.keys():
        ours = ops.legacy.signature(op_type)
        listed = [ours.kernel, *map(list, (ours.inputs, ours.attrs, ours.outputs))]
        assert listed == list(recorded[op_type][0].values())


@pytest.mark.parametrize("name", ["attention", "decoder", "llama_mlp", "mlp", None])
def test_programs(ops, monkeypatch, capsys, name):
    given = [str(shared_file(f"reference/legacy-programs/{name}.json"))] if name else []
    monkeypatch.setattr("sys.argv", ["legacy_program.py", *given])
    runpy.run_path(str(ROOT / "examples" / "legacy_program.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) <= 1e-5


@pytest.fixture
def out(ops):
    return lambda op_type, attrs=None, **inputs: ops.legacy.run(op_type, inputs, attrs)["Out"]


@pytest.mark.parametrize(
    ("op_type", "function"),
    [
        ("elementwise_sub", torch.sub),
        ("elementwise_pow", torch.pow),
        ("equal", torch.eq),
        ("not_equal", torch.ne),
    ],
)
def test_axis_lines_up_the_smaller_operand(out, op_type, function):
    x, y = torch.arange(27.0).view(3, 3, 3) % 4, torch.arange(3.0)
    for axis, aligned in ((0, y[:, None, None]), (1, y[:, None]), (-1, y), (-2, y[:, None])):
        attrs = {"axis": axis, "force_cpu": True}
        assert_same(out(op_type, attrs, X=[x], Y=[y]), [function(x, aligned)])
        assert_same(out(op_type, attrs, X=[y], Y=[x]), [function(aligned, x)])


def test_gradient_ops_return_the_inputs_shapes(ops):
    x, y = leaf(3, 3), leaf(3)
    result, *expected = gradients(lambda x, y: x / y[:, None], x, y)
    grad = torch.linspace(0.5, 2, 9).view(3, 3).double()
    inputs = {"X": [x], "Y": [y], "Out": [result], "Out@GRAD": [grad]}
    results = ops.legacy.run("elementwise_div_grad", inputs, {"axis": 0})
    assert_same(results, {"X@GRAD": expected[:1], "Y@GRAD": expected[1:]})


def test_reductions(out):
    x = torch.arange(6, dtype=torch.int32).view(2, 3)
    assert out("reduce_sum", {"dim": [0], "reduce_all": True, "keep_dim": True}, X=[x])[
        0
    ].tolist() == [[15]]
    assert_same(
        out("reduce_sum", {"dim": [1], "out_dtype": 6, "in_dtype": 2}, X=[x]), [x.double().sum(1)]
    )
    assert_same(out("reduce_mean", {"dim": [0], "out_dtype": 5}, X=[x]), [x.float().mean(0)])
    assert out("reduce_max", {"dim": [0], "reduce_all": True}, X=[x]) == [5]
    assert out("mean", X=[x.float()]) == [2.5]


def test_attributes_that_arrive_as_tensors(ops, out):
    x, one, two = torch.arange(6.0), torch.tensor([1]), torch.tensor([2])
    assert_same(
        out("scale", {"scale": 9.0, "bias": 1.0}, X=[x], ScaleTensor=[two], BiasTensor=[]),
        [x * 2 + 1],
    )
    assert out("reshape2", {"shape": [6]}, X=[x], Shape=[torch.tensor([3, 2])])[0].shape == (3, 2)
    both = {"X": [x], "Shape": [torch.tensor([3, 2])], "ShapeTensor": [two, -one]}
    assert out("reshape2", **both)[0].shape == (2, 3)
    assert ops.legacy.signature("reshape2", both).attrs == ("ShapeTensor",)
    assert ops.legacy.signature("scale", ["BiasTensor"]).attrs[:2] == ("scale", "BiasTensor")
    assert out("concat", {"axis": 0}, X=[x[None], x[None]], AxisTensor=[one])[0].shape == (1, 12)
    assert out("slice", {"axes": [0], "ends": [two]}, Input=[x], StartsTensorList=[one]) == [1]
    assert [len(each) for each in out("split", {"num": 3, "sections": []}, X=[x])] == [2, 2, 2]


def test_cast_and_an_older_dropout(out):
    x = torch.ones(2)
    assert out("cast", {"in_dtype": 0, "out_dtype": 22}, X=[x])[0].dtype == torch.bfloat16
    assert_same(out("dropout", {"dropout_prob": 0.25, "is_test": True}, X=[x]), [x * 0.75])


X = torch.ones(2, 2)
BAD_CALLS = [
    ("matmul_v3", {}, {}, "did you mean `matmul_v2`"),
    ("sum", {"X": [X]}, {}, "has the type `reduce_sum`"),
    ("softmax_double_grad", {}, {}, "exclude list"),
    ("matmul_v2", {"X": [X], "Y": [X]}, {"transpose_y": True}, "did you mean `trans_y`"),
    ("elementwise_add", {"X": [X], "Y": [X]}, {"axsi": 0}, "did you mean `axis`"),
    ("elementwise_add", {"X": [X], "Y": [X[0]]}, {"axis": 2}, "does not fit"),
    ("reduce_sum", {"X": [X]}, {"reduce_all": "false"}, "must be of type bool"),
    ("cos", {"x": [X]}, {}, "no input `x`; did you mean `X`"),
    ("cos", {"X": []}, {}, "needs the input `X`"),
    ("cos", {"X": [X, X]}, {}, "one tensor, not 2"),
    ("softmax", {"X": [X], "axis": [X]}, {}, "that is an attribute"),
    ("mean", {"X": [X]}, {"axis": [0]}, "no attribute `axis`"),
    ("cast", {"X": [X]}, {}, "needs the attribute `out_dtype`"),
    ("cast", {"X": [X]}, {"out_dtype": 7}, "7 is not the code of a dtype"),
    ("scale", {"X": [X], "ScaleTensor": [X]}, {}, "one number, not 4"),
    ("scale", {"X": [X], "ScaleTensor": [leaf(1)]}, {}, "gets no gradient"),
]


@pytest.mark.parametrize(("op_type", "inputs", "attrs", "message"), BAD_CALLS)
def test_bad_calls_raise(ops, op_type, inputs, attrs, message):
    with pytest.raises(LegacyError, match=message):
        ops.legacy.run(op_type, inputs, attrs)
