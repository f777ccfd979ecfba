"""Python kernels with `replay`, and with `python_in_place`."""

import sys

import pytest
import torch

import opwright
from support.projects import write_files

ENTRY = """\
- op : {name}
  args : (Tensor x, Tensor y, int n = 1)
  output : Tensor(out)
  infer_meta : {{func : UnchangedInferMeta, param : [x]}}
  kernel : {{python : "steps:{name}", replay : true, dtypes : [float32]{more}}}
  inplace : (x -> out)
"""
KERNELS = """\
import torch

calls, offset = [], torch.zeros(())

def plain(x, y, n):
    calls.append("plain")
    first, second = torch.stack([x, y]).unbind()
    return first * torch.full((1,), n) - 2.0 ** second

def plain_(x, y, n):
    calls.append("plain_")
    return x.mul_(n).sub_(2.0 ** y)

def reads_item(x, y, n):
    return x + y.sum().item()

def reads_truth(x, y, n):
    return x + 1 if (y > 0).all() else x - 1

def reads_list(x, y, n):
    return x + sum(y.tolist())

def reads_mask(x, y, n):
    return x + len(y[y > 0])

def reads_global(x, y, n):
    return x + offset
"""
READERS = ["reads_item", "reads_truth", "reads_list", "reads_mask"]


@pytest.fixture(scope="module")
def library(ops, tmp_path_factory):
    spec = ENTRY.format(name="plain", more=', python_in_place : "steps:plain_"')
    spec += "".join(ENTRY.format(name=name, more="") for name in [*READERS, "reads_global"])
    files = {"specs/ops.yaml": spec, "python/steps.py": KERNELS}
    loaded = opwright.load(write_files(tmp_path_factory.mktemp("replay"), files), package="replays")
    loaded.plain(torch.ones(1), torch.ones(1))
    return loaded


@pytest.fixture
def steps(library):
    (module,) = (each for name, each in sys.modules.items() if is_steps(name))
    module.calls.clear()
    return module


def is_steps(name):
    return name.startswith("replays.") and name.endswith(".steps")


def test_python_runs_once_for_each_shape_and_attribute(library, steps):
    for size, n in [(2, 1), (2, 1), (3, 1), (2, 5), (3, 1), (2, 5)]:
        x, y = torch.randn(2, size)
        torch.testing.assert_close(library.plain(x, y, n), x * n - 2**y)
    assert steps.calls == ["plain"] * 3


def test_one_tensor_for_two_arguments_is_recorded_as_two(library):
    x, y = torch.randn(2, 7)
    library.plain(x, x)
    torch.testing.assert_close(library.plain(x, y), x - 2**y)


@pytest.mark.parametrize("name", READERS)
def test_a_kernel_that_reads_values_stays_in_python(library, steps, name):
    x = torch.randn(3)
    for y in (torch.ones(3), -torch.ones(3)):
        torch.testing.assert_close(getattr(library, name)(x, y), getattr(steps, name)(x, y, 1))


def test_a_kernel_that_reads_another_tensor_stays_in_python(library, steps):
    x = torch.randn(3)
    for value in (1.0, 2.0):
        steps.offset = torch.tensor(value)
        torch.testing.assert_close(library.reads_global(x, x), x + value)


def test_the_in_place_function_writes_the_target(library, steps):
    for _ in range(2):
        x, y = torch.randn(4), torch.randn(4)
        expected, version = x * 3 - 2**y, x._version
        assert library.plain_(x, y, 3) is x
        torch.testing.assert_close(x, expected)
        assert x._version > version
    assert steps.calls == ["plain_"]


def test_a_target_that_is_also_read_is_computed_aside(library, steps):
    x = torch.randn(5)
    expected = x * 3 - 2**x
    torch.testing.assert_close(library.plain_(x, x, 3), expected)
    assert steps.calls == ["plain"]
