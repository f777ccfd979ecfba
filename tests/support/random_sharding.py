"""Random tensor formulas under random placements, against one device.

`SWEEP_FORMULAS` sets how many there are, and `SWEEP_SEED` picks others.
"""

import os
import random
from unittest import mock

import torch
from torch.distributed.tensor import Partial, Replicate, Shard

import opwright
from opwright.spmd import from_formula
from support.nested import tensors_in
from support.projects import write_project
from support.random_formulas import FORMS, Operand, RandomFormula
from support.threaded_mesh import spread

SEED = os.environ.get("SWEEP_SEED", "0")
NUMBERS = range(int(os.environ.get("SWEEP_FORMULAS", "2")))


def formula_of(number):
    return RandomFormula(f"{SEED} sharded {number}", FORMS[3 * number % len(FORMS)])


def load_formulas(folder):
    entries = (formula_of(n).entry(f"f{n}", "float64", "backward : auto") for n in NUMBERS)
    return opwright.load(write_project(folder, "".join(entries)), package="random_sharded")


def preferring_stages():
    """Tensors as small as these are often cheapest to gather, which would test no stage."""
    return mock.patch.object(from_formula.Split, "bytes_sent", lambda split: -len(split.sharding))


def _as_tensor(value):
    if not isinstance(value, Operand):
        return value
    x = value.view(value.storage).contiguous()
    return x.double().requires_grad_() if x.is_floating_point() else x


def _anywhere(x, count, rng):
    shards = [Shard(dim) for dim in range(x.dim())]
    choices = [Replicate(), *[Partial()] * x.is_floating_point(), *shards, *shards]
    return [rng.choice(choices) for _ in range(count)]


class RandomCalls:
    """Calls of one formula, with what they give on one device. The last few have an empty axis."""

    def __init__(self, library, number, seed, full, empty, formula=None):
        self._function = getattr(library, f"f{number}")
        self._number, self._full, self._calls = number, full, []
        formula, rng = formula or formula_of(number), random.Random(f"{SEED} {number} {seed}")
        self._entry = formula.entry("f", "float64")
        for at in range(full + empty):
            given = formula.arguments(rng, formula.sizes(rng, empty=at >= full))
            arguments = list(map(_as_tensor, given.values()))
            try:
                self._calls.append((at, arguments, self._run(arguments, lambda x: x, at)))
            except RuntimeError as error:
                assert at >= full and "is empty" in str(error)

    def _run(self, arguments, put, seed):
        """The results, and then the gradients."""
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        given = [put(each) if torch.is_tensor(each) else each for each in arguments]
        results = tensors_in(self._function(*given))
        floats = [each for each in results if each.requires_grad]
        used = rng.sample(floats, rng.randint(1, len(floats)))
        leaves = [each for each in tensors_in(given) if each.requires_grad]
        wanted = rng.choice([leaves, rng.sample(leaves, 1)])
        grads = [put(torch.randn(each.shape, generator=generator).double()) for each in used]
        return [*results, *torch.autograd.grad(used, wanted, grads, materialize_grads=True)]

    def compare_on(self, mesh):
        rng = random.Random(f"{SEED} {self._number} placements")

        def put(x):
            placed = spread(x, mesh, _anywhere(x, mesh.ndim, rng))
            places.append((list(x.shape), placed.placements))
            return placed

        for at, arguments, expected in self._calls:
            places = []
            for ours, theirs in zip(self._run(arguments, put, at), expected, strict=True):
                # An empty mean is NaN, and a Partial of no terms need not be.
                known = theirs.isfinite() | (at < self._full)
                torch.testing.assert_close(
                    ours.full_tensor()[known],
                    theirs[known],
                    rtol=1e-9,
                    atol=1e-9,
                    msg=lambda text, places=places: f"{self._entry}\n{places}: {text}",
                )
