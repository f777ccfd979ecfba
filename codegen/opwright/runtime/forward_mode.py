"""The tangents of an op's results. csrc/transforms/forward_mode.cpp asks for them.

They come from the first of these that applies:

1. The transpose of a backward entry that autograd can differentiate, so that both modes agree even
   where that entry is not the slope, as for a straight-through gradient.
2. The op's formula, in torch's own ops.
3. The op itself, if its backward entry shows that it is linear.

Forward mode has no kernels, because a generated tangent formula would need a tangent in turn at
each order. torch differentiates its own ops to any order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from opwright.base.op_table import Formula
from opwright.base.types import TENSOR
from opwright.runtime.adapters import torch_internals
from opwright.runtime.building import native
from opwright.runtime.calling.values import map_tensors, tensors_in
from opwright.runtime.inductor.bits import PACKED
from opwright.runtime.inductor.forms import TorchForm
from opwright.runtime.inductor.tracing import Use
from opwright.runtime.own_ops.gradient_check import refuse_if
from opwright.runtime.registry.loaded import LoadedOp, LoadedOps

#: For each result that is a tensor, in order.
Tangents = list[Tensor | None]


class _NoRuleError(Exception):
    """Says why one way to the tangents is closed."""


def _is_inexact(x: Tensor) -> bool:
    return (x.is_floating_point() and x.dtype != PACKED) or x.is_complex()


def _primal(x: Tensor) -> Tensor:
    primal, tangent = unpack_dual(x, level=0)
    return x if tangent is None else primal


def _tangent(x: Tensor) -> Tensor | None:
    tangent: Tensor | None = unpack_dual(x, level=0)[1]
    return tangent


def _zeros(x: Tensor) -> Tensor:
    return torch.zeros_like(_primal(x))


def _tangent_or_zeros(x: Tensor) -> Tensor:
    return _zeros(x) if (tangent := _tangent(x)) is None else tangent


def _probe(like: Tensor, rate: int = 1) -> Tensor:
    """Return values with no pattern that an op could share."""
    steps = torch.arange(1, like.numel() + 1, dtype=torch.float64, device=like.device)
    return (rate * steps * steps).cos().to(like.dtype).view(like.shape)


def _is_off(left: Sequence[Tensor], right: Sequence[Tensor], dtypes: set[torch.dtype]) -> Tensor:
    """Return whether the terms on the two sides differ in their sums, by more than rounding."""
    sums = [sum(each.sum() for each in side) for side in (left, right)]
    size: Any = sum(each.square().sum() for each in (*left, *right)) ** 0.5
    is_off: Tensor = abs(sums[0] - sums[1]) > size * max(torch.finfo(d).eps for d in dtypes) ** 0.5
    return is_off


def _products(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    wide = (torch.promote_types(a.dtype, b.dtype) for a, b in pairs)
    return [
        (a.to(torch.promote_types(dtype, torch.float32)).conj() * b).real
        for (a, b), dtype in zip(pairs, wide, strict=True)
    ]


@contextmanager
def _transposing() -> Iterator[None]:
    before = native.runtime().set_transposing(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        native.runtime().set_transposing(before)


class _Call:
    """A call of an op with a backward entry, of which some arguments are dual."""

    def __init__(
        self, loaded: LoadedOps, entry: LoadedOp, arguments: Sequence[Any], results: Sequence[Any]
    ) -> None:
        assert entry.op.backward
        self._loaded, self._entry, self._backward = loaded, entry, entry.op.backward
        names = torch_internals.argument_names(entry.first)
        self._duals = dict(zip(names, arguments, strict=True))
        self._primals = {name: map_tensors(_primal, value) for name, value in self._duals.items()}
        self._results = results
        self._varied = [
            name
            for name, value in self._duals.items()
            if name not in self._backward.constant_in
            and any(_tangent(each) is not None for each in tensors_in(value))
        ]
        #: The outputs whose gradients the backward takes.
        self.taken = {each.which for each in self._backward.sources if each.of == "output_grad"}

    def _pulled_back(self, seeds: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
        """Run the backward op, and pair each gradient with its input, if that has a tangent."""
        backward, below = self._backward, self._loaded.entries[self._backward.op]
        inputs = [each.input for each in backward.gradients]
        for name in sorted(set(self._varied) - set(inputs)):
            raise _NoRuleError(
                f"`{name}` has a tangent, but {below.label} gives no gradient for it"
            )
        values: Any = {"input": self._primals, "output": self._results, "output_grad": seeds}
        given: list[Any] = [
            s.which if s.of == "constant" else values[s.of][s.which] for s in backward.sources
        ]
        if not (isinstance(below.op.kernel, Formula) and below.op.kernel.axes is None):
            types = torch_internals.argument_types(below.first).values()
            for at, type_ in enumerate(types):  # only an elementwise op takes numbers for tensors
                if type_ == TENSOR and isinstance(given[at], int | float | complex):
                    given[at] = tensors_in(seeds)[0].new_full((), given[at])
        mask = sum(1 << inputs.index(name) for name in self._varied)
        found = self._loaded.eager[below.name](*given, *[mask] * bool(below.op.output_mask))
        gradients = dict(zip(inputs, found if len(inputs) > 1 else [found], strict=True))
        return [
            (gradient, x)
            for name in self._varied
            for gradient, x in zip(
                tensors_in(gradients[name]), tensors_in(self._duals[name]), strict=False
            )
            if _tangent(x) is not None
        ]

    def transposed(self) -> Tangents:
        """The backward is linear in the gradients that it takes, so their values do not matter."""

        def seed(x: Tensor) -> Tensor:
            return torch.zeros(
                x.shape, dtype=x.dtype, device=x.device, requires_grad=_is_inexact(x)
            )

        given = tensors_in([*self._duals.values()])
        given += [tangent for tangent in map(_tangent, given) if tangent is not None]
        is_watched = any(each.requires_grad or not torch_internals.is_plain(each) for each in given)
        keeps_graph = is_watched and torch.is_grad_enabled()
        leaves = tensors_in(seeds := map_tensors(seed, self._results))
        wanted = [each for each in leaves if each.requires_grad]
        try:
            with _transposing():
                pairs = self._pulled_back(seeds)
                if not all(gradient.requires_grad for gradient, _ in pairs):
                    raise _NoRuleError("autograd cannot follow its backward")
                if not (pairs and wanted):
                    return [None] * len(leaves)
                gradients = [gradient for gradient, _ in pairs]
                steps = [_tangent_or_zeros(x).to(g.dtype).expand(g.shape) for g, x in pairs]
                found = torch.autograd.grad(
                    gradients, wanted, steps, create_graph=keeps_graph, allow_unused=True
                )
        except RuntimeError as error:
            raise _NoRuleError("its backward has no derivative") from error
        tangents = dict(zip(map(id, wanted), found, strict=True))
        return [tangents.get(id(each)) for each in leaves]

    def _reads_what_varies(self) -> bool:
        backward, below = self._backward, self._loaded.entries[self._backward.op]
        needs = {n for each in backward.gradients if each.input in self._varied for n in each.needs}
        names = torch_internals.argument_names(below.first)
        results: Any = self._results
        return any(
            each.which in self._varied
            if each.of == "input"
            else each.of == "output" and bool(tensors_in(results[each.which]))
            for name, each in zip(names, backward.sources, strict=False)
            if name in needs
        )

    def _change(self, step: Callable[[Tensor], Tensor]) -> Tangents:
        """Return how the results change as the varied inputs go from zero to their `step`."""

        def results_for(value: Callable[[Tensor], Tensor]) -> list[Tensor]:
            given = self._primals | {n: map_tensors(value, self._duals[n]) for n in self._varied}
            return tensors_in(self._loaded.eager[self._entry.name](*given.values()))

        pairs = zip(results_for(step), results_for(_zeros), strict=True)
        return [end - start if _is_inexact(end) else None for end, start in pairs]

    def linear(self) -> Tangents:
        """If its gradient does not depend on an input, an op is linear in that, plus a constant."""
        if self._reads_what_varies():
            raise _NoRuleError("its backward reads its inputs or outputs, so it is not linear")
        self._check_against_backward()
        # At a size of about 1, a tangent is not lost beside that constant.
        given = map(_tangent, tensors_in([self._duals[name] for name in self._varied]))
        sizes = [each.detach().abs().amax() for each in given if each is not None and each.numel()]
        size = reduce(torch.maximum, sizes, torch.zeros(())).double()
        unit = torch.where((size > 1e-30) & (size < 1e30), size.log2().ceil().exp2(), 1)
        found = self._change(lambda x: (_tangent_or_zeros(x) / unit).to(x.dtype))
        return [None if each is None else each * unit for each in found]

    def _check_against_backward(self) -> None:
        """A backward entry may be linear where the op is not, as a straight-through one is."""

        def step(x: Tensor) -> Tensor:
            return _zeros(x) if _tangent(x) is None else _probe(x, 3)

        seeds = map_tensors(_probe, self._results)
        taken = {
            id(x) for at, each in enumerate(seeds) if at in self.taken for x in tensors_in(each)
        }
        with torch.no_grad():
            pairs = zip(tensors_in(seeds), self._change(step), strict=True)
            ours = [(seed, each) for seed, each in pairs if each is not None and id(seed) in taken]
            theirs = [(gradient, step(x)) for gradient, x in self._pulled_back(seeds)]
            dtypes = {each.dtype for pair in (*ours, *theirs) for each in pair}
            is_off = _is_off(_products(ours), _products(theirs), dtypes)
        message = "is not linear, or not as its backward says. Give that entry a `backward`"
        refuse_if(is_off, f"{self._entry.label} {message} for forward mode.")


class Derivatives:
    def __init__(self, loaded: LoadedOps, entry: LoadedOp) -> None:
        self._loaded, self._entry, kernel = loaded, entry, entry.op.kernel
        self._form = TorchForm(loaded, entry) if isinstance(kernel, Formula) else None
        backward = entry.op.backward
        self._is_declared = bool(backward and (backward.follows_entries or not backward.separable))

    def _refusal(self, reason: object) -> NotImplementedError:
        message = f"{self._entry.label} does not support forward-mode differentiation: {reason}"
        return NotImplementedError(message)

    def in_torch(self, *arguments: Any) -> Any:
        """Return the results of a formula, or NotImplemented."""
        assert self._form
        with torch_internals.outside_tracing():
            metas = map_tensors(
                lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), arguments
            )
            like = self._loaded.eager[self._entry.name](*metas)
        found = self._form(arguments, list(like) if isinstance(like, tuple) else [like], Use.PLAIN)
        return NotImplemented if found is None else found if isinstance(like, tuple) else found[0]

    def _of_formula(self, arguments: Sequence[Any], results: list[Any]) -> Tangents:
        assert self._form
        if (found := self._form(arguments, results, Use.PLAIN)) is None:
            raise self._refusal("its package has no form of it in torch's ops; generate it again")
        return list(map(_tangent, tensors_in(found)))

    def _of_backward(self, call: _Call) -> Tangents | None:
        """Return None if the formula is to give them."""
        try:
            return call.transposed()
        except _NoRuleError as first:
            try:
                return None if self._form else call.linear()
            except _NoRuleError as second:
                raise self._refusal(f"{first}, and {second}") from first.__cause__

    def _of_gradients(self, arguments: Sequence[Any]) -> Tangents:
        """A backward op is linear in the gradients that it takes, so it needs no rule for those."""
        name, entries = self._entry.op.name, self._loaded.entries.values()
        forward = next((e for e in entries if e.op.backward and e.op.backward.op == name), None)
        if not (forward and forward.op.backward):
            raise self._refusal("its spec has no `backward`")
        given = list(arguments)
        for at, source in enumerate(forward.op.backward.sources):
            if source.of == "output_grad":
                given[at] = map_tensors(_tangent_or_zeros, given[at])
            elif any(_tangent(each) is not None for each in tensors_in(given[at])):
                message = f"has no second derivative: give `{name}` a `backward` of its own"
                raise NotImplementedError(f"{forward.label} {message}")
        return list(tensors_in(self._loaded.eager[self._entry.name](*given)))

    def _found(self, arguments: Sequence[Any], results: list[Any]) -> Tangents:
        if not (self._is_declared or self._form):
            return self._of_gradients(arguments)
        call = _Call(self._loaded, self._entry, arguments, results) if self._is_declared else None
        if not call or (found := self._of_backward(call)) is None:
            return self._of_formula(arguments, results)
        flat = [(at, x) for at, value in enumerate(results) for x in tensors_in(value)]
        lacking = [i for i, (at, x) in enumerate(flat) if _is_inexact(x) and at not in call.taken]
        own = self._of_formula(arguments, results) if lacking and self._form else None
        for i in lacking:
            output, result = flat[i]
            if own is None and output not in self._entry.op.intermediates:
                raise self._refusal(f"its backward does not take the gradient of output {output}")
            # Only a backward reads an intermediate. If it takes this for a constant, NaN shows.
            found[i] = torch.full_like(result.detach(), math.nan) if own is None else own[i]
        return found

    def tangents(self, arguments: Sequence[Any], results: list[Any]) -> Tangents:
        flat = tensors_in(results)
        if not any(map(_is_inexact, flat)):
            return [None] * len(flat)
        pairs = zip(flat, self._found(arguments, results), strict=True)
        # A write to a result also writes to its tangent, which must be no other tensor's.
        return [None if t is None else t.to(result.dtype, copy=True) for result, t in pairs]
