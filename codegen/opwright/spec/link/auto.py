"""`backward : auto`: derives a backward op from a formula."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from opwright.axes.model import Axes
from opwright.axes.sizes import sized_names
from opwright.base.names import unused_name
from opwright.base.types import TENSOR
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.contract import after_products
from opwright.compiler.forms.leaves import (
    ATTRIBUTE,
    INPUT,
    MATCHES,
    PRESENT,
    TRUE,
    constant,
    present,
    tensor,
)
from opwright.compiler.forms.reductions import SOFTMAX
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr, Kind, leaf_names, postorder, substitute
from opwright.compiler.ir.frame import Frame
from opwright.compiler.kernel import FormulaKernel, Tuning, build_kernel
from opwright.compiler.loops.size import check_compile_time
from opwright.compiler.passes.derive import differentiate
from opwright.compiler.passes.lower import Program, lower
from opwright.compiler.syntax.scope import Formula
from opwright.diagnostics import MistakeError, Span
from opwright.spec.link.backward_shapes import counterparts, forward_patterns, gradient_tails
from opwright.spec.link.called_entries import coverings_of_rules, known_gradients
from opwright.spec.model import (
    Argument,
    Backward,
    Gradient,
    InferMeta,
    Op,
    Origin,
    Output,
    elementwise_frame,
)
from opwright.spec.syntax.signature import check_size


def _name(op: Op) -> str:
    for suffix, higher in (("_double_grad", "_triple_grad"), ("_grad", "_double_grad")):
        if op.is_backward and op.name.endswith(suffix) and not op.name.endswith("_triple_grad"):
            return op.name.removesuffix(suffix) + higher
    return f"{op.name}_grad"


def _may_be_inexact(program: Program, output: int) -> bool:
    """The caller may choose a dtype of floats for an integer."""
    is_chosen = program.typer.frame.choice_of(program.stored[output])
    return bool(is_chosen) or program.output_kinds[output] >= Kind.FLOATING


def _output_grads(op: Op, kernel: FormulaKernel, span: Span) -> dict[int, Argument]:
    """An argument for the gradient of each output that can have one."""
    programs = kernel.differentiable_programs.values()
    indices = [
        index
        for index in range(len(op.outputs))
        if any(_may_be_inexact(program, index) for program in programs)
    ]
    taken, grads = {argument.name for argument in op.arguments}, {}
    taken.update(kernel.frame.outputs if kernel.has_axes else ())
    for index in indices:
        name = unused_name(f"{op.outputs[index].name}_grad", taken)
        taken.add(name)
        grads[index] = Argument(name, TENSOR, span, optional=len(indices) > 1)
    return grads


def _programs(kernel: FormulaKernel) -> dict[Kind, Program]:
    """Return what is differentiated: the formulas, with the rules of the ops that they call."""
    programs = kernel.differentiable_programs
    if not kernel.with_rules:
        return programs
    formulas = kernel.with_rules(())
    return {k: lower(formulas[k], k, kernel.attributes, kernel.frame) for k in programs}


def _gradients(
    op: Op, programs: Mapping[Kind, Program], grads: dict[int, Argument]
) -> dict[Kind, dict[str, Expr]]:
    seeds: list[tuple[Expr, Expr] | None] = [None] * len(op.outputs)
    assert op.formula
    for index, grad in grads.items():
        axes = op.formula.frame.outputs[op.outputs[index].name]
        seeds[index] = present(grad.name) if grad.optional else TRUE, tensor(grad.name, axes)
    return {kind: differentiate(program, seeds) for kind, program in programs.items()}


def _softmaxes(program: Program) -> list[int]:
    pairs = enumerate(zip(program.outputs, program.stored, strict=True))
    return [at for at, (node, word) in pairs if node.op is SOFTMAX and word in ("", "accumulate")]


def _selections(program: Program) -> list[int]:
    """Return the outputs that hold the positions of a `topk`."""
    pairs = enumerate(zip(program.outputs, program.stored, strict=True))
    return [at for at, (node, word) in pairs if node.op is TOP and word in ("", "int32", "int64")]


def _is_stored_as_in_torch(program: Program, index: int) -> bool:
    """Whether storing an output rounds it no more than torch's own ops would."""
    node, word, frame = program.outputs[index], program.stored[index], program.typer.frame
    if node.op is CAST:
        return word == (node.text or node.name)
    is_promoted = leaf_names([node], INPUT).isdisjoint(frame.dtypes)
    return not program.needs_double and (word == "accumulate" or (is_promoted and not word))


