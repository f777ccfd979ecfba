"""A view of a DTensor that had to be resharded acts as the view on one device does."""

import copy
import math
import pickle

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from support.tensors import assert_same, leaf
from support.threaded_mesh import on_threads, spread

VIEWS = {
    "reshape": lambda ops, x: ops.reshape(x, [8]),
    "slice": lambda ops, x: ops.slice(x, [1], [1], [3]),
    "split": lambda ops, x: ops.split(x, [1, 3], 1)[1],
    "view of a view": lambda ops, x: ops.transpose(ops.reshape(x, [4, 2]), [1, 0])[1],
}


def assert_as_on_one_device(program, placement=None, whole=None):
    whole = torch.arange(8.0).view(2, 4) if whole is None else whole
    expected = program(whole.detach().clone().requires_grad_(whole.requires_grad))

    def on_rank(mesh):
        x = spread(whole, mesh, [placement or Shard(1)])
        found = [each.full_tensor() for each in program(x)]
        assert x.placements == (placement or Shard(1),)
        return found

    for found in on_threads((2,), on_rank):
        assert_same(found, list(expected))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_writes_show_in_both_directions(ops, view):
    def program(x):
        first, second = view(ops, x), view(ops, x)
        first.add_(1)
        before = x.clone()
        x.mul_(2)
        ops.multiply_(second, second)
        torch.add(first, 1, out=first)
        x.sub_(3)
        return before, x, first, second + 0, ops.concat([second])

    assert_as_on_one_device(program)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_keeps_an_earlier_one_that_no_version_counted(ops, view):
    def program(x):
        part = view(ops, x)
        torch._foreach_add_([x], 100)
        return part.add_(1), x

    assert_as_on_one_device(program)


def on_columns(check):
    """Call `check(x)` on two ranks. `x` has a NaN, which must not look like a change."""
    whole = torch.tensor([[math.nan, 1, 2, 3], [4, 5, 6, 7]])
    on_threads((2,), lambda mesh: check(spread(whole, mesh, [Shard(1)])))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_read_raises_after_a_write_that_no_version_counted(ops, view):
    writes = (
        lambda x: x.to_local().add_(100),
        lambda x: x.data.add_(100),
        lambda x: torch._foreach_add_([x], 100),
        lambda x: x.to_local().numpy().fill(-1),
    )
    reads = (torch.neg, ops.exp, lambda x: ops.concat([x]), DTensor.full_tensor, copy.deepcopy)

    def check(x):
        for write in writes:
            part = view(ops, x)
            part.full_tensor()
            write(x)
            for read in (*reads, repr, lambda x: x.to_local(), lambda x: x[:1] + 0):
                with pytest.raises(RuntimeError, match="Take the view again"):
                    read(part)
            assert_same(view(ops, x).full_tensor(), view(ops, x.full_tensor()))

    on_columns(check)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_local_tensor_of_a_view_refuses_writes(ops, mode):
    writes = (
        lambda local: local.add_(100),
        lambda local: local.data.add_(100),
        lambda local: local.view(2, 4).unbind()[1].zero_(),
        lambda local: local.__setitem__(1, 100),
        lambda local: torch.neg(torch.ones(8), out=local),
        lambda local: torch._foreach_add_([local], 100),
        lambda local: torch.nn.functional.elu(local, inplace=True),
        ops.exp_,
    )

    def check(x):
        with mode():
            flat = ops.reshape(x := x.clone(), [8])
            for write in writes:
                with pytest.raises(RuntimeError, match="clone the local tensor"):
                    write(flat.to_local())
            with pytest.raises(ValueError, match="read-only"):
                flat.to_local().numpy()[1] = 100
            flat.full_tensor().add_(100)
            flat.redistribute(placements=flat.placements).add_(100)
            assert flat.to_local()[1:].tolist() == [1, 2, 3, 4, 5, 6, 7]
            local = flat.to_local()
            x.add_(1)
            for read in (torch.neg, torch.Tensor.tolist, ops.exp):
                with pytest.raises(RuntimeError, match="Take the view again"):
                    read(local)
            assert flat.to_local()[1].item() == 2

    on_columns(check)


def test_the_local_tensor_of_a_view_reads_as_a_plain_one(ops):
    whole = leaf(2, 4)

    def reads(local, x):
        found = [local.clone().add_(1), ops.exp(local), local.max(0).values, local[2:] * 2]
        found += [torch.zeros_like(local).copy_(local), copy.deepcopy(local.detach())]
        found.append(pickle.loads(pickle.dumps(local.detach())))
        assert {type(each) for each in found} == {torch.Tensor}
        return found, torch.autograd.grad((local * local).sum(), x)[0]

    expected = reads(whole.view(8), whole)

    def on_rank(mesh):
        x = spread(whole, mesh, [Shard(1)])
        found, gradient = reads(ops.reshape(x, [8]).to_local(), x)
        return found, gradient.full_tensor()

    for found in on_threads((2,), on_rank):
        assert_same(found, expected)


