"""Arguments that random values would miss: edges, special indices, and extreme sizes."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.calling.values import tensors_in
from opwright.testing.cases import Case
from opwright.testing.evaluator.functions import kind_of
from opwright.testing.evaluator.text import literals_in
from opwright.testing.samples import DOMAINS, Sample, Sampler, enlarged
from opwright.testing.subject import REFUSALS, Subject, changed, mapped, sizes_in, tensors_of
from opwright.testing.tensors import is_inexact

_MOST_EDGES = 16
# Small values show an epsilon, large ones an `exp` that overflows, and an offset terms that cancel.
_RANGES = ((1e-3, 0), (1e-6, 0), (40, 0), (1, 1000))
_INDEX_DTYPES = (torch.int32, torch.int64)


def _is_same(first: list[Tensor] | None, second: list[Tensor] | None) -> bool:
    if first is None or second is None:
        return False
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and bool((a == b).all()) for a, b in pairs)


def with_element(sample: Sample, name: str, value: Any, at: int = 0) -> Sample:
    def placed(x: Tensor) -> Tensor:
        flat = x.flatten().clone()
        flat[at : at + 1] = value
        return flat.view(x.shape)

    return changed(sample, name, placed)


def names_where(sample: Sample, holds: Callable[[Tensor], bool]) -> list[str]:
    """Return the names of the arguments whose first tensor has elements, and passes the test."""
    firsts = {name: tensors_in(value)[:1] for name, value in sample.items()}
    return [name for name, found in firsts.items() if found and found[0].numel() and holds(*found)]


def each_setting(subject: Subject) -> list[Sample]:
    """Return a small sample, of a few elements if there is one, for each set of attributes."""
    found: dict[str, Sample] = {}
    for sample in sorted(subject.samples, key=lambda s: all(x.numel() < 4 for x in tensors_of(s))):
        found.setdefault(repr(mapped(lambda x: x.dtype, sample)), sample)
    return list(found.values())


def _constants(subject: Subject) -> list[float]:
    """Return the numbers that the reference, or else the formula, is written with."""
    op = subject.op
    if not op.testing.reference:
        return literals_in(op, subject.library, kind_of(subject.dtype), int, float)
    function = inspect.unwrap(subject.loaded.modules.lazy(op.testing.reference)())
    written = getattr(getattr(function, "__code__", None), "co_consts", ())
    return [each for each in written if type(each) in (int, float)]


def _exact(number: float) -> float:
    """Return a number near it that every float dtype holds."""
    return torch.tensor(number).bfloat16().half().item() or number


def _edges(subject: Subject, sample: Sample) -> Iterator[Case]:
    """One element equals zero, an attribute, a constant, or the same element of another tensor."""
    domains = subject.op.testing.domains
    floats = {n: v for n, v in sample.items() if type(v) is float and n not in domains}
    sample = sample | {name: _exact(value) for name, value in floats.items()}
    given = [value for value in sample.values() if type(value) in (int, float)]
    numbers = [n * sign for n in (0, *given, 1, *_constants(subject)) for sign in (1, -1)]
    names = names_where(sample, lambda x: x.dtype == subject.dtype != torch.bool)
    for name, number in product(names, list(dict.fromkeys(numbers))[:_MOST_EDGES]):
        low, high = subject.bounds_of(name)
        if low <= number <= high:
            with suppress(*REFUSALS):  # the dtype cannot hold it
                yield Case(with_element(sample, name, number), is_exact=True)
    for first, second in pairwise(names):
        if subject.bounds_of(first) == subject.bounds_of(second):
            value = tensors_in(sample[first])[0].flatten()[0]
            yield Case(with_element(sample, second, value), is_exact=True)


def _scaled(subject: Subject, sample: Sample) -> Iterator[Case]:
    is_free = subject.domain.bounds in DOMAINS[:2]
    names = names_where(sample, lambda x: x.dtype == subject.dtype)
    for name in (n for n in names if is_free and n not in subject.op.testing.domains):
        if subject.dtype in (torch.float32, torch.float64):
            for scale, offset in _RANGES:
                yield Case(changed(sample, name, lambda x, a, b: x * a + b, scale, offset))
        elif subject.dtype == torch.int64 and subject.has_float_kernels:  # so they are no indices
            large = changed(sample, name, Tensor.mul, 2**32 + 1)
            in_double = subject.answer(mapped(Tensor.double, large))
            pairs = zip(subject.answer(large) or (), in_double or (), strict=False)
            if all(torch.allclose(a.double(), b.double()) for a, b in pairs):  # nothing overflows
                yield Case(large)


def _constant(subject: Subject, sample: Sample) -> Iterator[Case]:
    """A whole tensor is zero, or a mask is all false or all true."""
    for name in names_where(sample, lambda x: x.dtype in (subject.dtype, torch.bool)):
        low, high = subject.bounds_of(name)
        is_mask = tensors_in(sample[name])[0].dtype == torch.bool
        for fill in [torch.zeros_like, torch.ones_like][: 2 if is_mask else low <= 0 <= high]:
            yield Case(changed(sample, name, fill), is_exact=True, has_ties=True)


def _special_indices(subject: Subject, sample: Sample, name: str) -> Iterator[Sample]:
    """An integer attribute equals an element of this tensor, as an `ignore_index` may."""
    plain, highest = subject.answer(sample), int(tensors_in(sample[name])[0].max())
    for attribute, value in sample.items():
        if type(value) is not int or attribute == "ring_id":
            continue
        met = {**sample, attribute: highest}
        if attribute not in subject.op.testing.domains and not _is_same(subject.answer(met), plain):
            yield met
        # It is an index if it matters only where the tensor has it. But -1 often means "none".
        is_inert = _is_same(subject.answer({**sample, attribute: value - 7}), plain)
        marked = with_element(sample, name, value)
        matters = not _is_same(
            subject.answer(marked), subject.answer({**marked, attribute: value - 7})
        )
        if is_inert and matters and (value != -1 or "ignore" in attribute):
            yield marked
            yield changed(sample, name, torch.full_like, value)


def _spread(x: Tensor, highest: int, lowest: int) -> Tensor:
    return torch.linspace(highest, lowest, x.numel()).to(x).view(x.shape)


def _far_indices(subject: Subject, sample: Sample, name: str) -> Iterator[Sample]:
    """Indices from the first up to the highest that the reference takes."""
    for size in sizes_in(sample):
        if size and subject.answer(with_element(sample, name, size)) is None:
            yield changed(sample, name, _spread, size - 1, 0)
            return


def _full_lengths(subject: Subject, sample: Sample, name: str) -> Iterator[Sample]:
    """Lengths from 1 up to the highest size that still changes the reference's results."""

    def filled(length: int) -> list[Tensor] | None:
        return subject.answer(changed(sample, name, torch.full_like, length))

    for size in reversed(sizes_in(sample)):
        if size > 1 and (full := filled(size)) and not _is_same(full, filled(size - 1)):
            yield changed(sample, name, _spread, size, 1)
            return


