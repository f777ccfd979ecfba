"""`backward : auto`: derives a backward op from a formula."""

from dataclasses import replace

from opwright.base.names import unused_name
from opwright.base.types import TENSOR
from opwright.diagnostics import MistakeError, Span
from opwright.formula.derive import differentiate
from opwright.formula.expr import TRUE, Expr, Kind, constant, present, tensor
from opwright.formula.kernel import FormulaKernel, build_kernel
from opwright.formula.lower import leaf_names
from opwright.formula.parse import Formula
from opwright.formula.size import check_compile_time
from opwright.spec.model import Argument, Backward, Gradient, Op, Origin, Output
from opwright.spec.syntax.signature import check_size


def _name(op: Op) -> str:
    for suffix, higher in (("_double_grad", "_triple_grad"), ("_grad", "_double_grad")):
        if op.is_backward and op.name.endswith(suffix) and not op.name.endswith("_triple_grad"):
            return op.name.removesuffix(suffix) + higher
    return f"{op.name}_grad"


def _output_grads(op: Op, kernel: FormulaKernel, span: Span) -> dict[int, Argument]:
    """An argument for the gradient of each output that can have one."""
    programs = kernel.differentiable_programs.values()
    indices = [
        index
        for index in range(len(op.outputs))
        if any(program.output_kinds[index] >= Kind.FLOATING for program in programs)
    ]
    taken, grads = {argument.name for argument in op.arguments}, {}
    for index in indices:
        name = unused_name(f"{op.outputs[index].name}_grad", taken)
        taken.add(name)
        grads[index] = Argument(name, TENSOR, span, optional=len(indices) > 1)
    return grads


def _gradients(
    op: Op, kernel: FormulaKernel, grads: dict[int, Argument]
) -> dict[Kind, dict[str, Expr]]:
    seeds = [
        (present(grad.name) if grad.optional else TRUE, tensor(grad.name)) if grad else None
        for grad in map(grads.get, range(len(op.outputs)))
    ]
    programs = kernel.differentiable_programs
    return {kind: differentiate(program, seeds) for kind, program in programs.items()}


def _kernel(forward: FormulaKernel, formulas: dict[Kind, Formula]) -> FormulaKernel:
    dtypes = {
        device: kept
        for device, listed in forward.dtypes.items()
        if (kept := tuple(dtype for dtype in listed if dtype.kind in formulas))
    }
    kernel = build_kernel(formulas, forward.attributes, dtypes)
    if forward.promotes_to.get(Kind.FLOATING) == Kind.COMPLEX:
        return replace(kernel, promotes_to={Kind.FLOATING: Kind.COMPLEX})
    return kernel


def derive_backward(op: Op, span: Span) -> Backward:
    kernel = op.formula
    assert kernel
    grads = _output_grads(op, kernel, span)
    if not grads:
        message = f"`{op.name}` has no floating-point or complex result to differentiate"
        raise MistakeError("bad-backward", message, span, "remove `backward`")
    by_kind = _gradients(op, kernel, grads)
    tensors = [index for index, argument in enumerate(op.arguments) if argument.is_tensor]
    inputs = [
        index
        for index in tensors
        if any(op.arguments[index].name in found for found in by_kind.values())
    ] or tensors[:1]

    formulas = {}
    for kind, found in by_kind.items():
        zero = constant(0j if kind == Kind.COMPLEX else 0.0)
        formulas[kind] = Formula(tuple(found.get(op.arguments[i].name, zero) for i in inputs), span)
    backward_kernel = _kernel(kernel, formulas)
    what = f"the derived `{_name(op)}`"
    check_compile_time(backward_kernel.programs, backward_kernel.dtypes.values(), what, span)

    # Every tensor is passed on, read or not, so that operands promote as they did in the forward.
    used = backward_kernel.names("attribute")
    attributes = [index for index, argument in enumerate(op.arguments) if argument.name in used]
    sources = [
        *((op.arguments[index], Origin("input", index)) for index in tensors),
        *((grad, Origin("output_grad", index)) for index, grad in grads.items()),
        *((op.arguments[index], Origin("input", index)) for index in attributes),
    ]
    arguments = tuple(replace(argument, default=None) for argument, _ in sources)
    taken, outputs = {argument.name for argument in arguments}, []
    for index in inputs:
        outputs.append(Output(unused_name(f"{op.arguments[index].name}_grad", taken), TENSOR, span))
        taken.add(outputs[-1].name)
    check_size(arguments, outputs, span)

    # A condition that is dropped must still look like one, so masks are always kept.
    masks = frozenset().union(*(each.typer.masks for each in backward_kernel.programs.values()))
    gradients = tuple(
        Gradient(
            index,
            masks | leaf_names(tuple(f.outputs[position] for f in formulas.values()), "tensor"),
        )
        for position, index in enumerate(inputs)
    )
    derived = Op(
        _name(op),
        span,
        arguments,
        tuple(outputs),
        backward_kernel,
        public=False,
        derived_from=op.derived_from or op.name,
    )
    origins = tuple(origin for _, origin in sources)
    return Backward(derived, origins, gradients, frozenset(tensors) - frozenset(inputs))
