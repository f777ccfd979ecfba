"""`opwright bench`: checks an op's results, and times it beside eager torch and Inductor."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright.base.names import KEY
from opwright.errors import BuildError, OpwrightError
from opwright.jit import progress
from opwright.project import Project
from opwright.runtime.adapters.plain_graphs import by_inductor
from opwright.runtime.calling.values import tensors_in
from opwright.spec.link.selection import require_known
from opwright.spec.model import Op
from opwright.testing import checks, gradients
from opwright.testing.cases import Case, named_tensors
from opwright.testing.plan import Check, MismatchError, UntestedError
from opwright.testing.randomness import is_random
from opwright.testing.samples import Sample
from opwright.testing.session import Session
from opwright.testing.subject import REFUSALS, Subject, mapped, tensors_of, widened
from opwright.testing.tensors import accumulator
from opwright.tools import peers
from opwright.tools.bench_arguments import kernel_dtype, read_calls, samples_for
from opwright.tools.bench_report import Measured, Pass, Report, Timing
from opwright.tools.timing import Work, kernels_in_turns, peak_bytes
from opwright.tools.usual_ops import UsualOps


def _bytes(*tensors: Tensor) -> int:
    return sum(x.nbytes for x in tensors)


class _Runner:
    """The passes of one function, on arguments of its own."""

    def __init__(self, subject: Subject, function: Callable[..., Any], sample: Sample) -> None:
        self._op, names = subject.op, gradients.wanted(subject, sample)
        self.sample = gradients.tracked(sample, names)
        self.forward = partial(function, *tensors_of(self.sample))
        self.leaves = tensors_in([self.sample[name] for name in names])
        self.results = peers.visible(self._op, self.forward())
        self.written = [x.clone() for x in tensors_in([self.sample[n] for n in self._op.mutates])]
        self._seeds = gradients.cotangents(self.results)
        self.has_backward = any(x.requires_grad for x in self.results)

    def _backward(self, results: Sequence[Tensor], *, retain: bool) -> Callable[[], Any]:
        pairs = [(y, seed) for y, seed in zip(results, self._seeds, strict=True) if y.requires_grad]
        ys, seeds = zip(*pairs, strict=True)
        return partial(torch.autograd.grad, ys, self.leaves, seeds, retain, materialize_grads=True)

    def backward(self) -> Work:
        return self._backward(peers.visible(self._op, self.forward()), retain=True)

    def both(self) -> Any:
        return self._backward(peers.visible(self._op, self.forward()), retain=False)()

    def gradients(self) -> list[Tensor]:
        return list(self._backward(self.results, retain=False)()) if self.has_backward else []


def _compare(subject: Subject, sample: Sample, ours: _Runner) -> None:
    """Compare with plain torch, in the precision that a kernel computes in."""
    is_half = accumulator(subject.dtype) != subject.dtype and not subject.op.formula
    wide = mapped(lambda x: x.to(accumulator(x.dtype)), sample) if is_half else sample
    plain = _Runner(subject, peers.plain_function(subject, wide), wide)
    found, expected = ([*each.results, *each.written] for each in (ours, plain))
    subject.assert_close("against plain torch", ["a result"] * len(found), found, expected)
    if ours.has_backward and plain.has_backward:
        names = ["a gradient"] * len(ours.leaves)
        subject.assert_close(
            "against plain torch", names, ours.gradients(), plain.gradients(), factor=4
        )


def _check(subject: Subject, sample: Sample, ours: _Runner) -> str:
    """Return what was checked. Raise if the op is wrong."""
    with suppress(MismatchError, UntestedError, *REFUSALS):
        _compare(subject, sample, ours)
        return "The results agree with plain torch."
    # The checks of `opwright test` need more memory, but allow for roundings and random numbers.
    if not subject.has_reference:
        return "The results were not checked, since the op has no `reference`."
    subject.samples = [sample]
    try:
        subject.case = Case(sample)
        checks.assert_values(subject)
        if ours.has_backward and gradients.is_followed(subject) and not is_random(subject):
            with gradients.unless_surrogate(subject):
                gradients.against_reference(subject)
    except UntestedError as reason:
        return f"The results were not fully checked, since {reason}."
    except MismatchError as error:
        raise OpwrightError(f"`{subject.op.name}` is wrong, so it was not timed: {error}") from None
    except REFUSALS as error:
        return f"The results were not checked, since plain torch raises: {error}"
    return "The results agree with plain torch."


def _own_runner(subject: Subject, sample: Sample) -> _Runner:
    try:
        return _Runner(subject, peers.own_function(subject, sample), sample)
    except BuildError:
        raise
    except REFUSALS as error:
        raise OpwrightError(f"these arguments do not fit `{subject.op.name}`: {error}") from None


def _finite_call(subject: Subject, given: Mapping[str, Any], notes: list[str]) -> Sample:
    """Return the first sample whose results have no NaN, since a NaN may change the speed."""
    samples = partial(samples_for, subject.op, subject.library, given, subject.device)
    for sample in samples():
        ours = _own_runner(subject, sample)
        if not any(widened(x).isnan().any() for x in (*ours.results, *ours.written)):
            return sample
    notes.append("Some results are NaN. A `test.domain` would give the arguments another range.")
    return next(samples())


def _peers(subject: Subject, sample: Sample, notes: list[str]) -> Iterator[tuple[str, _Runner]]:
    name = "eager"
    try:
        plain = peers.plain_function(subject, sample, UsualOps)
        yield name, _Runner(subject, plain, sample)
        source = "`reference`" if subject.op.testing.reference else "formula, op by op"
        notes.append(f"The peers run its {source}.")
        with progress.showing("compiling with Inductor"):
            name = "inductor"
            compiled = _Runner(subject, by_inductor(plain), sample)
            compiled.gradients()
        yield name, compiled
    except (UntestedError, *REFUSALS) as error:
        reason = str(error).strip().partition("\n")[0]
        notes.append(f"There is no time for {name}: {reason}")


def _timed(works: Mapping[str, tuple[Work, Work]], moved: int, device: str) -> Pass:
    """Each has the work to time, and the work whose memory counts."""
    source, target = (torch.ones(moved // 2, dtype=torch.uint8, device=device) for _ in range(2))
    timed: list[Work] = [*(work for work, _ in works.values()), partial(target.copy_, source)]
    *seconds, copy = map(statistics.median, kernels_in_turns(*timed))
    peaks = (peak_bytes(work, device) for _, work in works.values())
    timings = (Timing(each, moved / each, peak) for each, peak in zip(seconds, peaks, strict=True))
    return Pass(moved, moved / copy, dict(zip(works, timings, strict=True)))


def _spelt(sample: Sample, given: Mapping[str, Any]) -> dict[str, str]:
    def tensor(x: Tensor) -> str:
        return f"{'x'.join(map(str, x.shape)) or '()'}:{str(x.dtype).removeprefix('torch.')}"

    tensors = (pair for name, value in sample.items() for pair in named_tensors(name, value))
    attributes = {name: str(sample[name]) for name in given if not tensors_in(sample[name])}
    return {name: tensor(x) for name, x in tensors} | attributes


def _moved(op: Op, sample: Sample, ours: _Runner) -> int:
    """Return the bytes of a forward's arguments and results. A `put` leaves most of its target."""
    if op.kernel_owner.writes_positions and op.mutates:
        others = tensors_in([x for name, x in sample.items() if name not in op.mutates])
        return 2 * _bytes(*others) + _bytes(*ours.results)
    return _bytes(*tensors_of(sample), *ours.results, *ours.written)


