"""The view of a package's `_inductor.py`: each formula as a function of torch's own ops."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from opwright.base.names import python_name, unused_name
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.contract import after_products
from opwright.compiler.forms.leaves import ATTRIBUTE, CONSTANT, INPUT, MATCHES, PRESENT, SIZE
from opwright.compiler.forms.random import draws
from opwright.compiler.ir.expr import Expr, Kind, leaf_names, postorder
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.passes.fusing import Loss, fusing_losses
from opwright.compiler.passes.indices import used_indices
from opwright.compiler.passes.integers import ADAPTERS
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.ties import tied_values
from opwright.compiler.passes.types import Typer
from opwright.emit.statements import INFIX, Statements
from opwright.emit.text import origin, python_literal
from opwright.spec.model import Library, Op

# Inductor's remainders lose digits for floats. For integers, its versions of all these differ from
# ours at a zero divisor, or far out of range. It generates no code for complex numbers.
_UNSAFE = frozenset({fn.FLOOR_DIVIDE, fn.REMAINDER, fn.FMOD})
_UNSAFE_FOR_INTEGERS = frozenset({fn.POW, fn.SHIFT_LEFT, fn.SHIFT_RIGHT})

_OWN_FOR_NUMBERS = frozenset({fn.FITS, fn.FITTED, fn.WRAPPED, fn.ROUNDED, fn.POW, fn.SHIFT_LEFT})
_NUMBER_INFIX: dict[Primitive, str] = {
    fn.FLOOR_DIVIDE: "//",
    fn.REMAINDER: "%",
    fn.SHIFT_RIGHT: ">>",
}
_TO_TENSOR = dict(zip(Kind, ("on.mask", "on.integer", "on.floating", "on.complex"), strict=True))
_NUMBER_TYPES = dict(zip(Kind, ("bool", "int", "float", "complex"), strict=True))
_TURNED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_TAKEN = frozenset({"on", "torch", "Tensor", "Tracing", "TracingAxes", *_NUMBER_TYPES.values()})


@dataclass(frozen=True, slots=True)
class TracedView:
    origin: str
    key: str
    name: str
    parameters: str
    body: tuple[str, ...]
    is_fused: bool
    losses: tuple[str, ...]


def _is_fused(program: Program) -> bool:
    if after_products(program.outputs):
        return False  # Inductor would store each product whole
    if draws(program.outputs):
        return False  # it would compute a whole block for each number, in int64
    kind_of = program.typer.kind_of
    has_complex = any(kind_of(node) == Kind.COMPLEX for node in postorder(program.outputs))
    return not (has_complex or program.typer.kind == Kind.COMPLEX) and not any(
        node.op in _UNSAFE or (kind_of(node) == Kind.INTEGER and node.op in _UNSAFE_FOR_INTEGERS)
        for node in program.varying
    )


def _loss(loss: Loss) -> str:
    reduced = f", reduced={python_literal(loss.reduced)}" if loss.reduced else ""
    outputs = python_literal(loss.outputs)
    return f"Loss({loss.weight:g}, {python_literal(loss.axes)}, outputs={outputs}{reduced})"


class _TorchStatements(Statements):
    """What attributes alone decide is a Python number, and all else is a tensor."""

    def __init__(
        self,
        typer: Typer,
        given: Callable[[Expr], str | None],
        fresh: Callable[[str], str],
        is_backward: bool,
        tied: Set[Expr] = frozenset(),
    ) -> None:
        super().__init__(typer, given, fresh)
        self._is_backward, self._tied = is_backward, tied
        self._deferrable: set[Expr] = set()

    def _may_be_deferred(self, node: Expr) -> bool:
        """Whether a number may be held in a tensor, on which Python cannot branch."""
        if node.op is ATTRIBUTE:
            return self._typer.kind_of(node) != Kind.BOOL
        return node.op is SIZE or node in self._deferrable

    def _declare(self, node: Expr, name: str, text: str) -> str:
        return f"{name} = {text}"

    def as_tensor(self, node: Expr) -> str:
        if not node.uniform:
            return self._text[node]
        function = "on.long" if self._typer.is_long(node) else _TO_TENSOR[self._typer.kind_of(node)]
        return f"{function}({self._text[node]})"

    def _operator(self, node: Expr, symbol: str, args: tuple[Expr, ...], texts: list[str]) -> str:
        self._outer_symbol[node] = symbol
        if len(args) == 1:
            return symbol + self._bracketed(args[0], texts[0])
        return self._infix(symbol, args, texts)

    def _choice(self, node: Expr, texts: list[str]) -> str:
        if self._may_be_deferred(node.args[0]):
            return f"on.choice({self._text[node.args[0]]}, lambda: {texts[1]}, lambda: {texts[2]})"
        test, *branches = map(self._bracketed, node.args, [self._text[node.args[0]], *texts[1:]])
        self._outer_symbol[node] = "if"
        return f"{branches[0]} if {test} else {branches[1]}"

    def _spell_number(self, node: Expr) -> str:
        op, kind, texts = node.op, self._typer.kind_of(node), [self._text[a] for a in node.args]
        if is_deferrable := any(map(self._may_be_deferred, node.args)):
            self._deferrable.add(node)
        if op is fn.WHERE:
            return self._choice(node, texts)
        if op is fn.NOT and kind == Kind.BOOL and is_deferrable:
            return f"on.negated({texts[0]})"
        if op in (fn.NEGATIVE, fn.NOT):
            symbol = "-" if op is fn.NEGATIVE else "not " if kind == Kind.BOOL else "~"
            text = self._operator(node, symbol, node.args, texts)
            self._outer_symbol[node] = "unary"
            return text
        if op in INFIX:
            return self._operator(node, INFIX[op], node.args, texts)
        if op in _NUMBER_INFIX:
            self._outer_symbol[node] = op.name
            return f" {_NUMBER_INFIX[op]} ".join(map(self._bracketed, node.args, texts))
        if op is fn.TO_LONG:
            return f"on.fitted({texts[0]}, torch.int64)"
        if op in fn.PROMOTIONS and is_deferrable:
            return f"on.converted({texts[0]}, {_NUMBER_TYPES[kind]})"
        if op in fn.PROMOTIONS:
            return f"{_NUMBER_TYPES[kind]}({texts[0]})"
        if op in _OWN_FOR_NUMBERS:
            return f"on.{op}({', '.join(texts)})"
        is_phase = op is fn.SIGN and kind == Kind.COMPLEX
        function = "on.clamp" if op is fn.CLAMP else "torch.sgn" if is_phase else f"torch.{op}"
        return f"on.of_numbers({function}, {', '.join(texts)})"

    def _compare(self, node: Expr) -> str:
        """Inductor is slow to store a mask, so this form is computed again in the backward.

        torch saves a mask that both passes share if its inputs have more than four times its bytes.
        So a number stays one, and a backward writes two tensors the other way round.
        """
        symbol, args = INFIX[node.op], node.args
        if self._is_backward and not (args[0].uniform or args[1].uniform):
            symbol, args = _TURNED.get(symbol, symbol), args[::-1]
        return self._operator(node, symbol, args, [self._text[arg] for arg in args])

    def _spell(self, node: Expr) -> str:
        if node.uniform:
            return self._spell_number(node)
        text = self._spell_tensor(node)
        if node not in self._tied:
            return text
        self._outer_symbol.pop(node, None)
        return f"on.stored({text})"

    def _spell_tensor(self, node: Expr) -> str:
        op, kind, texts = node.op, self._typer.kind_of(node), list(map(self.as_tensor, node.args))
        if op in fn.COMPARISONS:
            return self._compare(node)
        if op is fn.WHERE and node.args[0].uniform:
            return self._choice(node, texts)
        if op in (fn.ADD, fn.SUBTRACT, fn.MULTIPLY) and kind == Kind.FLOATING:
            pairs = zip(node.args, texts, strict=True)
            texts = [self._text[arg] if arg.op is CONSTANT else text for arg, text in pairs]
        if op in INFIX:
            return self._operator(node, INFIX[op], node.args, texts)
        if op in (fn.NEGATIVE, fn.NOT):
            return ("-" if op is fn.NEGATIVE else "~") + self._bracketed(node.args[0], texts[0])
        if op in (fn.FITTED, fn.TO_LONG, fn.TRUNCATED):
            return f"on.{'narrowed' if op is fn.FITTED else 'long'}({texts[0]})"
        if op in ADAPTERS or op in fn.PROMOTIONS:
            return f"{_TO_TENSOR[kind]}({texts[0]})"
        is_phase = op is fn.SIGN and kind == Kind.COMPLEX
        return f"torch.sgn({texts[0]})" if is_phase else op.to_torch(node, texts)


class _Function:
    def __init__(self, op: Op, program: Program) -> None:
        self._op = op
        self._program = program
        self._typer = program.typer
        self._taken = set(_TAKEN)
        self._names = {each.name: self._fresh(each.name) for each in op.arguments}
        self._indices = [] if op.derived_from else used_indices(program)
        nodes = postorder(program.outputs)
        self._tied = tied_values(program.outputs)
        self._flags = {n.name: self._fresh(f"has_{n.name}") for n in nodes if n.op is PRESENT}
        #: The attributes that are computed with, and not only made into tensors.
        self._computed = {
            arg
            for node in nodes
            if node.uniform or node.op in fn.COMPARISONS
            for arg in node.args
            if arg.op is ATTRIBUTE
        }

    def _fresh(self, wanted: str) -> str:
        self._taken.add(name := unused_name(python_name(wanted), self._taken))
        return name

    def _leaf(self, node: Expr) -> str | None:
        if node.op is CONSTANT:
            text = python_literal(node.value)
            return f"({text})" if "*" in text else text
        if node.op is MATCHES:
            return f"({self._names[node.name]} == {python_literal(node.text)})"
        if node.op is SIZE:
            return node.op.to_torch(node, [])
        if node.op in (INPUT, ATTRIBUTE, PRESENT):
            return (self._flags if node.op is PRESENT else self._names)[node.name]
        return None

    def _parameters(self) -> Iterator[str]:
        kinds = self._op.formula.attributes if self._op.formula else {}
        yield f"on: {'TracingAxes' if self._typer.frame.has_axes else 'Tracing'}"
        for each in self._op.arguments:
            if each.is_tensor:
                type_ = "Tensor"
            elif each.name in kinds:
                type_ = _NUMBER_TYPES[self._typer.kind if (k := kinds[each.name]) is None else k]
            else:
                type_ = "object"
            yield f"{self._names[each.name]}: {type_}{' | None' * each.optional}"

    def _opening(self) -> Iterator[str]:
        yield from (
            f"{flag} = {self._names[name]} is not None" for name, flag in self._flags.items()
        )
        read = leaf_names(self._program.outputs, INPUT)
        for each in self._op.tensors:
            if each.optional and each.name in read:
                name, kind = self._names[each.name], self._typer.tensor_kind(each.name)
                yield f"{name} = {_TO_TENSOR[kind]}(0) if {name} is None else {name}"
        for name in sorted({self._names[n.name] for n in self._tied if n.op is INPUT}):
            yield f"{name} = on.stored({name})"
        attributes = self._op.formula.attributes if self._op.formula else {}
        for each in self._op.arguments:
            if each.optional and each.name in attributes:
                yield "{0} = 0 if {0} is None else {0}".format(self._names[each.name])
        for node in sorted(self._computed, key=lambda node: node.name):
            if attributes[node.name] in (None, Kind.INTEGER):
                name, type_ = self._names[node.name], _NUMBER_TYPES[self._typer.kind_of(node)]
                yield f"{name} = on.number({name}, {type_})"

    def _checks(self) -> Iterator[str]:
        block = _TorchStatements(self._typer, self._leaf, self._fresh, is_backward=False)
        for used in self._indices:
            block.compute([used.is_wrong, used.position], {})
            yield from block.lines
            block.lines.clear()
            values = (
                *map(block.as_tensor, (used.is_wrong, used.position)),
                *map(python_literal, (used.axis, used.subject)),
            )
            yield f"on.check({', '.join(values)})"

    def view(self) -> TracedView:
        program, label = self._program, self._typer.kind.label
        checks = list(self._checks())
        block = _TorchStatements(
            self._typer, self._leaf, self._fresh, self._op.is_backward, self._tied
        )
        block.compute(program.outputs, program.names)
        results = ", ".join(map(block.as_tensor, program.outputs))
        return TracedView(
            origin(self._op),
            python_literal((self._op.name, label)),
            f"{self._op.name}_{label}",
            ", ".join(self._parameters()),
            (*self._opening(), *checks, *block.lines, f"return [{results}]"),
            is_fused := _is_fused(program),
            tuple(map(_loss, fusing_losses(program))) if is_fused else (),
        )


def inductor_view(library: Library) -> tuple[TracedView, ...]:
    return tuple(
        _Function(op, program).view()
        for op in library.ops
        if op.formula
        for program in op.formula.programs.values()
    )
