"""A tensor formula under vmap, autocast, export and symbolic sizes, and in place."""

import io
from functools import partial

import pytest
import torch
from torch.export import Dim

from opwright.runtime.adapters.torch_internals import Watching
from opwright.runtime.calling.values import map_tensors
from support import tensor_ops as plain
from support.nested import results_and_gradients, tensors_in
from support.tensor_ops import NAMES, case
from support.tensors import allocations, assert_same

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("tensor_ops")]
every_op = pytest.mark.parametrize("name", NAMES)


def batch_of(x, dim=0):
    return torch.stack([x.detach().flatten().roll(n).view(x.shape) for n in range(3)], dim)


def looped(function, batch, dim=0):
    results = [tensors_in(function(each)) for each in batch.unbind(dim)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


@every_op
def test_vmap_over_each_argument_is_one_call(tensor_ops, name):
    op, arguments = getattr(tensor_ops, name), case(name)[1]
    for at, tensor in enumerate(tensors_in(arguments)):

        def of_one(x, at=at):
            return op(*arguments[:at], x, *arguments[at + 1 :])

        batch, calls = batch_of(tensor, -1), []
        with Watching(lambda overload, _, calls=calls: calls.append(overload.namespace)):
            found = torch.vmap(of_one, -1)(batch)
        assert calls.count("tensor_ops") == 1
        assert_same(tensors_in(found), looped(of_one, batch, -1))


@every_op
def test_gradients_for_each_sample(tensor_ops, name):
    op, (first, *others) = getattr(tensor_ops, name), case(name)[1]
    wanted = tuple(at for at, x in enumerate([first, *others]) if getattr(x, "requires_grad", 0))

    def gradients(x):
        return torch.func.grad(lambda *a: tensors_in(op(*a))[0].sin().sum(), wanted)(x, *others)

    assert_same(list(torch.vmap(gradients)(batch_of(first))), looped(gradients, batch_of(first)))


def test_nested_vmap_and_a_backward_through_it(tensor_ops):
    x, weight = (batch_of(each).requires_grad_() for each in case("rms_norm")[1])

    def crossed(op):
        return results_and_gradients(torch.vmap(torch.vmap(op, (0, None)), (None, 0)), [x, weight])

    assert_same(crossed(tensor_ops.rms_norm), crossed(plain.rms_norm))


def test_vmap_of_a_backward_and_under_compile(tensor_ops):
    x, weight = (each.detach() for each in case("rms_norm")[1])
    jacobians = (torch.func.jacrev(op.rms_norm, (0, 1))(x[0], weight) for op in (tensor_ops, plain))
    assert_same(*jacobians)
    compiled = torch.compile(torch.vmap(tensor_ops.rms_norm, (None, 0)), fullgraph=True)
    weights = batch_of(weight)
    assert_same([compiled(x, weights)], looped(partial(plain.rms_norm, x), weights))


@pytest.mark.parametrize(("name", "targets"), [("rms_norm", 1), ("add_rms_norm", 2), ("rotate", 1)])
def test_in_place(tensor_ops, name, targets):
    op, in_place = getattr(tensor_ops, name), getattr(tensor_ops, f"{name}_")

    def overwritten(*arguments):
        copies = [each * 1 for each in arguments[:targets]]
        in_place(*copies, *arguments[targets:])
        return copies

    arguments = case(name)[1]
    expected = results_and_gradients(op, arguments)
    assert_same(results_and_gradients(overwritten, arguments), expected)
    compiled = torch.compile(overwritten, backend="aot_eager", fullgraph=True)
    assert_same(results_and_gradients(compiled, arguments), expected)
    plain_arguments = map_tensors(lambda x: x.detach().clone(), arguments)
    assert not allocations(lambda: in_place(*plain_arguments))


def test_inductor_compiles_a_reduction_that_overwrites_two_inputs(tensor_ops):
    arguments = map_tensors(lambda x: x.detach().clone(), case("add_rms_norm")[1])
    expected = tensor_ops.add_rms_norm(*arguments)
    torch.compile(tensor_ops.add_rms_norm_, fullgraph=True)(*arguments)
    assert_same(tuple(arguments[:2]), expected)


def test_in_place_on_a_tensor_that_is_also_read(tensor_ops):
    x = torch.randn(4, 37, dtype=torch.float64)
    expected = plain.rms_norm(x, x[0])
    assert_same(tensor_ops.rms_norm_(x, x[0]), expected)
    with pytest.raises(RuntimeError, match="single memory location"):
        tensor_ops.add_rms_norm_(x, x, x[0].clone())


def test_autocast(tensor_ops, device):
    arguments = case("layer_norm", torch.bfloat16)[1]
    with torch.autocast(device, torch.bfloat16):
        found = tensor_ops.layer_norm(*arguments)
    assert_same(found, plain.layer_norm(*(each.float() for each in arguments)))


@every_op
def test_opcheck(tensor_ops, name):
    overload = getattr(torch.ops.tensor_ops, name).default
    assert set(torch.library.opcheck(overload, tuple(case(name)[1])).values()) == {"SUCCESS"}


def test_an_exported_program_keeps_its_sizes_symbolic(tensor_ops):
    class Block(torch.nn.Module):
        def forward(self, x, weight, label):
            hidden = tensor_ops.silu_and_mul(tensor_ops.rms_norm(x, weight))
            return tensor_ops.cross_entropy(hidden, label)

    def arguments(rows, width):
        x = torch.randn(rows, 2 * width, dtype=torch.float64)
        return x, x[0].clone(), torch.randint(0, width, (rows,))

    rows, width = Dim("rows"), 2 * Dim("width", min=2)
    shapes = {0: rows, 1: width}, {0: width}, {0: rows}
    torch.export.save(
        torch.export.export(Block(), arguments(4, 6), dynamic_shapes=shapes), file := io.BytesIO()
    )
    program, others = torch.export.load(file), arguments(7, 11)
    assert "tensor_ops.rms_norm" in str(program.graph)
    assert_same(program.module()(*others), Block()(*others))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_other_sizes_need_no_second_compilation(tensor_ops, backend):
    def loss(x, weight, label):
        return tensor_ops.cross_entropy(
            tensor_ops.silu_and_mul(tensor_ops.layer_norm(x, weight)), label
        )

    compiled = torch.compile(loss, backend=backend, dynamic=True, fullgraph=True)
    for stance, rows, width in (("default", 4, 12), ("fail_on_recompile", 7, 38)):
        x, weight = (
            torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((rows, width), width)
        )
        arguments = [x, weight, torch.randint(0, 6, (rows,))]
        with torch.compiler.set_stance(stance):
            found = results_and_gradients(compiled, arguments)
        assert_same(found, results_and_gradients(loss, arguments))
