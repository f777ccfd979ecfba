"""Positions in spec files, and the problems found at them."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Literal

_LINE_BREAK = re.compile("[\n\x85\u2028\u2029]")  # as YAML counts lines
_SYNONYMS = {
    "gpu": "cuda",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "long": "int64_t",
    "string": "str",
}


@dataclass(frozen=True, eq=False)
class SpecFile:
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

    source: SpecFile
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
        if self.span.end - offset == len(self.value):
            return Span(source, offset + start, offset + end)
        starts, ends = _written_positions(self)
        last = ends[min(end, len(self.value))]
        return Span(source, offset + min(starts[min(start, len(self.value))], last), offset + last)

    def part(self, start: int, end: int) -> "Text":
        return Text(self.value[start:end], self.locate(start, end))


@lru_cache(maxsize=16)
def _written_positions(text: Text) -> tuple[list[int], list[int]]:
    """For each index in the value, where the next character is written and where the last ended.

    Quotes, indentation and folded lines are written, but are not in the value.
    """
    written = text.span.source.text[text.span.start : text.span.end]
    ends = [written.find("\n") + 1 if written[:1] in ("|", ">") else 0]
    absent = set(text.value) - set(written)
    for character in text.value:
        is_unsure = character.isspace() or character in absent
        ends.append(ends[-1] if is_unsure else written.find(character, ends[-1]) + 1 or ends[-1])
    starts = ends[:]
    for index in reversed(range(len(text.value))):
        is_found = ends[index + 1] > ends[index]
        starts[index] = ends[index + 1] - 1 if is_found else starts[index + 1]
    return starts, ends


@dataclass(frozen=True, slots=True)
class Suggestion:
    """A hint for a word that is not among the choices. The search waits until it is shown."""

    word: str
    choices: Collection[str] = field(compare=False)
    more: str = ""

    def nearest(self, cutoff: float = 0.6) -> str | None:
        meant = _SYNONYMS.get(self.word.lower(), self.word.lower())
        same = [choice for choice in self.choices if choice.lower() in (meant, self.word.lower())]
        return next(iter(same or get_close_matches(self.word[:100], self.choices, 1, cutoff)), None)

    def __str__(self) -> str:
        known = sorted(set(self.choices))
        if closest := self.nearest():
            hint = f"did you mean `{closest}`?"
        elif known:
            hint = f"expected one of: {', '.join(known[:20])}{', ...' * (len(known) > 20)}"
        else:
            hint = "there is nothing to name here; remove it"
        return f"{hint}{';' * (not closest)} {self.more}" if self.more else hint


Hint = str | Suggestion
#: A second place, and what to say of it.
Related = tuple[Span, str] | None


@dataclass(frozen=True, slots=True)
class Diagnostic:
    code: str
    message: str
    span: Span
    hint: Hint
    related: Related = None
    severity: Literal["error", "warning"] = "error"


class MistakeError(Exception):
    """Abandons the part of a spec that holds a mistake. `Reporter.attempt` records it."""

    def __init__(
        self, code: str, message: str, span: Span, hint: Hint, related: Related = None
    ) -> None:
        super().__init__(message)
        self.diagnostics = [Diagnostic(code, message, span, hint, related)]


@contextmanager
def gathering() -> Iterator[list[MistakeError]]:
    """Gives a list for mistakes that the work can go on from, and raises them all at the end."""
    mistakes: list[MistakeError] = []
    try:
        yield mistakes
    except MistakeError as last:
        mistakes.append(last)
    if mistakes:
        mistakes[0].diagnostics = [found for each in mistakes for found in each.diagnostics]
        raise mistakes[0]


class Reporter:
    """Collects the diagnostics of one run."""

    def __init__(self, *, allow_missing: bool = False) -> None:
        self.allow_missing = allow_missing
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
        self, code: str, message: str, span: Span, hint: Hint, related: Related = None
    ) -> None:
        self.add(Diagnostic(code, message, span, hint, related))

    def warning(self, code: str, message: str, span: Span, hint: Hint) -> None:
        self.add(Diagnostic(code, message, span, hint, severity="warning"))

    def missing(
        self, code: str, message: str, span: Span, hint: Hint, related: Related = None
    ) -> None:
        """Report an error that `--allow-missing` turns into a warning."""
        with self.attempt(is_missing=True):
            raise MistakeError(code, message, span, hint, related)

    def skipping(self, found: Diagnostic) -> None:
        """Report an error that `--allow-missing` turns into a warning, by leaving its entry out."""
        if self.allow_missing and found.severity == "error":
            message = f"{found.message}, so the entry is skipped"
            found = replace(found, message=message, severity="warning")
        self.add(found)

    @contextmanager
    def attempt(self, *, is_missing: bool = False) -> Iterator[None]:
        try:
            yield
        except MistakeError as mistake:
            for found in mistake.diagnostics:
                is_allowed = is_missing and self.allow_missing
                self.add(replace(found, severity="warning") if is_allowed else found)


def suggest(word: str, choices: Collection[str], more: str = "") -> Suggestion:
    return Suggestion(word, choices, more)
