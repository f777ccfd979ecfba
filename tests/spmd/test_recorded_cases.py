"""The built-in rules on the cases in ../shared/reference/spmd-cases.jsonl."""

import json

import pytest
import torch

from opwright.spmd import Plan, TensorSpec, infer
from opwright.spmd.builtins import RULES
from support.paddle_ops import OPS, values_for
from support.projects import shared_file
from support.simulation import assert_sound


@pytest.fixture(scope="module")
def cases():
    torch.manual_seed(0)
    return list(map(json.loads, shared_file("reference/spmd-cases.jsonl").read_text().splitlines()))


def specs(record, like=None):
    if record is None or isinstance(record, list):
        return record and list(map(specs, record, like or record))
    return TensorSpec(
        getattr(like, "shape", None) or record.get("shape", ()),
        record["dims_mapping"],
        record["partial"],
    )


def plan_of(case):
    return infer(case["rule"], case["mesh"], specs(case["inputs"]), case["attrs"])


def simulate(case, plan):
    inputs = values_for(case["op"], specs(case["inputs"]), case["attrs"])
    assert_sound(plan, case["mesh"], OPS[case["op"]], inputs, case["attrs"])


def shards_a_dim_of_one(plan):
    dims = (pair for spec in plan.inputs for pair in zip(spec.shape, spec.sharding, strict=True))
    return any(size == 1 and mesh_dims for size, mesh_dims in dims)


@pytest.mark.long
def test_every_answer_is_sound(cases):
    for case in cases:
        try:
            simulate(case, plan_of(case))
        except (AssertionError, ValueError) as error:
            raise AssertionError(case) from error


def test_the_simulation_refuses_paddles_wrong_answers(cases):
    wrong = [case for case in cases if not case["sound"]]
    assert len(wrong) == 254
    without_a_result = 0
    for case in wrong:
        ours = plan_of(case)
        theirs = Plan(
            *(specs(case["expect"][key], getattr(ours, key)) for key in ("inputs", "outputs"))
        )
        # A rank that holds none of a dim of size 1 cannot broadcast it, and so has no result.
        if case["op"] in ("where", "fused_gemm_epilogue") and shards_a_dim_of_one(theirs):
            assert not shards_a_dim_of_one(ours)
            without_a_result += 1
            continue
        with pytest.raises(AssertionError, match=r"Tensor-likes are not (close|equal)"):
            for _ in range(20):  # a small result can be right by chance
                simulate(case, theirs)
    assert without_a_result == 28


def test_answers_equal_paddles_sound_ones(cases):
    def is_partial(record):
        return (
            any(map(is_partial, record))
            if isinstance(record, list)
            else bool(record and record["partial"])
        )

    def same(ours, record):
        if isinstance(record, list):
            return all(map(same, ours, record))
        return record is None or [list(ours.dims_mapping), list(ours.partial)] == [
            record["dims_mapping"],
            sorted(record["partial"]),
        ]

    compared = [case for case in cases if case["sound"] and not is_partial(case["inputs"])]
    differing = [
        case["op"]
        for case, plan in zip(compared, map(plan_of, compared), strict=True)
        if not same(
            [plan.inputs, plan.outputs], [case["expect"]["inputs"], case["expect"]["outputs"]]
        )
    ]
    assert (len(compared), sorted(differing)) == (
        2563,
        ["concat"] * 3 + ["matmul"] * 2 + ["where"] * 3,
    )


# For each forward rule: its gradient's rule, what that takes, and whose gradients it gives.
GRADIENTS = {
    "cos": ("ElementwiseUnaryGradInferSpmd", "x0 g0", [0]),
    "divide": ("ElementwiseBinaryGradInferSpmd", "x0 x1 y0 g0", [0, 1]),
    "where": ("WhereGradInferSpmd", "x0 x1 x2 g0", [1, 2]),
    "matmul": ("MatmulGradInferSpmd", "x0 x1 g0", [0, 1]),
    "sum": ("ReductionGradInferSpmd", "x0 g0", [0]),
    "max": ("ReductionGradInferSpmd", "x0 y0 g0", [0]),
    "layer_norm": ("LayerNormGradInferSpmd", "x0 x1 x2 y1 y2 g0", [0, 1, 2]),
    "rms_norm": ("RmsNormGradInferSpmd", "x0 x1 y1 g0", [0, 1]),
    "swiglu": ("SwiGLUGradInferSpmd", "x0 x1 g0", [0, 1]),
    "embedding": ("EmbeddingGradInferSpmd", "x0 x1 g0", [1]),
    "c_embedding": ("CEmbeddingGradInferSpmd", "x0 x1 g0", [0]),
    "concat": ("ConcatGradInferSpmdDynamic", "x0 g0", [0]),
    "slice": ("SliceGradInferSpmdDynamic", "x0 g0", [0]),
    "flash_attn": ("FlashAttGradInferSpmd", "x0 x1 x2 y0 y2 x3 x4 g0", [0, 1, 2]),
}


@pytest.mark.parametrize("op", GRADIENTS)
def test_gradient_rules_are_sound(cases, op):
    rule, takes, gives = GRADIENTS[op]
    words = takes.split()

    def backward(*tensors, **attrs):
        given = dict(zip(words, tensors, strict=True))
        inputs = [given[f"x{index}"] for index in range(sum(word[0] == "x" for word in words))]
        wanted = [index for index in gives if inputs[index] is not None]

        def forward(*varied):
            return OPS[op](
                *({**dict(enumerate(inputs)), **dict(zip(wanted, varied, strict=True))}.values()),
                **attrs,
            )[0]

        grads = torch.func.vjp(forward, *(inputs[index] for index in wanted))[1](given["g0"])
        return [grads[wanted.index(index)] if index in wanted else None for index in gives]

    chosen = [case for case in cases if case["op"] == op][:25]
    assert chosen
    for case in chosen:
        inputs, outputs = specs(case["inputs"]), plan_of(case).outputs
        values = values_for(op, inputs, case["attrs"])
        results = OPS[op](*values, **case["attrs"])
        pools = {"x": (inputs, values), "y": (outputs, results), "g": (outputs, results)}
        given, tensors = zip(
            *([pool[int(w[1])] for pool in pools[w[0]]] for w in words), strict=True
        )
        plan = infer(rule, case["mesh"], given, case["attrs"])
        assert_sound(plan, case["mesh"], backward, tensors, case["attrs"])


def test_every_rule_of_the_file_is_built_in(cases):
    assert {case["rule"] for case in cases} <= RULES.keys()
