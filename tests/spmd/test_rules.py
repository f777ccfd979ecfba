"""The engine and the rules, with no DTensor."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opwright.spmd import TensorSpec, infer
from support.paddle_ops import OPS, values_for
from support.projects import ROOT, assert_one_mistake, entry, output_of, run_cli
from support.simulation import assert_sound


def spec(mapping, partial=(), kind="sum"):
    return TensorSpec((8,) * len(mapping), mapping, partial, kind)


def layouts(specs):
    return [(list(each.dims_mapping), list(each.partial)) for each in specs if each]


# x, y and the flags; what x and y become; the bias and the output; and where those are Partial.
GEMMS = [
    ([1, 0], [0, -1], "", [1, 0], [0, -1], [-1], [1, -1], [0]),
    ([1, 0], [-1, -1], "", [1, 0], [0, -1], [-1], [1, -1], [0]),
    ([-1, -1], [1, 0], "", [-1, 1], [1, 0], [0], [-1, 0], [1]),
    ([1, -1, -1, 0], [-1, -1], "", [1, -1, -1, 0], [0, -1], [-1], [1, -1, -1, -1], [0]),
    ([1, -1, -1, 0], [-1, -1], "x", [1, -1, -1, 0], [-1, -1], [-1], [1, -1, 0, -1], []),
    ([-1] * 4, [1, 0], "y", [-1, -1, -1, 0], [1, 0], [1], [-1, -1, -1, 1], [0]),
    ([-1, -1, 0, 1], [1, 0], "xy", [-1, -1, 0, 1], [-1, 0], [-1], [-1, -1, 1, -1], [0]),
    ([-1, 1], [1], "", [-1, 1], [1], [-1], [-1], [1]),
    ([-1], [-1, 1], "", [-1], [-1, 1], [1], [1], []),
]


@pytest.mark.parametrize("row", GEMMS, ids=str)
def test_gemm_epilogue_counts_its_bias_once(row):
    x, y, flags, new_x, new_y, bias, out, partial = row
    inputs = [spec(x), spec(y), TensorSpec((8 if len(y) > 1 else 1,), (-1,))]
    attrs = {"trans_x": "x" in flags, "trans_y": "y" in flags, "activation": "none"}
    plan = infer("FusedGemmEpilogueInferSpmd", (2, 2), inputs, attrs)
    expected = [(new_x, []), (new_y, []), (bias, partial), (out, partial)]
    assert layouts([*plan.inputs, *plan.outputs]) == expected
    plan = infer("FusedGemmEpilogueInferSpmd", (2, 2), inputs, {**attrs, "activation": "relu"})
    assert not any(each.partial for each in (*plan.inputs, *plan.outputs))


def test_conflicts_and_several_mesh_dims():
    plan = infer("ElementwiseBinaryInferSpmd", (2, 2, 2), [spec([(0, 1), -1]), spec([2, 0])])
    assert layouts([*plan.inputs, *plan.outputs]) == [([(0, 1), -1], [])] * 3


def test_partial_inputs_wait_only_where_the_op_is_linear():
    x, y = spec([-1, -1], [0]), spec([-1, -1], [0, 1])
    plan = infer("MatmulInferSpmd", (2, 2), [x, y])
    assert [each.partial for each in (*plan.inputs, *plan.outputs)] == [(0,), (1,), (0, 1)]
    assert infer("SoftmaxInferSpmd", (2, 2), [y]).inputs[0].partial == ()
    plan = infer("ReductionMeanInferSpmdDynamic", (2, 2), [spec([1, -1], [0])], {"axis": [0]})
    assert (plan.inputs[0].partial, plan.outputs[0]) == ((), spec([-1], [1], "avg"))


def test_a_plan_rewrites_attributes_for_each_rank():
    plan = infer("ReshapeInferSpmd", (2,), [TensorSpec((5, 6), (0, -1))], {"shape": [0, -1, 2]})
    assert [plan.local_attrs([rank]) for rank in (0, 1)] == [
        {"shape": [3, 3, 2]},
        {"shape": [2, 3, 2]},
    ]
    plan = infer("CEmbeddingInferSpmd", (2,), [spec([0, -1]), spec([-1])], {"start_index": 1})
    assert plan.local_attrs([1]) == {"start_index": 5}


CALLS = [
    (
        "MatmulInferSpmd",
        "matmul",
        [(3, 1, 5, 2), (4, 3, 5)],
        {"transpose_x": True, "transpose_y": True},
    ),
    (
        "FusedGemmEpilogueInferSpmd",
        "fused_gemm_epilogue",
        [(3, 5), (5, 2), (2,)],
        {"trans_x": False, "trans_y": False, "activation": "none"},
    ),
    ("WhereInferSpmd", "where", [(3, 1), (5,), (3, 5)], {}),
    ("ReductionMeanInferSpmdDynamic", "mean", [(3, 4, 6)], {"axis": [0, 2], "keepdim": True}),
    ("ReductionMaxInferSpmdDynamic", "max", [(3, 4, 2)], {"axis": [], "keepdim": False}),
    ("ReshapeInferSpmd", "reshape", [(6, 5, 4)], {"shape": [2, 15, 1, 4]}),
    ("ReshapeInferSpmd", "reshape", [(4, 3, 3)], {"shape": [12, 3]}),
    ("EmbeddingInferSpmd", "embedding", [(3, 2), (5, 3)], {}),
    (
        "FusedRopeInferSpmd",
        "fused_rotary_position_embedding",
        [(3, 5, 6, 4), (3, 5, 2, 4), None, (5, 4), (5, 4), None],
        {"use_neox_rotary_style": True, "time_major": False, "rotary_emb_base": 1.0},
    ),
]


@given(data=st.data(), call=st.sampled_from(CALLS), mesh=st.sampled_from([(2,), (3, 2), (2, 2, 2)]))
def test_uneven_and_nested_shards_are_sound(data, call, mesh):
    def placed(shape):
        places = [data.draw(st.sampled_from(["R", "P", *range(len(shape))])) for _ in mesh]
        dims = [
            tuple(i for i, each in enumerate(places) if each == key)
            for key in (*range(len(shape)), "P")
        ]
        return TensorSpec(
            shape, dims[:-1], dims[-1], data.draw(st.sampled_from(["sum", "avg", "max"]))
        )

    rule, op, shapes, attrs = call
    inputs = [shape and placed(shape) for shape in shapes]
    torch.manual_seed(0)
    assert_sound(
        infer(rule, mesh, inputs, attrs), mesh, OPS[op], values_for(op, inputs, attrs), attrs
    )


def test_bad_specs_are_refused():
    for call, message in (
        (lambda: infer("MatmulInferSPMD", (2,), []), "did you mean `MatmulInferSpmd`"),
        (lambda: infer("SoftmaxInferSpmd", (2,), [spec([1])]), "mesh .* lacks"),
        (lambda: infer("MatmulInferSpmd", (2,), [spec([-1]), TensorSpec((3,), (-1,))]), "8 and 3"),
        (lambda: infer("MatmulInferSpmd", (2,), [], {"trans_x": True}), "`transpose_x`"),
        (lambda: spec([0], [0]), "at most once"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_neither_rules_nor_ops_import_what_they_do_not_need(ops):
    assert output_of("import sys, opwright.spmd; print('torch' in sys.modules)") == "False"
    code = "import sys, opwright_ops; print('torch.distributed.tensor' in sys.modules)"
    assert output_of(code) == "False"


def test_a_rule_must_fit_its_op(capsys, tmp_path):
    text = entry("x", "Tensor x, float eps", more="infer_meta : {spmd_rule : «SoftmaxInferSpmd}")
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": text}, "missing-spmd-rule", "(x, axis)")


def test_explain(capsys):
    given = [
        "--mesh",
        "2x2",
        "--arg",
        "x=8x6:S1,S0",
        "--arg",
        "y=4x6:P,S0",
        "--arg",
        "transpose_y=true",
    ]
    status, printed, _ = run_cli(capsys, "explain", "matmul", ROOT, *given)
    assert status == 0
    assert 'backward  matmul_grad\nsharding  Named("MatmulInferSpmd")' in printed
    assert printed.split("\n\n")[1].splitlines() == [
        "x [8, 6]: S1,S0",
        "y [4, 6]: P,S0 -> S1,R",
        "  all-gather on mesh dim 1: 48 bytes",
        "  reduce-scatter on mesh dim 0: 48 bytes",
        "out [8, 4]: P,S0",
        "Each of the 4 ranks sends 96 bytes, at 4 an element.",
    ]
    printed = run_cli(capsys, "explain", "add_", ROOT, "--mesh=2", "--arg=x=8", "--arg=y=8:S0")[1]
    assert "out [8]: S0 -> R\n  all-gather on mesh dim 0: 16 bytes" in printed
    status, _, errors = run_cli(capsys, "explain", "cos", ROOT, "--mesh", "2", "--arg", "x=8:S1")
    assert (status, "cannot read `x=8:S1`" in errors) == (1, True)
