"""Random tensor formulas on meshes of threads. tests/ranks has fewer calls of them on gloo."""

import pytest

from support.random_sharding import NUMBERS, RandomCalls, preferring_stages
from support.threaded_mesh import on_threads

pytestmark = pytest.mark.xdist_group("random_sharded")


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
@pytest.mark.parametrize("number", NUMBERS)
def test_values_and_gradients(random_sharded, number, shape):
    calls = RandomCalls(random_sharded, number, shape, full=12, empty=2)
    with preferring_stages():
        on_threads(shape, calls.compare_on)
