"""The views of a formula's C++: one header that all devices share, and a source file for each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opwright.emit.cpp.kernel_lists import KernelGroup, kernel_groups, namespace
from opwright.emit.cpp.spelling import ELEMENT_TYPES, UNIFORM_TYPES, CppStatements, Namer, literal
from opwright.emit.text import comment, origin
from opwright.formula.branches import Body, Branch, branched
from opwright.formula.expr import Expr, Kind, postorder, tensor
from opwright.formula.integers import ADAPTERS
from opwright.formula.lower import Program
from opwright.spec.model import Op

_MEMBER_TYPES = {**ELEMENT_TYPES, Kind.BOOL: "bool", Kind.FLOATING: "Real"}
_ALIASES = {
    Kind.BOOL: {"Int": "int64_t", "Real": "double"},
    Kind.INTEGER: {"Int": "T", "Real": "double"},
    Kind.FLOATING: {"Int": "int64_t", "Real": "Compute<T>"},
    Kind.COMPLEX: {"Int": "int64_t", "Real": "Part<Compute<T>>", "Complex": "Compute<T>"},
}
_DRIVERS = {"cpu": "cpu.h", "cuda": "cuda.cuh"}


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


def attribute_order(op: Op) -> list[str]:
    """The arguments whose values, or whose presence, the runtime passes as attributes."""
    assert op.formula
    used = op.formula.names("attribute", "present")
    return [argument.name for argument in op.arguments if argument.name in used]


class _Functor:
    def __init__(self, op: Op, program: Program) -> None:
        self._op = op
        self._program = program
        self._typer = program.typer
        self._namer = Namer()
        self._inputs = {each.name: self._namer.fresh(each.name) for each in op.tensors}
        self._outputs = [self._namer.fresh(output.name) for output in op.outputs]
        # What attributes alone decide is computed once a call, at full width, and kept.
        self._members: dict[Expr, str] = {}
        self._locals = self._namer.scope()

    def _member(self, node: Expr) -> str:
        if node not in self._members:
            leaf = node.args[0] if node.op in ADAPTERS else node
            wanted = {"attribute": leaf.name, "present": f"has_{leaf.name}"}.get(leaf.op, "uniform")
            self._members[node] = self._locals.fresh(self._program.names.get(node, wanted))
        return self._members[node]

    def _operand(self, node: Expr) -> str:
        if node.op == "tensor":
            return self._inputs[node.name]
        kind = self._typer.kind_of(node)
        if node.op == "constant" and kind == Kind.COMPLEX:
            return f"Complex({literal(node.value.real)}, {literal(node.value.imag)})"
        value = literal(node.value) if node.op == "constant" else self._member(node)
        if node.op in ADAPTERS and node.args[0].op == "constant":
            value = literal(node.args[0].value)  # the member only checks it, and this is faster
        return f"math::mask<Bool>({value})" if kind == Kind.BOOL else f"{self._type(node)}({value})"

    def _type(self, node: Expr, types: Mapping[Kind, str] = ELEMENT_TYPES) -> str:
        return "int64_t" if self._typer.is_long(node) else types[self._typer.kind_of(node)]

    def _straight_line(self, outputs: tuple[Expr, ...]) -> list[str]:
        varying = [node for node in postorder(outputs) if not node.uniform]
        used = {*outputs, *(arg for node in varying for arg in node.args)}

        def given(node: Expr) -> str | None:
            is_operand = node in used and (node.uniform or node.op == "tensor")
            return self._operand(node) if is_operand else None

        block = CppStatements(self._typer, ELEMENT_TYPES, given, self._locals)
        results = block.compute(outputs, self._program.names)
        stores = (f"{name} = {text};" for name, text in zip(self._outputs, results, strict=True))
        return [*block.lines, *stores]

    def _body(self, body: Body) -> Iterator[str]:
        if not isinstance(body, Branch):
            yield from self._straight_line(body)
            return
        yield f"if ({self._member(body.flag)}) {{"
        yield from (f"  {line}" for line in self._body(body.then))
        yield "} else {"
        yield from (f"  {line}" for line in self._body(body.otherwise))
        yield "}"

    def _setup(self) -> list[str]:
        positions = attribute_order(self._op)

        def given(node: Expr) -> str | None:
            kind = self._typer.kind_of(node)
            if node.op == "constant":
                return f"Integer({node.value})" if kind == Kind.INTEGER else literal(node.value)
            if node.args:
                return None
            read = "Integer" if kind == Kind.INTEGER else f"number_as<{UNIFORM_TYPES[kind]}>"
            return f"{read}(attributes[{positions.index(node.name)}])"

        block = CppStatements(self._typer, UNIFORM_TYPES, given, self._locals)
        values = block.compute(list(self._members), {})
        stores = (
            f"{name} = {self._type(node, _MEMBER_TYPES)}({value});"
            for (node, name), value in zip(self._members.items(), values, strict=True)
        )
        return [*block.lines, *stores]

    def _stored_type(self, kind: Kind) -> str:
        return "T" if kind == self._typer.kind else _MEMBER_TYPES[kind]

    def view(self, formula: str) -> FunctorView:
        typer, program = self._typer, self._program
        body = tuple(self._body(branched(program.outputs, typer)))
        inputs: Mapping[str, Kind] = {
            cpp: typer.kind_of(typer.lower(tensor(name))) for name, cpp in self._inputs.items()
        }
        outputs = dict(zip(self._outputs, program.output_kinds, strict=True))
        parameters = [
            *(f"{ELEMENT_TYPES[kind]} {name}" for name, kind in inputs.items()),
            *(f"{ELEMENT_TYPES[kind]}& {name}" for name, kind in outputs.items()),
        ]
        kinds = {*map(typer.kind_of, program.varying), *outputs.values()}
        return FunctorView(
            functor_name(typer.kind),
            tuple(map(comment, formula.splitlines())),
            tuple(_ALIASES[typer.kind].items()),
            ", ".join(map(self._stored_type, inputs.values())),
            ", ".join(map(self._stored_type, outputs.values())),
            literal(typer.kind == Kind.FLOATING and Kind.INTEGER not in kinds),
            tuple(f"{self._type(n, _MEMBER_TYPES)} {name};" for n, name in self._members.items()),
            tuple(self._setup()),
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
    groups = kernel_groups(
        op, device, lambda d: f"{device}::kernel<{functor_name(d.kind)}<{d.cpp}>>"
    )
    header = f"../{op.name}.h"
    return SourceView(origin(op), op.name, namespace(op), _DRIVERS[device], header, groups)
