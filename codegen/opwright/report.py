"""Renders diagnostics for people and for tools."""

import json
from collections import Counter
from collections.abc import Callable, Sequence

from opwright.diagnostics import Diagnostic, Span


def _location(span: Span) -> str:
    return f"{span.source.path}:{span.line}:{span.column}"


def _excerpt(span: Span, arrow: str, mark: str, label: str, width: int) -> list[str]:
    margin = " " * width
    lines = [f"{margin}{arrow} {_location(span)}"]
    if span.source.text:
        text = span.source.line_text(span.line).replace("\t", " ")
        length = max(1, min(span.end - span.start, len(text) - span.column + 1))
        underline = f"{' ' * (span.column - 1)}{mark * length} {label}".rstrip()
        lines += [f"{margin} |", f"{span.line:>{width}} | {text}", f"{margin} | {underline}"]
    return [*lines, f"{margin} |"]


def _block(diagnostic: Diagnostic) -> str:
    related = diagnostic.related
    width = len(str(max(diagnostic.span.line, related[0].line if related else 0)))
    lines = [f"{diagnostic.severity}[{diagnostic.code}]: {diagnostic.message}"]
    lines += _excerpt(diagnostic.span, "-->", "^", "", width)
    if related:
        lines += _excerpt(related[0], ":::", "-", related[1], width)
    return "\n".join([*lines, f"{' ' * width} = help: {diagnostic.hint}"])


def render_full(diagnostics: Sequence[Diagnostic]) -> str:
    counts = sorted(Counter(found.severity for found in diagnostics).items())
    summary = ", ".join(f"{count} {name}{'s' * (count != 1)}" for name, count in counts)
    return "\n\n".join([*map(_block, diagnostics), summary])


def render_concise(diagnostics: Sequence[Diagnostic]) -> str:
    return "\n".join(
        f"{_location(found.span)}: {found.severity}[{found.code}]: {found.message} ({found.hint})"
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


RENDERERS: dict[str, Callable[[Sequence[Diagnostic]], str]] = {
    "full": render_full,
    "concise": render_concise,
    "json": render_json,
}