def _measured(subject: Subject, exact: Subject, given: Mapping[str, Any]) -> Measured:
    """If the op draws random numbers, `exact` is the op that takes their key as an argument."""
    notes: list[str] = []
    keyed = _finite_call(exact, given, notes)
    notes.append(_check(exact, keyed, _own_runner(exact, keyed)))
    sample = {name: x for name, x in keyed.items() if name != KEY}
    ours = _own_runner(subject, sample)
    plain = (subject, sample) if subject.op.testing.reference else (exact, keyed)
    runners = {"opwright": ours, **dict(_peers(*plain, notes))}
    moved = _moved(subject.op, sample, ours)
    works: dict[str, tuple[Work, Work]] = {n: (x.forward, x.forward) for n, x in runners.items()}
    passes = {"forward": _timed(works, moved, subject.device)}
    if ours.has_backward:
        works = {name: (x.backward(), x.both) for name, x in runners.items() if x.has_backward}
        passes["backward"] = _timed(works, moved + _bytes(*ours.leaves), subject.device)
    return Measured(_spelt(sample, given), notes, passes)


def bench(project: Project, name: str, given: Sequence[str], device: str) -> Report:
    ops = {each: op for op in project.read()[0].ops for each in op.names if not op.takes_key}
    require_known([name], ops, "an op")
    op, cases = ops[name], list[Measured]()
    if op.collective:
        raise OpwrightError(f"`{name}` needs several ranks; `opwright measure` times collectives")
    calls, session = read_calls(op, given), Session(project)
    for call in calls:
        dtype = str(kernel_dtype(op, call, device)).removeprefix("torch.")
        if (own := op.kernel_owner.kernel.dtypes.get(device)) and dtype not in map(str, own):
            listed = ", ".join(map(str, own))
            raise OpwrightError(f"`{name}` has no {device} kernel for {dtype}, only for {listed}")
        try:
            subject, exact = (
                session.subject(Check(each.name, device, dtype, "bench"))
                for each in (op, op.keyed or op)
            )
        except UntestedError as reason:
            raise OpwrightError(f"cannot time `{name}` on {device} in {dtype}: {reason}") from None
        cases.append(_measured(subject, exact, call))
    machine = (
        torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} thread(s)"
    )
    return Report(name, device, machine, torch.__version__, cases)
