"""The checks of a formula that need it whole, typed and with its calls inlined."""

from collections.abc import Collection
from itertools import product

from opwright.compiler.checks.exponents import EXACT_EXPONENTS, inexact_exponents
from opwright.compiler.checks.quadratic import all_pairs
from opwright.compiler.checks.slow_products import slow_products
from opwright.compiler.checks.unrounded import unrounded_outputs
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.bits import BITS_OF, FROM_BITS
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.leaves import PRESENT
from opwright.compiler.forms.reductions import MEAN
from opwright.compiler.ir.dtypes import DTYPES, GROUPS
from opwright.compiler.ir.expr import Expr, Kind, leaf_names, postorder
from opwright.compiler.ir.frame import Frame
from opwright.compiler.ir.primitive import RefusedError
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.passes.types import Typer
from opwright.compiler.syntax.ambiguities import reader_of_optional
from opwright.diagnostics import MistakeError, Reporter, Span
from opwright.spec.model import Op

_LARGEST_CONDITION = 1000


def check_cast_models(kernel: FormulaKernel, span: Span) -> None:
    """A kernel is compiled for one class of dtypes, and can choose only among the usual ones."""
    names = kernel.names(CAST).intersection(kernel.frame.inputs)
    for name in sorted(names) if kernel.has_axes else ():
        words = kernel.frame.words(name)
        kinds = {kernel.frame.kind_of(word, Kind.FLOATING) for word in words}
        if len(kinds) > 1 or (len(words) > 1 and not words.isdisjoint(GROUPS["float8"])):
            message = f"`{name}.dtype` may be of too different dtypes to cast to"
            hint = f"list only integers, only 16- to 64-bit floats, or one dtype for `{name}`"
            raise MistakeError("formula-type", message, span, hint)


def check_bitcasts(kernel: FormulaKernel, span: Span) -> None:
    """A call checks the width of a tensor's dtype, but one of those that it may have must fit."""
    own = {each.name for listed in kernel.dtypes.values() for each in listed}
    meanings = {"": own, "accumulate": {"float32", "float64"}}
    for node in (each for each in kernel.nodes(BITS_OF, FROM_BITS) if each.name):
        words = kernel.frame.words(node.name)
        if len({kernel.frame.kind_of(word, Kind.FLOATING) for word in words}) > 1:
            message = f"`bitcast` cannot read `{node.name}`, which may hold integers or floats"
            raise MistakeError("formula-type", message, span, "list only one of the two for it")
        dtypes = sorted({name for word in words for name in meanings.get(word, [word])})
        if all(8 * DTYPES[each].itemsize != node.value for each in dtypes):
            message = (
                f"`bitcast` needs {node.value} bits, but `{node.name}` is {' or '.join(dtypes)}"
            )
            hint = "list a dtype of that width under `kernel.dtypes` or `infer_meta.dtypes`"
            raise MistakeError("formula-type", message, span, hint)


def check_requirements(kernel: FormulaKernel) -> None:
    typer = Typer(Kind.FLOATING, kernel.attributes, kernel.frame)
    for each in (each for formula in kernel.formulas.values() for each in formula.requirements):
        try:
            condition = typer.lower(each.condition)
        except RefusedError as refusal:
            hint = refusal.slip or "test attributes, sizes and `is None` as in Python"
            raise MistakeError("formula-type", str(refusal), each.span, hint) from None
        sizes: dict[Expr, int] = {}
        for node in postorder([condition]):
            sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
        if sizes[condition] > _LARGEST_CONDITION:
            hint = "split it over several lines of `require`"
            raise MistakeError("limit", "this condition is too large", each.span, hint)


def _is_absent_with(op: Op, frame: Frame, output: str, name: str) -> bool:
    """Nothing is written to an absent argument, or along an axis that only it would give."""
    inputs, axes = frame.inputs, frame.outputs[output]
    own = set(inputs.get(name, ())).difference(*(each for n, each in inputs.items() if n != name))
    is_written = bool(op.mutates) and op.inplace.get(output) == name
    return is_written or (op.outputs_by_name[output].optional and not own.isdisjoint(axes))


