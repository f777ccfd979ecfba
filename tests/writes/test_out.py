"""`out=`, beside torch's own."""

import pytest
import torch
from torch.distributed.tensor import Shard

from support.tensors import allocations, assert_same
from support.threaded_mesh import on_threads, spread


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(3, 40),
        lambda: torch.empty(40, 3).T,
        lambda: torch.empty(3, 80)[:, ::2],
        lambda: torch.empty(3, 40, dtype=torch.float64),
        lambda: torch.empty(0),
    ],
)
@pytest.mark.parametrize("y", [2.0, torch.arange(40.0), torch.ones(3, 40)])
def test_the_buffer_gets_the_result_and_is_returned(ops, make, y):
    x, out = torch.randn(3, 40), make()
    assert ops.add(x, y, out=out) is out
    assert out._version > 0
    assert_same(out, torch.add(x, y, out=make()))


def test_each_kind_of_kernel_writes_straight_to_the_buffer(ops, tensor_ops, serving):
    x, weight, slots, out = (
        torch.randn(3, 40),
        torch.randn(40),
        torch.tensor([1]),
        torch.empty(3, 40),
    )
    for function, arguments in (
        (ops.multiply, (x, weight)),
        (tensor_ops.rms_norm, (x, weight)),
        (serving.with_rows, (x, weight[None], slots)),
    ):
        assert allocations(lambda f=function, given=arguments: f(*given, out=out)) == []
        assert_same(out, function(*arguments))
        own = x.clone()  # the buffer may be an input
        assert_same(function(own, *arguments[1:], out=own), out)


def test_several_outputs_take_a_tuple(tensor_ops, serving):
    x, weight = torch.randn(3, 40).double(), torch.randn(40).double()
    for kind in (tuple, list):
        out = kind([torch.empty_like(x), torch.empty_like(x)])
        found = tensor_ops.add_rms_norm(x, x, weight, out=out)
        assert list(map(id, found)) == list(map(id, out))
        assert_same(found, tensor_ops.add_rms_norm(x, x, weight))
    with pytest.raises(TypeError, match="sequence of 2 tensors"):
        tensor_ops.add_rms_norm(x, x, weight, out=out[0])
    with pytest.raises(RuntimeError, match="overlap"):
        tensor_ops.add_rms_norm(x, x, weight, out=(out[0], out[0]))
    out = torch.empty(0), torch.empty(0, dtype=torch.int64)
    serving.above(weight.float(), out=out)
    assert_same(out, serving.above(weight.float()))


def test_a_buffer_of_another_shape_is_resized_with_a_warning(ops):
    for function in (ops.cos, torch.cos):
        with pytest.warns(UserWarning, match="resized"):
            assert_same(function(torch.zeros(2, 3), out=torch.empty(4)), torch.ones(2, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (x, x.long()), "can't be cast"),
        (lambda x: (x.requires_grad_(), torch.empty(6)), "automatic differentiation"),
        (lambda x: (x, torch.empty(6, requires_grad=True)), "automatic differentiation"),
        (lambda x: (x[1:], x[:-1]), "single memory location"),
        (lambda x: (x, torch.empty(1).expand(6)), "single memory location"),
    ],
)
def test_what_torch_refuses_is_refused(ops, arguments, message):
    for function in (ops.cos, torch.cos):
        x, out = arguments(torch.ones(6))
        with pytest.raises(RuntimeError, match=message):
            function(x, out=out)
        assert (x == 1).all()


def test_autocast_leaves_such_a_call_alone(ops):
    x, out = torch.randn(4, 4), torch.empty(4, 4)
    with torch.autocast("cpu"):
        ops.matmul(x, x, out=out)
    assert_same(out, x @ x)


def test_it_is_traced_and_takes_dtensors(ops):
    x, out = torch.randn(4, 3), torch.empty(4, 3)
    compiled = torch.compile(lambda: ops.cos(x, out=out) + 1, backend="aot_eager", fullgraph=True)
    assert_same((compiled(), out), (x.cos() + 1, x.cos()))

    def on_rank(mesh):
        buffer = spread(torch.zeros(4, 3), mesh, [Shard(1)])
        assert ops.cos(spread(x, mesh, [Shard(0)]), out=buffer) is buffer
        assert buffer.placements == (Shard(1),)
        return buffer.full_tensor()

    assert_same(on_threads((2,), on_rank), [x.cos()] * 2)
