"""Checks an op's gradients: against finite differences, and against those of its reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from opwright.testing.plan import MismatchError, UntestedError
from opwright.testing.samples import Sample
from opwright.testing.subject import Subject, mapped, tensors_of, widened
from opwright.testing.tensors import copy_of, is_inexact, map_tensors, part_size, tensors_in, widest

# Finite differences call the op twice for each element.
_MOST_ELEMENTS = 200


def _has_gradients(dtype: torch.dtype) -> bool:
    """torch cannot add up gradients in its narrowest dtypes."""
    return is_inexact(dtype) and part_size(dtype) > (2 if dtype.is_complex else 1)


def wanted(subject: Subject, sample: Sample) -> list[Tensor]:
    """The inputs that have a gradient."""
    op = subject.op
    names = [each.name for each in op.tensors] if op.invoke or op.views else []
    if op.backward:
        indices = {each.input for each in op.backward.gradients} | op.backward.constant_in
        names = [op.arguments[index].name for index in sorted(indices)]
    names = [name for name in names if name not in op.mutates]
    return [x for x in tensors_in([sample[name] for name in names]) if _has_gradients(x.dtype)]


def tracked(subject: Subject, sample: Sample) -> Sample:
    for tensor in wanted(subject, sample):
        tensor.requires_grad_()
    return sample


def differentiable(results: Any) -> list[Tensor]:
    return [each for each in tensors_in(results) if each.requires_grad]


def cotangents(results: Sequence[Tensor]) -> list[Tensor]:
    """They are exact in every dtype that has a sign."""

    def one(result: Tensor, start: int) -> Tensor:
        steps = torch.arange(start, start + result.numel(), device=result.device) * 5 % 7 / 4 - 0.5
        return (
            (steps * (1 + 0.5j) if result.is_complex() else steps)
            .to(result.dtype)
            .view(result.shape)
        )

    return [one(result, start) for start, result in enumerate(results)]


def pull_back(
    subject: Subject, results: Sequence[Tensor], sample: Sample, seeds: Sequence[Tensor]
) -> list[Tensor]:
    leaves = wanted(subject, sample)
    found = (
        torch.autograd.grad(results, leaves, seeds, allow_unused=True)
        if results
        else [None] * len(leaves)
    )
    return [
        torch.zeros_like(x) if grad is None else grad for x, grad in zip(leaves, found, strict=True)
    ]


def results_and_gradients(
    subject: Subject, sample: Sample, layout: Callable[[Tensor], Tensor] = lambda x: x
) -> list[Any]:
    sample = mapped(copy_of, sample)
    results = subject.call(tracked(subject, sample))
    outputs = differentiable(results)
    return [results, pull_back(subject, outputs, sample, map_tensors(layout, cotangents(outputs)))]


def _derivatives(
    results: Sequence[Tensor], leaves: Sequence[Tensor], seeds: Sequence[Tensor], order: int
) -> list[Tensor]:
    """Return the gradients of each order up to `order`. A result may be constant."""
    pairs = [(y, seed.to(y)) for y, seed in zip(results, seeds, strict=True) if y.requires_grad]
    found = [torch.zeros_like(x) for x in leaves]
    if pairs and leaves:
        ys, vs = zip(*pairs, strict=True)
        found = list(
            torch.autograd.grad(ys, leaves, vs, create_graph=order > 1, materialize_grads=True)
        )
    return found + (_derivatives(found, leaves, cotangents(found), order - 1) if order > 1 else [])


def against_formula(
    subject: Subject,
    sample: Sample,
    order: int = 1,
    layout: Callable[[Tensor], Tensor] = lambda x: x,
) -> None:
    ours = tracked(subject, mapped(copy_of, sample))
    results, leaves = subject.call(ours), wanted(subject, ours)
    # The caller gives no gradient to an intermediate.
    kept = subject.op.visible_outputs
    seeds = cotangents(results := [results[at] for at in kept])
    found = _derivatives(results, leaves, map_tensors(layout, seeds), order)
    tracks = {id(x) for x in leaves}

    def correct(nudge: int) -> list[Tensor]:
        wide = mapped(lambda x: widened(x.detach()).clone().requires_grad_(id(x) in tracks), ours)
        outputs = subject.evaluate(wide, sample, nudge).outputs
        inputs = [x for x in wanted(subject, wide) if x.requires_grad]
        return _where_finite(
            _derivatives([outputs[at] for at in kept], inputs, seeds, order), found
        )

    what = "the gradients of the inputs" + ", of the first order and then the second" * (order > 1)
    subject.assert_rounds_to(what, found, correct, factor=4)


def _where_finite(correct: Sequence[Tensor], found: Sequence[Tensor]) -> list[Tensor]:
    """torch's own gradient is NaN where a branch that `where` did not take has no derivative."""
    return [torch.where(c.isfinite(), c, f.to(c)) for f, c in zip(found, correct, strict=True)]


