"""Expression graphs. Equal expressions are one object, so shared work is found for free."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from weakref import WeakValueDictionary

Number = bool | int | float | complex


class Kind(IntEnum):
    """A dtype class. They are in promotion order."""

    BOOL = 0
    INTEGER = 1
    FLOATING = 2
    COMPLEX = 3

    @property
    def label(self) -> str:
        return self.name.lower()


#: Each gives its argument without the axes `over`. `centre` is a mean that is then subtracted,
#: and `peak` a maximum that may overlook a NaN.
REDUCTIONS = frozenset(
    {"sum", "mean", "centre", "amax", "amin", "peak", "logsumexp", "any", "all", "argmax", "argmin"}
)
_UNIFORM_LEAVES = frozenset({"constant", "attribute", "present", "matches", "size"})


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A call of the function `op`, or a leaf. The functions below say what each field holds."""

    op: str
    args: tuple["Expr", ...]
    name: str
    value: Number
    text: str
    over: tuple[str, ...]
    #: Whether attributes and sizes alone decide it.
    uniform: bool
    #: The named axes that it varies along. An elementwise formula has none.
    axes: frozenset[str]

    def with_args(self, args: Iterable["Expr"]) -> "Expr":
        return _intern(self.op, tuple(args), self.name, self.value, self.text, self.over)


_interned: WeakValueDictionary[object, Expr] = WeakValueDictionary()


def _axes(op: str, args: tuple[Expr, ...], over: tuple[str, ...]) -> frozenset[str]:
    if op in ("take", "load"):
        return args[0].axes.difference(over).union(*(each.axes for each in args[1:]))
    if op == "ruled":
        return args[0].axes
    given = frozenset[str]().union(*(each.axes for each in args))
    if op == "put":
        return given.difference(over[1:]) | {over[0]}
    return given.difference(over) if op in REDUCTIONS or op == "unstack" else given.union(over)


def _intern(
    op: str,
    args: tuple[Expr, ...] = (),
    name: str = "",
    value: Number = 0,
    text: str = "",
    over: tuple[str, ...] = (),
) -> Expr:
    key = (op, args, name, repr(value), text, over)  # repr tells 1 from 1.0, and 0.0 from -0.0
    if (known := _interned.get(key)) is not None:
        return known
    is_plain = bool(args) and not over and op not in ("cast", "load")
    uniform = op in _UNIFORM_LEAVES or (is_plain and all(arg.uniform for arg in args))
    node = Expr(op, args, name, value, text, over, uniform, _axes(op, args, over))
    return _interned.setdefault(key, node)


def call(op: str, *args: Expr) -> Expr:
    return _intern(op, args)


def named(op: str, *args: Expr, name: str = "", text: str = "", over: tuple[str, ...] = ()) -> Expr:
    """A node of another module's, which says what its fields hold."""
    return _intern(op, args, name, text=text, over=over)


def constant(value: Number) -> Expr:
    return _intern("constant", value=value)


def tensor(name: str, axes: tuple[str, ...] = ()) -> Expr:
    return _intern("tensor", name=name, over=axes)


def attribute(name: str) -> Expr:
    return _intern("attribute", name=name)


def present(name: str) -> Expr:
    """Whether an optional tensor was given."""
    return _intern("present", name=name)


def matches(name: str, text: str) -> Expr:
    """Whether a `str` attribute is `text`."""
    return _intern("matches", name=name, text=text)


def cast(value: Expr, *, dtype: str = "", like: str = "") -> Expr:
    """`value` rounded to `dtype`, or to that of the tensor `like`, or else to the kernel's."""
    return _intern("cast", (value,), name=like, text=dtype)


def index(axis: str) -> Expr:
    return _intern("index", over=(axis,))


def size(axis: str) -> Expr:
    return _intern("size", name=axis)


def along(op: str, *args: Expr, over: Iterable[str]) -> Expr:
    """A reduction, or one of these, of which users can write the first two.

    - `take(v, i)` and `stack(a, b, ...)`, along one axis.
    - `put(v, i)` transposes `take`: it adds `v` at `i` along `over[0]`, summing the other axes.
    - `share(v)` is `exp(v) / sum(exp(v))`.
    - `load(source, *positions)` reads a tensor or a reduction's result, at a position along each
      of `over`, and along its other axes wherever the loops are.
    """
    return _intern(op, args, over=tuple(sorted(over) if op in REDUCTIONS else over))


def unstacked(value: Expr, axis: str, position: int) -> Expr:
    return _intern("unstack", (value,), value=position, over=(axis,))


TRUE = constant(True)
FALSE = constant(False)


def postorder(roots: Iterable[Expr], skips: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each node once, after its arguments. It neither lists nor enters a node that it `skips`."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen and not (skips and skips(node)):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    new = dict(replacements)
    for node in postorder([root], replacements.__contains__):
        new[node] = node.with_args(new[arg] for arg in node.args)
    return new[root]
