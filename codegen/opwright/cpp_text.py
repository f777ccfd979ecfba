"""Finds things in hand-written C++, without compiling it."""

import re

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"', re.DOTALL)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(["<])([^">\n]+)[">]', re.MULTILINE)


def line_of_function(text: str, name: str) -> int | None:
    """The first line that declares a function of this name."""
    code = _COMMENT_OR_STRING.sub(lambda match: "\n" * match[0].count("\n"), text)
    found = re.search(rf"\bvoid\s+(?:\w+::)*({name})\s*\(", code)
    return code.count("\n", 0, found.start(1)) + 1 if found else None


def includes(text: str) -> list[tuple[str, bool]]:
    """Each included name, and whether it is in quotes."""
    return [(name, opening == '"') for opening, name in _INCLUDE.findall(text)]
