"""The views of a formula's C++: one header that all devices share, and a source file for each."""

from collections.abc import Iterator
from dataclasses import dataclass

from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Expr, Kind
from opwright.compiler.loops.size import is_short
from opwright.compiler.passes.branches import Body, Branch, branched
from opwright.compiler.passes.lower import Program
from opwright.emit.cpp.kernel_lists import KernelGroup, kernel_groups, namespace
from opwright.emit.cpp.spelling import ELEMENT_TYPES, CppStatements, Namer, literal
from opwright.emit.cpp.uniforms import MEMBER_TYPES, Uniforms
from opwright.emit.text import comment, origin
from opwright.spec.model import Op

_ALIASES = {
    Kind.BOOL: {"Int": "int64_t", "Real": "double"},
    Kind.INTEGER: {"Int": "T", "Real": "double"},
    Kind.FLOATING: {"Int": "int64_t", "Real": "Compute<T>"},
    Kind.COMPLEX: {"Int": "int64_t", "Real": "Part<Compute<T>>", "Complex": "Compute<T>"},
}
DRIVERS = {"cpu": "cpu.h", "cuda": "cuda.cuh"}


@dataclass(frozen=True, slots=True)
class FunctorView:
    """A formula for one dtype class."""

    name: str
    formula: tuple[str, ...]
    aliases: tuple[tuple[str, str], ...]
    inputs: str
    outputs: str
    vectorisable: str
    members: tuple[str, ...]
    setup: tuple[str, ...]
    type_parameters: str
    parameters: str
    body: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class HeaderView:
    origin: str
    namespace: str
    functors: tuple[FunctorView, ...]


@dataclass(frozen=True, slots=True)
class SourceView:
    origin: str
    op: str
    namespace: str
    driver: str
    header: str
    groups: tuple[KernelGroup, ...]


class _Functor:
    def __init__(self, op: Op, program: Program) -> None:
        self._op = op
        self._program = program
        self._typer = program.typer
        self._namer = Namer()
        self._inputs = {each.name: self._namer.fresh(each.name) for each in op.tensors}
        self._outputs = [self._namer.fresh(output.name) for output in op.outputs]
        self._uniforms = Uniforms(op, program, self._namer, ELEMENT_TYPES, {})
        self._may_skip, self._skips = is_short(program), False

    def _straight_line(self, outputs: tuple[Expr, ...]) -> list[str]:
        def given(node: Expr) -> str | None:
            if node.op is INPUT:
                return self._inputs[node.name]
            return self._uniforms.operand(node) if node.uniform else None

        block = CppStatements(self._typer, ELEMENT_TYPES, given, self._namer, self._uniforms.dtypes)
        block.may_skip = self._may_skip
        results = block.compute(outputs, self._program.names)
        self._skips |= block.skips
        stores = (f"{name} = {text};" for name, text in zip(self._outputs, results, strict=True))
        return [*block.lines, *stores]

    def _body(self, body: Body) -> Iterator[str]:
        if not isinstance(body, Branch):
            yield from self._straight_line(body)
            return
        yield f"if ({self._uniforms.member(body.flag)}) {{"
        yield from (f"  {line}" for line in self._body(body.then))
        yield "} else {"
        yield from (f"  {line}" for line in self._body(body.otherwise))
        yield "}"

    def _stored_type(self, kind: Kind, word: str = "") -> str:
        """The runtime converts an operand that has another dtype."""
        if word and kind == Kind.INTEGER:
            return "int64_t"
        if word in DTYPES and kind == Kind.FLOATING:
            return f"Narrowed<Real, {DTYPES[word].cpp}>"
        is_unknown = word == "accumulate" or self._typer.frame.choice_of(word)
        is_wide = kind == Kind.FLOATING and (self._program.needs_double or is_unknown)
        return "T" if kind == self._typer.kind and not is_wide else MEMBER_TYPES[kind]

    def view(self, formula: str) -> FunctorView:
        typer, program, kernel = self._typer, self._program, self._op.formula
        assert kernel
        body = tuple(self._body(branched(program.outputs, typer)))
        inputs = {name: typer.tensor_kind(name) for name in self._inputs}
        results = [
            "int64_t" if typer.is_long(each) and word else ELEMENT_TYPES[typer.kind_of(each)]
            for each, word in zip(program.outputs, program.stored, strict=True)
        ]
        parameters = [
            *(f"{ELEMENT_TYPES[kind]} {self._inputs[name]}" for name, kind in inputs.items()),
            *(f"{type_}& {name}" for name, type_ in zip(self._outputs, results, strict=True)),
        ]
        members = list(self._uniforms.declarations())
        type_parameters = "typename Float, typename Bool"
        if self._skips:
            members.append("static constexpr bool kCanSkip = true;")
            type_parameters += ", typename AnyLane = math::EveryBranch"
            parameters.append("AnyLane any_lane = {}")
        words = ["accumulate" * (name in kernel.unpromoted) for name in inputs]
        kinds = {*map(typer.kind_of, program.varying), *program.output_kinds}
        aliases = _ALIASES[typer.kind] | ({"Real": "double"} if program.needs_double else {})
        return FunctorView(
            functor_name(typer.kind),
            tuple(map(comment, formula.splitlines())),
            tuple(aliases.items()),
            ", ".join(map(self._stored_type, inputs.values(), words)),
            ", ".join(map(self._stored_type, program.output_kinds, program.stored)),
            literal(typer.kind == Kind.FLOATING and Kind.INTEGER not in kinds),
            tuple(members),
            tuple(self._uniforms.setup()),
            type_parameters,
            ", ".join(parameters),
            body,
        )


def functor_name(kind: Kind) -> str:
    return f"{kind.label.title()}Formula"


def header_view(op: Op) -> HeaderView:
    kernel = op.formula
    assert kernel
    functors = (
        _Functor(op, program).view(kernel.formulas[kind].text)
        for kind, program in kernel.programs.items()
    )
    return HeaderView(origin(op), namespace(op), tuple(functors))


def source_view(op: Op, device: str) -> SourceView:
    is_batched = op.over_lists and device == "cuda"
    driver, entry = DRIVERS[device], f"{device}::{'list_kernel' if is_batched else 'kernel'}"
    groups = kernel_groups(op, device, lambda d: f"{entry}<{functor_name(d.kind)}<{d.cpp}>>")
    return SourceView(origin(op), op.name, namespace(op), driver, f"../{op.name}.h", groups)
