"""The checks of an op's forward. Each raises if the op is wrong, or if it cannot tell."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.calling.values import tensors_in
from opwright.spec.model import Op
from opwright.testing import gradients, nonfinite
from opwright.testing.cases import Case
from opwright.testing.evaluator.bits import as_declared
from opwright.testing.oracles import assert_answers
from opwright.testing.plan import DifferenceError, MismatchError, UntestedError, has_edges
from opwright.testing.probes import each_setting, probes
from opwright.testing.randomness import assert_distributed_alike, is_random
from opwright.testing.samples import Sample
from opwright.testing.subject import (
    REFUSALS,
    Subject,
    item_names,
    mapped,
    sizes_in,
    tensors_of,
    widened,
)
from opwright.testing.tensors import LAYOUTS, assert_shapes, copy_of, is_inexact, widest


def _each(subject: Subject) -> Iterator[Sample]:
    for sample in subject.samples:
        subject.case = Case(sample)
        yield sample


@contextmanager
def unless_random(subject: Subject) -> Iterator[None]:
    """Random numbers may fall otherwise in another layout, in place, or on a shard."""
    try:
        yield
    except DifferenceError:
        if is_random(subject):
            raise UntestedError("its random numbers depend on how it is called") from None
        raise


def _assert_dtypes(what: str, subject: Subject, sample: Sample, results: Sequence[Tensor]) -> None:
    dtypes = subject.evaluate(mapped(widened, sample), sample).dtypes
    for output, result, dtype in zip(subject.op.outputs, results, dtypes, strict=True):
        if result is not None and dtype not in (None, result.dtype):
            raise MismatchError(f"{what}: `{output.name}` is {result.dtype}, and should be {dtype}")


def _assert_kinds(subject: Subject, results: Sequence[Any], expected: Sequence[Any]) -> None:
    """A reference may give whole numbers as floats, but no dtype of integers holds a fraction."""
    names = subject.names_of(results)
    for name, result, correct in zip(names, *map(tensors_in, (results, expected)), strict=False):
        if not is_inexact(result.dtype) and correct.dtype == torch.float64 and correct.frac().any():
            raise MismatchError(f"{name} is {result.dtype}, but the reference gives fractions")


def assert_values(subject: Subject) -> None:
    assert subject.case
    sample = subject.case.sample
    expected, results = subject.reference(sample), subject.call(mapped(copy_of, sample))
    results = subject.comparable(results, expected)
    if subject.formula_is_reference:
        _assert_dtypes("against its formula", subject, sample, results)
    else:
        _assert_kinds(subject, results, expected)
    try:
        names = subject.names_of(results)
        assert_answers(subject, "against the reference", names, results, lambda f, given: f(given))
    except DifferenceError:
        if not is_random(subject):
            raise
        assert_distributed_alike(subject, subject.case)


def _assert_unchanged(when: str, given: Sample, original: Sample) -> None:
    for name, value in given.items():
        for now, before in zip(tensors_in(value), tensors_in(original[name]), strict=True):
            wide = widest(now.dtype)
            if not torch.isclose(now.detach().to(wide), before.to(wide), 0, 0, True).all():
                raise MismatchError(f"{when} has written to its input `{name}`")


def shapes(subject: Subject) -> None:
    """What `infer_meta` promises, against the reference or else the real call."""
    for sample in _each(subject):
        expected = subject.expected(sample)
        promised = subject.comparable(subject.on_meta(sample), expected)
        assert_shapes("by its shape rule", promised, expected)
        if subject.formula_is_reference:
            _assert_dtypes("by its shape rule", subject, sample, promised)


def values(subject: Subject) -> None:
    for _ in _each(subject):
        assert_values(subject)
    if subject.op.formula and not has_edges(subject.op):
        nonfinite.check(subject, each_setting(subject)[:1])


def edges(subject: Subject) -> None:
    """The results and the gradients are right on arguments that random values would miss."""
    count = 0
    for case in probes(subject):
        subject.case, count = case, count + 1
        has_indices = any(x.dtype == torch.int64 for x in tensors_in(subject.on_meta(case.sample)))
        if not (case.has_ties and has_indices):
            assert_values(subject)
        if not (gradients.wanted(subject, case.sample) and gradients.is_followed(subject)):
            continue
        check = gradients.assert_finite if case.has_ties else gradients.against_reference
        with suppress(UntestedError), gradients.unless_surrogate(subject), unless_random(subject):
            check(subject)
    nonfinite.check(subject, each_setting(subject))
    if not count:
        raise UntestedError("nothing was found to vary in its `test.samples`")


def inputs(subject: Subject) -> None:
    """Neither the op nor its backward writes to what it is given."""
    for sample in _each(subject):
        subject.call(given := mapped(copy_of, sample))
        _assert_unchanged("the op", given, sample)
        if subject.op.backward and gradients.wanted(subject, sample):
            both = gradients.Pass(subject)
            assert subject.case and subject.case.backward
            before = {**sample, "results": both.before, "gradient": subject.case.backward.seeds}
            after = {**both.sample, "results": both.results, "gradient": both.seeds}
            _assert_unchanged("its backward", after, before)


def _both_passes(
    subject: Subject, sample: Sample, layout: Callable[[Tensor], Tensor] = lambda x: x
) -> tuple[list[str], list[Any]]:
    """Return the results and the gradients, after their names."""
    subject.case = Case(sample)
    both = gradients.Pass(subject, layout=layout)
    return [*subject.names_of(both.results), *both.names], [both.results, both.gradients]


def _assert_as_if_contiguous(
    subject: Subject, sample: Sample, expected: Any, layout: Callable[[Tensor], Tensor]
) -> None:
    names, found = _both_passes(subject, sample, layout)
    count, both = len(tensors_in(found[0])), subject.case
    try:
        subject.case = Case(sample)
        subject.assert_close("against contiguous inputs", names[:count], found[0], expected[0])
        subject.case = both
        subject.assert_close("against contiguous inputs", names[count:], found[1], expected[1])
    except DifferenceError as error:
        # Another layout may sum in another order, and then round the other way.
        failed = subject.case
        try:
            subject.case = Case(sample)
            assert_values(subject)
            if found[1] and not gradients.is_followed(subject):
                raise error
            gradients.against_reference(subject, layout)
        except (DifferenceError, UntestedError):
            subject.case = failed
            raise error from None


def strided(subject: Subject) -> None:
    """Other layouts of the same values give the same results and gradients."""
    for sample in subject.samples:
        expected = _both_passes(subject, sample)[1]
        for layout in LAYOUTS:
            _assert_as_if_contiguous(subject, mapped(layout, sample), expected, layout)
        # A dim that is expanded has stride 0.
        repeated = mapped(lambda x: x[:1].expand(x.shape) if x.dim() and len(x) else x, sample)
        try:
            expected = _both_passes(subject, mapped(Tensor.contiguous, repeated))[1]
        except REFUSALS:
            continue  # equal rows may be no valid input, as for a matrix to invert
        _assert_as_if_contiguous(subject, repeated, expected, lambda x: x)


def _without(size: int, x: Tensor) -> Tensor:
    return x.new_empty([0 if each == size else each for each in x.shape]) if size in x.shape else x


def _emptied(subject: Subject) -> Iterator[Sample]:
    """For each size that a sample has, one in which all dims of that size have none."""
    index_dtypes = {torch.int32, torch.int64} - {subject.dtype}
    for sample in subject.samples[:4]:
        for size in sizes_in(sample):
            shaped = mapped(partial(_without, size), sample)
            # An index into nothing is no valid input. A formula tells that itself.
            has_index = any(x.numel() and x.dtype in index_dtypes for x in tensors_of(shaped))
            if (subject.formula_is_reference or not has_index) and subject.fits(shaped):
                yield shaped


def empty(subject: Subject) -> None:
    if not (samples := list(_emptied(subject))):
        raise UntestedError("no empty input was found that it takes")
    for sample in samples:
        subject.case = Case(sample)
        if subject.has_reference:
            assert_values(subject)
        assert_shapes("against its shape rule", subject.call(sample), subject.on_meta(sample))
        gradients.Pass(subject)


def _new_values(op: Op, results: Sequence[Any], sample: Sample) -> list[tuple[Tensor, Tensor]]:
    """Pair each tensor that the op would overwrite with its result, if all the results fit."""
    targets, values = list[Tensor](), list[Tensor]()
    for output, result in zip(op.outputs, results, strict=True):
        if (name := op.inplace.get(output.name)) and sample[name] is not None:
            targets += tensors_in(sample[name])
            values += tensors_in(result)
    pairs = list(zip(targets, values, strict=False))
    fit = (x.shape == new.shape and torch.can_cast(new.dtype, x.dtype) for x, new in pairs)
    return pairs if len(targets) == len(values) and all(fit) else []


def _assert_only_within(target: Tensor, before: Tensor) -> None:
    """`before` is a copy with the whole storage that the target had."""
    storages = (
        x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in (target, before)
    )
    before.copy_(target)
    if not torch.equal(*storages):
        raise MismatchError("it has written to memory beside the tensor that it was given")


def in_place(subject: Subject) -> None:
    """The form that overwrites gives the results of the other, and writes nothing else."""
    op, count = subject.op, 0
    for original, layout in product(subject.samples, [copy_of, *LAYOUTS]):
        subject.case = Case(mapped(layout, original), in_place=True)
        # A tensor formula may round the other way in another layout, which `strided` allows for.
        laid_out = layout if op.kernel_owner.is_tensor_formula else copy_of
        expected = subject.call(mapped(laid_out, original))
        if not (pairs := _new_values(op, expected, sample := mapped(layout, original))):
            continue
        count += 1
        targets, results = map(list, zip(*pairs, strict=True))
        before = list(map(copy_of, targets))
        found = subject.call(sample, in_place=True)
        subject.assert_close("in place", subject.names_of(found), found, expected)
        written = (op.inplace[each.name] for each in op.outputs if each.name in op.inplace)
        names = [each for name in written for each in item_names(name, sample[name])]
        subject.assert_close("in what it overwrites", names, targets, results)
        for target, copy in zip(targets, before, strict=True):
            _assert_only_within(target, copy)
        others = {name: value for name, value in sample.items() if name not in op.inplace.values()}
        _assert_unchanged("the op" if op.mutates else "the in-place form", others, original)
    if not count:
        raise UntestedError("no sample has a result that fits what it would overwrite")


def opcheck(subject: Subject) -> None:
    """torch's own checks of the schema, the fake kernel, autograd's registration and tracing."""
    op, samples = subject.op, subject.samples
    if op.mutates:
        samples = [each for each in samples if _new_values(op, subject.on_meta(each), each)]
    # The compiler treats the sizes 0 and 1 apart.
    chosen = max(samples or subject.samples, key=lambda each: {0, 1}.isdisjoint(sizes_in(each)))
    sample = mapped(copy_of, chosen)
    # opcheck adds up the outputs in the dtype of the first, and fails if that cannot hold them.
    first = tensors_in(subject.on_meta(sample))[:1]
    if not op.mutates and all(is_inexact(each.dtype) for each in first):
        sample = gradients.tracked(sample, gradients.wanted(subject, sample))
    subject.case = Case(sample)
    overload = subject.loaded.entries[op.name].forms[op.invoked_form.torch_name][0]
    results: Mapping[str, object] = torch.library.opcheck(
        overload, tuple(as_declared(op, sample)), raise_exception=False
    )
    failed = {name: each for name, each in results.items() if isinstance(each, Exception)}
    for name, error in failed.items():
        cause = f"{error} {error.__cause__ or ''}".strip()
        if "not implemented for" not in cause:
            raise MismatchError(f"{name}: {cause}")
    if failed:
        raise UntestedError("torch's opcheck lacks kernels for this dtype")


def ranks(_: Subject) -> None:
    raise UntestedError("it is a collective, and has run on a ring of one rank only")
