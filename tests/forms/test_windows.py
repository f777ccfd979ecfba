"""A shift, a pooling and a convolution by `take(..., fill=)`, on shards and in export."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.nn import functional

import opwright
from support import traffic
from support.projects import ROOT
from support.routes import by_onnx, by_package
from support.tensors import assert_same, leaf

pytestmark = [pytest.mark.xdist_group("windows"), pytest.mark.long]


@pytest.fixture(scope="module")
def windows():
    ops = opwright.load(ROOT / "tests" / "fixtures" / "windows", package="windows")
    return lambda x, taps: (
        ops.shift(x.detach(), 2),
        ops.padded_max_pool(x.detach()),
        ops.causal_conv(x, taps),
    )


def plain(x, taps):
    filtered = functional.conv1d(functional.pad(x, (3, 0)), taps.flip(1)[:, None], groups=len(taps))
    return [functional.pad(x, (2, -2)), functional.max_pool1d(x, 3, 2, 1), filtered]


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_on_shards(windows, dim):
    given = leaf(3, 5, 11, dtype=torch.float32), leaf(5, 4, dtype=torch.float32)
    assert_same(list(windows(*given)), plain(*given))
    places, sent, _ = traffic.run(
        windows, given, [Shard(dim), Shard(0) if dim == 1 else Replicate()]
    )
    assert dim == 2 or (places == [Shard(dim)] * 3 and not sent)


@pytest.mark.parametrize("route", [by_onnx, by_package])
def test_exported_for_any_length(windows, route):
    taps = torch.randn(5, 4)
    exported = route(windows, [torch.randn(3, 5, 11), taps], [(0, 2), ()])
    x = torch.randn(2, 5, 20)
    assert_same(exported(x, taps), plain(x, taps))
