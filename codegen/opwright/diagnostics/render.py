"""Renders diagnostics for people and for tools."""

import json
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TextIO

from opwright.diagnostics import Diagnostic, Span

_COLOURS = {"error": "1;31", "warning": "1;33", "frame": "1;34", "strong": "1"}
# The most that is shown of a line, before and after the start of a span.
_CONTEXT = 120
_MOST_WARNINGS_IN_BRIEF = 10


def _paint(role: str, text: str, colour: bool) -> str:
    return f"\x1b[{_COLOURS[role]}m{text}\x1b[0m" if colour else text


def wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (
        stream.isatty() and os.environ.get("TERM") != "dumb"
    )


def _printable(text: object) -> str:
    """Text from a spec must neither steer the terminal nor start a line."""
    shown = str(text)
    return shown if shown.isprintable() else "".join(c if c.isprintable() else " " for c in shown)


def _width(text: str) -> int:
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _location(span: Span) -> str:
    return f"{span.source.path}:{span.line}:{span.column}"


def _excerpt(span: Span, label: str | None, role: str, width: int, colour: bool) -> list[str]:
    """With a `label`, it is the related place."""
    margin, paint = " " * width, partial(_paint, colour=colour)
    bar = paint("frame", f"{margin} |")
    lines = [f"{margin}{paint('frame', '-->' if label is None else ':::')} {_location(span)}"]
    if span.source.text:
        text, start = span.source.line_text(span.line), span.column - 1
        before = "..." * (start > _CONTEXT) + _printable(text[max(0, start - _CONTEXT) : start])
        after = _printable(text[start : start + _CONTEXT]) + "..." * (len(text) > start + _CONTEXT)
        length = max(1, _width(after[: span.end - span.start]))
        marks = "^" * length if label is None else f"{'-' * length} {label}"
        number = paint("frame", f"{span.line:>{width}} |")
        underline = " " * _width(before) + paint(role, marks)
        lines += [bar, f"{number} {before}{after}", f"{bar} {underline}"]
    return [*lines, bar]


def render_place(span: Span) -> str:
    """Return the line of a span with its location, and marks under the span."""
    return "\n".join(_excerpt(span, None, "error", len(str(span.line)), colour=False)[:4])


def _block(diagnostic: Diagnostic, colour: bool) -> str:
    paint = partial(_paint, colour=colour)
    related, severity = diagnostic.related, diagnostic.severity
    width = len(str(max(diagnostic.span.line, related[0].line if related else 0)))
    title = paint(severity, f"{severity}[{diagnostic.code}]")
    lines = [title + paint("strong", f": {_printable(diagnostic.message)}")]
    lines += _excerpt(diagnostic.span, None, severity, width, colour)
    if related:
        lines += _excerpt(*related, "frame", width, colour)
    hint = f"{' ' * width} {paint('frame', '=')} help: {_printable(diagnostic.hint)}"
    return "\n".join([*lines, hint])


def render_summary(diagnostics: Sequence[Diagnostic]) -> str:
    """How many there are, and if there are several warnings, how many of each kind."""
    counts = sorted(Counter(found.severity for found in diagnostics).items())
    lines = [", ".join(f"{count} {name}{'s' * (count != 1)}" for name, count in counts)]
    kinds = Counter(found.code for found in diagnostics if found.severity == "warning")
    if kinds.total() > 1:
        lines += (f"{count:>6} {code}" for code, count in kinds.most_common())
    return "\n".join(lines)


def render_full(
    diagnostics: Sequence[Diagnostic], *, colour: bool = False, brief: bool = False
) -> str:
    """If `brief`, a long list of warnings is only summed up."""
    errors = [found for found in diagnostics if found.severity == "error"]
    shown, summary = diagnostics, render_summary(diagnostics)
    if brief and len(diagnostics) - len(errors) > _MOST_WARNINGS_IN_BRIEF:
        shown = errors
        summary += "\n`opwright check --allow-missing` shows each warning"
    return "\n\n".join([*(_block(each, colour) for each in shown), summary])


def render_concise(diagnostics: Sequence[Diagnostic]) -> str:
    return "\n".join(
        f"{_location(found.span)}: {found.severity}[{found.code}]: "
        + _printable(f"{found.message} ({found.hint})")
        for found in diagnostics
    )


def render_json(diagnostics: Sequence[Diagnostic]) -> str:
    records = [
        {
            "severity": found.severity,
            "code": found.code,
            "message": f"{found.message} ({found.hint})",
            "file": found.span.source.path,
            "line": found.span.line,
            "column": found.span.column,
        }
        for found in diagnostics
    ]
    return json.dumps(records, indent=2)
