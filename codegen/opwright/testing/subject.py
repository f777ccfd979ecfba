"""One op on one device and dtype: how to call it, what it should give, and what to call it with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor

from opwright.base.names import python_name
from opwright.runtime.dynamic_sizes import DynamicSizeError
from opwright.runtime.loaded import LoadedOps
from opwright.spec.model import InferMeta, Op
from opwright.spmd.registration import RuleBook
from opwright.testing import formulas
from opwright.testing.plan import MismatchError, UntestedError
from opwright.testing.samples import DOMAINS, Sample, Sampler
from opwright.testing.tensors import (
    assert_close,
    assert_shapes,
    is_inexact,
    map_tensors,
    nearest_between,
    spell,
    tensors_in,
    widest,
)

#: What torch, or a shape rule, raises for arguments that it does not take.
REFUSALS = (RuntimeError, ValueError, IndexError, TypeError)


def mapped(function: Callable[[Tensor], Any], sample: Sample) -> Sample:
    return {name: map_tensors(function, value) for name, value in sample.items()}


def tensors_of(sample: Sample) -> list[Tensor]:
    return tensors_in(list(sample.values()))


def widened(x: Tensor) -> Tensor:
    return x.to(widest(x.dtype)) if is_inexact(x.dtype) else x


def _without_absent(op: Op, sample: Sample, results: list[Any]) -> list[Any]:
    """A formula computes a new value even for a written argument that was not given."""
    count = len(op.declared_outputs)
    pairs = zip(op.mutates, results[count:], strict=True)
    return results[:count] + [None if sample[name] is None else new for name, new in pairs]


class Subject:
    def __init__(
        self,
        op: Op,
        device: str,
        dtype: torch.dtype,
        library: Mapping[str, Op],
        loaded: LoadedOps,
        book: RuleBook,
    ) -> None:
        self.op, self.device, self.dtype = op, device, dtype
        self.library, self.loaded, self.book = library, loaded, book
        #: The arguments that a check is at, for its report.
        self.current: Sample | None = None

    def call(self, sample: Sample, *, in_place: bool = False, op: Op | None = None) -> list[Any]:
        """All the outputs. An op that draws random numbers gets the same ones each time."""
        op = op or self.op
        function = self.loaded.eager[op.forms[in_place].torch_name]
        torch.default_generator.manual_seed(0) if self.device == "cpu" else torch.manual_seed(0)
        results = function(*sample.values(), *[-1] * bool(op.output_mask))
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
        return bool(self.op.testing.reference or self.op.formula or self.op.item)

    @property
    def has_shape_rule(self) -> bool:
        return self.op.infer_meta != InferMeta()

    @cached_property
    def _item(self) -> "Subject":
        assert self.op.item
        item = self.library[self.op.item.name]
        return Subject(item, self.device, self.dtype, self.library, self.loaded, self.book)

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
        torch.default_generator.manual_seed(0)
        results = self.loaded.modules.lazy(name)()(*given.values())
        is_one = len(op.outputs) == 1 or not isinstance(results, tuple | list)
        found = [results] if is_one else list(results)
        if results is None and not op.declared_outputs:
            found = []
        return found + [given[each] for each in op.mutates] * (len(found) < len(op.outputs))

    def _by_position(self, sample: Sample) -> list[Any]:
        """The item op has checks of its own, so it serves as the reference for the lists."""
        lists = {name for name, value in sample.items() if isinstance(value, list)}
        rows = [
            self._item.call({n: value[at] if n in lists else value for n, value in sample.items()})
            for at in range(min(len(sample[name]) for name in lists))
        ]
        return _without_absent(self.op, sample, list(map(list, zip(*rows, strict=True))))

    def reference(self, sample: Sample, convert: Callable[[Tensor], Tensor] = widened) -> list[Any]:
        """Its visible outputs, or all of them. It runs on the CPU."""
        given = mapped(lambda x: convert(x.cpu()).clone(), sample)
        if name := self.op.testing.reference:
            return self._written_reference(name, given)
        if self.op.item:
            return self._by_position(sample)
        if not self.op.formula:
            raise UntestedError("it has no `reference`")
        return self.evaluate(given, sample).outputs

    def comparable(self, results: Sequence[Any], expected: Sequence[Any]) -> list[Any]:
        """Those of our results that a reference gives."""
        if len(expected) == len(results):
            return list(results)
        new = results[len(self.op.declared_outputs) :]
        return [*(results[at] for at in self.op.visible_outputs), *new]

    def assert_close(self, what: str, actual: Any, *candidates: Any, factor: float = 1) -> None:
        factor *= self.op.testing.tolerance
        assert_close(what, actual, *candidates, factor=factor, least=self.dtype)

    def assert_rounds_to(
        self,
        what: str,
        actual: Any,
        expected: Callable[[int], Any],
        *others: Any,
        factor: float = 1,
    ) -> None:
        """As `assert_close`, but a formula may round either way where it is at a boundary.

        `expected` takes the `nudge` of `evaluate`.
        """
        exact = expected(0)
        try:
            self.assert_close(what, actual, exact, *others, factor=factor)
        except MismatchError:
            assert_shapes(what, actual, exact)
            lists = map(tensors_in, (actual, exact, expected(-1), expected(1)))
            between = [nearest_between(x, bounds) for x, *bounds in zip(*lists, strict=True)]
            self.assert_close(what, actual, exact, *others, between, factor=factor)

    def fits(self, sample: Sample) -> bool:
        """Whether the op's own shape rule takes it, and its reference too."""
        with suppress(*REFUSALS):
            self.on_meta(sample)
            if self.has_reference:
                self.reference(sample)
            return True
        return False

    def _is_finite(self, sample: Sample) -> bool:
        results = (
            self.reference(sample) if self.has_reference else self.call(mapped(torch.clone, sample))
        )
        if self.op.is_tensor_formula:  # a mask gives infinities on purpose
            return not any(widened(each).isnan().any() for each in tensors_in(results))
        return all(bool(widened(each).isfinite().all()) for each in tensors_in(results))

    def _explain_refusal(self, sample: Sample) -> None:
        self.current = sample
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
        """Whether the kernel itself does. It is not run if its outputs might be too small."""
        with suppress(MismatchError):
            if self.has_reference:
                expected = self.reference(sample)
                assert_shapes("", self.comparable(self.on_meta(sample), expected), expected)
            try:
                self.call(mapped(torch.clone, sample))
            except REFUSALS:
                return False
        return True

    def _implied_samples(self) -> list[Sample]:
        """From the first domain on which the most results are finite."""
        best: list[Sample] = []
        for bounds in DOMAINS:
            torch.manual_seed(0)
            sampler = Sampler(self.op, self.library, self.device, self.dtype, bounds)
            made = list(sampler.implied())
            is_vouched = [self.has_shape_rule and not sampler.is_daring(each) for each in made]
            pairs = zip(made, is_vouched, strict=True)
            fitting = [s for s, vouched in pairs if self.fits(s) and (vouched or self._takes(s))]
            finite = list(filter(self._is_finite, fitting))
            if fitting and len(finite) == len(fitting):
                return finite
            best = max(best, finite, key=len)
        if not (best or fitting):
            self._explain_refusal(made[0])
        if not best:
            raise UntestedError(
                "its results are not finite on any usual domain; give `test.domain`"
            )
        return best

    def _listed_samples(self) -> Iterator[Sample]:
        """Each has two of the item op's, of different shapes where those go together."""
        lists = {each.name for each in self.op.arguments if each.type.is_sequence}
        for first, second in pairwise([*self._item.samples, self._item.samples[0]]):
            pairs = (
                {
                    name: [value, map_tensors(torch.clone, other[name])]
                    if name in lists and value is not None
                    else value
                    for name, value in first.items()
                }
                for other in (second, first)
            )
            yield from islice(filter(self.fits, pairs), 1)

    @cached_property
    def samples(self) -> list[Sample]:
        """The smallest first, so that a failure is shown on few numbers."""
        if name := self.op.testing.samples:
            torch.manual_seed(0)
            sampler = Sampler(self.op, self.library, self.device, self.dtype, DOMAINS[0])
            if not (found := list(sampler.written(self.loaded.modules.lazy(name)()))):
                raise UntestedError(f"`{name}` gives no sample for this dtype")
        else:
            found = list(self._listed_samples()) if self.op.item else self._implied_samples()
        return sorted(found, key=lambda sample: sum(each.numel() for each in tensors_of(sample)))

    def case(self, package: str) -> str:
        """Code for the call that a check was at."""
        if self.current is None:
            return ""
        lines = [f"{python_name(name)} = {spell(value)}" for name, value in self.current.items()]
        form, names = self.op.invoked_form, ", ".join(map(python_name, self.current))
        called = (
            f"{package}.{form.wrapper}"
            if form.wrapper
            else f"torch.ops.{self.loaded.namespace}.{form.torch_name}"
        )
        return "\n".join([f"import torch, {package}", *lines, f"{called}({names})"])
