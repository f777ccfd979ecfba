"""What the parser is given, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from opwright.diagnostics import Diagnostic, Span, Text
from opwright.formula.expr import Expr, Kind, Number
from opwright.formula.frame import Frame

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
    #: The sizes that it fixes: by a count in `stack` or `unstack`, and by a number in a call.
    counts: Mapping[str, int] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    warnings: Sequence[Diagnostic] = ()


@dataclass(frozen=True, slots=True)
class Callee:
    """Another formula of the library."""

    scope: "Scope"
    #: Gives its formula for the dtype class of these tensor arguments.
    formula_for: Callable[[Mapping[str, Expr]], Formula]
    #: The outputs that a call gives.
    visible: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Scope:
    """What a formula can see of its op, and of the library."""

    #: None for an argument that is no tensor and no number.
    arguments: Mapping[str, Expr | None]
    optional: frozenset[str]
    outputs: Sequence[str]
    attributes: AttributeKinds = field(default_factory=dict)
    strings: frozenset[str] = frozenset()
    defaults: Mapping[str, Number | str] = field(default_factory=dict)
    #: None for an elementwise formula.
    frame: Frame | None = None
    #: The arguments whose last values are the last of `outputs`.
    written: Sequence[str] = ()
    #: Gives None for a name that no op has.
    find: Callable[[Text], Callee | None] = lambda _: None
    #: The names that `find` knows.
    siblings: Sequence[str] = ()

    @property
    def declared(self) -> Sequence[str]:
        return self.outputs[: len(self.outputs) - len(self.written)]

    @property
    def axes(self) -> tuple[str, ...]:
        return self.frame.order if self.frame else ()
