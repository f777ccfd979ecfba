"""Lowers a formula for one dtype class."""

from collections.abc import Mapping
from dataclasses import dataclass

from opwright.base.names import KEY
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.bits import BITS_OF, FROM_BITS
from opwright.compiler.forms.cast import CAST, cast
from opwright.compiler.forms.contract import DOT
from opwright.compiler.forms.leaves import INDEX, INPUT
from opwright.compiler.forms.random import ROUNDED_AT_RANDOM
from opwright.compiler.forms.scan import wide_scans, with_repeated_scans
from opwright.compiler.ir.dtypes import DTYPES, FLOAT4
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import RefusedError
from opwright.compiler.passes.integers import guarded, value_args
from opwright.compiler.passes.stable import stable_forms
from opwright.compiler.passes.types import Typer
from opwright.compiler.syntax.scope import AttributeKinds, Formula
from opwright.diagnostics import MistakeError

_WIDE_INTEGERS = frozenset({"int32", "uint32", "int64", "uint64"})


@dataclass(frozen=True, slots=True)
class Program:
    """A formula, lowered for one dtype class."""

    outputs: tuple[Expr, ...]
    typer: Typer
    names: Mapping[Expr, str]
    #: For each output a dtype, a tensor or a `DataType` that gives it, "accumulate", or "".
    stored: tuple[str, ...]

    @property
    def casts(self) -> list[Expr]:
        return [node for node in postorder(self.outputs) if node.op in (CAST, BITS_OF, FROM_BITS)]

    @property
    def needs_double(self) -> bool:
        """Whether it asks for float64, and so computes in that whatever its operands are.

        A tensor that may hold either floats or wide integers is read as floats, and needs it too.
        """
        frame, kind = self.typer.frame, self.typer.kind
        return any(node.text == "float64" or node.value == 64 for node in self.casts) or any(
            words == ("float64",)
            or (frame.kind_of(name, kind) == Kind.FLOATING and frame.words(name) & _WIDE_INTEGERS)
            for name, words in frame.dtypes.items()
        )

    @property
    def output_kinds(self) -> tuple[Kind, ...]:
        return tuple(map(self.typer.kind_of, self.outputs))

    @property
    def varying(self) -> list[Expr]:
        """The nodes that are computed for each element."""
        return [node for node in postorder(self.outputs) if not node.uniform]


def _find_masks(formula: Formula, kind: Kind) -> frozenset[str]:
    """The tensors that are used as conditions, and so must be bools."""
    nodes = postorder(formula.outputs)
    conditions = {node.args[0] for node in nodes if node.op is fn.WHERE}
    if kind >= Kind.FLOATING:
        # Floats have no bits, so whatever meets a comparison in `&` is a bool too.
        tests: set[Expr] = set()
        for node in nodes:
            if node.op in fn.BITWISE and not tests.isdisjoint(node.args):
                conditions.add(node)
            if node.op in fn.TESTS or (node.op is fn.WHERE and node.uniform) or node in conditions:
                tests.add(node)
    for node in reversed(nodes):
        if node in conditions and node.op in fn.BITWISE:
            conditions.update(node.args)
    return frozenset(node.name for node in conditions if node.op is INPUT)


def _has_own_dtype(root: Expr, frame: Frame) -> bool:
    """Whether an integer has the operands' dtype, as in torch. A sum or a position is an int64."""
    narrow: dict[Expr, bool | None] = {}
    for node in postorder([root]):
        if node.op is INPUT:
            narrow[node] = None if node.name == KEY else frame.words(node.name) == {""}
        elif node.op in (INDEX, CAST, DOT) or node.op.widens:
            narrow[node] = False
        else:
            known = [narrow[each] for each in value_args(node) if narrow[each] is not None]
            narrow[node] = all(known) if known else None
    return bool(narrow[root])


def _output(written: Expr, name: str, typer: Typer) -> tuple[Expr, str]:
    """Return its value, and the word for its dtype."""
    value, frame = typer.lower(written), typer.frame
    own = written.name if written.op is CAST else ""
    if choice := frame.choice_of(frame.dtypes.get(name, [own])[0]):
        # Storing it converts it, so the caller may choose any dtype, and an integer stays exact.
        if own == choice and typer.lower(written.args[0]).op is not ROUNDED_AT_RANDOM:
            value = typer.lower(written.args[0])
        is_exact = typer.kind_of(value) < Kind.FLOATING
        return typer.lower(cast(value, dtype="int64")) if is_exact else value, choice
    if name in frame.dtypes:
        (word,) = frame.dtypes[name]
        if frame.kind_of(word, typer.kind) != typer.kind_of(value):
            like = word if word in frame.inputs else ""
            value = typer.lower(cast(value, dtype=word * (word in DTYPES), like=like))
        return value, word
    if written.op is CAST and FLOAT4 not in frame.words(written.text or written.name):
        return value, written.text or written.name
    is_integer = typer.kind_of(value) == typer.kind == Kind.INTEGER
    is_long = frame.has_axes and is_integer and not _has_own_dtype(written, frame)
    return value, "int64" if is_long else ""


def lower(formula: Formula, kind: Kind, attributes: AttributeKinds, frame: Frame) -> Program:
    masks = _find_masks(formula, kind).difference(frame.dtypes)
    typer, names = Typer(kind, attributes, frame, masks), {}
    node = formula.outputs[0]
    try:
        for node in postorder(formula.outputs):
            if (lowered := typer.lower(node)).args and node in formula.names:
                names[lowered] = formula.names[node]
        results = [
            _output(*pair, typer) for pair in zip(formula.outputs, frame.outputs, strict=True)
        ]
    except RefusedError as refusal:
        hint = f"change the formula, give `expr` a `{kind.label}` case, or set `kernel.dtypes`"
        hint = f"{refusal.slip}; otherwise {hint}" if refusal.slip else hint
        message = str(refusal) if refusal.hint else f"with {kind.label} operands, {refusal}"
        span = formula.spans.get(node, formula.span)
        raise MistakeError("formula-type", message, span, refusal.hint or hint) from None
    outputs = [typer.stored(value) for value, _ in results]

    def rewrite(new: Mapping[Expr, Expr]) -> tuple[list[Expr], dict[Expr, str]]:
        renamed = {typer.lower(new[node]): name for node, name in names.items() if node in new}
        return [typer.lower(new[each]) for each in outputs], renamed

    outputs, names = rewrite(guarded(outputs, filter(typer.is_number, postorder(outputs))))
    if frame.has_axes:
        outputs, names = rewrite(stable_forms(outputs))
    if wide_scans(outputs, frame):
        outputs, names = rewrite(with_repeated_scans(outputs, frame))
    return Program(tuple(outputs), typer, names, tuple(word for _, word in results))
