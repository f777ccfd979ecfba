"""Lets a tensor formula's backward read the forward's reductions, such as a row's log-sum.

The forward's kernel gets an output for each, which only a call that records a gradient wants.
The backward gets a private twin, its *reader*, which takes them. The reader treats them as
constants, so the backward itself still serves second orders and every transform.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from opwright.axes.model import Axes
from opwright.base.names import LONGEST_NAME, reader_name, unused_name
from opwright.base.types import TENSOR
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import SCATTERS
from opwright.compiler.forms.leaves import INPUT, TRUE, ZERO, tensor
from opwright.compiler.forms.reductions import AMAX, AMIN, SOFTMAX, Reducer
from opwright.compiler.forms.scan import Running
from opwright.compiler.ir.expr import Expr, Kind, leaf_names, postorder, substitute
from opwright.compiler.kernel import FormulaKernel, build_kernel
from opwright.compiler.loops.nesting import nestings_of
from opwright.compiler.loops.schedule import schedule_of
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.types import Typer
from opwright.compiler.passes.usage import Demand, demands_of
from opwright.spec.link.saved_products import with_saver
from opwright.spec.link.stage_ops import pattern_of
from opwright.spec.model import Argument, Backward, Library, Op, Reader
from opwright.spec.syntax.signature import MAX_ARGUMENTS


def _with_visible_sums(roots: Sequence[Expr]) -> list[Expr]:
    """Spell each softmax as its loops compute it, so that its sum is a node."""
    new: dict[Expr, Expr] = {}
    for node in postorder(roots):
        new[node] = node.with_args(new[arg] for arg in node.args)
        if node.op is SOFTMAX:
            new[node] = SOFTMAX.with_total(new[node], SOFTMAX.total(new[node]))
    return [new[root] for root in roots]


def _demands(roots: Sequence[Expr]) -> dict[Expr, Demand]:
    return demands_of(roots, needs_all=lambda _: False)


def _candidates(op: Op, backward: Backward, gradients: Sequence[Expr]) -> dict[Expr, Expr]:
    """Map each reduction of `gradients` that may be saved to the same one in the forward.

    It must reduce one of the largest inputs, and the backward must compute its terms to the same
    bits. Otherwise a saved shift might be below the largest of them, and `exp` would overflow.
    """
    assert op.formula
    program, frame = op.formula.programs[Kind.FLOATING], op.formula.frame
    outputs = _with_visible_sums(program.outputs)
    shapes = list(map(frozenset, frame.inputs.values()))
    largest = [each for each in shapes if not any(each < other for other in shapes)]
    # A saved output stands for its node. Unless that is a cast, it was rounded when it was stored.
    read = {
        outputs[at]: tensor(name, frame.outputs[op.outputs[at].name])
        for name, at in backward.taken("output").items()
    }
    unsure = {node for node in read if node.op is not CAST}
    computed, used, found = _demands(outputs), _demands(gradients), dict[Expr, Expr]()
    for node in postorder(outputs):
        if not unsure.isdisjoint(node.args) or node.op in SCATTERS or isinstance(node.op, Running):
            unsure.add(node)
        # An extreme has the same bits in any order. It is not saved, since ties are tested on it.
        elif isinstance(node.op, Reducer) and node.op not in (AMAX, AMIN):
            if program.typer.kind_of(program.typer.lower(node)) != Kind.FLOATING:
                continue
            own = node.with_args(substitute(arg, read) for arg in node.args)
            is_there_if_used = own in used and {*computed[node]} <= {*used[own]}
            if is_there_if_used and node.axes.union(node.over) in largest:
                found[own] = node
            else:
                unsure.add(node)
    return found


def _saving(kernel: FormulaKernel, saved: Mapping[str, Expr], word: str) -> FormulaKernel:
    """Return the forward with the new outputs. One that the options leave unused is zero."""
    program, old = kernel.programs[Kind.FLOATING], kernel.frame
    axes = {name: pattern_of(old.ordered(node.axes)).axes for name, node in saved.items()}
    dtypes = {**old.dtypes, **dict.fromkeys(saved, (word,))}
    frame = replace(old, outputs={**old.outputs, **axes}, dtypes=dtypes, saved=tuple(saved))
    typer = Typer(Kind.FLOATING, kernel.attributes, frame, program.typer.masks)
    demands, values = _demands(_with_visible_sums(program.outputs)), list(program.outputs)
    for node in saved.values():
        tests = (test if holds else fn.NOT(test) for test, holds in demands[node])
        values.append(fn.WHERE(reduce(fn.AND, tests, TRUE), node, ZERO))
    stored = (*program.stored, *[word] * len(saved))
    longer = Program(tuple(map(typer.lower, values)), typer, program.names, stored)
    return replace(kernel, programs={Kind.FLOATING: longer}, frame=frame)


def _does_no_more(kernel: FormulaKernel, saving: FormulaKernel) -> bool:
    """Whether the new outputs only store what is there. A mask may leave some rows uncomputed."""
    nesting = nestings_of(kernel, "cpu")[0]

    def work(each: FormulaKernel) -> object:
        schedule = schedule_of(each, Kind.FLOATING, nesting)
        sums = {(n, s.bounds, schedule.demand(s)) for n, s in schedule.producers.items()}
        return each.frame.order, schedule.joinable, sums

    return nesting.saves and work(kernel) == work(saving)


def _reader(op: Op, name: str, gradients: Sequence[Expr], saved: Sequence[Expr], word: str) -> Op:
    """`op` is the backward, and `saved` has the new tensors that `gradients` read."""
    assert op.formula and op.infer_meta and op.infer_meta.axes
    old, masks = op.formula, sorted(op.formula.programs[Kind.FLOATING].typer.masks)
    frame = replace(
        old.frame,
        inputs={**old.frame.inputs, **{each.name: each.over for each in saved}},
        dtypes={
            **dict.fromkeys(masks, ("bool",)),
            **old.frame.dtypes,
            **{each.name: (word,) for each in saved},
        },
    )
    formula = replace(old.formulas[Kind.FLOATING], outputs=tuple(gradients))
    kernel = build_kernel({Kind.FLOATING: formula}, old.attributes, old.dtypes, frame)
    inputs = (*op.infer_meta.axes.inputs, *(pattern_of(each.over) for each in saved))
    return replace(
        op,
        name=name,
        arguments=(*op.arguments, *(Argument(each.name, TENSOR, op.span) for each in saved)),
        kernel=replace(
            kernel, promotes_to=old.promotes_to, coverings=old.coverings, tuning=old.tuning
        ),
        infer_meta=replace(op.infer_meta, axes=Axes(inputs, op.infer_meta.axes.outputs)),
        backward=None,
    )


def _with_reader(op: Op, backward: Backward, op_names: Container[str]) -> Op:
    """Return `op` itself if it has nothing to save."""
    kernel, below = op.formula, backward.op
    assert kernel and below.formula
    gradients = _with_visible_sums(below.formula.formulas[Kind.FLOATING].outputs)
    candidates = _candidates(op, backward, gradients)
    parts = {arg for node in postorder(gradients, candidates.__contains__) for arg in node.args}
    taken = {*op.passable, *op.outputs_by_name, *below.passable, *below.outputs_by_name}
    leaves: dict[Expr, Expr] = {}
    for node in (each for each in candidates if each in parts):
        taken.add(name := unused_name(f"saved_{node.op.name}", taken))
        leaves[node] = tensor(name, pattern_of(kernel.frame.ordered(node.axes)).axes)

    name = unused_name(reader_name(below.name), op_names)
    size = len(below.passable) + len(below.outputs) + len(leaves)
    if not leaves or size > MAX_ARGUMENTS or len(name) > LONGEST_NAME:
        return op
    word = "float64" if kernel.programs[Kind.FLOATING].needs_double else "accumulate"
    saved = {leaf.name: candidates[node] for node, leaf in leaves.items()}
    if not _does_no_more(kernel, saving := _saving(kernel, saved, word)):
        return op
    gradients = [substitute(each, leaves) for each in gradients]
    inputs = frozenset(
        gradient.input
        for gradient, value in zip(backward.gradients, gradients, strict=True)
        if not leaf_names([value], INPUT).isdisjoint(saved)
    )
    reader = Reader(_reader(below, name, gradients, [*leaves.values()], word), saved, inputs)
    return replace(
        op, kernel=replace(kernel, saving=saving), backward=replace(backward, reader=reader)
    )


def with_readers(library: Library) -> Library:
    """Return the library with the twins by which a derived backward can do less."""
    ops, names = {op.name: op for op in library.ops}, {n for op in library.ops for n in op.names}
    for op in library.ops:
        if not (op.formula and op.is_tensor_formula and op.backward) or op.is_backward:
            continue
        below = ops[op.backward.op.name]  # as a selection has narrowed it
        is_of_floats = op.formula.programs.keys() == {Kind.FLOATING} and below.all_dtypes
        if below.derived_from and is_of_floats and op.formula.has_products:
            ops[op.name] = with_saver(op, replace(op.backward, op=below), names)
        elif below.derived_from and is_of_floats:
            ops[op.name] = _with_reader(op, replace(op.backward, op=below), names)
    return replace(library, ops=tuple(ops.values()))
