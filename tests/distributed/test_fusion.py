"""What fused-linear promotion does to a graph. tests/ranks/fusion.py checks the numbers."""

import io

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import opwright_ops as ops
from opwright_ops.passes import FusedLinearPromotion, promote_fused_linear


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.ones(6, 6))
        self.bias = torch.nn.Parameter(torch.ones(6))

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


def exported(function):
    rows = {"x": {0: torch.export.Dim("rows", min=2) * 2}}
    return torch.export.export(Layer(function), (torch.ones(4, 3, 6),), dynamic_shapes=rows)


def calls(program):
    targets = (node.target for node in program.graph.nodes)
    names = (str(each).split(".")[1] for each in targets if isinstance(each, torch._ops.OpOverload))
    return " ".join(name for name in names if not name.startswith(("sym_", "_assert")))


def decided_by_dynamo(function, **options):
    promotion = FusedLinearPromotion(**options)

    def backend(module, _):
        for each in module.modules():
            promotion(each.graph)
        module.graph.lint()
        raise StopAsyncIteration

    torch.compiler.reset()
    with pytest.raises(Exception, match="StopAsyncIteration"):
        torch.compile(Layer(function), backend=backend, fullgraph=True)(torch.ones(4, 3, 6))
    return promotion.decisions


def in_statements(x, w, b):
    y = x @ w
    ops.mp_allreduce_sum_(y)
    ops.add_(y, b)
    return y


total = ops.mp_allreduce_sum
FUSED = "bias_once fused_gemm_epilogue mp_allreduce_sum"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, b: ops.add(total(ops.matmul(x, w, transpose_y=True)), b), FUSED),
        (lambda x, w, b: b + total(x @ w), FUSED),
        (lambda x, w, b: ops.mp_allreduce_sum_(F.linear(x, w)).add_(b), f"{FUSED}_"),
        (in_statements, f"{FUSED}_"),
        (
            lambda x, w, b: torch.add(ops.all_reduce(x.matmul(w)), b),
            "detach bias_once fused_gemm_epilogue all_reduce_biased",
        ),
        (
            lambda x, w, b: ops.reduce_scatter(x @ w, 0, 2) + ops.c_identity(b),
            "c_identity detach bias_once fused_gemm_epilogue reduce_scatter_biased",
        ),
    ],
)
def test_fuses(function, expected):
    program = exported(function)
    assert [each.fused for each in promote_fused_linear(program)] == [True]
    torch.export.save(program, file := io.BytesIO())
    assert calls(torch.export.load(file)) == expected
    assert not any(each.fused for each in promote_fused_linear(program))
    assert [each.fused for each in decided_by_dynamo(function)] == [True]


def changes_the_bias(x, w, b):
    product, part = x @ w, b.detach()[:2]
    part += 1
    return total(product) + b


def passes_on_a_computed_bias(x, w, b):
    def layer(x, w, b):
        return total(x @ w) + b

    return torch.cond(x.sum() > 0, layer, lambda x, w, b: x @ w + b, (x, w, b * x[0, 0]))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w, b: ops.all_reduce(x @ w, 0, 1) + b, "no sum"),
        (lambda x, w, b: ops.all_reduce(x @ w, 0, 4) + b, "no sum"),
        (lambda x, w, b: (total(p := x @ w) + b, p), "the product has other users"),
        (lambda x, w, b: ((s := total(x @ w)) + b, s), "the sum has other users"),
        (lambda x, w, b: total(x) + b, "not reduce a matrix product"),
        (lambda x, w, b: total(x @ w) * b, "no bias is added"),
        (lambda x, w, b: total(x @ w) + x, "not one value for each column"),
        (lambda x, w, b: total(x @ w) + 1.0, "is a number"),
        (lambda x, w, b: total(x @ w) + x[0, 0], "may differ between the ranks"),
        (lambda x, w, b: torch.add(total(x @ w), b, alpha=2), "not a plain one"),
        (lambda x, w, b: total(F.linear(x, w, b)) + b, "a bias of its own"),
        (lambda x, w, b: total(x.half() @ w.half()).float() + b, "allow_cast"),
        (lambda x, w, b: total(x.half() @ w.half()) + b, "allow_cast"),
        (changes_the_bias, "changes the bias in place"),
        (lambda x, w, b: ((c := ops.c_identity(b)).mul_(2), total(x @ w) + c)[1], "the bias"),
        (passes_on_a_computed_bias, "may differ between the ranks"),
    ],
)
def test_says_why_it_leaves_a_layer_alone(function, reason):
    program = exported(function)
    before = str(program.graph)
    for (decision,) in (promote_fused_linear(program), decided_by_dynamo(function)):
        assert not decision.fused
        assert reason in str(decision)
    assert str(program.graph) == before


def test_a_cast_is_fused_on_request():
    program = exported(lambda x, w, b: total(x.half() @ w.half()).float() + b)
    assert [each.fused for each in promote_fused_linear(program, allow_cast=True)] == [True]
    assert calls(program) == f"to to cast {FUSED} cast"
    assert FusedLinearPromotion().uuid() != FusedLinearPromotion(allow_cast=True).uuid()
