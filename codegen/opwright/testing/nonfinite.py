"""Tries -inf and NaN in each tensor, and compares the results that every right kernel shares.

Two right kernels may differ on `inf - inf`, or on which way a comparison with NaN falls. So some
elements of the results are left free.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf, isnan, nan
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.calling.values import tensors_in
from opwright.testing import gradients
from opwright.testing.cases import Case
from opwright.testing.oracles import Oracle, assert_answers
from opwright.testing.plan import DifferenceError, UntestedError, has_edges
from opwright.testing.probes import names_where, with_element
from opwright.testing.randomness import is_random
from opwright.testing.samples import Sample
from opwright.testing.subject import REFUSALS, Subject, changed, mapped, widened

# A result depends on an element if one of these in its place changes the result.
_OTHER_VALUES = (-1000.0, 0.0, 1000.0)


def _has_infinities(x: Tensor) -> bool:
    return x.dtype.is_floating_point and x.dtype.itemsize > 1


def _has_nan(results: Sequence[Tensor]) -> bool:
    return any(bool(widened(each).isnan().any()) for each in results)


def _shapes(results: Sequence[Tensor]) -> list[torch.Size]:
    return [each.shape for each in results]


def _dependent(subject: Subject, sample: Sample, name: str, at: int) -> list[Tensor] | None:
    """Return a mask of what depends on this element, or None if the shapes of the results do."""
    plain = subject.answer(sample) or []
    masks = [torch.zeros(each.shape, dtype=torch.bool) for each in plain]
    for value in _OTHER_VALUES:
        other = subject.answer(with_element(sample, name, value, at))
        if other is None or _shapes(other) != _shapes(plain):
            return None
        masks = [
            m | (widened(a) != widened(b)) for m, a, b in zip(masks, plain, other, strict=True)
        ]
    return masks


def _left_free(found: Tensor, expected: Tensor, dependent: Tensor, value: float) -> Tensor:
    """Return a mask of where a result may differ from the reference, if one element is `value`."""
    is_finite = widened(expected).isfinite()
    if not _has_infinities(found):
        return dependent | ~is_finite
    is_lost = dependent & found.isfinite()
    return (~is_finite & ~is_lost) | (is_finite & dependent & isnan(value))


def _assert_results(subject: Subject, sample: Sample, free: Callable[[int, Tensor], Any]) -> None:
    """`free` gets the number of a result and that result, and masks what need not be compared."""
    subject.case = Case(sample)
    try:
        results = subject.call(mapped(torch.clone, sample))
    except REFUSALS:
        return  # it checks its inputs, and so gives no wrong number
    results = subject.comparable(results, subject.reference(sample))
    ours = [each.detach().cpu() for each in tensors_in(results)]
    masks = [torch.as_tensor(free(*each)) for each in enumerate(ours)]

    def ask(oracle: Oracle, given: Sample) -> list[Tensor]:
        triples = zip(masks, ours, tensors_in(oracle(given)), strict=True)
        return [torch.where(mask, widened(found), widened(x)) for mask, found, x in triples]

    assert_answers(subject, "against the reference", subject.names_of(results), ours, ask)


def _assert_gradients(subject: Subject, sample: Sample) -> None:
    subject.case = Case(sample)
    if has_edges(subject.op) and gradients.wanted(subject, sample):
        with suppress(UntestedError), gradients.unless_surrogate(subject):
            if gradients.is_followed(subject):
                gradients.against_reference(subject)


def _assert_element(
    subject: Subject, sample: Sample, value: float, dependent: Sequence[Tensor]
) -> bool:
    """Return whether the reference's results are finite, though one element is `value`."""
    expected = subject.answer(sample) or []
    if _shapes(expected) != _shapes(dependent) or (value == -inf and _has_nan(expected)):
        return False
    _assert_results(
        subject, sample, lambda at, found: _left_free(found, expected[at], dependent[at], value)
    )
    return all(bool(widened(each).isfinite().all()) for each in expected)


def _assert_masked_row(subject: Subject, sample: Sample, name: str) -> None:
    def masked(x: Tensor) -> Tensor:
        x = x.clone()
        x[(0,) * (x.dim() - 1)] = -inf
        return x

    sample = changed(sample, name, masked)
    if (expected := subject.answer(sample)) and not _has_nan(expected):
        _assert_results(subject, sample, lambda _, found: not _has_infinities(found))


def _assert_tensor(subject: Subject, sample: Sample, name: str) -> None:
    for at in sorted({0, tensors_in(sample[name])[0].numel() - 1}):
        if not (dependent := _dependent(subject, sample, name, at)):
            continue
        _assert_element(subject, with_element(sample, name, nan, at), nan, dependent)
        masked = with_element(sample, name, -inf, at)
        if _assert_element(subject, masked, -inf, dependent):  # so -inf serves as a mask
            _assert_gradients(subject, masked)
            _assert_masked_row(subject, sample, name)


def check(subject: Subject, samples: Sequence[Sample]) -> None:
    """Samples that the author wrote may meet conditions on their values, and are left alone."""
    testing = subject.op.testing
    for sample in () if testing.samples else samples:
        names = names_where(sample, _has_infinities)
        try:
            for name in (each for each in names if each not in testing.domains):
                _assert_tensor(subject, sample, name)
        except DifferenceError:
            failed, subject.case = subject.case, Case(sample)
            if not is_random(subject):
                subject.case = failed
                raise
