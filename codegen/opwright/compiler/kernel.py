"""Decides, for each dtype class, whether a formula gets a kernel or promotes its operands."""

from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from opwright.compiler.checks.requirements import Covering
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.contract import after_products, is_matrix_product
from opwright.compiler.ir.dtypes import DTYPES, DType
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import Primitive
from opwright.compiler.passes.lower import Program, lower
from opwright.compiler.syntax.scope import AttributeKinds, Formula
from opwright.diagnostics import MistakeError


class Tuning(Enum):
    """How freely the compiler nests the loops of a tensor formula."""

    #: It makes a few nestings, among which a call picks.
    SEVERAL = auto()
    #: It makes one, since few calls run this kernel.
    ONE = auto()
    #: It keeps the frame's order. Another kernel must compute some values to the same bits.
    NONE = auto()
    #: It makes none, since the formula runs only in blocks.
    BLOCKS = auto()


@dataclass(frozen=True, slots=True)
class FormulaKernel:
    formulas: Mapping[Kind, Formula]
    attributes: AttributeKinds
    programs: Mapping[Kind, Program]
    #: Operands of a dtype that has no kernel move up to this class.
    promotes_to: Mapping[Kind, Kind]
    #: The instantiations on each device.
    dtypes: Mapping[str, tuple[DType, ...]]
    frame: Frame
    #: The tensors that take no part in promotion.
    unpromoted: frozenset[str] = frozenset()
    coverings: tuple[Covering, ...] = ()
    tuning: Tuning = Tuning.SEVERAL
    #: The same with the outputs of `Frame.saved`. Where a nesting saves, this is what is compiled.
    saving: "FormulaKernel | None" = None
    #: Gives its formulas with the rules of the backward entries of the ops that they call. That
    #: must wait until all entries are read, since a backward entry may call its callers.
    with_rules: Callable[[tuple[str, ...]], Mapping[Kind, Formula]] | None = field(
        default=None, compare=False
    )
    #: Those that loops/schedule.py has built, since the table and the C++ need the same ones.
    schedules: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False)

    @property
    def has_axes(self) -> bool:
        return self.frame.has_axes

    def dtypes_of(self, kinds: Container[Kind]) -> dict[str, tuple[DType, ...]]:
        """Return the dtypes of these classes, for each device that has any."""
        return {
            device: kept
            for device, listed in self.dtypes.items()
            if (kept := tuple(dtype for dtype in listed if dtype.kind in kinds))
        }

    def nodes(self, *ops: Primitive) -> list[Expr]:
        """Those of these ops, as written for any dtype class."""
        roots = [root for formula in self.formulas.values() for root in formula.outputs]
        return [node for node in postorder(roots) if node.op in ops]

    def names(self, *leaf_ops: Primitive) -> set[str]:
        return {node.name for node in self.nodes(*leaf_ops)} - {""}

    @property
    def has_products(self) -> bool:
        return any(after_products(each.outputs) for each in self.programs.values())

    @property
    def chains_products(self) -> bool:
        """Whether a matrix product reads another. Only a tiny call then runs this kernel itself."""
        nodes = postorder(root for each in self.programs.values() for root in each.outputs)
        return any(after_products(each.args) for each in filter(is_matrix_product, nodes))

    @property
    def differentiable_programs(self) -> dict[Kind, Program]:
        """A dequantiser's kernel is one of integers, though its scale has a gradient."""
        inexact = {kind: each for kind, each in self.programs.items() if kind >= Kind.FLOATING}
        top = self.programs[kind := max(self.programs)]
        has_floats = any(top.typer.tensor_kind(n) == Kind.FLOATING for n in self.unpromoted)
        return inexact or ({kind: top} if self.has_axes and has_floats else {})


def _promotion(program: Program) -> Kind | None:
    """The class that the operands can be converted to first, without changing the result dtypes."""
    typer = program.typer
    highest = max([*map(typer.kind_of, program.varying), *program.output_kinds])
    results = set(program.output_kinds) - {Kind.BOOL}
    if highest > typer.kind and (highest == Kind.COMPLEX or results <= {highest}):
        return highest
    return None


def _only_converts(program: Program) -> bool:
    """Whether each tensor is converted before any use, so that promoting first loses nothing."""
    kind_of, own = program.typer.kind_of, program.typer.kind
    return not program.casts and all(
        node.op in fn.PROMOTIONS or all(arg.uniform or kind_of(arg) > own for arg in node.args)
        for node in program.varying
    )


def build_kernel(
    formulas: Mapping[Kind, Formula],
    attributes: AttributeKinds,
    listed: Mapping[str, tuple[DType, ...]],
    frame: Frame,
) -> FormulaKernel:
    """`formulas` must cover the class of every `listed` dtype."""
    programs: dict[Kind, Program] = {}
    failures: dict[Kind, MistakeError] = {}
    for kind, formula in formulas.items():
        try:
            programs[kind] = lower(formula, kind, attributes, frame)
        except MistakeError as mistake:
            failures[kind] = mistake
    promotes_to = {
        kind: higher for kind, program in programs.items() if (higher := _promotion(program))
    }

    def needs_kernel(dtype: DType, others: tuple[DType, ...]) -> bool:
        if dtype.kind in failures:
            raise failures[dtype.kind]
        higher = promotes_to.get(dtype.kind)
        if higher == Kind.COMPLEX:
            return False
        promoted = DTYPES["float32" if higher == Kind.FLOATING else "int64"]
        return not (higher and promoted in others and _only_converts(programs[dtype.kind]))

    dtypes = {
        device: tuple(dtype for dtype in wanted if needs_kernel(dtype, wanted))
        for device, wanted in listed.items()
    }
    if not all(dtypes.values()):
        span = next(iter(formulas.values())).span
        hint = "list complex64 or complex128 in `kernel.dtypes`"
        raise MistakeError("formula-type", "this formula computes complex numbers", span, hint)
    used = sorted({dtype.kind for kept in dtypes.values() for dtype in kept})
    kept = {kind: programs[kind] for kind in used}
    unpromoted = frozenset(frame.inputs.keys() & frame.dtypes.keys())
    return FormulaKernel(formulas, attributes, kept, promotes_to, dtypes, frame, unpromoted)
