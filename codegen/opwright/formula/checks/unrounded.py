"""Finds the outputs that later lines read before a coarse dtype has rounded them."""

from collections.abc import Iterator

from opwright.formula.dtypes import DTYPES, GROUPS
from opwright.formula.expr import Expr, Kind, postorder
from opwright.formula.syntax.scope import Formula
from opwright.formula.typer import Typer

_ROUNDINGS = frozenset({"floor", "ceil", "round", "trunc", "floor_divide", "sign"})
_KEEP_WHOLE = frozenset(
    {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "clamp", "relu"}
    | {"where", "remainder", "fmod", "detach", "cast", "take", "stack", "unstack"}
    | {"sum", "amax", "amin"}
)


def _is_whole(root: Expr, typer: Typer) -> bool:
    """A float that attributes alone decide, such as a bound, is trusted to be whole."""
    whole: set[Expr] = set()
    for node in postorder([root]):
        if (
            typer.kind_of(typer.lower(node)) <= Kind.INTEGER
            or node.op in _ROUNDINGS
            or (node.uniform and node.value.real % 1 == 0)
            or (node.op in _KEEP_WHOLE and whole.issuperset(node.args))
        ):
            whole.add(node)
    return root in whole


def _is_rounded_to(value: Expr, words: set[str], typer: Typer) -> bool:
    assert typer.frame
    if value.op == "where":
        return all(_is_rounded_to(branch, words, typer) for branch in value.args[1:])
    is_typed = value.op in ("cast", "tensor")
    return is_typed and typer.frame.words(value.text or value.name) == words


def _divisors(formula: Formula) -> set[Expr]:
    nodes = postorder(formula.outputs)
    return {node.args[-1] for node in nodes if node.op in ("divide", "reciprocal")}


def unrounded_outputs(formula: Formula, typer: Typer) -> Iterator[tuple[str, Expr, str]]:
    """Yield the name of each such output, its value, and the dtype that it is stored in."""
    assert typer.frame
    divisors = _divisors(formula)
    for name, value in zip(typer.frame.outputs, formula.outputs, strict=True):
        words = typer.frame.words(name)
        if name not in formula.reread and (value not in divisors or value.uniform):
            continue
        narrow = sorted(words.intersection(GROUPS["float8"]))
        if narrow and not _is_rounded_to(value, words, typer):
            yield name, value, narrow[0]
        is_integer = all(each in DTYPES and DTYPES[each].kind == Kind.INTEGER for each in words)
        if is_integer and not _is_whole(value, typer):
            yield name, value, min(words)