def check_optionals(op: Op, kernel: FormulaKernel, absent: Collection[str]) -> None:
    """`absent` has the arguments that may be None, and are no gradients."""
    for formula, name in product(kernel.formulas.values(), sorted(absent)):
        results = zip(op.outputs_by_name, formula.outputs, strict=True)
        roots = [
            value
            for output, value in results
            if not _is_absent_with(op, kernel.frame, output, name)
        ]
        conditions = [each.condition for each in formula.requirements]
        if name in leaf_names(conditions, PRESENT):
            continue
        if node := reader_of_optional([*roots, *conditions], name):
            is_mask = node.op is fn.WHERE and node.args[0].name == name
            one, zero = ("True", "False") if is_mask else ("1", "0")
            hint = (
                f"say what None means, as in `{one} if {name} is None else {name}`; "
                f"to read it as zero, write `{zero} if {name} is None else {name}`"
            )
            message = f"`{name}` may be None, but the formula never tests that before it reads it"
            related = (op.passable[name].span, "declared here")
            span = formula.spans.get(node, formula.span)
            raise MistakeError("formula-type", message, span, hint, related)


def check_rounded_outputs(op: Op, kernel: FormulaKernel) -> None:
    for kind, program in kernel.programs.items() if kernel.has_axes else ():
        formula = kernel.formulas[kind]
        for output, value, dtype in unrounded_outputs(formula, program.typer):
            name = op.inplace.get(output, output) if op.mutates else output
            message = f"`{name}` is stored as {dtype}, but the formula uses it unrounded"
            hint = (
                f"write `{name} = cast(..., {dtype})` to use the stored value; to use the exact "
                f"one, name it first, and write `{name} = cast(exact, {dtype})` after its last use"
            )
            span = formula.spans.get(value, formula.span)
            raise MistakeError("formula-output", message, span, hint)


def warn_of_inverted_flags(kernel: FormulaKernel, reporter: Reporter) -> None:
    """Python's `~True` is -2, which nobody means, so a formula reads it as `not`."""
    spans = set()
    for kind, program in kernel.programs.items():
        formula, typer = kernel.formulas[kind], program.typer
        nodes = postorder(formula.outputs)
        bools = {node for node in nodes if typer.kind_of(typer.lower(node)) == Kind.BOOL}
        for node in (each for each in nodes if each not in bools):
            flags = bools.intersection(node.args[1:] if node.op is fn.WHERE else node.args)
            spans |= {formula.spans[arg] for arg in flags if arg.op is fn.NOT and arg.uniform}
    for span in sorted(spans, key=lambda span: span.start):
        message = "`~` of a bool is read as `not` here, where Python would give -1 or -2"
        reporter.warning("formula-type", message, span, "write `not`")


def warn_of_inexact_exponents(kernel: FormulaKernel, reporter: Reporter) -> None:
    found = {
        formula.spans[node]: node.op.name
        for formula in kernel.formulas.values()
        for node in inexact_exponents(formula.outputs)
        if node in formula.spans
    }
    for span, name in found.items():
        message = "`log2` is rounded, so this is off by one beside a power of two, as at 255.99998"
        hint = f"read the exponent of a positive `v` from its bits: `{EXACT_EXPONENTS[name]}`"
        reporter.warning("inexact-exponent", message, span, hint)


def warn_of_slow_products(kernel: FormulaKernel, reporter: Reporter) -> None:
    found = {
        formula.spans[node]: node
        for formula in kernel.formulas.values()
        for node in slow_products(formula.outputs)
        if node in formula.spans and node not in dict(all_pairs([node]))
    }
    for span, node in found.items():
        axes = node.over[0] if len(node.over) == 1 else f"({', '.join(node.over)})"
        scale = ", and divide by the size" * (node.op is MEAN)
        hint = f"write `dot(a, b, over={axes})`{scale}, if its last bits may vary with the sizes"
        message = "this is a matrix product, which `dot` computes several times as fast"
        reporter.warning("slow-product", message, span, hint)


def warn_of_all_pairs(kernel: FormulaKernel, reporter: Reporter) -> None:
    found = {
        formula.spans[node]: hint
        for formula in kernel.formulas.values()
        for node, hint in all_pairs(formula.outputs)
        if node in formula.spans
    }
    for span, hint in found.items():
        message = "this compares all pairs of positions, so its time grows with their product"
        reporter.warning("formula-quadratic", message, span, hint)