def _against_wide(subject: Subject, sample: Sample) -> bool:
    """The reference's gradients in double precision, or else the op's own. False if it has none."""
    if subject.formula_is_reference:
        against_formula(subject, sample)
        return True
    ours = tracked(subject, mapped(copy_of, sample))
    wide = tracked(subject, mapped(widened, mapped(copy_of, sample)))
    try:
        expected = subject.reference(wide) if subject.has_reference else subject.call(wide)
    except RuntimeError:
        return False  # it goes through numpy, say
    results = tensors_in(subject.comparable(subject.call(ours), expected))
    pairs = zip(results, tensors_in(expected), strict=True)
    theirs = [each for mine, each in pairs if mine.requires_grad]
    if not all(each.requires_grad for each in theirs):
        return False
    seeds = cotangents(results := differentiable(results))
    found = pull_back(subject, results, ours, seeds)
    correct = pull_back(subject, theirs, wide, list(map(Tensor.to, seeds, theirs)))
    correct = _where_finite(correct, found)
    subject.assert_close("the gradients of the inputs", found, correct, factor=4)
    return True


def _against_differences(subject: Subject, sample: Sample) -> None:
    sample = tracked(subject, mapped(copy_of, sample))
    leaves, op = wanted(subject, sample), subject.op

    is_double = subject.dtype in (torch.float64, torch.complex128)
    eps, atol, rtol = (1e-6, 1e-5, 1e-3) if is_double else (1e-2, 1e-2, 2e-2)
    factor = op.testing.tolerance
    options: dict[str, Any] = {"eps": eps, "atol": atol * factor, "rtol": rtol * factor}
    options["nondet_tol"] = 1e-9 if is_double else 1e-4
    order = 2 if is_double and op.backward and op.backward.op.backward else 1

    def error_of(call: Callable[[Sample], list[Any]]) -> str:
        def function(*tensors: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(map(id, leaves), tensors, strict=True))
            results = call(mapped(lambda x: given.get(id(x), x), sample))
            visible = tensors_in([results[at] for at in op.visible_outputs])
            return tuple(x if _has_gradients(x.dtype) else widened(x) for x in visible)

        try:
            torch.autograd.gradcheck(function, leaves, **options)
            if order > 1:
                torch.autograd.gradgradcheck(function, leaves, fast_mode=True, **options)
        except GradcheckError as error:
            return str(error)[:600].strip()
        return ""

    if not (error := error_of(subject.call)):
        return
    # With `detach` or a `cast`, or at a tie, a formula's own gradient is not its slope.
    if not (op.formula and error_of(lambda given: subject.evaluate(given, given).outputs)):
        raise MismatchError(f"against finite differences: {error}")
    against_formula(subject, sample, order)


def check(subject: Subject) -> None:
    if not _has_gradients(subject.dtype):
        raise UntestedError("torch cannot add up gradients in this dtype")
    kernels = subject.op.kernel.dtypes.get(subject.device)
    double = widest(subject.dtype)
    has_double = kernels is None or double in [getattr(torch, k.name, None) for k in kernels]
    is_double = subject.dtype == double
    has_peer = subject.has_reference or (has_double and not is_double)
    if not (samples := [each for each in subject.samples if wanted(subject, each)]):
        raise UntestedError("no sample has an input with a gradient")
    for sample in samples:
        subject.current = sample
        is_compared = has_peer and _against_wide(subject, sample)
        if not (is_compared or is_double or subject.dtype in (torch.float32, torch.complex64)):
            raise UntestedError(
                "it has no differentiable `reference`, and this dtype is too coarse"
            )
        is_small = sum(x.numel() for x in tensors_of(sample)) <= _MOST_ELEMENTS
        if (is_double or not is_compared) and (is_small or sample is samples[0]):
            _against_differences(subject, sample)
