"""Writes a spec's text into Markdown, where only its code and its lists keep a meaning."""

import re
import textwrap

_FENCED = r"^(?P<fence>`{3,})(?P<language>[\w+-]*) *\n(?P<fenced>(?:.*\n)*?)(?P=fence)`* *$"
_INDENTED = r"(?<=\n\n)(?P<indented>(?:(?: {4}|\t).*(?:\n+|\Z))+)"
_BLOCK = re.compile(f"{_FENCED}|{_INDENTED}", re.MULTILINE)
_SPAN = r"(?<![`\\])(?P<ticks>`{1,2})(?P<code>[^`\n]+)(?P=ticks)(?!`)"
# An underscore inside a word starts no emphasis.
_SPECIAL = re.compile(
    rf"{_SPAN}|[<>&\\`*#|~$=]|\](?=[(:[])|(?<![^\W_])_|_(?![^\W_])|-(?=[ -]*$)", re.M
)
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def _ticks_around(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def code_span(text: str) -> str:
    ticks, padding = _ticks_around(text, 1), " " * ("`" in text)
    return f"{ticks}{padding}{text}{padding}{ticks}"


def code_block(text: str, language: str = "text") -> str:
    return "{0}{1}\n{2}\n{0}".format(_ticks_around(text, 3), language, text.rstrip("\n"))


def inline(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        before = text[: match.start()].rpartition("\n")[2]
        if match["code"] or (match[0] in "=#" and before.strip(" -+.)0123456789")):
            return match[0]
        return _ENTITIES.get(match[0], f"\\{match[0]}")

    return _SPECIAL.sub(escaped, text)


def paragraphs(text: str) -> str:
    text, parts, start = "\n".join(text.splitlines()), list[str](), 0
    for block in _BLOCK.finditer(text):
        code = block["fenced"] if block["fence"] else textwrap.dedent(block["indented"])
        parts += inline(text[start : block.start()]), code_block(code, block["language"] or "text")
        start = block.end()
    parts.append(inline(text[start:]))
    return "\n\n".join(part.strip("\n") for part in parts if part.strip())
