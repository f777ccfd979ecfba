"""Random tensor formulas, on random sizes and strides, against an evaluator of their text.

`SWEEP_FORMULAS` sets how many there are, and `SWEEP_SEED` picks others.
"""

import os
import random
from contextlib import suppress
from functools import cache, cached_property

import pytest
import torch

import opwright
from opwright.errors import SpecError
from opwright.project import open_project
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.calling.values import map_tensors
from opwright.runtime.library import kernel_sources
from opwright.testing.evaluator.formulas import evaluate
from support.nested import tensors_in
from support.on_host import load_emulated
from support.projects import write_project
from support.random_formulas import FORMS, Operand, RandomFormula

pytestmark = [pytest.mark.xdist_group("random_tensors"), pytest.mark.slow]

SEED = os.environ.get("SWEEP_SEED", "0")
NUMBERS = range(int(os.environ.get("SWEEP_FORMULAS", "5")))
SECOND_ORDER, VMAPPED = NUMBERS[::4], NUMBERS[1::4]
CALLS, EMPTY_CALLS = 12, 3


class Case:
    """One formula, in a library of its own so that a refusal of its spec fails no other."""

    def __init__(self, number, folder, is_emulated, device, formula=None):
        self._device = device
        self.formula = formula or RandomFormula(f"{SEED} {number}", FORMS[number % len(FORMS)])
        # Kernels that are compiled together need different names.
        self._double, self._single = f"double{number}", f"single{number}"
        self.spec = self.formula.entry(self._double, "float64", "backward : auto")
        single = self.formula.entry(self._single, "float32")
        self._folder = write_project(folder, self.spec + single)
        self._package = f"random_{'emulated' if is_emulated else 'tensors'}{number}"
        self._load = load_emulated if is_emulated else opwright.load

    @cached_property
    def _library(self):
        return self._load(self._folder, package=self._package)

    @cached_property
    def _op(self):
        ops = open_project(self._folder, package=self._package).read()[0].ops
        return next(op for op in ops if op.name == self._double)

    def sources(self):
        """Return the kernels that the tests of every formula need."""
        with suppress(SpecError):  # its own tests report that
            assert self._library
            needed = (self._single, self._double, f"{self._double}_grad")
            return [
                each for each in kernel_sources(self._package, self._device) if each.op in needed
            ]
        return []

    def calls(self, count=CALLS, empty=EMPTY_CALLS):
        for at in range(count + empty):
            given = self.formula.arguments(
                self.rng, self.formula.sizes(self.rng, empty=at >= count)
            )
            print(given)
            yield given

    def ours(self, arguments):
        name = self._double if arguments["x"].dtype == torch.float64 else self._single
        results = getattr(self._library, name)(
            *map_tensors(lambda x: x.to(self._device), list(arguments.values()))
        )
        return [each.cpu() for each in tensors_in(results)]

    def theirs(self, arguments):
        return evaluate(self._op, arguments, {}).outputs

    def is_refused(self, arguments):
        """An empty axis has no maximum, and both sides must say so."""
        try:
            self.theirs(arguments)
        except IndexError:
            with pytest.raises(RuntimeError, match="is empty"):
                self.ours(arguments)
            return True
        return False


@pytest.fixture(scope="module", params=["native", "cuda_on_host"])
def case_of(request, device, tmp_path_factory):
    @cache
    def batch(start):
        cases = [
            Case(number, tmp_path_factory.mktemp("random"), request.param == "cuda_on_host", device)
            for number in NUMBERS[start:][: len(FORMS)]
        ]
        compile_kernels([source for each in cases for source in each.sources()])
        return cases

    def case(number):
        start, at = divmod(number, len(FORMS))
        found = batch(start * len(FORMS))[at]
        found.rng = random.Random(f"{SEED} {number} arguments")
        print(found.spec)  # pytest shows it, and the last call, if the test fails
        return found

    return case


