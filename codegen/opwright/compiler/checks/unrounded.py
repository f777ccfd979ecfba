"""Finds the outputs that later lines read before a coarse dtype has rounded them."""

from collections.abc import Iterator

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.forms.put import PUT
from opwright.compiler.forms.reductions import REDUCTIONS, Reducer
from opwright.compiler.forms.segments import BY_POSITION
from opwright.compiler.forms.stack import STACK, UNSTACK
from opwright.compiler.ir.dtypes import DTYPES, FLOAT4, GROUPS
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.passes.integers import ROUNDINGS, WHOLE_ARITHMETIC
from opwright.compiler.passes.types import Typer
from opwright.compiler.syntax.scope import Formula

_EXACT_REDUCERS = {each for each in REDUCTIONS if isinstance(each, Reducer) and not each.averages}
_PLACING = {PUT, *(BY_POSITION[word] for word in ("sum", "max", "min"))}
_KEEP_WHOLE = {*WHOLE_ARITHMETIC, *_EXACT_REDUCERS, *_PLACING, CAST, TAKE, STACK, UNSTACK}


def _is_whole(root: Expr, typer: Typer) -> bool:
    """A float that attributes alone decide, such as a bound, is trusted to be whole."""
    whole: set[Expr] = set()
    for node in postorder([root]):
        if (
            typer.kind_of(typer.lower(node)) <= Kind.INTEGER
            or node.op in ROUNDINGS
            or (node.uniform and node.value.real % 1 == 0)
            or (node.op in _KEEP_WHOLE and whole.issuperset(node.args))
        ):
            whole.add(node)
    return root in whole


def _is_rounded_to(value: Expr, words: set[str], typer: Typer) -> bool:
    if value.op in (fn.WHERE, PUT):
        choices = value.args[:2] if value.op is PUT else value.args[1:]
        return all(_is_rounded_to(each, words, typer) for each in choices)
    is_typed = value.op in (CAST, INPUT)
    return is_typed and typer.frame.words(value.text or value.name) == words


def _divisors(formula: Formula) -> set[Expr]:
    nodes = postorder(formula.outputs)
    return {node.args[-1] for node in nodes if node.op in (fn.DIVIDE, fn.RECIPROCAL)}


def unrounded_outputs(formula: Formula, typer: Typer) -> Iterator[tuple[str, Expr, str]]:
    """Yield the name of each such output, its value, and the dtype that it is stored in."""
    divisors = _divisors(formula)
    for name, value in zip(typer.frame.outputs, formula.outputs, strict=True):
        words = typer.frame.words(name)
        if name not in formula.reread and (value not in divisors or value.uniform):
            continue
        narrow = sorted(words & {*GROUPS["float8"], FLOAT4})
        if narrow and not _is_rounded_to(value, words, typer):
            yield (
                name,
                value,
                typer.frame.choice_of(typer.frame.dtypes.get(name, [""])[0]) or narrow[0],
            )
        is_integer = all(each in DTYPES and DTYPES[each].kind == Kind.INTEGER for each in words)
        if is_integer and not _is_whole(value, typer):
            yield name, value, min(words)