def _replaces_its_operands(program: Program, index: int, gradients: Sequence[Expr]) -> bool:
    """Whether an output that feeds another, as the sum of an add-and-norm does, saves bytes.

    It must spare the backward two tensors of its own size. No gradient may read it and spare none.
    """
    node = program.outputs[index]
    if not any(node in each.args for each in postorder(program.outputs)):
        return False

    def spared(roots: Sequence[Expr]) -> int:
        parts = set(postorder(roots)) - set(postorder(roots, lambda each: each is node))
        whole = (each.name for each in parts if each.op is INPUT and each.axes >= node.axes)
        return sum(program.typer.tensor_kind(name) == Kind.FLOATING for name in whole)

    return spared(gradients) >= 2 and all(
        spared([each]) for each in gradients if node in postorder([each])
    )


def _saved_outputs(
    op: Op, kernel: FormulaKernel, gradients: Mapping[Kind, Mapping[str, Expr]]
) -> dict[int, Expr]:
    """Return the outputs that the backward reads, and does not compute again."""
    program = kernel.programs[kind := max(kernel.programs)]
    chosen = _softmaxes(program)
    if kernel.has_axes and kind == Kind.FLOATING and not op.is_backward:
        chosen += (
            index
            for index in range(len(op.declared_outputs))
            if program.output_kinds[index] == kind and _is_stored_as_in_torch(program, index)
            if _replaces_its_operands(program, index, [*gradients[kind].values()])
        )
        chosen += _selections(program)
        products = after_products(program.outputs)
        chosen += (
            index
            for index, output in enumerate(op.declared_outputs)
            if output.name in op.intermediates and program.outputs[index] in products
            if program.output_kinds[index] == kind
        )
    return {
        index: tensor(output.name, axes)
        for index, output in enumerate(op.outputs)
        for axes in [kernel.frame.outputs[output.name]]
        if index in chosen and program.outputs[index].axes == set(axes)
    }


def _differentiated(
    op: Op, kernel: FormulaKernel, found: Mapping[Kind, Container[str]]
) -> list[int]:
    """The positions of the inputs that get a gradient. A zero needs an output for its shape."""
    tensors = {index: each.name for index, each in enumerate(op.arguments) if each.is_tensor}
    if kernel.has_axes:
        kind_of = kernel.programs[max(kernel.programs)].typer.tensor_kind
        chosen = [index for index, name in tensors.items() if kind_of(name) == Kind.FLOATING]
    else:
        chosen = [i for i, name in tensors.items() if any(name in each for each in found.values())]
    return chosen or list(tensors)[:1]


def _shapes(op: Op, backward: Backward) -> tuple[InferMeta | None, Frame]:
    """Each tensor of the backward op is like its counterpart in the forward."""
    assert op.formula
    if not (op.formula.has_axes and op.infer_meta):
        return None, elementwise_frame(backward.op)
    like = forward_patterns(op) or {}
    entry, others = backward.op, counterparts(op, backward)
    program = op.formula.programs[kind := max(op.formula.programs)]
    # An output of another kind than the kernel's, and its gradient, must not promote it.
    usual = {Kind.INTEGER: "int64"} if kind == Kind.FLOATING else {Kind.FLOATING: "float32"}
    words = [
        (each, word or usual.get(own, ""))
        for each, word, own in zip(op.outputs, program.stored, program.output_kinds, strict=True)
    ]
    listed = {**op.formula.frame.dtypes, **{each.name: (word,) for each, word in words if word}}
    inputs = {each.name: like[others[each.name]] for each in entry.tensors}
    outputs = {each.name: like[others[each.name]] for each in entry.outputs}
    frame = Frame(
        {name: pattern.axes for name, pattern in inputs.items()},
        {name: pattern.axes for name, pattern in outputs.items()},
        {
            **{name: listed[others[name]] for name in inputs if others[name] in listed},
            **{name: (others[name],) for name in outputs},
        },
        op.formula.frame.counts,
        {name: pattern.dims for name, pattern in {**inputs, **outputs}.items()},
        unplaced=op.formula.frame.unplaced,
        data_types=op.data_types,
    )
    own = Axes(tuple(inputs.values()), tuple(outputs.values()))
    return InferMeta(own, sizes=op.infer_meta.sizes, tails=gradient_tails(op, backward)), frame


def _kernel(forward: FormulaKernel, formulas: dict[Kind, Formula], frame: Frame) -> FormulaKernel:
    kernel = build_kernel(formulas, forward.attributes, forward.dtypes_of(formulas), frame)
    if forward.promotes_to.get(Kind.FLOATING) == Kind.COMPLEX:
        return replace(kernel, promotes_to={Kind.FLOATING: Kind.COMPLEX})
    return kernel


