"""Steps through the words of a signature or a call."""

import re
from collections.abc import Callable
from typing import TypeVar

from opwright.diagnostics import MistakeError, Text

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\'(?:[^\'\\]|\\.)*\'|\w+|->|\S')
IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_Item = TypeVar("_Item")


class Tokens:
    def __init__(self, text: Text, example: str) -> None:
        self._text = text
        self._example = example
        self._tokens = list(_TOKEN.finditer(text.value))
        self._next = 0

    def peek(self) -> str:
        return self._tokens[self._next][0] if self._next < len(self._tokens) else ""

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self._next += found
        return found

    def unexpected(self, wanted: str) -> MistakeError:
        found = f"`{self.peek()}`" if self.peek() else "the end"
        nearest = self._tokens[min(self._next, len(self._tokens) - 1)] if self._tokens else None
        span = self._text.locate(*nearest.span()) if nearest else self._text.span
        hint = f"the form is `{self._example}`"
        return MistakeError("signature-syntax", f"expected {wanted}, found {found}", span, hint)

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(f"`{token}`")

    def finish(self) -> None:
        if self.peek():
            raise self.unexpected("nothing more")

    def word(self, wanted: str) -> Text:
        if not IDENTIFIER.fullmatch(self.peek()):
            raise self.unexpected(wanted)
        self._next += 1
        return self._text.part(*self._tokens[self._next - 1].span())

    def balanced(self, wanted: str, *stops: str) -> Text:
        """The text up to one of `stops` that is outside all brackets."""
        first, depth = self._next, 0
        while self.peek() and (depth > 0 or self.peek() not in stops):
            depth += (self.peek() in ("(", "{", "[")) - (self.peek() in (")", "}", "]"))
            self._next += 1
        if self._next == first:
            raise self.unexpected(wanted)
        return self._text.part(self._tokens[first].start(), self._tokens[self._next - 1].end())

    def separated(self, parse: Callable[["Tokens"], _Item], end: str) -> tuple[_Item, ...]:
        items = []
        while self.peek() != end:
            items.append(parse(self))
            if not self.accept(",") and self.peek() != end:
                raise self.unexpected(f"`,` or `{end}`" if end else "`,`")
        return tuple(items)
