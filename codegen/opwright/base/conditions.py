"""Conditions on the toolchain, as in `(nccl >= 2.10 and cuda >= 11.0) or hip`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

TOOLS = ("cuda", "hip", "nccl", "torch")

_TOKEN = re.compile(r"[<>=!]=|[\w.]+|\S")
_VERSION = re.compile(r"[0-9]{1,3}(\.[0-9]{1,3}){0,2}")
_MAX_TOKENS = 100

Version = tuple[int, ...]


class ConditionError(ValueError):
    def __init__(self, wanted: str, where: tuple[int, int]) -> None:
        super().__init__(f"expected {wanted}")
        self.where = where


def version_macro(tool: str) -> str:
    """Its value is zero where the tool is absent."""
    return f"OPWRIGHT_{tool.upper()}_VERSION"


def parse_version(text: str) -> Version:
    numbers = re.findall("[0-9]+", text)[:3]
    return (*map(int, numbers), *[0] * (3 - len(numbers)))


@dataclass(frozen=True, slots=True)
class Has:
    """The tool is there, perhaps with a version that is at least, or below, some other."""

    tool: str
    comparison: str = ">="
    version: Version = (0, 0, 0)

    def holds(self, versions: Mapping[str, Version]) -> bool:
        found = versions.get(self.tool)
        return found is not None and (found >= self.version) == (self.comparison == ">=")

    @property
    def guard(self) -> str:
        macro = version_macro(self.tool)
        compared = f"{macro} {self.comparison} OPWRIGHT_VERSION{self.version}"
        if self.comparison == "<":
            return f"({macro} && {compared})"
        return compared if any(self.version) else macro


@dataclass(frozen=True, slots=True)
class Joined:
    word: str
    parts: tuple["Has | Joined", ...]

    def holds(self, versions: Mapping[str, Version]) -> bool:
        answers = [part.holds(versions) for part in self.parts]
        return {"and": all(answers), "or": any(answers), "not": not answers[0]}[self.word]

    @property
    def guard(self) -> str:
        if self.word == "not":
            return f"!({self.parts[0].guard})"
        guards = (f"({p.guard})" if isinstance(p, Joined) else p.guard for p in self.parts)
        return (" && " if self.word == "and" else " || ").join(guards)


class _Parser:
    def __init__(self, text: str) -> None:
        self._end = (max(len(text) - 1, 0), len(text))
        self._tokens = list(_TOKEN.finditer(text))[::-1]
        if len(self._tokens) > _MAX_TOKENS:
            raise self._unexpected("a shorter condition")

    def _unexpected(self, wanted: str) -> ConditionError:
        return ConditionError(wanted, self._tokens[-1].span() if self._tokens else self._end)

    def _accept(self, *words: str) -> str:
        found = self._tokens and self._tokens[-1][0].lower() in words
        return self._tokens.pop()[0].lower() if found else ""

    def _single(self) -> Has | Joined:
        if self._accept("not"):
            return Joined("not", (self._single(),))
        if self._accept("("):
            inner = self._joined("or")
            if not self._accept(")"):
                raise self._unexpected("`)`")
            return inner
        if not (tool := self._accept(*TOOLS)):
            raise self._unexpected(f"one of {', '.join(TOOLS)}")
        if not (comparison := self._accept(">=", "<")):
            return Has(tool)
        if not (self._tokens and _VERSION.fullmatch(self._tokens[-1][0])):
            raise self._unexpected("a version")
        return Has(tool, comparison, parse_version(self._tokens.pop()[0]))

    def _joined(self, word: str) -> Has | Joined:
        parts: list[Has | Joined] = []
        while not parts or self._accept(word):
            parts.append(self._joined("and") if word == "or" else self._single())
        return parts[0] if len(parts) == 1 else Joined(word, tuple(parts))

    def condition(self) -> Has | Joined:
        whole = self._joined("or")
        if self._tokens:
            raise self._unexpected("`>=`, `<`, `and` or `or`")
        return whole


def parse_condition(text: str) -> Has | Joined:
    return _Parser(text).condition()
