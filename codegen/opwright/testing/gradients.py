"""Checks an op's gradients: against those of its reference, and against finite differences."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.testing.cases import Backward, Case
from opwright.testing.oracles import Oracle, assert_answers
from opwright.testing.plan import DifferenceError, MismatchError, UntestedError
from opwright.testing.randomness import is_random
from opwright.testing.samples import Sample
from opwright.testing.subject import Subject, item_names, mapped, tensors_of, widened
from opwright.testing.tensors import copy_of, is_inexact, part_size, widest

Function = Callable[[Sample], list[Any]]
Layout = Callable[[Tensor], Tensor]

# Finite differences call the op twice for each element.
_MOST_ELEMENTS = 200
_STOPS = 48


def has_gradients(dtype: torch.dtype) -> bool:
    """torch cannot add up gradients in its narrowest dtypes."""
    return is_inexact(dtype) and part_size(dtype) > (2 if dtype.is_complex else 1)


def wanted(subject: Subject, sample: Sample) -> list[str]:
    """Return the arguments that have a gradient."""
    op = subject.op
    is_followed = op.uncut.backward_name if op.uncut else op.invoke or op.views
    names = [each.name for each in op.tensors] if is_followed else []
    if backward := op.kernel_owner.backward:
        indices = {each.input for each in backward.gradients} | backward.constant_in
        names = [each.name for at, each in enumerate(op.arguments) if at in indices]
    found = {name: tensors_in(sample[name]) for name in names if name not in op.mutates}
    return [n for n, each in found.items() if each and all(has_gradients(x.dtype) for x in each)]


def _leaves(sample: Sample, names: Sequence[str]) -> list[Tensor]:
    return tensors_in([sample[name] for name in names])


def tracked(sample: Sample, names: Sequence[str]) -> Sample:
    """Return a copy in which these arguments require a gradient."""
    sample = mapped(lambda x: copy_of(x.detach()), sample)
    for tensor in _leaves(sample, names):
        tensor.requires_grad_()
    return sample


def cotangents(results: Any) -> Any:
    """They are exact in every dtype that has a sign."""
    starts = {id(x): start for start, x in enumerate(tensors_in(results))}

    def one(x: Tensor) -> Tensor:
        steps = (torch.arange(x.numel(), device=x.device) + starts[id(x)]) * 5 % 7 / 4 - 0.5
        return (steps * (1 + 0.5j) if x.is_complex() else steps).to(x.dtype).view(x.shape)

    return map_tensors(one, results)


def _derivatives(results: Any, leaves: Sequence[Tensor], seeds: Any, order: int) -> list[Tensor]:
    """Return the gradients of each order up to `order`. `seeds` has None for what gets none."""
    pairs: list[tuple[Tensor, Tensor]] = []
    map_tensors(lambda seed, y: pairs.extend([(y, seed.to(y))] * y.requires_grad), seeds, results)
    found = [torch.zeros_like(x) for x in leaves]
    if pairs and leaves:
        ys, vs = zip(*pairs, strict=True)
        found = list(
            torch.autograd.grad(ys, leaves, vs, create_graph=order > 1, materialize_grads=True)
        )
    return found + (_derivatives(found, leaves, cotangents(found), order - 1) if order > 1 else [])


class Pass:
    """Runs the op forward and backward on a copy of the current case, and adds that to the case."""

    def __init__(
        self,
        subject: Subject,
        names: Sequence[str] | None = None,
        layout: Layout = lambda x: x,
        order: int = 1,
    ) -> None:
        assert subject.case
        self._subject, self._order = subject, order
        self.inputs = wanted(subject, subject.case.sample) if names is None else names
        self.sample = tracked(subject.case.sample, self.inputs)
        self.results = subject.call(self.sample)
        self.before = map_tensors(lambda x: x.detach().clone(), self.results)
        # A caller gives no gradient to an intermediate, or to what is written.
        shown = [
            x if at in subject.op.visible_outputs else None for at, x in enumerate(self.results)
        ]
        differentiable = map_tensors(lambda x: x if x.requires_grad else None, shown)
        self.seeds = map_tensors(layout, cotangents(differentiable))
        noted = Backward(self.inputs, map_tensors(copy_of, self.seeds))
        subject.case = replace(subject.case, backward=noted)
        self.gradients = _derivatives(
            self.results, _leaves(self.sample, self.inputs), self.seeds, order
        )

    @property
    def names(self) -> list[str]:
        inputs = [each for name in self.inputs for each in item_names(name, self.sample[name])]
        kinds = ("gradient", "second-order gradient")[: self._order]
        return [f"the {kind} of {name}" for kind in kinds for name in inputs]

    def of(self, function: Function, given: Sample) -> list[Tensor]:
        """Return the same gradients of another function, and ours where those are not finite."""
        results = function(given := tracked(given, self.inputs))
        seeds = self._subject.comparable(self.seeds, results)
        found = _derivatives(results, _leaves(given, self.inputs), seeds, self._order)
        # torch's own gradient is NaN where a branch that `where` did not take has no derivative.
        pairs = zip(found, self.gradients, strict=True)
        return [torch.where(x.isfinite(), x, ours.to(x)).detach() for x, ours in pairs]

    def is_followed_by(self, function: Function) -> bool:
        """Return whether autograd follows `function` wherever it follows the op."""
        try:
            results = function(tracked(mapped(widened, self.sample), self.inputs))
        except RuntimeError:
            return False  # it goes through numpy, say
        seeds = self._subject.comparable(self.seeds, results)
        return not tensors_in(
            map_tensors(lambda _, y: None if y.requires_grad else y, seeds, results)
        )


def against_reference(subject: Subject, layout: Layout = lambda x: x, order: int = 1) -> None:
    ours = Pass(subject, layout=layout, order=order)
    assert_answers(subject, "against the reference", ours.names, ours.gradients, ours.of, factor=4)


def assert_finite(subject: Subject) -> None:
    """The gradients are finite wherever those of the reference are."""
    ours = Pass(subject)
    correct = ours.of(Oracle(subject, ours.sample), ours.sample)
    for name, found, expected in zip(ours.names, ours.gradients, correct, strict=True):
        if (expected.isfinite() & ~found.isfinite()).any():
            raise MismatchError(f"{name} is not finite, but that of the reference is")


def _against_double(subject: Subject) -> None:
    ours = Pass(subject)
    correct = ours.of(subject.call, mapped(widened, ours.sample))
    subject.assert_close("against float64", ours.names, ours.gradients, correct, factor=4)


def _one_at_a_time(subject: Subject) -> None:
    """A backward op may skip the gradients that are not wanted, but must get the others right."""
    whole = Pass(subject)
    expected = dict(zip(whole.names, whole.gradients, strict=True))
    for name in whole.inputs if len(whole.inputs) > 1 else ():
        part = Pass(subject, [name])
        correct = [expected[each] for each in part.names]
        subject.assert_close(
            "when no other is wanted", part.names, part.gradients, correct, factor=4
        )


def _slope_error(subject: Subject, call: Function, sample: Sample, name: str, order: int) -> str:
    """Return what `gradcheck` says of the gradient of this argument, or of the second order."""
    op, is_double = subject.op, subject.dtype == widest(subject.dtype)
    eps, atol, rtol = (1e-6, 1e-5, 1e-3) if is_double else (1e-2, 1e-2, 2e-2)
    factor = op.testing.tolerance
    options: dict[str, Any] = {"eps": eps, "atol": atol * factor, "rtol": rtol * factor}
    options["nondet_tol"] = 1e-9 if is_double else 1e-4
    names = [name] if order == 1 else wanted(subject, sample)
    leaves = _leaves(sample := tracked(sample, names), names)

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(map(id, leaves), tensors, strict=True))
        results = call(mapped(torch.clone, mapped(lambda x: given.get(id(x), x), sample)))
        count = len(results) - len(op.mutates)
        shown = op.visible_outputs if count == len(op.declared_outputs) else range(count)
        visible = tensors_in([results[at] for at in shown])
        return tuple(
            x if has_gradients(x.dtype) else widened(x) for x in visible if is_inexact(x.dtype)
        )

    try:
        if order == 1:
            torch.autograd.gradcheck(function, leaves, **options)
        else:
            torch.autograd.gradgradcheck(function, leaves, fast_mode=True, **options)
    except GradcheckError as error:
        return str(error)[:600].strip()
    return ""


def _detaching(subject: Subject, sample: Sample) -> Function:
    """Return the op, with each output detached that its formula detaches as a whole."""
    if not subject.formula_is_reference:
        return subject.call
    stated = Oracle(subject, sample)(tracked(mapped(widened, sample), wanted(subject, sample)))
    return lambda given: map_tensors(
        lambda y, like: y if like.requires_grad else y.detach(), subject.call(given), stated
    )


def _against_differences(subject: Subject, sample: Sample, has_oracle: bool) -> None:
    op, names = subject.op, wanted(subject, sample)
    has_second = subject.dtype == widest(subject.dtype) and op.backward and op.backward.op.backward
    call = _detaching(subject, sample)
    for name, order in [*((name, 1) for name in names), *[("", 2)] * bool(has_second)]:
        if not (error := _slope_error(subject, call, sample, name, order)):
            continue
        # With `detach` or a `cast`, or at a tie, the reference's own gradient is not its slope.
        oracle = Oracle(subject, sample)
        if has_oracle and _slope_error(subject, oracle, sample, name, order):
            against_reference(subject, order=1 + bool(has_second))
            return
        Pass(subject, [name] if name else None)
        which = f"the gradient of `{name}`" if name else "the second-order gradient"
        raise DifferenceError(f"against finite differences: {which} differs. {error}")


def _has_steps(subject: Subject, sample: Sample, name: str) -> bool:
    """Return whether a result is flat on both sides of a jump, as one element of `name` grows."""
    is_wide = subject.has_reference or subject.has_double
    if not (is_wide or subject.dtype == torch.float32):
        return False
    sample = mapped(widened if is_wide else torch.clone, sample)
    values = tensors_in(sample[name])[0]
    low, high = (float(each) for each in values.real.aminmax())

    def results(value: float) -> Tensor:
        values[(0,) * values.dim()] = value
        found = tensors_in(subject.expected(sample))
        return torch.cat([widened(x).cpu().flatten().real.double() for x in found])

    stops = torch.linspace(low, high, _STOPS).tolist()
    tiny = (high - low) * (1e-9 if is_wide else 1e-4)
    flats = [(here := results(x), here == results(x + tiny)) for x in stops]
    return any(
        bool((is_flat & stays_flat & ((a - b).abs() > 1e-3 * (a.abs() + b.abs()))).any())
        for (a, is_flat), (b, stays_flat) in pairwise(flats)
    )


def _is_surrogate(subject: Subject, sample: Sample) -> bool:
    """Return whether the backward stands in for the slope of steps, and nothing says what it is."""
    if not subject.op.backward or subject.op.backward.op.derived_from:
        return False
    for name in wanted(subject, sample):
        if is_followed(subject):
            stated = Pass(subject, [name]).of(Oracle(subject, sample), mapped(widened, sample))
            if any(int(each.count_nonzero()) > each.numel() // 4 for each in stated):
                continue
        if tensors_in(sample[name])[0].numel() > 1 and _has_steps(subject, sample, name):
            return True
    return False


def is_followed(subject: Subject) -> bool:
    """Return whether autograd gives the gradients of the reference, for the current case."""
    assert subject.case
    oracle = Oracle(subject, subject.case.sample)
    return subject.formula_is_reference or (
        subject.has_reference and Pass(subject).is_followed_by(oracle)
    )


def _is_small(sample: Sample) -> bool:
    return sum(x.numel() for x in tensors_of(sample)) <= _MOST_ELEMENTS


@contextmanager
def unless_surrogate(subject: Subject) -> Iterator[None]:
    """A straight-through gradient differs from the slope on purpose."""
    try:
        yield
    except DifferenceError:
        failed, small = subject.case, list(filter(_is_small, subject.samples))
        for sample in small[-2:] or subject.samples[:1]:
            subject.case = Case(sample)
            if _is_surrogate(subject, sample):
                raise UntestedError(
                    "it is a step function, so only a `reference` with the gradient that is meant "
                    "can test its backward"
                ) from None
        subject.case = failed
        raise


def _check_sample(subject: Subject, sample: Sample) -> None:
    subject.case, is_double = Case(sample), subject.dtype == widest(subject.dtype)
    has_oracle = is_followed(subject)
    has_peer = has_oracle or (subject.has_double and not is_double)
    try:
        if has_peer:
            (against_reference if has_oracle else _against_double)(subject)
    except DifferenceError:
        if not is_random(subject):
            raise
        has_oracle = has_peer = False  # but for one seed, it is a function like any other
    if not (has_peer or is_double or subject.dtype in (torch.float32, torch.complex64)):
        raise UntestedError("no reference gives its gradients, and this dtype is too coarse")
    if (is_double or not has_peer) and (_is_small(sample) or sample is subject.samples[0]):
        _against_differences(subject, sample, has_oracle)


def check(subject: Subject) -> None:
    if not has_gradients(subject.dtype):
        raise UntestedError("torch cannot add up gradients in this dtype")
    if not (samples := [each for each in subject.samples if wanted(subject, each)]):
        raise UntestedError("no sample has an input with a gradient")
    for sample in samples:
        with unless_surrogate(subject):
            _check_sample(subject, sample)
        if subject.op.backward and not subject.op.backward.op.derived_from:
            _one_at_a_time(subject)
