"""Compares an op with its reference, allowing for what rounding may decide either way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opwright.runtime.calling.values import tensors_in
from opwright.testing.plan import DifferenceError
from opwright.testing.samples import Sample
from opwright.testing.subject import REFUSALS, Subject, mapped, widened
from opwright.testing.tensors import accumulator, is_inexact, nearest_between

_ROUNDINGS = frozenset({"round", "floor", "ceil", "trunc"})
_CONVERSIONS = frozenset({"to", "type", "type_as", "long", "int", "short", "char", "byte"})
_JITTERS = 4


def _slack(dtype: torch.dtype) -> float:
    """Return how far a right kernel may be from an exact value, relative to that value."""
    own = dtype if is_inexact(dtype) else torch.float32
    return float(torch.finfo(own).eps) * (8 if accumulator(own) == own else 1)


class _Nudging(TorchFunctionMode):
    """Moves each value a little before it is rounded to an integer or to a narrower float."""

    def __init__(self, step: float) -> None:
        super().__init__()
        self._step = step

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, x, kwargs = getattr(func, "__name__", ""), next(iter(args), None), kwargs or {}
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return func(*args, **kwargs)
        if name in _CONVERSIONS:
            plain = func(*args, **kwargs)
            if not isinstance(plain, Tensor) or plain.dtype in (x.dtype, torch.bool):
                return plain
        elif name.rstrip("_") not in _ROUNDINGS:
            return func(*args, **kwargs)
        scaled = Tensor.add_ if name.endswith("_") else Tensor.add
        sizes = x.detach().abs().nan_to_num(0, 0)
        if name in _CONVERSIONS:  # a whole number has been rounded already
            sizes = sizes * (sizes.frac() != 0)
        return func(scaled(x, sizes * self._step), *args[1:], **kwargs)


@dataclass(frozen=True, slots=True)
class Oracle:
    """The reference or the formula of an op, as a function of arguments that are like `sample`."""

    subject: Subject
    sample: Sample
    nudge: int = 0

    def __call__(self, given: Sample) -> list[Any]:
        subject = self.subject
        if subject.formula_is_reference:
            return subject.evaluate(given, self.sample, self.nudge).outputs
        if (subject.op.keyed or subject.op.takes_key) and not subject.op.testing.reference:
            # The reference is an inner op, which would round a wider dtype otherwise, or refuse it.
            given = mapped(lambda x, like: x.to(like.dtype), given, self.sample)
        with _Nudging(self.nudge * _slack(subject.dtype)) if self.nudge else nullcontext():
            return subject.reference(given, lambda x: x)


#: What a check wants to know of an oracle on some arguments: its results, or its gradients.
Question = Callable[[Oracle, Sample], Any]


def _moved(x: Tensor, sign: Tensor, step: float) -> Tensor:
    return x * (1 + step * sign.to(x)) if is_inexact(x.dtype) else x


def _jittered(subject: Subject, wide: Sample) -> Iterator[Sample]:
    generator, step = torch.Generator().manual_seed(0), _slack(subject.dtype)
    for _ in range(_JITTERS):
        signs = mapped(lambda x: torch.randint(0, 2, x.shape, generator=generator) * 2.0 - 1, wide)
        yield from (mapped(partial(_moved, step=side), wide, signs) for side in (step, -step))


def assert_answers(
    subject: Subject, what: str, names: Sequence[str], actual: Any, ask: Question, factor: float = 1
) -> None:
    """`actual` is the op's own answer for the current case."""
    assert subject.case
    sample = subject.case.sample
    wide, oracle = mapped(widened, sample), Oracle(subject, sample)
    exact = ask(oracle, wide)
    with suppress(DifferenceError):
        return subject.assert_close(what, names, actual, exact, factor=factor)
    # At a jump, or where terms cancel, torch's answer in the kernel's own precision is as good.
    candidates, bounds = [exact], [exact]
    for given in (sample, mapped(lambda x: x.to(accumulator(x.dtype)), sample)):
        with suppress(*REFUSALS):
            candidates.append(ask(oracle, given))
    # So is any answer between those for values that differ by a rounding.
    nearby = [(Oracle(subject, sample, nudge), wide) for nudge in (-1, 1)]
    nearby += [] if subject.case.is_exact else [(oracle, each) for each in _jittered(subject, wide)]
    for pair in nearby:
        with suppress(*REFUSALS):
            bounds.append(ask(*pair))
    shapes = [each.shape for each in tensors_in(exact)]

    def alike(answers: list[Any]) -> list[list[Tensor]]:
        return [a for a in map(tensors_in, answers) if [x.shape for x in a] == shapes]

    pairs = zip(tensors_in(actual), zip(*alike(bounds), strict=True), strict=True)
    between = [nearest_between(*each) for each in pairs]
    return subject.assert_close(what, names, actual, *alike(candidates), between, factor=factor)
