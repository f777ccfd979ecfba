"""Reads all the text that an op's kernels compile from, so that the cache can key on it."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opwright.build_options import BuildOptions
from opwright.cpp_text import includes, line_of_function
from opwright.errors import BuildError
from opwright.runtime.table import HandWritten, Op, Project


@dataclass(frozen=True, slots=True)
class KernelSource:
    """One op's kernels for one device."""

    package: str
    op: str
    device: str
    #: The generated file comes first.
    units: tuple[str, ...]
    files: Mapping[str, str] = field(repr=False)
    is_formula: bool = True
    flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.package}::{self.op}"


def project_root(folder: Path, project: Project | None) -> Path:
    """A wheel carries the hand-written parts inside the package."""
    if project is None or any((folder / name).is_dir() for name in ("kernels", "python")):
        return folder
    return (folder.resolve() / project.root).resolve()


class SourceReader:
    def __init__(self, package: str, folder: Path, project: Project | None) -> None:
        self._package = package
        self._folder = folder
        self._build = project.build if project else {}
        self._texts: dict[Path, str] = {}
        self._included: dict[tuple[Path, str], list[Path]] = {}
        self.root = project_root(folder, project)

    def _read(self, path: Path) -> str:
        if path not in self._texts:
            try:
                self._texts[path] = path.read_text(encoding="utf-8", errors="surrogateescape")
            except OSError as error:
                message = f"`{self._package}` is incomplete, or has moved; generate it again"
                raise BuildError(f"{message}: {error}") from None
        return self._texts[path]

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self.root / name))

    def _folders(self, device: str) -> dict[Path, str]:
        """Where includes are looked for, and the name of each folder's copy in a build."""
        listed = self._build.get(device, BuildOptions()).include_dirs
        paths = [self.root, self.root / "kernels", *map(self._path, listed)]
        return {
            path: str(path.relative_to(self.root))
            if path.is_relative_to(self.root)
            else f"_{index}"
            for index, path in enumerate(paths)
        }

    def _name_in_build(self, path: Path, folders: Mapping[Path, str]) -> str:
        for folder, name in folders.items():
            if path.is_relative_to(folder):
                return os.path.normpath(name / path.relative_to(folder))
        raise BuildError(
            f"a kernel of `{self._package}` needs {path}, which is outside the project. List its "
            "folder under `include-dirs` in [tool.opwright], and include it by its name in there."
        )

    def _includes(self, path: Path, device: str) -> Iterator[Path]:
        folders = list(self._folders(device))
        for name, quoted in includes(self._read(path)):
            places = (folder / name for folder in [path.parent] * quoted + folders)
            if found := next((place for place in places if place.is_file()), None):
                yield Path(os.path.normpath(found))

    def _with_includes(self, paths: list[Path], device: str) -> dict[str, str]:
        found, folders = dict.fromkeys(paths), self._folders(device)
        while paths:
            path = paths.pop()
            if (path, device) not in self._included:
                self._included[path, device] = list(self._includes(path, device))
            paths += [each for each in self._included[path, device] if each not in found]
            found.update(dict.fromkeys(paths))
        return {self._name_in_build(path, folders): self._read(path) for path in found}

    def _link_flags(self, options: BuildOptions) -> Iterator[str]:
        for folder in map(self._path, options.library_dirs):
            yield from (f"-L{folder}", f"-Wl,-rpath,{folder}")
        yield from (f"-l{name}" for name in options.libraries)

    def _archive_digests(self, options: BuildOptions) -> dict[str, str]:
        """A static library becomes part of the binary, so its content belongs in the key."""
        names = [f"{d}/lib{name}.a" for d in options.library_dirs for name in options.libraries]
        paths = filter(Path.is_file, map(self._path, names))
        return {
            f"{path.name}.sha256": hashlib.sha256(path.read_bytes()).hexdigest() for path in paths
        }

    def _function(
        self, op: Op, kernel: HandWritten, device: str, own: dict[str, str]
    ) -> KernelSource:
        options, folders = self._build.get(device, BuildOptions()), self._folders(device)
        main, extra = self._path(kernel.files[device]), list(map(self._path, options.sources))
        files = self._with_includes([main, *extra], device)
        # Each source is compiled through a file of our own, since ninja takes only plain names.
        units = {
            f"_source{index}{path.suffix if path.suffix == '.cu' else '.cpp'}": (
                f'#include "{self._name_in_build(path, folders)}"\n'
            )
            for index, path in enumerate(extra)
        }
        line = line_of_function(self._read(main), kernel.function) or 1
        return KernelSource(
            self._package,
            op.name,
            device,
            (kernel.sources[device], *units),
            {**files, **units, **own, **self._archive_digests(options)},
            is_formula=False,
            flags=(
                f"-DOPWRIGHT_KERNEL_LINE={line}",
                *(f"-I{name}" for name in folders.values()),
                *options.flags,
            ),
            link_flags=tuple(self._link_flags(options)),
        )

    def generated_text(self, name: str) -> str:
        return self._read(self._folder / name)

    def read(self, op: Op) -> dict[str, KernelSource]:
        found = {}
        for device, main in op.kernel.sources.items():
            own = {name: self.generated_text(name) for name in (f"_kernels/{op.name}.h", main)}
            if isinstance(op.kernel, HandWritten):
                found[device] = self._function(op, op.kernel, device, own)
            else:
                found[device] = KernelSource(self._package, op.name, device, (main,), own)
        return found
