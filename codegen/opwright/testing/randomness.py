"""Tests an op that draws random numbers, which need not be those of its reference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.calling.values import tensors_in
from opwright.testing.cases import Case
from opwright.testing.plan import DifferenceError
from opwright.testing.samples import Sample
from opwright.testing.subject import Subject, mapped
from opwright.testing.tensors import widest

_DRAWS = 48
# In standard errors of the difference. By chance, that is passed once in 10^9 comparisons.
_FURTHEST = 7
_MEASURES: dict[str, Callable[[Tensor], Tensor]] = {
    "value": torch.real,
    "magnitude": torch.abs,
    "square": lambda x: x.abs().square(),
}


def _wide(results: Any) -> list[Tensor]:
    return [x.detach().cpu().to(widest(x.dtype)) * 1.0 for x in tensors_in(results)]


def _draw(function: Callable[..., list[Any]], sample: Sample, seed: int) -> list[Any]:
    """Call the op or its reference, which may also take its seed as an argument."""
    seeds = {n: x + seed for n, x in sample.items() if "seed" in n and type(x) in (int, Tensor)}
    return function(mapped(torch.clone, sample) | seeds, seed=seed)


def _varies(draw: Callable[[int], Any]) -> bool:
    """Uninitialised memory varies too, but not with the seed."""

    def is_same(first: list[Tensor], second: list[Tensor]) -> bool:
        pairs = zip(first, second, strict=True)
        return all(a.shape == b.shape and torch.allclose(a, b, 0, 0, True) for a, b in pairs)

    first, other, again, last = (_wide(draw(seed)) for seed in (0, 1, 0, 1))
    return is_same(first, again) and is_same(other, last) and not is_same(first, other)


def is_random(subject: Subject) -> bool:
    """Whether the op or its reference draws random numbers, for the attributes of this case."""
    assert subject.case
    attributes = {n: v for n, v in subject.case.sample.items() if not tensors_in(v)}
    alike = [s for s in subject.samples if all(s[n] == v for n, v in attributes.items())]
    samples = [subject.case.sample, *alike[-1:]]  # a few elements may come out alike by chance
    sides = (subject.call, subject.reference) if subject.has_reference else (subject.call,)
    return any(_varies(partial(_draw, side, sample)) for side in sides for sample in samples)


def assert_distributed_alike(subject: Subject, case: Case) -> None:
    """Compare some means over many draws with those of the reference."""
    theirs = [_draw(subject.reference, case.sample, seed) for seed in range(_DRAWS)]
    calls = (_draw(subject.call, case.sample, seed) for seed in range(_DRAWS))
    ours = [subject.comparable(each, theirs[0]) for each in calls]
    draws = [list(zip(*map(_wide, side), strict=True)) for side in (ours, theirs)]
    for name, *sides in zip(subject.names_of(ours[0]), *draws, strict=True):
        for word, measure in _MEASURES.items() if sides[0][0].numel() else ():
            a, b = (torch.stack([measure(x).double().mean() for x in side]) for side in sides)
            error = ((a.var() + b.var()) / _DRAWS).sqrt()
            nearest = b.mean() + (a.mean() - b.mean()).clamp(-_FURTHEST * error, _FURTHEST * error)
            try:
                subject.assert_close("", [name], a.mean().float(), nearest)
            except DifferenceError:
                raise DifferenceError(
                    f"over {_DRAWS} random draws: the mean {word} of {name} is {a.mean():.4g}, "
                    f"and that of the reference is {b.mean():.4g}"
                ) from None
