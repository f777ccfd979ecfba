"""One op on one device and dtype: how to call it, what it should give, and what to call it with."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, product
from math import inf
from operator import is_
from typing import Any

import torch
from torch import Tensor

from opwright.base.names import KEY
from opwright.compiler.ir.expr import Kind
from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.runtime.planning.dynamic_sizes import DynamicSizeError
from opwright.runtime.registry.loaded import LoadedOps
from opwright.shapes.plan import ArgumentError
from opwright.spec.model import InferMeta, Op
from opwright.spmd.registration import RuleBook
from opwright.testing.cases import Case, named_tensors
from opwright.testing.evaluator import bits, formulas, totals
from opwright.testing.plan import MismatchError, UntestedError
from opwright.testing.samples import DOMAINS, Bounds, Domain, Sample, Sampler, with_key
from opwright.testing.tensors import assert_close, assert_shapes, copy_of, is_inexact, widest

#: What torch, or a shape rule, raises for arguments that it does not take.
REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ArithmeticError)


def mapped(function: Callable[..., Any], sample: Sample, *others: Sample) -> Sample:
    return {n: map_tensors(function, x, *(each[n] for each in others)) for n, x in sample.items()}


def item_names(name: str, value: Any) -> list[str]:
    return [f"`{text}`" for text, _ in named_tensors(name, value)]


def tensors_of(sample: Sample) -> list[Tensor]:
    return tensors_in(list(sample.values()))


def sizes_in(sample: Sample) -> list[int]:
    return sorted({size for x in tensors_of(sample) for size in x.shape})


def changed(sample: Sample, name: str, function: Callable[..., Tensor], *more: Any) -> Sample:
    """Return a sample that has `function(x, *more)` for each tensor `x` of one argument."""
    return {**sample, name: map_tensors(lambda x: function(x, *more), sample[name])}


def widened(x: Tensor) -> Tensor:
    return x.to(widest(x.dtype)) if is_inexact(x.dtype) else x


def _reseed(seed: int, device: str) -> None:
    torch.default_generator.manual_seed(seed) if device == "cpu" else torch.manual_seed(seed)
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


def _as_long(x: Tensor) -> Tensor:
    return x.long() if x.dtype in (torch.int32, torch.int16) else x


def _without_absent(op: Op, sample: Sample, results: list[Any]) -> list[Any]:
    """A formula computes a new value even for a written argument that was not given."""
    count = len(op.declared_outputs)
    pairs = zip(op.mutates, results[count:], strict=True)
    return results[:count] + [None if sample[name] is None else new for name, new in pairs]


@dataclass
class Subject:
    op: Op
    device: str
    dtype: torch.dtype
    library: Mapping[str, Op]
    loaded: LoadedOps
    book: RuleBook
    #: The call that a check is at.
    case: Case | None = None
    #: The range of the values in the samples that were made up.
    domain: Domain = field(default_factory=Domain)

    def call(
        self, sample: Sample, *, in_place: bool = False, op: Op | None = None, seed: int = 0
    ) -> list[Any]:
        """Return all the outputs. An op that draws random numbers gets the same for one `seed`."""
        op = op or self.op
        function = self.loaded.eager[op.forms[in_place].torch_name]
        _reseed(seed, self.device)
        results = bits.with_bytes(
            function(*bits.as_declared(op, sample), *[-1] * bool(op.output_mask))
        )
        count = len(op.declared_outputs if in_place else op.outputs)
        found = list(results) if count > 1 else [results] * count
        if in_place:
            return found + [sample[name] for name in op.mutates]
        return _without_absent(op, sample, found)

    def on_meta(self, sample: Sample) -> list[Any]:
        with torch.no_grad():
            try:
                return self.call(mapped(lambda x: torch.empty_like(x, device="meta"), sample))
            except DynamicSizeError:  # the runtime holds the real results to the other sizes
                return self.call(mapped(torch.clone, sample))

    @property
    def has_reference(self) -> bool:
        return bool(self.op.testing.reference or self.op.kernel_owner.formula)

    @property
    def has_shape_rule(self) -> bool:
        return self.op.infer_meta != InferMeta()

    @cached_property
    def _inner(self) -> "Subject":
        """That of its keyed op, or of its item op."""
        inner = self.op.keyed or self.op.item
        assert inner
        return replace(self, op=self.library[inner.name], case=None, domain=Domain())

    @property
    def formula_is_reference(self) -> bool:
        return bool(self.op.formula) and not self.op.testing.reference

    def evaluate(self, given: Sample, like: Sample, nudge: int = 0) -> formulas.Evaluated:
        """The op's formula on `given`, whose tensors may be wider than those of `like`."""
        given = mapped(Tensor.cpu, given)
        try:
            found = formulas.evaluate(self.op, given, self.library, like=like, nudge=nudge)
        except NotImplementedError:  # torch has few kernels for such as uint16
            is_mask = self.dtype != torch.bool
            wide = mapped(
                lambda x: x if is_mask and x.dtype == torch.bool else x.to(widest(x.dtype)), given
            )
            found = formulas.evaluate(self.op, wide, self.library, like=like, nudge=nudge)
        return replace(found, outputs=_without_absent(self.op, given, found.outputs))

    def _written_reference(self, name: str, given: Sample) -> list[Any]:
        """Under `mutates` it writes to `given`, or returns the new values after the outputs."""
        op = self.op
        function, state = self.loaded.modules.lazy(name)(), torch.get_rng_state()
        try:
            results = function(*bits.as_declared(op, given))
        except RuntimeError:  # many of torch's functions take only int64 indices
            narrow = [n for n, x in given.items() if n not in op.mutates and tensors_in(x)]
            longs = given | {n: map_tensors(_as_long, given[n]) for n in narrow}
            if self.dtype == torch.int32 or all(map(is_, tensors_of(longs), tensors_of(given))):
                raise
            torch.set_rng_state(state)
            results = function(*bits.as_declared(op, longs))
        results = bits.with_bytes(results)
        is_one = len(op.outputs) == 1 or not isinstance(results, tuple | list)
        found = [results] if is_one else list(results)
        if results is None and not op.declared_outputs:
            found = []
        return found + [given[each] for each in op.mutates] * (len(found) < len(op.outputs))

    def _by_position(self, sample: Sample) -> list[Any]:
        """The item op has checks of its own, so it serves as the reference for the lists."""
        lists = {name for name, value in sample.items() if isinstance(value, list)}
        rows = [
            self._inner.call({n: x[at] if n in lists else x for n, x in sample.items()})
            for at in range(min(len(sample[name]) for name in lists))
        ]
        return _without_absent(self.op, sample, list(map(list, zip(*rows, strict=True))))

    def reference(
        self, sample: Sample, convert: Callable[[Tensor], Tensor] = widened, *, seed: int = 0
    ) -> list[Any]:
        """Run the reference on the CPU. It gives either the visible outputs or all of them."""
        given = mapped(lambda x: convert(x.cpu()).clone(), sample)
        if name := self.op.testing.reference:
            _reseed(seed, "cpu")
            return self._written_reference(name, given)
        if self.op.keyed:  # which has checks of its own
            _reseed(seed, self.device)
            return self._inner.call(with_key(mapped(torch.clone, sample), self.device))
        if self.op.item:
            return self._by_position(sample)
        if self.op.uncut:
            found = totals.evaluate_lists(self.op, given, self.library, sample)
            return _without_absent(self.op, sample, found)
        if not self.op.formula:
            raise UntestedError("it has no `reference`")
        return self.evaluate(given, sample).outputs

    def expected(self, sample: Sample) -> list[Any]:
        """Return the results of the reference, or else those of the op itself."""
        return self.reference(sample) if self.has_reference else self.call(mapped(copy_of, sample))

    def comparable(self, results: Sequence[Any], expected: Sequence[Any]) -> list[Any]:
        """Return those of the op's results that the reference gives too."""
        if len(expected) == len(results):
            return list(results)
        new = results[len(self.op.declared_outputs) :]
        return [*(results[at] for at in self.op.visible_outputs), *new]

    def names_of(self, results: Sequence[Any]) -> list[str]:
        """Return a name for each tensor among all the outputs, or among the comparable ones."""
        op = self.op
        names = [*(each.name for each in op.declared_outputs), *op.mutates]
        pairs = zip(self.comparable(names, results), results, strict=True)
        return [each for name, value in pairs for each in item_names(name, value)]

    def assert_close(
        self, what: str, names: Sequence[str], actual: Any, *candidates: Any, factor: float = 1
    ) -> None:
        factor *= self.op.testing.tolerance
        assert_close(what, names, actual, *candidates, factor=factor, least=self.dtype)

    def bounds_of(self, name: str) -> Bounds:
        """Return the range in which the elements of this tensor are known to be valid."""
        if stated := self.op.testing.domains.get(name):
            low, high = (each for each in stated if isinstance(each, int | float))
            return low, high
        return (-inf, inf) if self.domain.bounds == DOMAINS[0] else self.domain.bounds

    @property
    def has_double(self) -> bool:
        kernels = self.op.kernel_owner.kernel.dtypes.get(self.device)
        dtypes = [getattr(torch, each.name, None) for each in kernels or ()]
        return kernels is None or widest(self.dtype) in dtypes

    @property
    def has_float_kernels(self) -> bool:
        kernels = self.op.kernel.dtypes.get(self.device, ())
        return any(each.kind == Kind.FLOATING for each in kernels)

    def answer(self, sample: Sample) -> list[Tensor] | None:
        """Return the reference's results, or None if it or the shape rule refuses the sample."""
        with suppress(*REFUSALS):
            self.on_meta(sample)
            return tensors_in(self.reference(sample)) if self.has_reference else []
        return None

    def fits(self, sample: Sample) -> bool:
        return self.answer(sample) is not None

    def _meets_requirements(self, sample: Sample) -> bool:
        try:
            self.on_meta(sample)
        except REFUSALS as error:  # a check reports any other refusal
            return not isinstance(error, ArgumentError)
        return True

    def _is_finite(self, sample: Sample, may_mask: bool) -> bool:
        wide = map(widened, tensors_in(self.expected(sample)))
        if self.op.is_tensor_formula:  # a mask gives infinities on purpose
            return not any(x.isnan().any() for x in wide)
        return all(bool((x.isfinite() | ((x == -inf) & may_mask)).all()) for x in wide)

    def _explain_refusal(self, sample: Sample) -> None:
        self.case = Case(sample)
        try:
            self.on_meta(sample)
        except NotImplementedError:
            raise
        except REFUSALS as error:
            message = f"none of the inputs that were tried fit; give `test.samples` ({error})"
            raise UntestedError(message) from None
        if not self.has_shape_rule:
            raise UntestedError("none of the inputs that were tried fit; give `test.samples`")
        try:
            self.reference(sample)
        except REFUSALS as error:
            if isinstance(error, IndexError) and self.formula_is_reference:
                raise UntestedError(f"{error} in each sample; give `test.domain`") from None
            if "not implemented for" in str(error) or self.op.formula:
                raise UntestedError(f"torch cannot evaluate its reference: {error}") from None
            message = f"its shape rule takes these arguments, but its reference raises: {error}"
            raise MismatchError(message) from None

    def _takes(self, sample: Sample) -> bool:
        """Whether the kernel takes the sample. It is not run if its outputs may be too small."""
        with suppress(MismatchError):
            if self.has_reference:
                expected = self.reference(sample)
                assert_shapes("", self.comparable(self.on_meta(sample), expected), expected)
            try:
                self.call(mapped(torch.clone, sample))
            except REFUSALS:
                return False
        return True

    def _domains(self) -> Iterator[Domain]:
        """Yield those to try, the most usual first."""
        listed = self.op.infer_meta.dtypes if self.op.infer_meta else {}
        words = {word for each in self.op.tensors for word in listed.get(each.name, ())}
        lengths = (0, 1) if any("int" in word for word in words) else (0,)
        masks = (False, True) if self.has_reference and not self.op.is_tensor_formula else (False,)
        for may_mask, bounds, shortest in product(masks, DOMAINS, lengths):
            yield Domain(bounds, shortest, may_mask)

    def _implied_samples(self) -> list[Sample]:
        """Make samples in the first domain on which the most results are finite."""
        best: list[Sample] = []
        has_fitted = False
        for domain in self._domains():
            torch.manual_seed(0)
            sampler = Sampler(
                self.op.uncut or self.op, self.library, self.device, self.dtype, domain
            )
            made = list(sampler.implied())
            is_vouched = [self.has_shape_rule and not sampler.is_daring(each) for each in made]
            made = list(self._joined(made)) if self.op.uncut else made
            pairs = zip(made, is_vouched, strict=True)
            fitting = [s for s, vouched in pairs if self.fits(s) and (vouched or self._takes(s))]
            has_fitted |= bool(fitting)
            finite = [each for each in fitting if self._is_finite(each, domain.may_mask)]
            if fitting and len(finite) == len(fitting):
                self.domain = domain
                return finite
            if len(finite) > len(best):
                best, self.domain = finite, domain
        if not has_fitted:
            self._explain_refusal(made[0])
        if not best:
            raise UntestedError(
                "its results are not finite on any usual domain; give `test.domain`"
            )
        return best

    def _joined(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        """Join samples of one position in twos, of different shapes if those go together."""
        lists = {each.name for each in self.op.arguments if each.type.is_sequence}
        for first, second in pairwise([*samples, samples[0]]):
            mixed, alike = (
                {
                    name: [value, map_tensors(torch.clone, other[name])]
                    if name in lists and value is not None
                    else value
                    for name, value in first.items()
                }
                for other in (second, first)
            )
            yield mixed if self.fits(mixed) else alike

    @cached_property
    def samples(self) -> list[Sample]:
        """The smallest samples come first, so that a failure is shown on few numbers."""
        if self.op.keyed:
            return [{n: x for n, x in each.items() if n != KEY} for each in self._inner.samples]
        if name := self.op.testing.samples:
            torch.manual_seed(0)
            sampler = Sampler(self.op, self.library, self.device, self.dtype, Domain())
            if not (found := list(sampler.written(self.loaded.modules.lazy(name)()))):
                raise UntestedError(f"`{name}` gives no sample for this dtype")
            if not (found := list(filter(self._meets_requirements, found))):
                raise UntestedError(f"a `require` or `choices` refuses each sample of `{name}`")
        elif self.op.item:
            found = list(filter(self.fits, self._joined(self._inner.samples)))
        else:
            found = self._implied_samples()
        return sorted(found, key=lambda sample: sum(each.numel() for each in tensors_of(sample)))
