"""A view of a DTensor that had to be resharded acts as the view on one device does."""

import copy
import pickle

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard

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
