"""Follows the includes of hand-written kernels through a project and its `include-dirs`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opwright.base.build_options import BuildOptions
from opwright.errors import BuildError

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"', re.DOTALL)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(["<])([^">\n]+)[">]', re.MULTILINE)


def _code(text: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda match: "\n" * match[0].count("\n"), text)


def line_of_function(text: str, name: str) -> int | None:
    """The first line that declares a function of this name."""
    if name not in text:
        return None
    found = re.search(rf"\bvoid\s+(?:\w+::)*({name})\s*\(", code := _code(text))
    return code.count("\n", 0, found.start(1)) + 1 if found else None


def defines_function(text: str, name: str) -> bool:
    """Whether it has the body of a function of this name, in any namespace."""
    parameters = r"\((?:[^;{}()]|\([^;{}()]*\))*\)"
    definition = rf"\b{name}\s*{parameters}[\w\s:<>,&-]*\{{"
    return name in text and bool(re.search(definition, _code(text)))


def mentions(text: str, word: str) -> bool:
    return word in text and bool(re.search(rf"\b{word}\b", _code(text)))


def includes(text: str) -> list[tuple[str, bool]]:
    """Each included name, and whether it is in quotes."""
    return [(name, opening == '"') for opening, name in _INCLUDE.findall(text)]


class ProjectFiles:
    """It reads each file once."""

    def __init__(self, package: str, root: Path, build: Mapping[str, BuildOptions]) -> None:
        self.root = root
        self._package = package
        self._build = build
        self._texts: dict[Path, str] = {}
        self._included: dict[tuple[Path, str], list[Path]] = {}

    def read(self, path: Path) -> str:
        if path not in self._texts:
            try:
                self._texts[path] = path.read_bytes().decode(errors="surrogateescape")
            except OSError as error:
                message = f"`{self._package}` is incomplete, or has moved; generate it again"
                raise BuildError(f"{message}: {error}") from None
        return self._texts[path]

    def path(self, name: str) -> Path:
        return Path(os.path.normpath(self.root / name))

    def options(self, device: str) -> BuildOptions:
        return self._build.get(device, BuildOptions())

    def folders(self, device: str) -> list[Path]:
        """Where includes are looked for."""
        listed = map(self.path, self.options(device).include_dirs)
        return [self.root, self.root / "kernels", *listed]

    def _includes(self, path: Path, device: str) -> Iterator[Path]:
        folders = self.folders(device)
        for name, quoted in includes(self.read(path)):
            places = (os.path.join(folder, name) for folder in [path.parent] * quoted + folders)
            if found := next(filter(os.path.isfile, places), None):
                yield Path(os.path.normpath(found))

    def of_kernel(self, file: str, device: str) -> list[Path]:
        """`file`, the device's extra `sources`, and all that those include."""
        return self.with_includes([file, *self.options(device).sources], device)

    def with_includes(self, files: Sequence[str], device: str) -> list[Path]:
        waiting = list(map(self.path, files))
        found = dict.fromkeys(waiting)
        while waiting:
            path = waiting.pop()
            if (path, device) not in self._included:
                self._included[path, device] = list(self._includes(path, device))
            waiting += [each for each in self._included[path, device] if each not in found]
            found.update(dict.fromkeys(waiting))
        return list(found)

    def libraries(self, device: str, suffix: str) -> list[Path]:
        """The linked libraries of this kind that `library-dirs` has."""
        options = self.options(device)
        names = [
            f"{d}/lib{name}{suffix}" for d in options.library_dirs for name in options.libraries
        ]
        return [path for path in map(self.path, names) if os.path.isfile(path)]
