"""The part of a table entry that ties an op to its backward op."""

from opwright.emit.records import Field, Part, argument_names, options
from opwright.emit.text import python_literal, python_tuple
from opwright.names import python_name
from opwright.spec.model import Argument, Backward, Op, Origin


def _source(op: Op, argument: Argument, origin: Origin) -> str:
    if origin.of == "default":
        return f'Source("constant", {python_literal(argument.default)})'
    which = python_name(op.arguments[origin.index].name) if origin.of == "input" else origin.index
    return f'Source("{origin.of}", {python_literal(which)})'


def _passed_through(backward: Backward, position: int) -> int | None:
    """The output whose gradient this one simply equals, so that no kernel need run."""
    if not backward.op.formula:
        return None
    results = {program.outputs[position] for program in backward.op.formula.programs.values()}
    for argument, source in zip(backward.op.arguments, backward.origins, strict=True):
        is_same = all(each.op == "tensor" and each.name == argument.name for each in results)
        if is_same and source.of == "output_grad":
            return source.index
    return None


def backward_part(op: Op, backward: Backward) -> Part:
    pairs = list(zip(backward.op.arguments, backward.origins, strict=True))
    saved = {argument.name for argument, origin in pairs if origin.of in ("input", "output")}
    gradients = []
    for position, gradient in enumerate(backward.gradients):
        parts = [python_literal(python_name(op.arguments[gradient.input].name))]
        if (same_as := _passed_through(backward, position)) is not None:
            parts.append(f"same_as={same_as}")
        else:
            parts += options(needs=argument_names(backward.op, gradient.needs & saved))
        gradients.append(f"Gradient({', '.join(parts)})")
    constant_in = {op.arguments[index].name for index in backward.constant_in}
    node = "".join(word[:1].upper() + word[1:] for word in op.name.split("_")) + "Backward"
    return Part(
        "backward",
        "Backward",
        (Field("gradients", "(", tuple(gradients), ")"),),
        (
            *options(op=backward.op.name, node=node),
            f"sources={python_tuple(_source(op, *pair) for pair in pairs)}",
            *options(
                constant_in=argument_names(op, constant_in),
                separable=bool(backward.op.derived_from),
            ),
        ),
    )
