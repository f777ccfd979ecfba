"""vmap gives what a loop over the samples gives, though a 0-d tensor may gain a dim under it."""

import itertools

import pytest
import torch
from torch.func import grad, vmap

import opwright
from support.projects import write_files, write_project
from support.tensors import assert_same

SPECS = """
    - op : product
      args : (Tensor x, Tensor y, Tensor z)
      output : Tensor(out)
      inplace : (x -> out)
      kernel :
        expr : x * y * z
        dtypes : [float16, float32]
      backward : auto

    - op : row_product
      args : (Tensor x, Tensor y, Tensor z)
      output : Tensor(out)
      infer_meta :
        axes : "..., ..., () -> ..."
      kernel :
        expr : x * y * z
        dtypes : [float16, float32]

    - op : rounded_like
      args : (Tensor x, Tensor y, Tensor z)
      output : Tensor(out)
      kernel :
        expr : cast(x, y.dtype) * z
        dtypes : [float16, float32]

    - op : matching
      args : (Tensor x, Tensor ids, Tensor pad)
      output : Tensor(out)
      kernel :
        expr : where(ids == pad, 0, x)
        dtypes : [float16, float32]

    - op : python_product
      args : (Tensor x, Tensor y, Tensor z)
      output : Tensor(out)
      infer_meta :
        axes : "..., ..., () -> ..."
        split : ...
      kernel :
        python : kernels:product
"""
KERNELS = "def product(x, y, z):\n    return x * y * z\n"
# A half holds neither 1e5 nor 2049.
VALUES = {torch.float16: 1e-3, torch.float32: 1e5, torch.int64: 2049}
BATCH = 3


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("scalars"), SPECS)
    return opwright.load(write_files(folder, {"python/kernels.py": KERNELS}), package="scalars")


def operand(dtype, shape, dim):
    steps = 0 if dim is None else torch.arange(BATCH).view(-1, *[1] * len(shape))
    return (torch.full(shape, VALUES[dtype], dtype=torch.float64) * (1 + steps)).to(dtype)


def looped(function, inputs, dims):
    samples = (
        [x if dim is None else x[at] for x, dim in zip(inputs, dims, strict=True)]
        for at in range(BATCH)
    )
    return torch.stack([function(*each) for each in samples])


@pytest.mark.parametrize("name", ["product", "row_product", "rounded_like", "python_product"])
def test_every_mix_of_operands(library, name):
    function, floats = getattr(library, name), [torch.float16, torch.float32]
    for dtypes, shapes, dims in itertools.product(
        itertools.product(floats, floats, VALUES),
        itertools.product([(), (2,)], [(), (2,)], [()]),
        itertools.product([0, None], repeat=3),
    ):
        if 0 in dims:
            inputs = list(map(operand, dtypes, shapes, dims))
            expected = looped(function, inputs, dims)
            found = vmap(function, dims)(*inputs)
            assert_same(found, expected, rtol=0, atol=0, msg=f"{dtypes} {shapes} {dims}")
            empty = [x if dim is None else x[:0] for x, dim in zip(inputs, dims, strict=True)]
            if name != "python_product" or dims[2] is None:  # else it needs a sample to call
                assert_same(vmap(function, dims)(*empty), expected[:0])


@pytest.mark.parametrize("name", ["product", "row_product"])
def test_a_float32_scale_keeps_its_range_beside_halves(library, name):
    function, x = getattr(library, name), torch.full((2, 3, 4), 1e-3).half()
    scale, one, expected = torch.tensor(1e5), torch.tensor(1.0), torch.full_like(x, 100.06)
    assert_same(vmap(function, (0, None, None))(x, one, scale), expected)
    assert_same(vmap(function, (0, 0, None))(x, one.expand(2), scale), expected)
    twice = vmap(vmap(function, (0, None, 0)), (0, 0, None))
    assert_same(twice(x, one.expand(2), scale.expand(3)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(2,), (2, 3)])
def test_integers_beside_floats_stay_exact(library, dtype, shape):
    x, ids = torch.ones(shape, dtype=dtype), torch.tensor([2**30, 2**30 + 1])
    found = vmap(library.matching, (0, 0, None))(x, ids, ids[0])
    assert_same(found, expected := torch.stack([0 * x[0], x[1]]))
    for pad in (ids[0], 2**30):
        assert_same(library.matching(x.t(), ids, pad).t(), expected)


def test_in_place_and_with_gradients(library):
    x, scales = torch.full((BATCH, 4), 1e-3).half(), torch.tensor([1e5, 2e5, 3e5])
    inputs, dims = [x, scales, torch.tensor(0.125)], (0, 0, None)
    for_x = grad(lambda *given: library.product(*given).sum())
    assert_same(vmap(for_x, dims)(*inputs), looped(for_x, inputs, dims))
    expected = looped(library.product, inputs, dims)
    vmap(library.product_, dims)(*inputs)
    assert_same(x, expected)
