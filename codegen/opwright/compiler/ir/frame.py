"""The axes and the dtypes that a formula has from its entry."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from opwright.axes.model import ELLIPSIS
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Kind

#: The axes in each dim of a tensor.
Dims = tuple[tuple[str, ...], ...]
#: Of the dtypes that a `DataType` attribute may name, a kernel moves these directly.
_USUAL_CHOICES = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Frame:
    #: The axes of each tensor argument and of each output, the slowest first.
    inputs: Mapping[str, tuple[str, ...]]
    outputs: Mapping[str, tuple[str, ...]]
    #: What `infer_meta.dtypes` lists: dtypes, other tensors, `DataType`s, or "accumulate".
    dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The axes that are stacked or unstacked, with their sizes. They get no loop.
    counts: Mapping[str, int] = field(default_factory=dict)
    #: How the axes of each tensor are grouped into dims.
    dims: Mapping[str, Dims] = field(default_factory=dict)
    #: False for an elementwise formula, whose integers keep their dtype and which may be complex.
    has_axes: bool = True
    #: Axes that no tensor need have.
    unplaced: tuple[str, ...] = ()
    #: The last outputs, which only a call that records a gradient wants.
    saved: tuple[str, ...] = ()
    #: The `DataType` attributes.
    data_types: frozenset[str] = frozenset()

    @classmethod
    def elementwise(cls, inputs: Iterable[str], outputs: Iterable[str]) -> "Frame":
        """Return the frame `..., ... -> ...`."""
        axes = (dict.fromkeys(names, (ELLIPSIS,)) for names in (inputs, outputs))
        return cls(next(axes), next(axes), has_axes=False)

    @cached_property
    def order(self) -> tuple[str, ...]:
        """All axes, in the order in which loops nest: that of the tensor with the most axes."""
        patterns = [*self.inputs.values(), *self.outputs.values(), self.unplaced]
        order: list[str] = []
        for pattern in sorted(patterns, key=len, reverse=True):
            for position, axis in enumerate(pattern):
                if axis not in order:
                    later = (order.index(each) for each in pattern[position:] if each in order)
                    order.insert(min(later, default=len(order)), axis)
        if not any(ELLIPSIS in pattern[1:] for pattern in patterns):
            order.sort(key=lambda axis: axis != ELLIPSIS)
        return tuple(order)

    def ordered(self, axes: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(axes), key=self.order.index))

    def choice_of(self, word: str) -> str:
        """Return `word` if it is a `DataType` attribute, and else ""."""
        return word if word in self.data_types else ""

    def words(self, word: str, seen: tuple[str, ...] = ()) -> set[str]:
        """Return the dtypes that a word of `dtypes` stands for. "" is the kernel's own."""
        if word not in self.inputs and word not in self.outputs:
            return set(_USUAL_CHOICES) if self.choice_of(word) else {word}
        if word in seen or word not in self.dtypes:
            return {""}
        return {each for listed in self.dtypes[word] for each in self.words(listed, (*seen, word))}

    def kind_of(self, word: str, own: Kind) -> Kind:
        """`own` is the class of the kernel's dtype."""
        return max(DTYPES[each].kind if each in DTYPES else own for each in self.words(word))
