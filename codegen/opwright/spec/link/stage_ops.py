"""Makes a private op of one stage of a tensor formula."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opwright.axes.model import ELLIPSIS, Axes, Pattern, Size
from opwright.base.types import TENSOR, Type
from opwright.compiler.forms.reductions import AMAX, AMIN
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.kernel import FormulaKernel, Tuning, build_kernel
from opwright.compiler.passes.lower import Program
from opwright.compiler.syntax.scope import Formula
from opwright.spec.model import Argument, InferMeta, Op, Output


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor that a stage writes, with its word for `infer_meta.dtypes`, if it has one."""

    name: str
    value: Expr
    pattern: Pattern
    word: str | None


def pattern_of(axes: Sequence[str], *, keeps_order: bool = False) -> Pattern:
    """Return a dim for each axis. `...` comes first, unless it `keeps_order`."""
    ordered = axes if keeps_order else sorted(axes, key=lambda axis: axis != ELLIPSIS)
    return Pattern(
        tuple(a if a == ELLIPSIS else Size((int(a) if a.isdigit() else a,)) for a in ordered)
    )


def word_for(kind: Kind, program: Program) -> str:
    """Return the dtype in which a value of `program` passes from one kernel to the next."""
    floats = "accumulate" if program.typer.kind == Kind.FLOATING else "float32"
    word = {Kind.BOOL: "bool", Kind.INTEGER: "int64"}.get(kind)
    return word or ("float64" if program.needs_double else floats)


def final_outputs(op: Op, program: Program, values: Iterable[Expr]) -> Iterator[Stored]:
    """Yield the op's own outputs, with these values."""
    assert op.infer_meta and op.infer_meta.axes
    results = zip(values, op.infer_meta.axes.outputs, program.stored, strict=True)
    for output, kind, (value, pattern, word) in zip(
        op.outputs, program.output_kinds, results, strict=True
    ):
        yield Stored(
            output.name, value, pattern, word or ("" if kind == program.typer.kind else None)
        )


@dataclass(frozen=True, slots=True)
class StageMaker:
    """Each stage takes all the op's arguments, so that sizes and promotion are as in the op."""

    op: Op
    kind: Kind
    #: The attributes that tell a rank its place.
    facts: Mapping[str, Kind]
    #: The names that the author gave to temporaries.
    names: Mapping[Expr, str]

    def _kernel(self, takes: Sequence[Stored], gives: Sequence[Stored]) -> FormulaKernel:
        whole = self.op.formula
        assert whole
        listed = {
            **dict.fromkeys(sorted(whole.programs[self.kind].typer.masks), ("bool",)),
            **{k: words for k, words in whole.frame.dtypes.items() if k in whole.frame.inputs},
            **{each.name: (each.word,) for each in (*takes, *gives) if each.word is not None},
        }
        frame = Frame(
            {**whole.frame.inputs, **{each.name: each.pattern.axes for each in takes}},
            {each.name: each.pattern.axes for each in gives},
            listed,
            whole.frame.counts,
            unplaced=whole.frame.unplaced,
            data_types=whole.frame.data_types,
        )
        attributes, dtypes = {**whole.attributes, **self.facts}, whole.dtypes_of({self.kind})
        values, is_gradient = tuple(e.value for e in gives), whole.formulas[self.kind].is_gradient
        formula = Formula(values, self.op.span, names=self.names, is_gradient=is_gradient)
        kernel = build_kernel({self.kind: formula}, attributes, dtypes, frame)
        # A stage may test a value against the extreme that another has found.
        has_ties = any(n.op in (AMAX, AMIN) for n in postorder(whole.programs[self.kind].outputs))
        tuning = Tuning.NONE if has_ties else Tuning.ONE
        return replace(kernel, promotes_to=whole.promotes_to, tuning=tuning)

    def stage(self, name: str, takes: Sequence[Stored], gives: Sequence[Stored]) -> Op:
        op, span = self.op, self.op.span
        assert op.infer_meta and op.infer_meta.axes
        types = {Kind.BOOL: Type("bool"), Kind.INTEGER: Type("int64_t")}
        arguments = (
            *(replace(each, default=None) for each in op.arguments),
            *(Argument(each.name, TENSOR, span, optional=True) for each in takes),
            *(Argument(fact, types[kind], span) for fact, kind in self.facts.items()),
        )
        axes = Axes(
            (*op.infer_meta.axes.inputs[: len(op.tensors)], *(each.pattern for each in takes)),
            tuple(each.pattern for each in gives),
        )
        given, rule = {each.name for each in gives}, op.infer_meta
        tails = {output: source for output, source in rule.tails.items() if output in given}
        return Op(
            name,
            span,
            arguments,
            tuple(Output(each.name, TENSOR, span) for each in gives),
            self._kernel(takes, gives),
            InferMeta(axes, sizes=rule.sizes, tails=tails),
            public=False,
            derived_from=op.derived_from or op.name,
        )