def test_a_dtensor_made_of_the_local_tensor_of_a_view_is_read_only(ops):
    def check(x):
        flat = ops.reshape(x, [8])
        again = DTensor.from_local(flat.to_local(), flat.device_mesh, flat.placements)
        assert_same((again * 2).full_tensor(), x.full_tensor().view(8) * 2)
        with pytest.raises(RuntimeError, match="Clone the view first"):
            again.add_(1)
        x.add_(1)
        with pytest.raises(RuntimeError, match="Take the view again"):
            again.neg()

    on_columns(check)


def test_a_conversion_in_inference_mode_is_a_current_copy(ops):
    def program(x):
        with torch.inference_mode():
            flat = ops.reshape(own := x.clone(), [8])
            own.add_(1)
            wide = flat.to(torch.float64)
            flat.reshape(2, 4).mul_(2)
            return wide.add_(1), own

    assert_as_on_one_device(program)


def test_one_call_writes_to_the_views_of_only_one_copy(ops):
    def program(x):
        torch._foreach_add_(parts := ops.split(x, [1, 3], 1), [1, 2])
        return x, *parts

    def on_rank(mesh):
        x = spread(torch.zeros(2, 4), mesh, [Shard(1)])
        for other in (ops.slice(x, [1], [3], [4]), x):
            with pytest.raises(RuntimeError, match="another view of that input"):
                torch._foreach_add_([ops.slice(x, [1], [0], [1]), other], 1)

    assert_as_on_one_device(program)
    on_threads((2,), on_rank)


def test_in_inference_mode(ops):
    def program(x):
        with torch.inference_mode():
            own = x.clone()
            (flat := ops.reshape(own, [8])).add_(1)
            own.mul_(2)
            flat.sub_(3)
            own.mul_(2)
            return own, ops.concat([flat]), flat + 0, flat

    assert_as_on_one_device(program)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.to_local(),
        lambda x: x[:].to_local(),
        lambda x: copy.deepcopy(x).to_local(),
        lambda x: pickle.loads(pickle.dumps(x)).to_local(),
    ],
)
def test_every_read_follows_a_write_in_inference_mode(ops, read):
    def on_rank(mesh):
        with torch.inference_mode():
            x = spread(torch.arange(8.0).view(2, 4), mesh, [Shard(1)]).clone()
            flat = ops.reshape(x, [8])
            x.mul_(2)
            assert_same(read(flat), (flat + 0).to_local())
            with pytest.raises(RuntimeError, match="Clone the result first"):
                flat.__tensor_flatten__()

    on_threads((2,), on_rank)


def test_a_result_that_is_a_copy_on_one_device_stays_a_copy(ops):
    assert_as_on_one_device(lambda x: (ops.reshape(x.T, [8]).add_(1), x), Shard(0))


@pytest.mark.parametrize("placement", [Shard(0), Replicate(), Partial()])
def test_a_view_that_needs_no_resharding_is_a_plain_dtensor(ops, placement):
    def program(x):
        flat = ops.reshape(x, [8])
        assert type(flat) is type(x)
        return flat.mul_(2), x

    assert_as_on_one_device(program, placement)


def test_gradients_and_copies(ops):
    def program(x):
        flat = ops.reshape(x, [8])
        clones = copy.deepcopy(flat.detach()), pickle.loads(pickle.dumps(flat.detach()))
        (gradient,) = torch.autograd.grad((flat * flat).sum(), x)
        with torch.no_grad():
            flat.add_(1)
        return gradient, x, flat, *(each.add_(1) for each in clones)

    assert_as_on_one_device(program, whole=leaf(2, 4))


def test_a_write_that_autograd_would_have_to_record_raises(ops):
    whole = leaf(2, 4)

    def on_rank(mesh):
        x = spread(whole, mesh, [Shard(1)])
        for write in (torch.relu_, ops.exp_):
            with pytest.raises(RuntimeError, match="no gradient flows through a write"):
                write(ops.reshape(x * 2, [8]))
        flat = ops.reshape(doubled := x * 2, [8])
        doubled.mul_(x)
        with pytest.raises(RuntimeError, match="Take the view again"):
            flat.sum()

    on_threads((2,), on_rank)
