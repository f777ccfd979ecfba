"""The forms that name axes or dtypes, by the names under which formulas call them."""

from opwright.compiler.forms.bits import BITS_OF
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.contract import DOT
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import INDEX, SIZE
from opwright.compiler.forms.put import PUT
from opwright.compiler.forms.random import NORMAL, UNIFORM
from opwright.compiler.forms.reductions import REDUCTIONS
from opwright.compiler.forms.scan import SCANS
from opwright.compiler.forms.stack import STACK, UNSTACK
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.primitive import Primitive

FORMS: dict[str, Primitive] = {
    each.usage.partition("(")[0].split()[-1]: each
    for each in (
        *REDUCTIONS,
        *SCANS,
        DOT,
        INDEX,
        SIZE,
        TAKE,
        PUT,
        TOP,
        STACK,
        UNSTACK,
        CAST,
        BITS_OF,
    )
} | {each.name: each for each in (UNIFORM, NORMAL)}
#: A library's op keeps the name of any other form, except in a call that has `over=`.
FIRST_FORMS = frozenset(
    {"sum", "mean", "logsumexp", "any", "all", "argmax", "argmin", "max", "min"}
    | {"index", "size", "take", "stack", "unstack", "cast"}
)
