"""What the parser is given, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from opwright.axes.sizes import Sizes
from opwright.compiler.checks.requirements import Requirement
from opwright.compiler.forms.random import Places
from opwright.compiler.forms.rules import plain_nodes
from opwright.compiler.ir.expr import Expr, Kind, Number
from opwright.compiler.ir.frame import Frame
from opwright.diagnostics import Span, Text

#: The kind of each attribute. A `Scalar` has None, and takes the kind of the operands.
AttributeKinds = Mapping[str, Kind | None]


@dataclass(frozen=True, slots=True)
class Formula:
    outputs: tuple[Expr, ...]
    span: Span
    #: Empty for one that was derived.
    text: str = ""
    spans: Mapping[Expr, Span] = field(default_factory=dict)
    #: The names that the author gave to temporaries.
    names: Mapping[Expr, str] = field(default_factory=dict)
    #: The counts in `stack` and `unstack`. `sizes` has those, the spec's, and those of its calls.
    counts: Mapping[str, int] = field(default_factory=dict)
    sizes: Sizes = field(default_factory=dict)
    requirements: Sequence[Requirement] = ()
    #: The outputs whose last values a later line reads by name.
    reread: frozenset[str] = frozenset()
    #: The calls of built-in functions whose names the library's ops have too.
    builtin_calls: Sequence[Text] = ()
    #: How many places in it draw random numbers.
    places: int = 0
    #: Whether it is a derived backward, or a stage of one.
    is_gradient: bool = False

    def without_rules(self) -> "Formula":
        new = plain_nodes([*self.outputs, *self.names])
        names = {new[node]: name for node, name in self.names.items() if new[node].args}
        return replace(self, outputs=tuple(new[each] for each in self.outputs), names=names)


#: Where an argument of a backward entry comes from: an input by its name, an output or its
#: gradient by its position, or a constant.
Source = tuple[Literal["input", "output", "output_grad", "constant"], Number | str | None]


@dataclass(frozen=True, slots=True)
class Entry:
    """The backward entry of a formula that another one calls."""

    #: None if the entry is no formula, and so cannot be inlined.
    callee: "Callee | None"
    sources: Mapping[str, Source] = field(default_factory=dict)
    #: For each of its outputs, the input that it is the gradient of.
    gradients: Sequence[str] = ()
    #: The inputs that have no gradient there because theirs is zero.
    constant_in: frozenset[str] = frozenset()
    #: The forward's name for each of its axes.
    axes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Callee:
    """Another formula of the library."""

    name: str
    scope: "Scope"
    #: Gives its formula for the dtype class of these tensor arguments.
    formula_for: Callable[[Mapping[str, Expr]], Formula]
    #: The outputs that a call gives.
    visible: tuple[int, ...]
    #: Set only while the caller is parsed for its gradients.
    entry: Entry | None = None


@dataclass(frozen=True, slots=True)
class Scope:
    """What a formula can see of its op, and of the library."""

    #: None for an argument that is no tensor and no number.
    arguments: Mapping[str, Expr | None]
    optional: frozenset[str]
    frame: Frame
    attributes: AttributeKinds = field(default_factory=dict)
    strings: frozenset[str] = frozenset()
    defaults: Mapping[str, Number | str] = field(default_factory=dict)
    #: The arguments whose last values are the last of `outputs`.
    written: Sequence[str] = ()
    #: The texts that a `str` attribute may take, where those are known.
    choices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: The axes along which an output that lacks them is summed, as a broadcast input's gradient is.
    summed: frozenset[str] = frozenset()
    #: Gives None for a name that no op has.
    find: Callable[[Text], Callee | None] = lambda _: None
    #: The names that `find` knows.
    siblings: Sequence[str] = ()
    #: What `infer_meta.sizes` states.
    sizes: Sizes = field(default_factory=dict)
    #: The `DataType` attributes, each with its default or "".
    data_types: Mapping[str, str] = field(default_factory=dict)
    #: The arguments that are lists of tensors, of which the formula sees one position.
    lists: frozenset[str] = frozenset()
    #: Each parse needs its own.
    places: Places = field(default_factory=Places)

    @property
    def outputs(self) -> Sequence[str]:
        return list(self.frame.outputs)

    @property
    def has_axes(self) -> bool:
        return self.frame.has_axes

    @property
    def declared(self) -> Sequence[str]:
        return self.outputs[: len(self.outputs) - len(self.written)]

    @property
    def axes(self) -> tuple[str, ...]:
        """Those that the formula can name."""
        return self.frame.order if self.has_axes else ()
