"""Spares the backward of a formula with matrix products from computing them again.

A call that records a gradient runs the op's *saver*, a private twin with more outputs. If the op
has one differentiable number for a result, those are the gradients themselves, and the backward
only scales them. Otherwise they are the products that are no larger than an output, and the
backward's *reader* takes them. csrc/transforms/saved_products.cpp says when a call may do so.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from opwright.base.names import LONGEST_NAME, reader_name, saver_name, unused_name
from opwright.compiler.forms.contract import is_matrix_product
from opwright.compiler.forms.leaves import INPUT, TRUE, constant, present, tensor
from opwright.compiler.ir.expr import Expr, Kind, leaf_names, postorder, substitute
from opwright.compiler.kernel import Tuning
from opwright.spec.link.stage_ops import StageMaker, Stored, final_outputs, pattern_of, word_for
from opwright.spec.model import Backward, Op, Reader
from opwright.spec.syntax.signature import MAX_ARGUMENTS


def _saver(op: Op, name: str, more: Sequence[Stored], tails: Mapping[str, str]) -> Op:
    assert op.formula and op.infer_meta
    program = op.formula.programs[Kind.FLOATING]
    maker = StageMaker(op, Kind.FLOATING, {}, program.names)
    made = maker.stage(name, [], [*final_outputs(op, program, program.outputs), *more])
    assert made.formula and made.infer_meta
    rule = replace(made.infer_meta, tails={**made.infer_meta.tails, **tails})
    return replace(made, kernel=replace(made.formula, tuning=Tuning.BLOCKS), infer_meta=rule)


def _early_gradients(op: Op, backward: Backward) -> list[Stored]:
    """Return the gradients for a seed of 1, or none unless the backward would only scale them."""
    below = backward.op
    assert op.formula and below.formula and below.infer_meta and below.infer_meta.axes
    program, frame = op.formula.programs[Kind.FLOATING], below.formula.frame
    roots = below.formula.programs[Kind.FLOATING].outputs
    seeds = [name for name in backward.taken("output_grad") if name in leaf_names(roots, INPUT)]
    if len(seeds) != 1 or frame.inputs[seeds[0]] or backward.follows_entries:
        return []
    known = {tensor(seeds[0]): constant(1.0), present(seeds[0]): TRUE}
    for name, at in backward.taken("output").items():
        known[tensor(name, frame.inputs[name])] = program.outputs[at]
    word = word_for(Kind.FLOATING, program)
    outputs = zip(below.outputs_by_name, roots, below.infer_meta.axes.outputs, strict=True)
    return [Stored(name, substitute(root, known), axes, word) for name, root, axes in outputs]


def _small_products(op: Op, below: Op) -> dict[Expr, Expr]:
    """Map each product that the backward computes again, and that may be saved, to its leaf."""
    assert op.formula and below.formula
    program, frame = op.formula.programs[Kind.FLOATING], op.formula.frame
    small = {
        node
        for node in filter(is_matrix_product, postorder(program.outputs))
        if any(node.axes.issubset(axes) for axes in frame.outputs.values())
        if program.typer.kind_of(node) == Kind.FLOATING
    }
    above = postorder(below.formula.programs[Kind.FLOATING].outputs, small.__contains__)
    taken = {*op.passable, *op.outputs_by_name, *below.passable, *below.outputs_by_name}
    leaves: dict[Expr, Expr] = {}
    for node in dict.fromkeys(arg for each in above for arg in each.args if arg in small):
        taken.add(name := unused_name("saved_dot", taken))
        leaves[node] = tensor(name, pattern_of(frame.ordered(node.axes)).axes)
    return leaves


def _reader(backward: Backward, name: str, leaves: Mapping[Expr, Expr], word: str) -> Reader:
    below = backward.op
    assert below.formula and below.infer_meta and below.infer_meta.axes
    program = below.formula.programs[Kind.FLOATING]
    gradients = [substitute(each, leaves) for each in program.outputs]
    takes = [Stored(leaf.name, node, pattern_of(leaf.over), word) for node, leaf in leaves.items()]
    maker = StageMaker(below, Kind.FLOATING, {}, program.names)
    made = maker.stage(name, takes, [*final_outputs(below, program, gradients)])
    saved = {each.name: each.value for each in takes}
    serves = (
        gradient.input
        for gradient, value in zip(backward.gradients, gradients, strict=True)
        if not leaf_names([value], INPUT).isdisjoint(saved)
    )
    return Reader(made, saved, frozenset(serves))


def with_saver(op: Op, backward: Backward, op_names: Container[str]) -> Op:
    """Return `op` itself if it has nothing to save."""
    below = backward.op
    assert op.formula and below.infer_meta
    saver = unused_name(saver_name(op.name), op_names)
    reader = unused_name(reader_name(below.name), op_names)
    early = _early_gradients(op, backward)
    leaves = {} if early else _small_products(op, below)
    size = len(below.passable) + len(below.outputs) + len(op.outputs) + len(leaves)
    if not (early or leaves) or size > MAX_ARGUMENTS or len(f"_block99_{reader}") > LONGEST_NAME:
        return op
    if early:
        made = _saver(op, saver, early, below.infer_meta.tails)
        return replace(op, backward=replace(backward, saver=made))
    word = word_for(Kind.FLOATING, op.formula.programs[Kind.FLOATING])
    more = [Stored(leaf.name, node, pattern_of(leaf.over), word) for node, leaf in leaves.items()]
    saving = replace(backward, saver=_saver(op, saver, more, {}))
    return replace(op, backward=replace(saving, reader=_reader(backward, reader, leaves, word)))