def tensors(given, dtype, wanted=()):
    """Return the arguments of a call, and the storage of each tensor that is `wanted`."""
    arguments, leaves = dict(given), []
    for name, operand in given.items():
        if isinstance(operand, Operand):
            storage = operand.storage
            storage = storage.to(dtype, copy=True) if storage.is_floating_point() else storage
            leaves += [storage.requires_grad_()] if name in wanted else []
            arguments[name] = operand.view(storage)
    return arguments, leaves


def largest(x):
    return float(x.detach().abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0


def assert_near(actual, expected, tolerance, slack=0.0):
    atol = tolerance * (1 + largest(expected)) + slack if expected.is_floating_point() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, equal_nan=True)


def pulled_back(results, leaves, seed, **options):
    """Return the gradients for random cotangents. Some results may get none."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    total = sum(0 * leaf.sum() for leaf in leaves)
    used = rng.sample(range(len(results)), rng.choice([len(results), rng.randint(1, len(results))]))
    for result in (results[at] for at in used):
        weights = torch.randn(result.shape, generator=generator, dtype=torch.float64)
        total = total + (result * weights).sum()
    return torch.autograd.grad(total, leaves, **options)


def assert_gradients(case, order):
    for seed, given in enumerate(case.calls()):
        floats = [name for name in ("x", "y", "bias") if given.get(name)]
        wanted = case.rng.choice([floats, case.rng.sample(floats, case.rng.randint(1, 2))])
        arguments, leaves = tensors(given, torch.float64, wanted)
        if case.is_refused(arguments):
            continue
        found, expected = case.ours(arguments), case.theirs(arguments)
        for remaining in reversed(range(order)):
            found = pulled_back(found, leaves, seed, create_graph=bool(remaining))
            expected = pulled_back(expected, leaves, seed, create_graph=bool(remaining))
        is_empty = any(not x.numel() for x in arguments.values() if torch.is_tensor(x))
        for ours, theirs in zip(found, expected, strict=True):
            # An empty mean is NaN, which torch lets into the gradients of unused values too.
            known = theirs.isfinite() | (not is_empty)
            assert_near(ours[known], theirs[known], 1e-10)


@pytest.mark.parametrize("number", NUMBERS)
def test_values(case_of, number):
    case = case_of(number)
    for given in case.calls():
        double, single = (tensors(given, dtype)[0] for dtype in (torch.float64, torch.float32))
        if case.is_refused(double):
            continue
        expected = case.theirs(double)
        for ours, exact in zip(case.ours(double), expected, strict=True):
            assert_near(ours, exact, 1e-11)
        for ours, rough, exact in zip(
            case.ours(single), case.theirs(single), expected, strict=True
        ):
            assert ours.dtype == (torch.float32 if exact.is_floating_point() else torch.int64)
            assert_near(ours.to(exact.dtype), exact, 1e-5, 4 * largest(rough - exact))


@pytest.mark.parametrize("number", NUMBERS)
def test_gradients(case_of, number):
    assert_gradients(case_of(number), 1)


@pytest.mark.parametrize("number", SECOND_ORDER)
def test_second_order_gradients(case_of, number):
    assert_gradients(case_of(number), 2)


@pytest.mark.parametrize("number", VMAPPED)
def test_vmap(case_of, number):
    case = case_of(number)
    for given in case.calls(6, 0):
        rng, shared = case.rng, tensors(given, torch.float64)[0]
        names = [name for name, value in shared.items() if torch.is_tensor(value)]
        dims = {n: rng.randint(0, shared[n].dim()) for n in rng.sample(names, rng.randint(1, 2))}
        samples = [
            shared
            | {name: shared[name].flatten().roll(at).view(shared[name].shape) for name in dims}
            for at in range(3)
        ]
        batch = {name: torch.stack([s[name] for s in samples], dim) for name, dim in dims.items()}
        found = torch.vmap(lambda some, rest=shared: case.ours(rest | some), (dims,))(batch)
        for ours, *theirs in zip(found, *map(case.theirs, samples), strict=True):
            assert_near(ours, torch.stack(theirs), 1e-11)