def _indices(subject: Subject, sample: Sample) -> list[str]:
    return names_where(sample, lambda x: x.dtype in _INDEX_DTYPES and x.dtype != subject.dtype)


def _candidates(subject: Subject) -> Iterator[Case]:
    op = subject.op
    for sample in each_setting(subject):
        for name in _indices(subject, sample):
            yield from map(Case, _special_indices(subject, sample, name))
        if op.testing.samples:  # those may have been made to meet conditions on their values
            for name, value in sample.items():
                if type(value) is float and enlarged(value) and name not in op.testing.domains:
                    yield Case({**sample, name: enlarged(value)})
        else:
            yield from _edges(subject, sample)
            yield from _scaled(subject, sample)
            yield from _constant(subject, sample)
    if not (op.testing.samples or op.item or op.keyed or op.uncut):
        for sample in subject.samples[-2:]:
            for name in (n for n in _indices(subject, sample) if n not in op.testing.domains):
                yield from map(Case, _far_indices(subject, sample, name))
                if subject.domain.shortest:
                    yield from map(Case, _full_lengths(subject, sample, name))
        torch.manual_seed(0)
        # Values of one sign make a sum in half precision stall.
        domain = subject.domain
        domain = replace(domain, bounds=DOMAINS[1]) if domain.bounds == DOMAINS[0] else domain
        sampler = Sampler(op, subject.library, subject.device, subject.dtype, domain)
        yield from map(Case, sampler.long_rows())


def probes(subject: Subject) -> Iterator[Case]:
    """Yield the cases on which the reference has finite results that the op's dtype can hold."""
    largest = torch.finfo(subject.dtype).max if is_inexact(subject.dtype) else torch.inf
    for case in _candidates(subject):
        results = subject.answer(case.sample)
        floats = [x for x in results or () if is_inexact(x.dtype) and x.dtype.itemsize > 1]
        if subject.domain.may_mask:
            floats = [x[x != -torch.inf] for x in floats]
        if results is not None and all(bool((x.abs() < largest).all()) for x in floats):
            yield case
