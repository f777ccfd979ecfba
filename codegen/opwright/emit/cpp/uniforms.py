"""What a kernel works out once a call, from its attributes and sizes, and keeps as members."""

from collections.abc import Iterator, Mapping
from typing import Any

from opwright.base.names import python_name
from opwright.base.op_table import Attribute
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.bits import BITS_OF, FROM_BITS
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.leaves import ATTRIBUTE, CONSTANT, MATCHES, PRESENT, SIZE, constant
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.passes.integers import ADAPTERS
from opwright.compiler.passes.lower import Program
from opwright.emit.cpp.spelling import UNIFORM_TYPES, CppStatements, Namer, axis_word, literal
from opwright.spec.model import Op

MEMBER_TYPES = dict(zip(Kind, ("bool", "Int", "Real", "Complex"), strict=True))

_READS: dict[Primitive, Any] = {
    ATTRIBUTE: "value",
    PRESENT: "given",
    MATCHES: "matches",
    CAST: "dtype",
}


def _attribute(leaf: Expr, frame: Frame) -> Attribute:
    name = python_name(leaf.name)
    if leaf.op is CAST and frame.choice_of(leaf.name):
        return Attribute(name, "choice")
    if leaf.op in (BITS_OF, FROM_BITS):
        return Attribute(name, "dtype", str(leaf.value))
    return Attribute(name, _READS[leaf.op], leaf.text if leaf.op is MATCHES else "")


def attributes_of(op: Op) -> tuple[Attribute, ...]:
    """Return what the runtime passes the op's kernel, in the order of the arguments."""
    assert op.formula
    # A listed dtype adds a cast of its own.
    casts = (node for each in op.formula.programs.values() for node in each.casts)
    written = op.formula.nodes(ATTRIBUTE, PRESENT, MATCHES, BITS_OF, FROM_BITS)
    found = {_attribute(node, op.formula.frame) for node in (*written, *casts) if node.name}
    names = [python_name(each.name) for each in op.arguments]
    return tuple(sorted(found, key=lambda each: (names.index(each.name), each.reads, each.text)))


def _usual_name(node: Expr) -> str:
    first = node.args[0] if node.args else node
    if node.op is fn.NOT and first.op is PRESENT:
        return f"lacks_{first.name}"
    if first.op is SIZE and node.op is fn.TO_FLOATING:
        return f"{axis_word(first.name)}_count"
    if first.op is SIZE and node.op is fn.NOT_EQUAL and node.args[1] is constant(0):
        return f"{axis_word(first.name)}_is_filled"
    leaf = first if node.op in ADAPTERS else node
    usual: dict[Primitive, str] = {
        ATTRIBUTE: leaf.name,
        PRESENT: f"has_{leaf.name}",
        MATCHES: f"is_{leaf.name}",
    }
    return usual.get(leaf.op, "uniform")


class Uniforms:
    """`types` has the C++ type of a value in the loop, and `sizes` the member for each axis."""

    def __init__(
        self,
        op: Op,
        program: Program,
        namer: Namer,
        types: Mapping[Kind, str],
        sizes: Mapping[str, str],
    ) -> None:
        self._passed = attributes_of(op)
        self._program = program
        self._typer = program.typer
        self._namer = namer
        self._types = types
        self._sizes = sizes
        self._names: dict[Expr, str] = {}
        self._members: dict[Expr, str] = {}
        self._casts = {node.name: node for node in program.casts if node.name}
        #: For each tensor that a value is cast like, the member that has its dtype.
        self.dtypes = {name: namer.fresh(f"{name}_dtype") for name in self._casts}

    def reserve_name(self, node: Expr) -> str:
        """Its member is declared only if the code uses it."""
        if node not in self._names:
            wanted = self._program.names.get(node) or _usual_name(node)
            self._names[node] = self._namer.fresh(wanted)
        return self._names[node]

    def member(self, node: Expr) -> str:
        return self._members.setdefault(node, self.reserve_name(node))

    def operand(self, node: Expr) -> str:
        """`node` as a value in the loop."""
        kind, given = self._typer.kind_of(node), node.args[0] if node.op in ADAPTERS else node
        if node.op is CONSTANT and kind == Kind.COMPLEX:
            return f"Complex({literal(node.value.real)}, {literal(node.value.imag)})"
        if given.op is not CONSTANT or node.op in (fn.WRAPPED, fn.FITTED):
            value = self.member(node)
        if given.op is CONSTANT:
            value = literal(given.value)  # a member only checks it, and this is faster
        is_long = self._typer.is_long(node) and not self._typer.frame.has_axes
        type_ = "int64_t" if is_long else self._types[kind]
        return f"math::mask<Bool>({value})" if kind == Kind.BOOL else f"{type_}({value})"

    def _member_type(self, node: Expr) -> str:
        kind = self._typer.kind_of(node)
        is_long = self._typer.is_long(node) or (self._typer.frame.has_axes and kind == Kind.INTEGER)
        return "int64_t" if is_long else MEMBER_TYPES[kind]

    @property
    def reads_attributes(self) -> bool:
        leaves = postorder(self._members)
        return bool(self._casts) or any(n.op in (ATTRIBUTE, PRESENT, MATCHES) for n in leaves)

    def declarations(self) -> Iterator[str]:
        yield from (f"{self._member_type(node)} {name};" for node, name in self._members.items())
        yield from (f"c10::ScalarType {name};" for name in self.dtypes.values())

    def _leaf(self, node: Expr) -> str | None:
        kind = self._typer.kind_of(node)
        if node.op is CONSTANT:
            return f"Integer({node.value})" if kind == Kind.INTEGER else literal(node.value)
        if node.op is SIZE:
            return f"Integer({self._sizes[node.name]})"
        if node.args:
            return None
        read = "Integer" if kind == Kind.INTEGER else f"number_as<{UNIFORM_TYPES[kind]}>"
        return f"{read}(attributes[{self._passed.index(_attribute(node, self._typer.frame))}])"

    def setup(self) -> Iterator[str]:
        block = CppStatements(self._typer, UNIFORM_TYPES, self._leaf, self._namer.scope(), {})
        values = block.compute(list(self._members), {})
        yield from block.lines
        for (node, name), value in zip(self._members.items(), values, strict=True):
            yield f"{name} = {self._member_type(node)}({value});"
        for name, node in self._casts.items():
            position = self._passed.index(_attribute(node, self._typer.frame))
            yield f"{self.dtypes[name]} = c10::ScalarType(attributes[{position}].integer);"
