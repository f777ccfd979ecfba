"""The test for overlapping writes, on long lists of views of one tensor."""

import random

import pytest
import torch

from opwright.runtime.building import native
from opwright.runtime.registry.loaded import loaded_ops
from support.tensors import assert_same

COUNT = 1024


def pairs_tested(written, read):
    """Return how many pairs of tensors a call of `scale_each_` solves for a shared element."""
    handle = loaded_ops["serving"].entries["scale_each"].handle
    return native.runtime().check_writes(handle, written, torch.ones(()), [], read)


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
