"""The parser for `infer_meta.axes`."""

import re
from functools import cache

from opwright.axes.model import (
    ABSENT,
    ELLIPSIS,
    Axes,
    Conditional,
    Item,
    Pattern,
    Size,
    Test,
    Where,
)

_TOKEN = re.compile(r"""\.\.\.|->|[=!]=|"[^"]*"|'[^']*'|\w+|\S""")
_NAME = re.compile(r"(?!(?:if|else|is|not|None)$)[A-Za-z_][A-Za-z0-9_]*")
_INTEGER = re.compile("[0-9]{1,18}")
_MAX_CHOICES = 8


class AxesError(ValueError):
    def __init__(self, message: str, hint: str, where: Where) -> None:
        super().__init__(message)
        self.hint = hint
        self.where = where


def _alternatives(items: tuple[Item, ...]) -> list[tuple[Item, ...]]:
    found: list[tuple[Item, ...]] = [()]
    for item in items:
        ends: list[tuple[Item, ...]] = [(item,)]
        if isinstance(item, Conditional):
            ends = _alternatives(item.then.items) + _alternatives(item.otherwise.items)
        found = [start + end for start in found for end in ends]
    return found


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = list(_TOKEN.finditer(text))
        self._next = 0
        self._choices = 0

    def _peek(self) -> str:
        return self._tokens[self._next][0] if self._next < len(self._tokens) else ""

    def _take(self) -> str:
        self._next += 1
        return self._tokens[self._next - 1][0]

    def _accept(self, token: str) -> bool:
        found = self._peek() == token
        self._next += found
        return found

    def _since(self, first: int) -> Where:
        if first < self._next:
            return self._tokens[first].start(), self._tokens[self._next - 1].end()
        nearest = self._tokens[min(first, len(self._tokens) - 1)] if self._tokens else None
        return nearest.span() if nearest else (0, 0)

    def _unexpected(self, wanted: str, hint: str = "") -> AxesError:
        found = f"`{self._peek()}`" if self._peek() else "the end"
        hint = hint or "the form is `... m k, k n -> ... m n`"
        return AxesError(f"expected {wanted}, found {found}", hint, self._since(self._next))

    def _expect(self, token: str) -> None:
        if not self._accept(token):
            raise self._unexpected(f"`{token}`")

    def _factor(self) -> int | str:
        if _INTEGER.fullmatch(self._peek()):
            return int(self._take())
        if not _NAME.fullmatch(self._peek()):
            raise self._unexpected("an axis")
        return self._take()

    def _size(self) -> Size:
        first, factors = self._next, [self._factor()]
        while self._accept("*"):
            factors.append(self._factor())
        if not self._accept("+"):
            return Size(tuple(factors), self._since(first))
        hint = "only the last dim may have a tail, as in `... half*d+tail`"
        if not _NAME.fullmatch(self._peek()):
            raise self._unexpected("a name for the tail", hint)
        tail = self._take()
        if self._peek() not in ("", ",", "->"):
            raise self._unexpected("the end of this tensor", hint)
        return Size(tuple(factors), self._since(first), tail)

    def _compared(self) -> int | str:
        if len(self._peek()) > 1 and self._peek()[0] in "\"'":
            return self._take()[1:-1]
        sign = -1 if self._accept("-") else 1
        if not _INTEGER.fullmatch(self._peek()):
            raise self._unexpected("an integer or a string")
        return sign * int(self._take())

    def _test(self) -> Test:
        negated = self._accept("not")
        if not _NAME.fullmatch(self._peek()):
            raise self._unexpected("an argument", "test one, as in `flag`, `y is None` or `n == 1`")
        name = self._take()
        where = self._since(self._next - 1)
        if self._accept("is"):
            negated ^= self._accept("not")
            self._expect("None")
            return Test(name, None, negated, where)
        if self._peek() in ("==", "!="):
            negated ^= self._take() == "!="
            return Test(name, self._compared(), negated, where)
        return Test(name, True, negated, where)

    def _count_choice(self) -> None:
        self._choices += 1
        if self._choices > 2 * _MAX_CHOICES:  # a parenthesis and an `if` each
            hint = "use `infer_meta.func` for a shape like this"
            raise AxesError("this tensor has too many choices", hint, self._since(self._next - 1))

    def _group(self) -> tuple[Item, ...]:
        self._count_choice()
        first, items = self._next, self._items()
        if len(items) > 1:
            hint = "write a product as `a*b`, and a choice as `(a b if flag else b a)`"
            raise AxesError("parentheses hold a choice", hint, self._since(first))
        self._expect(")")
        return items

    def _items(self) -> tuple[Item, ...]:
        items: list[Item] = []
        while self._peek() not in ("", ",", "->", ")", "if", "else"):
            if self._accept("("):
                items += self._group()
            else:
                items.append(self._take() if self._peek() in (ELLIPSIS, ABSENT) else self._size())
        if not self._accept("if"):
            return tuple(items)
        self._count_choice()
        test = self._test()
        self._expect("else")
        return (Conditional(test, Pattern(tuple(items)), Pattern(self._items())),)

    def _pattern(self) -> Pattern:
        first, self._choices = self._next, 0
        items = self._items()
        where = self._since(first)
        for each in _alternatives(items):
            if each.count(ELLIPSIS) > 1 or (ABSENT in each and len(each) > 1):
                hint = "a tensor has at most one `...`, and `None` stands alone"
                raise AxesError("these dims are ambiguous", hint, where)
        return Pattern(items, where)

    def _patterns(self) -> tuple[Pattern, ...]:
        patterns = [self._pattern()]
        while self._accept(","):
            patterns.append(self._pattern())
        return tuple(patterns)

    def axes(self) -> Axes:
        inputs = self._patterns()
        self._expect("->")
        outputs = self._patterns()
        if self._peek():
            raise self._unexpected("nothing more")
        return Axes(inputs, outputs)


@cache
def parse_axes(text: str) -> Axes:
    """An op with no tensor argument has one empty pattern among the inputs."""
    return _Parser(text).axes()
