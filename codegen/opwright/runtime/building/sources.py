"""Reads all the text that an op's kernels compile from, so that the cache can key on it."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opwright.base.cpp_sources import ProjectFiles, line_of_function
from opwright.base.op_table import Device, HandWritten, Op, ProjectLayout
from opwright.errors import BuildError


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
    #: All the launchers of a package share one library, as they did in their own extension.
    is_launcher: bool = False
    #: For a tensor formula: the number of the nesting of its loops, and in the first, the others.
    nesting: int = 0
    others: tuple["KernelSource", ...] = ()

    @property
    def title(self) -> str:
        own = f"{self.package}::{self.op}{f' in loop order {self.nesting}' * bool(self.nesting)}"
        return f"the launchers of {self.package}" if self.is_launcher else own


def _compiled(op: Op) -> dict[str, Device]:
    return {name: device for name, device in op.kernel.devices.items() if device.source}


class SourceReader:
    def __init__(self, package: str, folder: Path, project: ProjectLayout | None) -> None:
        self._package = package
        self._folder = folder
        self.root = (folder.resolve() / project.root).resolve() if project else folder
        if any((folder / name).is_dir() for name in ("kernels", "python")):
            self.root = folder  # they were copied into the package
        self._files = ProjectFiles(package, self.root, project.build if project else {})

    def _folders(self, device: str) -> dict[Path, str]:
        """Map each include folder to the name of its copy in a build."""
        root = self.root
        return {
            path: str(path.relative_to(root)) if path.is_relative_to(root) else f"_{index}"
            for index, path in enumerate(self._files.folders(device))
        }

    def _name_in_build(self, path: Path, folders: Mapping[Path, str]) -> str:
        for folder, name in folders.items():
            if path.is_relative_to(folder):
                return os.path.normpath(name / path.relative_to(folder))
        raise BuildError(
            f"a kernel of `{self._package}` needs {path}, which is outside the project. List its "
            "folder under `include-dirs` in [tool.opwright], and include it by its name in there."
        )

    def _hand_written(
        self, op: str, device: str, units: dict[str, str], mains: Iterable[str]
    ) -> KernelSource:
        """`units` has the generated files to compile, and `mains` the user's that they include."""
        options, folders = self._files.options(device), self._folders(device)
        paths = self._files.with_includes([*mains, *options.sources], device)
        files = {self._name_in_build(path, folders): self._files.read(path) for path in paths}
        # A static library becomes part of the binary, so its content belongs in the key.
        for path in self._files.libraries(device, ".a"):
            files[f"{path.name}.sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
        places = map(self._files.path, options.library_dirs)
        searched = (flag for each in places for flag in (f"-L{each}", f"-Wl,-rpath,{each}"))
        return KernelSource(
            self._package,
            op,
            device,
            tuple(units),
            files | units,
            is_formula=False,
            flags=(*(f"-I{name}" for name in folders.values()), *options.flags),
            link_flags=(*searched, *(f"-l{name}" for name in options.libraries)),
        )

    def _units(self, texts: Mapping[Path, str], device: str, opening: str = "") -> dict[str, str]:
        """Each source is compiled through a file of our own, since ninja takes only plain names."""
        folders = self._folders(device)
        return {
            f"_source{index}{path.suffix if path.suffix == '.cu' else '.cpp'}": (
                f'{opening}#include "{self._name_in_build(path, folders)}"\n{ending}'
            )
            for index, (path, ending) in enumerate(texts.items())
        }

    def _extra_sources(self, device: str) -> dict[Path, str]:
        return dict.fromkeys(map(self._files.path, self._files.options(device).sources), "")

    def _function(
        self, op: Op, kernel: HandWritten, device: str, own: dict[str, str]
    ) -> KernelSource:
        file, main = kernel.devices[device].file, kernel.devices[device].source
        units = {main: own[main], **self._units(self._extra_sources(device), device)}
        source = self._hand_written(op.name, device, units, [file])
        line = line_of_function(self._files.read(self._files.path(file)), kernel.function) or 1
        flags = (f"-DOPWRIGHT_KERNEL_LINE={line}", *source.flags)
        return replace(source, files={**source.files, **own}, flags=flags)

    def _launchers(self, kernels: Sequence[Device], device: str) -> KernelSource:
        endings = self._extra_sources(device)
        for kernel in kernels:
            path = self._files.path(kernel.file)
            endings[path] = endings.get(path, "") + self.generated_text(kernel.source)
        units = self._units(endings, device, "#include <opwright/launcher.h>\n")
        source = self._hand_written("", device, units, [each.file for each in kernels])
        return replace(source, is_launcher=True)

    def generated_text(self, name: str) -> str:
        return self._files.read(self._folder / name)

    def read_all(self, ops: Sequence[Op]) -> list[dict[str, KernelSource]]:
        """Return each op's kernels, by device."""
        launchers = {
            op.name: _compiled(op)
            for op in ops
            if isinstance(op.kernel, HandWritten) and op.kernel.is_launcher
        }
        shared = {
            device: self._launchers([k[device] for k in launchers.values() if device in k], device)
            for device in {device for each in launchers.values() for device in each}
        }
        return [
            {device: replace(shared[device], op=op.name) for device in launchers[op.name]}
            if op.name in launchers
            else self.read(op)
            for op in ops
        ]

    def read(self, op: Op) -> dict[str, KernelSource]:
        found = {}
        for device, kernels in _compiled(op).items():
            main = kernels.source
            has_header = isinstance(op.kernel, HandWritten) or op.kernel.axes is None
            names = [f"_kernels/{op.name}.h"] * has_header + [main]
            own = {name: self.generated_text(name) for name in names}
            if isinstance(op.kernel, HandWritten):
                found[device] = self._function(op, op.kernel, device, own)
            else:
                usual = KernelSource(self._package, op.name, device, (main,), own)
                names = [each.source for each in op.kernel.nestings[1:] if device == "cpu"]
                others = (
                    replace(
                        usual, units=(name,), files={name: self.generated_text(name)}, nesting=n
                    )
                    for n, name in enumerate(names, 1)
                )
                found[device] = replace(usual, others=tuple(others))
        return found
