"""The arguments to test an op with: from its `test.samples`, or from its signature and `axes`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import prod
from typing import Any

import torch
from torch import Tensor

from opwright.axes.model import ABSENT, ELLIPSIS, Axes, Conditional, Size
from opwright.axes.sizes import derived_sizes, equations
from opwright.base.names import KEY
from opwright.base.types import Family
from opwright.compiler.forms.functions import COMPARISONS
from opwright.compiler.forms.gather import CHECKED, TAKE
from opwright.compiler.forms.leaves import INDEX, INPUT, SIZE
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.errors import OpwrightError
from opwright.runtime.calling.values import tensors_in
from opwright.shapes.plan import ShapeError
from opwright.spec.model import Argument, Op, Symbol
from opwright.testing.evaluator.bits import FLOAT4, with_bytes
from opwright.testing.evaluator.functions import kind_of
from opwright.testing.evaluator.text import literals_in, taken_axes
from opwright.testing.plan import UntestedError
from opwright.testing.tensors import accumulator, is_inexact, random

#: A value for each argument, by its name in the spec.
Sample = dict[str, Any]
Bounds = tuple[float, float]
Shapes = Sequence[Sequence[int] | None]
#: The shapes of a sample, and the size of each axis that they were made from.
Sized = tuple[Shapes, Mapping[str, int]]

#: They are tried in turn, until an op's results are finite.
DOMAINS: tuple[Bounds, ...] = ((-3.5, 3.5), (0.25, 3.5), (0.1, 0.9), (1.1, 3.5))


@dataclass(frozen=True, slots=True)
class Domain:
    """Where the values of the samples that are made up lie."""

    bounds: Bounds = DOMAINS[0]
    #: The least value of an integer that may be a length. A length of 0 leaves a softmax no terms.
    shortest: int = 0
    #: Whether a result may be -inf, as a masked score is.
    may_mask: bool = False


# The sizes of named axes, the last one first, and those of `...`. A row of 263 has a ragged end.
_SIZES = (((3, 2, 4, 5), (2,)), ((5, 4, 3, 2), (3, 2)), ((1,), ()), ((263, 3, 5, 2), (9,)))
# For a formula that may `require` multiples of a block, these come first.
_ALIGNED_SIZES = (((8,), (2,)), ((64, 8, 8, 8), (2,)), ((128, 4, 4, 4), (2,)))
# For an op with no axes: the shape of the first tensor, and those of the others in turn.
_GUESSES = (
    [(2, 3)],
    [(5,)],
    [(4, 4)],
    [(2, 3), (3,)],
    [(2, 3), (3, 4), (4,)],
    [(2, 1, 4), (3, 1)],
    [(3, 4, 263)],
)
# A row that is longer than any block, and the most elements that a tensor may have for it.
_LONG_ROW, _MOST_ELEMENTS = ((4099, 2, 3, 2), (2,)), 2**17
_NUMBERS = {Kind.BOOL: (True, False), Kind.INTEGER: (2, 3)}


def plain_value(value: Any) -> Any:
    """Return a value of a spec as a caller would pass it."""
    if isinstance(value, Symbol):
        return value.name and (
            getattr(torch, value.name) if value.is_dtype else torch.device(value.name)
        )
    return list(map(plain_value, value)) if isinstance(value, tuple) else value


def enlarged(number: float) -> float | None:
    """Return a value at which an epsilon shows in every dtype, if the number may be one."""
    return 0.25 if 0 < number < 0.02 else None


def _shape(
    items: Sequence[Size | str], known: Mapping[str, int], dots: Sequence[int]
) -> list[int] | None:
    shape: list[int] = []
    for item in items:
        if isinstance(item, Size):
            front = prod(known[f] if isinstance(f, str) else f for f in item.factors)
            shape.append(front + len(dots) * bool(item.tail))  # so that some samples have no tail
        else:
            shape += dots
    return None if ABSENT in items else shape


def _tensors_under(roots: Iterable[Expr]) -> set[str]:
    return {node.name for node in postorder(roots) if node.op is INPUT}


def _lengths(op: Op) -> dict[str, set[str]]:
    """Map each tensor that the formula compares with a position to the axes of that position."""
    if not op.formula:
        return {}
    indices = _tensors_under(node.args[1] for node in op.formula.nodes(TAKE, CHECKED))
    lengths: dict[str, set[str]] = {}
    for test in op.formula.nodes(*COMPARISONS):
        axes = {node.over[0] for node in postorder([test]) if node.op is INDEX}
        for name in _tensors_under([test]) - indices if axes else ():
            lengths.setdefault(name, set()).update(axes)
    return lengths


def _requires_sizes(op: Op) -> bool:
    formulas = op.formula.formulas.values() if op.formula else ()
    conditions = [each.condition for formula in formulas for each in formula.requirements]
    return any(node.op is SIZE for node in postorder(conditions))


def with_key(sample: Sample, device: str) -> Sample:
    """Add the key that an op draws for these arguments, from torch's generator."""
    key = torch.randint(2**62, (), device=device)
    count = max((len(tensors_in(x)) for x in sample.values() if isinstance(x, list)), default=0)
    return {**sample, KEY: [key + at for at in range(count)] if count else key}


