"""Reads `infer_meta.sizes`."""

from collections.abc import Iterable, Set
from graphlib import CycleError, TopologicalSorter

from opwright.axes.model import ELLIPSIS, axis_names
from opwright.axes.sizes import Term, names_in, parse_size, size_value
from opwright.axes.syntax import AxesError
from opwright.diagnostics import MistakeError, Text, suggest
from opwright.shapes.plan import ShapeError
from opwright.spec.model import Op
from opwright.spec.syntax.fields import Fields, as_text


def size_attributes(op: Op) -> list[str]:
    """Return the attributes that can give a size in every call."""
    return [each.name for each in op.arguments if each.type.is_integer and not each.optional]


def _term(axis: str, text: Text, known: Set[str], op: Op) -> Term:
    try:
        term, names = parse_size(text.value)
        for name in (name for name in names if name not in known):
            message = f"`{name}` is neither an axis with a known size nor an `int` attribute"
            hint = "it must be an `int` that is not optional" if name in op.passable else None
            span = text.locate(*names[name])
            raise MistakeError("unknown-name", message, span, hint or suggest(name, known))
        return term if names else size_value(axis, term, {})
    except AxesError as error:
        raise MistakeError("bad-axes", str(error), text.locate(*error.where), error.hint) from None
    except ShapeError as error:
        raise MistakeError("bad-axes", str(error), text.span, "a size is 0 or more") from None


def read_sizes(section: Fields, op: Op, axes: Iterable[str]) -> dict[str, Term]:
    """A size may follow from the `axes`, from attributes and from other sizes."""
    given, sizes = section.pairs("sizes", title="`infer_meta.sizes`"), {}
    known = {*axes, *size_attributes(op), *given.keys} - {ELLIPSIS}
    for axis, key in given.keys.items():
        as_text(key, "sizes", "name")
        sizes[axis] = _term(axis, as_text(given.nodes[axis], axis), known, op)
    try:
        TopologicalSorter({axis: sorted(names_in(term)) for axis, term in sizes.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        message = f"the size of `{cycle[0]}` follows from itself: {' -> '.join(cycle)}"
        hint = "remove one of these sizes, and let a tensor or an attribute give it"
        raise MistakeError("bad-axes", message, given.nodes[cycle[0]].span, hint) from None
    return sizes


def check_sizes_are_used(section: Fields, op: Op) -> None:
    """A size that nothing uses is probably meant for an axis with a similar name."""
    if not ((rule := op.infer_meta) and rule.axes):
        return
    axes = {*axis_names(rule.axes.patterns), *(op.formula.frame.order if op.formula else ())}
    for axis, key in section.pairs("sizes").keys.items():
        if axis not in axes and axis not in names_in(*rule.sizes.values()):
            message = f"no tensor, formula or other size uses the axis `{axis}`"
            raise MistakeError("unknown-name", message, key.span, suggest(axis, axes - {ELLIPSIS}))