def _signature(
    op: Op,
    inputs: Sequence[int],
    extra: Sequence[tuple[Argument, Origin]],
    used: Container[str],
    span: Span,
) -> Backward:
    """Every tensor is passed on, read or not, so that operands promote as in the forward."""
    own = [(each, Origin("input", index)) for index, each in enumerate(op.arguments)]
    sources = [
        *(pair for pair in own if pair[0].is_tensor),
        *extra,
        *(pair for pair in own if not pair[0].is_tensor and pair[0].name in used),
    ]
    arguments = tuple(replace(argument, default=None) for argument, _ in sources)
    taken, outputs = {argument.name for argument in arguments}, []
    for index in inputs:
        outputs.append(Output(unused_name(f"{op.arguments[index].name}_grad", taken), TENSOR, span))
        taken.add(outputs[-1].name)
    check_size([*arguments, *outputs], span)
    source = op.derived_from or op.name
    return Backward(
        Op(_name(op), span, arguments, tuple(outputs), public=False, derived_from=source),
        tuple(origin for _, origin in sources),
        tuple(Gradient(index, frozenset()) for index in inputs),
        frozenset(i for i, each in enumerate(op.arguments) if each.is_tensor) - frozenset(inputs),
    )


def derive_backward(op: Op, span: Span) -> Backward:
    kernel = op.formula
    assert kernel
    if not (grads := _output_grads(op, kernel, span)):
        message = f"`{op.name}` has no floating-point or complex result to differentiate"
        raise MistakeError("bad-backward", message, span, "remove `backward`")
    programs = _programs(kernel)
    by_kind = _gradients(op, programs, grads)
    saved = _saved_outputs(op, kernel, by_kind)
    varying, formulas = _differentiated(op, kernel, by_kind), {}
    inputs = known_gradients(op, varying, by_kind.values(), span) if kernel.with_rules else varying
    for kind, found in by_kind.items():
        zero = constant(0j if kind == Kind.COMPLEX else 0.0)
        read = {kernel.programs[kind].outputs[index]: leaf for index, leaf in saved.items()}
        values = (substitute(found.get(op.arguments[i].name, zero), read) for i in inputs)
        names = kernel.programs[kind].names if kernel.has_axes else {}
        formulas[kind] = Formula(tuple(values), span, names=names, is_gradient=True)

    roots = tuple(root for formula in formulas.values() for root in formula.outputs)
    used = leaf_names(roots, ATTRIBUTE, MATCHES, PRESENT)
    used.update(op.data_types)
    # An attribute may give the size of an axis.
    sized = sized_names(op.infer_meta.sizes if op.infer_meta else {})
    used.update(kernel.attributes.keys() & sized.union(kernel.frame.order))
    extra = [
        *((Argument(leaf.name, TENSOR, span), Origin("output", i)) for i, leaf in saved.items()),
        *((grad, Origin("output_grad", index)) for index, grad in grads.items()),
    ]
    backward = _signature(op, inputs, extra, used, span)
    backward = replace(backward, constant_in=backward.constant_in - set(varying))
    rule, frame = _shapes(op, backward)
    if kernel.with_rules:
        derived = replace(
            _kernel(kernel, {k: each.without_rules() for k, each in formulas.items()}, frame),
            coverings=coverings_of_rules(op, programs.values(), span),
            with_rules=lambda _: formulas,
        )
    else:
        derived = _kernel(kernel, formulas, frame)
    # The gradient of a result that is cast has that dtype, which must not spread.
    if not frame.has_axes:
        cast = {g.name for i, g in grads.items() if any(p.stored[i] for p in programs.values())}
        derived = replace(derived, unpromoted=kernel.unpromoted | cast)
    is_seldom_run = op.is_backward or derived.has_products
    derived = replace(derived, tuning=Tuning.ONE if is_seldom_run else Tuning.SEVERAL)
    check_compile_time(derived, f"the derived `{_name(op)}`", span)

    # A condition that is dropped must still look like one, so masks are always kept.
    masks = frozenset().union(*(each.typer.masks for each in derived.programs.values()))
    gradients = tuple(
        Gradient(index, masks | leaf_names(tuple(f.outputs[at] for f in formulas.values()), INPUT))
        for at, index in enumerate(inputs)
    )
    entry = replace(backward.op, kernel=derived, infer_meta=rule)
    return replace(backward, op=entry, gradients=gradients, follows_entries=bool(kernel.with_rules))
