"""Fused-linear promotion keeps every output and gradient, on every rank."""

from itertools import product

import torch
import torch.distributed as dist
from torch._inductor import config

import opwright_ops as ops
from opwright_ops.passes import FusedLinearPromotion, promote_fused_linear
from ranks.rings import ACROSS, PAIR, WORLD, Wrapped
from support.nested import results_and_gradients
from support.tensors import assert_same


def legacy(x, ring_id):
    attrs = {"ring_id": ring_id, "use_calc_stream": True, "use_model_parallel": False}
    return ops.legacy.run("c_allreduce_sum", {"X": [x]}, attrs)["Out"][0]


REDUCTIONS = (ops.mp_allreduce_sum, ops.all_reduce, ops.reduce_scatter, legacy)


def inputs_of(*shape, dtype=torch.float64):
    """Only the bias is the same on every rank."""
    x, weight = (torch.randn(4, *each)[dist.get_rank()] for each in (shape, (shape[-1], 5)))
    return [
        each.requires_grad_() for each in (x.to(dtype), weight.to(dtype), torch.randn(5).double())
    ]


def layer(reduce, ring_id, replicas=None, cast=False):
    def run(x, weight, bias):
        if replicas:  # data parallelism sums the parameters' gradients over them
            weight, bias = ops.c_identity(weight, replicas), ops.c_identity(bias, replicas)
        total = reduce(ops.matmul(x, weight), ring_id)
        out = ops.add(ops.cast(total, bias.dtype) if cast else total, bias)
        return out.sin() * (dist.get_rank() + 1)  # so that the ranks' gradients differ

    return run


def check_fusing_an_exported_program(_):
    meshes = [(WORLD, None), (PAIR, ACROSS)]
    for reduce, rings, shape in product(REDUCTIONS, meshes, [(4, 3), (4, 2, 3)]):
        function, inputs = layer(reduce, *rings), inputs_of(*shape)
        program = torch.export.export(Wrapped(function), tuple(inputs))
        assert [each.fused for each in promote_fused_linear(program)] == [True]
        assert_same(*(results_and_gradients(f, inputs) for f in (program.module(), function)))


def check_fusing_a_cast(_):
    for reduce in REDUCTIONS[:3]:
        function, inputs = layer(reduce, PAIR, cast=True), inputs_of(4, 3, dtype=torch.float32)
        program = torch.export.export(Wrapped(function), tuple(inputs))
        assert [each.fused for each in promote_fused_linear(program, allow_cast=True)] == [True]
        found = [results_and_gradients(each, inputs) for each in (program.module(), function)]
        assert_same(*found, rtol=1e-5, atol=1e-5)


def check_fusing_in_inductor(_):
    functions = [layer(reduce, PAIR, ACROSS) for reduce in REDUCTIONS]

    def every_form(x, weight, bias):
        return [function(each, weight, bias) for function in functions for each in (x, x[:, 0])]

    promotion, inputs = FusedLinearPromotion(), inputs_of(4, 2, 3)
    with config.patch(pre_grad_custom_pass=promotion, force_disable_caches=True):
        found = results_and_gradients(torch.compile(every_form, fullgraph=True), inputs)
    assert [each.fused for each in promotion.decisions] == [True] * 8
    assert_same(found, results_and_gradients(every_form, inputs))