class Sampler:
    def __init__(
        self, op: Op, library: Mapping[str, Op], device: str, dtype: torch.dtype, domain: Domain
    ) -> None:
        self._op, self._device, self._dtype, self._bounds = op, device, dtype, domain.bounds
        self._shortest, self._lengths = domain.shortest, _lengths(op)
        self._axes = op.infer_meta.axes if op.infer_meta else None
        self._items = [i for p in (self._axes.inputs if self._axes else ()) for i in p.walk()]
        self._library = library
        self._listed = op.infer_meta.dtypes if op.infer_meta else {}
        self._sizes = op.infer_meta.sizes if op.infer_meta else {}
        self._fixed = {axis: size for axis, size in equations(self._sizes) if isinstance(size, int)}
        self._taken = set(taken_axes(op, library, kind_of(dtype)) if op.formula else ())

    def make(
        self,
        *shape: int,
        low: float | None = None,
        high: float | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Make a tensor for a `samples` function. By default it has the dtype under test."""
        bounds = self._bounds[0] if low is None else low, self._bounds[1] if high is None else high
        if dtype == FLOAT4:
            dtype, bounds = torch.uint8, (0, 255)
        return random(shape, dtype or self._dtype, *bounds).to(self._device)

    def written(self, function: Callable[..., Any]) -> Iterator[Sample]:
        names = [each.name for each in self._op.declared_arguments]
        defaults = {
            each.name: plain_value(each.default)
            for each in self._op.arguments
            if each.optional or each.default is not None
        }
        for given in function(self.make):
            is_row = isinstance(given, tuple) and len(given) <= len(names)
            named = dict(zip(names, given, strict=False)) if is_row else given
            if not isinstance(named, Mapping) or {**defaults, **named}.keys() != set(names):
                raise OpwrightError(f"a sample must be a tuple or a dict of ({', '.join(names)})")
            sample = {name: with_bytes({**defaults, **named}[name]) for name in names}
            yield with_key(sample, self._device) if self._op.takes_key else sample

    def _values(self, argument: Argument) -> list[Any]:
        """Return the values to try for an attribute, the usual one first."""
        op, family, default = self._op, argument.type.single, plain_value(argument.default)
        usual = [default] if argument.default is not None or argument.optional else []
        usual += [None] * (argument.optional and default is not None)
        if argument.name in op.testing.domains:
            return list(map(plain_value, op.testing.domains[argument.name]))
        tests = [each.test for each in self._items if isinstance(each, Conditional)]
        others: list[Any] = [each.value for each in tests if each.argument == argument.name]
        if argument.choices:
            others = [each if family else [each] for each in argument.choices]
            return usual + [each for each in others if each not in usual]
        if family is Family.STRING and op.formula:
            others += literals_in(op, self._library, kind_of(self._dtype), str)
        if family is None:
            pass
        elif family is Family.BOOL:
            others = [False, True]
        elif argument.name == "ring_id":
            others = [0]
        elif argument.name in self._fixed:
            return [self._fixed[argument.name]]
        elif family is Family.NUMBER and op.formula and kind_of(self._dtype) in _NUMBERS:
            return list(_NUMBERS[kind_of(self._dtype)])  # a float would select another kernel
        elif argument.type.is_integer or isinstance(default, int):
            others += [2 if default is None else default + 1] * (not op.collective or not usual)
            # An index that is to be ignored must occur among the indices.
            others += [0] * bool(self._taken and default is not None and default < 0)
        elif family.is_number:
            others.append(enlarged(default or 0) or 0.75 * (default or 1))
        elif family is Family.DTYPE and op.formula:
            others = [self._dtype, torch.float16]
        elif family.is_symbol and not usual:
            others = [self._dtype if family is Family.DTYPE else torch.device(self._device)]
        if not (usual or others):
            raise UntestedError(
                f"nothing gives `{argument.name}`; add `test.domain` or `test.samples`"
            )
        return usual + [each for each in dict.fromkeys(others) if each not in usual]

    def is_daring(self, sample: Sample) -> bool:
        """Whether the sample has an integer that nothing in the spec vouches for."""
        return any(
            type(each.default) is int and sample[each.name] != each.default
            for each in self._op.arguments
            if each.name not in self._op.testing.domains
        )

    def _variants(self) -> Iterator[Sample]:
        """Yield the usual attributes, and then each change of them. A tensor is True or None."""
        choices = {
            each.name: [True, *[None] * each.optional] if each.is_tensor else self._values(each)
            for each in self._op.arguments
        }
        yield (usual := {name: values[0] for name, values in choices.items()})
        for name, values in choices.items():
            yield from ({**usual, name: value} for value in values[1:])
        if sum(len(values) > 1 for values in choices.values()) > 1:
            yield {name: values[-1] for name, values in choices.items()}

    def _dtype_of(self, name: str, turn: int) -> torch.dtype:
        """The samples take turns among the dtypes that are listed for a tensor."""
        op, words = self._op, self._listed.get(name, ())
        if op.formula and not words:
            program = op.formula.programs[kind_of(self._dtype)]
            return torch.bool if name in program.typer.masks else self._dtype
        if not words or str(self._dtype).removeprefix("torch.") in words:
            return self._dtype
        word = words[turn % len(words)]
        if word != name and word in self._listed:
            return self._dtype_of(word, turn)
        if word in op.passable:
            return self._dtype
        return accumulator(self._dtype) if word == "accumulate" else getattr(torch, word)

    def _index_bounds(self, name: str, sized: Sized) -> tuple[int, int]:
        shapes, sizes = sized
        # Unless a formula says which axes it indexes, an index may be along any dim.
        own = [sizes[axis] for axis in self._lengths.get(name, self._taken) if axis in sizes]
        limit = min(own or (size for shape in shapes for size in shape or ()), default=1)
        if self._op.formula:
            low = self._shortest if name in self._lengths else 0
            return low, limit - 1 + low
        # Only a reference can tell that an index is out of range before the kernel reads there.
        high = max(limit - 1, self._shortest) if self._op.testing.reference else limit - 1
        return min(self._shortest, high), high

    def _tensor(
        self, name: str, shape: Sequence[int], sized: Sized, turn: int, dtype: Any = None
    ) -> Tensor:
        dtype = dtype or self._dtype_of(name, turn)
        is_placed = bool(self._taken or name in self._lengths) and name in self._listed
        usual: Bounds = self._bounds
        if (dtype != self._dtype or is_placed) and not is_inexact(dtype) and dtype != torch.bool:
            low, high = self._index_bounds(name, sized)
            usual = low, min(high, torch.iinfo(dtype).max - 1)
        least, most = plain_value(self._op.testing.domains.get(name, usual))
        return self.make(*shape, low=least, high=most, dtype=dtype)

    def _shapes_from(self, axes: Axes, variant: Sample, every: Sequence[Any]) -> Iterator[Sized]:
        named = (item for item in reversed(self._items) if isinstance(item, Size))
        names = list(dict.fromkeys(name for item in named for name in item.names))
        first, *others = (pattern.decided(variant) for pattern in axes.inputs)
        for index, (sizes, leading) in enumerate(every):
            known = {name: sizes[at % len(sizes)] for at, name in enumerate(names)}
            known |= {name: value for name, value in variant.items() if type(value) is int}
            free = {name: size for name, size in known.items() if name not in self._sizes}
            try:
                known |= derived_sizes(self._sizes, free)
            except ShapeError:  # a size is negative
                continue
            dots = leading if names else (*leading, sizes[0])
            known[ELLIPSIS] = prod(dots)
            yield [_shape(items, known, dots) for items in (first, *others)], known
            if index == 1 and others:  # they broadcast
                shorter = (_shape(each, known, dots[1:]) for each in others)
                yield [_shape(first, known, dots), *shorter], known

    def _guesses(self) -> Iterator[Sized]:
        count = len(self._op.tensors)
        found = (tuple(guess[min(at, len(guess) - 1)] for at in range(count)) for guess in _GUESSES)
        yield from ((shapes, {}) for shapes in dict.fromkeys(found))

    def _filled(self, variant: Sample, sized: Sized, turn: int) -> Sample:
        sample = dict(variant)
        for tensor, shape in zip(self._op.tensors, sized[0], strict=False):
            if shape is None or variant[tensor.name] is None:
                sample[tensor.name] = None
            else:
                made = [self._tensor(tensor.name, shape, sized, turn) for _ in range(2)]
                sample[tensor.name] = made if tensor.type.is_list else made[0]
        return sample

    def implied(self) -> Iterator[Sample]:
        """Yield the samples that the signature and the axes suggest. Some may not fit the op."""
        tests_sizes = _requires_sizes(self._op)
        sizes = (*_ALIGNED_SIZES, *_SIZES) if tests_sizes else _SIZES
        for number, variant in enumerate(self._variants()):
            every = self._shapes_from(self._axes, variant, sizes) if self._axes else self._guesses()
            most = 2 if number and (self._axes or self._op.formula) and not tests_sizes else None
            for turn, sized in enumerate(islice(every, most)):
                yield self._filled(variant, sized, turn)

    def tensor(
        self, name: str, shape: Sequence[int], sized: Sized, dtype: torch.dtype | None
    ) -> Tensor:
        """Make one argument of a call whose shapes are known. None stands for its usual dtype."""
        return self._tensor(name, shape, sized, 0, dtype)

    def long_rows(self) -> Iterator[Sample]:
        usual = next(self._variants())
        for sized in self._shapes_from(self._axes, usual, [_LONG_ROW]) if self._axes else ():
            if all(prod(shape or ()) <= _MOST_ELEMENTS for shape in sized[0]):
                yield self._filled(usual, sized, 0)
