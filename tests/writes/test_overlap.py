"""The test for overlapping writes, on long lists of views of one tensor."""

import random
from textwrap import dedent

import pytest
import torch

import opwright
from opwright.runtime.building import native
from opwright.runtime.registry.loaded import loaded_ops
from support.projects import write_files, write_project
from support.tensors import assert_same

COUNT = 1024


def pairs_tested(written, read):
    """Return how many pairs of tensors a call of `scale_each_` solves for a shared element."""
    handle = loaded_ops["serving"].entries["scale_each"].handle
    return native.runtime().check_writes(handle, (written, torch.ones(()), [], read))


def parts(x, *dims):
    return [view for part in x.unbind(dims[0]) for view in parts(part, *dims[1:])] if dims else [x]


@pytest.mark.parametrize(
    "views",
    [
        lambda: parts(torch.empty(3, COUNT), 1),
        lambda: parts(torch.empty(3, 32, 5, 32), 3, 1),
        lambda: [x for band in torch.empty(96, 64).split(3) for x in band.split(2, 1)],
        lambda: [x[at:] for at, x in enumerate(parts(torch.empty(COUNT + 1, COUNT), 1))],
        lambda: [*parts((x := torch.empty(3, COUNT))[::2], 1), x[1]],
        lambda: [
            x for part in torch.empty(6, COUNT // 2).unbind(1) for x in (part[::2], part[1::2])
        ],
    ],
    ids=["columns", "two dims", "tiles", "triangle", "columns and a row", "alternate rows"],
)
def test_the_work_grows_with_the_count_and_not_with_its_square(serving, views):
    written = views()
    random.Random(0).shuffle(written)
    assert len(written) >= COUNT
    assert pairs_tested(written, []) <= len(written)
    assert len(written) <= pairs_tested(written, written) <= 4 * len(written)
    with pytest.raises(RuntimeError, match="overlaps"):
        pairs_tested([*written, written[7][-1:]], [])


def test_tensors_that_are_only_read_are_not_tested_against_each_other(serving):
    first, second = torch.empty(3, 2).unbind(1)
    assert pairs_tested([first], [first, *[second] * COUNT]) <= COUNT + 1


def test_exactly_the_lists_that_share_an_element_are_refused(serving):
    rng, places, refused = random.Random(0), torch.arange(2000), []
    for _ in range(300):
        width, columns = rng.randrange(30, 60), rng.sample(range(30), 14)
        layouts = [((rng.randrange(2, 6), 1), (width, 1), at) for at in columns]
        for _ in range(rng.randrange(3)):
            sizes = rng.randrange(1, 4), rng.randrange(1, 4)
            steps = rng.choice([width, 2 * width, width + 1, 17]), rng.randrange(1, 4)
            layouts.append((sizes, steps, rng.randrange(5 * width)))
        views = [places.as_strided(*each) for each in layouts]
        elements = torch.cat([each.flatten() for each in views])
        refused.append(len(elements.unique()) < len(elements))
        if refused[-1]:
            with pytest.raises(RuntimeError, match="overlaps"):
                pairs_tested(views, [])
        else:
            pairs_tested(views, [])
    assert 50 < sum(refused) < 250


def test_a_call_writes_the_columns_of_one_matrix(serving):
    x = torch.randn(3, 64, dtype=torch.float64)
    expected, columns = x + x.flip(1), list(x.unbind(1))
    serving.scale_each_(columns, torch.tensor(1.0), [1.0] * 64, columns[::-1])
    assert_same(x, expected)


def two_storages(first, second, dtype=torch.float32):
    memory = torch.arange(8, dtype=dtype)
    return torch.from_numpy(memory.numpy()[first]), torch.from_dlpack(memory[second])


def test_two_storages_over_the_same_memory_are_compared_by_address(ops, serving):
    writes = (
        ops.add_,
        lambda a, b: ops.add(b, b, out=a),
        lambda a, b: serving.scale_each_([a], torch.tensor(1.0), [1.0], [b]),
        lambda a, b: serving.add_rms_norm(a, b, torch.ones_like(a)),
    )
    for write in writes:
        dtype = torch.float64 if write is writes[2] else torch.float32
        write(*two_storages(slice(0, 8, 2), slice(1, 8, 2), dtype))
        for parts in ((slice(1, 8), slice(0, 7)), (slice(2, 8, 2), slice(0, 6, 2))):
            with pytest.raises(RuntimeError, match=r"overlaps|single memory location"):
                write(*two_storages(*parts, dtype))
    assert ops.add_(*two_storages(slice(3), slice(3))).tolist() == [0, 2, 4]


def test_a_form_in_place_refuses_an_overlap_that_has_gaps(ops):
    x = torch.ones(3, 4)
    with pytest.raises(RuntimeError, match="single memory location"):
        ops.add_(x, x[:1].expand(3, 4))


def test_hand_written_kernels_on_two_storages(tmp_path):
    spec = """
        - op : add_reversed
          args : (Tensor x, Tensor y)
          output : Tensor(out)
          inplace : (x -> out)
          infer_meta :
            axes : "n, n -> n"
          kernel : {python : kernels:add_reversed, python_in_place : kernels:add_reversed_}

        - op : through_numpy
          args : (Tensor x)
          output : Tensor(out)
          infer_meta :
            axes : "n -> n"
          kernel : {python : kernels:through_numpy}
    """
    kernels = """
        import torch

        def add_reversed(x, y):
            return x + y.flip(0)

        def add_reversed_(x, y):
            for at in range(len(x)):
                x[at] += y[-1 - at]
            return x

        def through_numpy(x):
            return torch.from_numpy(x.numpy())
    """
    folder = write_files(write_project(tmp_path, spec), {"python/kernels.py": dedent(kernels)})
    library = opwright.load(folder, package="on_two_storages")
    assert library.add_reversed_(*two_storages(slice(4), slice(4))).tolist() == [3] * 4
    library.through_numpy(x := torch.zeros(2)).add_(1)
    assert x.tolist() == [0, 0]
