"""Positions in spec files, and the problems found at them."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Literal

_LINE_BREAK = re.compile("[\n\x85\u2028\u2029]")  # as YAML counts lines


@dataclass(frozen=True, eq=False)
class Source:
    """The text of a file. `path` is for messages, and `label` for generated comments."""

    path: str
    label: str
    text: str

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _LINE_BREAK.finditer(self.text))]

    def line_text(self, line: int) -> str:
        start = self.line_starts[line - 1]
        end = _LINE_BREAK.search(self.text, start)
        return self.text[start : end.start() if end else None]


@dataclass(frozen=True, slots=True)
class Span:
    """A range of characters. Lines and columns count from 1."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return bisect_right(self.source.line_starts, self.start)

    @property
    def column(self) -> int:
        return self.start - self.source.line_starts[self.line - 1] + 1


@dataclass(frozen=True, slots=True)
class Text:
    """A string from a spec, which can tell where any part of it was written."""

    value: str
    span: Span

    def locate(self, start: int, end: int) -> Span:
        source, offset = self.span.source, self.span.start
        written = source.text[offset : self.span.end]
        if written == self.value:
            return Span(source, offset + start, offset + end)
        # Quotes, indentation and folded lines are written, but are not in the value.
        cursor = written.find("\n") + 1 if written[:1] in ("|", ">") else 0
        first = None
        for index, character in enumerate(self.value[:end]):
            found = -1 if character.isspace() else written.find(character, cursor)
            if found >= 0:
                cursor = found + 1
                if first is None and index >= start:
                    first = found
        return Span(source, offset + (cursor if first is None else first), offset + cursor)

    def part(self, start: int, end: int) -> "Text":
        return Text(self.value[start:end], self.locate(start, end))


@dataclass(frozen=True, slots=True)
class Diagnostic:
    code: str
    message: str
    span: Span
    hint: str
    related: tuple[Span, str] | None = None
    severity: Literal["error", "warning"] = "error"


class MistakeError(Exception):
    """Abandons the part of a spec that holds a mistake. `Reporter.attempt` records it."""

    def __init__(
        self,
        code: str,
        message: str,
        span: Span,
        hint: str,
        related: tuple[Span, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.diagnostic = Diagnostic(code, message, span, hint, related)


class Reporter:
    """Collects the diagnostics of one run."""

    def __init__(self, *, allow_missing: bool = False) -> None:
        self._allow_missing = allow_missing
        self._found: list[Diagnostic] = []
        self.error_count = 0

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        unique = dict.fromkeys(self._found)  # a YAML anchor repeats its mistakes
        return tuple(sorted(unique, key=lambda found: (found.span.source.path, found.span.start)))

    def add(self, diagnostic: Diagnostic) -> None:
        self._found.append(diagnostic)
        self.error_count += diagnostic.severity == "error"

    def error(
        self,
        code: str,
        message: str,
        span: Span,
        hint: str,
        related: tuple[Span, str] | None = None,
    ) -> None:
        self.add(Diagnostic(code, message, span, hint, related))

    def warning(self, code: str, message: str, span: Span, hint: str) -> None:
        self.add(Diagnostic(code, message, span, hint, severity="warning"))

    def missing(self, code: str, message: str, span: Span, hint: str) -> None:
        """An error, unless `--allow-missing` was given."""
        diagnostic = Diagnostic(code, message, span, hint)
        self.add(replace(diagnostic, severity="warning") if self._allow_missing else diagnostic)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except MistakeError as mistake:
            self.add(mistake.diagnostic)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint for a `word` that is not among `choices`."""
    known = sorted(set(choices))
    if close := get_close_matches(word, known, n=1):
        return f"did you mean `{close[0]}`?"
    if not known:
        return "there is nothing to name here; remove it"
    shown = ", ".join(known[:30])
    return f"expected one of: {shown}{', ...' if len(known) > 30 else ''}"
