"""Random formulas with bits and packed tensors, against an evaluator of their text.

`SWEEP_BITS` sets how many run on the interpreter, and `SWEEP_FORMULAS` how many are compiled.
"""

import math
import os
import random

import pytest
import torch

import opwright
from compiler.test_interpreted import SEED, Case, check_all
from formulas import test_random_tensors as compiled
from opwright.project import open_project
from opwright.runtime.building.ahead import compile_kernels
from opwright.testing.evaluator.bits import with_bytes
from opwright.testing.evaluator.formulas import evaluate
from support.projects import write_project
from support.random_bits import RandomBits, RandomPacked
from support.random_sharding import RandomCalls, preferring_stages
from support.threaded_mesh import on_threads

FORMULAS, BATCH = int(os.environ.get("SWEEP_BITS", "130")), 13
COMPILED = range(int(os.environ.get("SWEEP_FORMULAS", "2")))
long = pytest.mark.long
batches = pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=long) for n in range(BATCH, FORMULAS, BATCH))]
)


class PackedCase(Case):
    """The op's axes count bytes and nibbles, and those of the oracle count values."""

    def __init__(self, number, formula, op):
        axis, rng = formula.packed, random.Random(f"{SEED} {number} bytes")
        super().__init__(number, formula, op.unpacked)
        pairs = rng.choice([1, 2])
        self._sizes |= {axis: 2 * pairs, f"bytes_of_{axis}": pairs, f"nibble_of_{axis}": 2}
        self._attributes |= {axis: 2 * pairs} if axis in self._attributes else {}
        self._op, self._frame = op, op.formula.frame
        generator = torch.Generator().manual_seed(number)
        for name in self._tensors:
            shape = [self._sizes[each] for each in self._frame.inputs[name]]
            limit = 256 if name == "w" else self._sizes.get(formula.indices.get(name))
            x = torch.rand(shape, dtype=torch.float64, generator=generator)
            self._tensors[name] = (x * limit).long() if limit else x * 4 - 2

    def _oracle(self):
        given = dict.fromkeys(self._frame.inputs) | self._attributes
        for name, x in self._tensors.items():
            shape = [math.prod(map(self._sizes.get, dim)) for dim in self._frame.dims[name]]
            given[name] = x.requires_grad_(x.is_floating_point()).reshape(shape)
        given["w"] = given["w"].to(torch.uint8)
        return dict(zip(self._frame.outputs, evaluate(self._op, given, {}).outputs, strict=True))


@batches
def test_bits_on_the_interpreter(first, tmp_path):
    numbers = range(first, first + BATCH)
    check_all({n: RandomBits(f"{SEED} bits {n}", n) for n in numbers}, tmp_path)


@batches
def test_packed_tensors_on_the_interpreter(first, tmp_path):
    for number in range(first, first + BATCH):
        formula = RandomPacked(f"{SEED} packed {number}", number)
        print(spec := formula.entry("f", "float64"))  # pytest shows it if the test fails
        (op,) = open_project(write_project(tmp_path, spec)).read()[0].ops
        PackedCase(number, formula, op).check()


@long
@pytest.mark.parametrize("is_emulated", [False, True], ids=["cpu", "emulator"])
@pytest.mark.parametrize("kind", [RandomBits, RandomPacked])
@pytest.mark.parametrize("number", COMPILED)
def test_compiled(tmp_path, device, number, kind, is_emulated):
    formula = kind(f"{SEED} compiled bits {number}", 4 * number)
    case = compiled.Case(
        f"_{kind.__name__.lower()}{number}", tmp_path, is_emulated, device, formula
    )
    case.rng = random.Random(f"{SEED} {number} arguments")
    print(case.spec)
    compile_kernels(case.sources())
    if kind is RandomBits:
        compiled.test_values(lambda _: case, number)
        return compiled.assert_gradients(case, 1)
    for given in case.calls():
        w = given["w"].view(given["w"].storage)
        arguments = compiled.tensors(given | {"w": None}, torch.float64)[0] | {"w": w}
        if not case.is_refused(arguments):
            for pair in zip(with_bytes(case.ours(arguments)), case.theirs(arguments), strict=True):
                compiled.assert_near(*pair, 1e-11)
    return None


@long
@pytest.mark.parametrize("number", COMPILED)
def test_on_shards(tmp_path, number):
    formula = RandomBits(f"{SEED} sharded bits {number}", 4 * number + 1)
    folder = write_project(tmp_path, formula.entry(f"f{number}", "float64", "backward : auto"))
    library = opwright.load(folder, package=f"sharded_bits{number}")
    for shape in ((3,), (2, 2)):
        calls = RandomCalls(library, number, shape, full=12, empty=2, formula=formula)
        with preferring_stages():
            on_threads(shape, calls.compare_on)
