"""Lays out what a wheel holds of a library. Only a prebuilt one needs torch."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opwright.base.cpp_sources import ProjectFiles
from opwright.diagnostics.render import render_full
from opwright.errors import OpwrightError
from opwright.packaging.pins import NO_TORCH
from opwright.project import Generated, Project
from opwright.project.imported import SPECS_IN_WHEEL
from opwright.project.writer import apply_changes, plan_changes
from opwright.spec.model import Library


@contextmanager
def reporting_errors() -> Iterator[None]:
    """A build backend would bury the diagnostics under a traceback."""
    try:
        yield
    except OpwrightError as error:
        raise SystemExit(f"Opwright cannot build this library:\n\n{error}") from None


def _write(generated: Generated, folder: Path) -> None:
    if generated.warnings:
        print(render_full(generated.warnings, brief=True), file=sys.stderr)
    apply_changes(plan_changes(folder, generated.files))


def files_under(folder: Path) -> list[Path]:
    def is_hidden(path: Path) -> bool:
        return any(p[0] == "." or p == "__pycache__" for p in path.relative_to(folder).parts)

    return sorted(path for path in folder.rglob("*") if path.is_file() and not is_hidden(path))


def hand_written_files(project: Project, library: Library) -> list[Path]:
    """All of `python/`, and what the kernels need, by their paths from the project's folder."""
    root = project.root.resolve()
    files = ProjectFiles(project.package, root, project.settings.build)
    found: set[Path] = set()
    for op in library.ops:
        for device, file in op.hand_written.files.items() if op.hand_written else ():
            options = files.options(device)
            for name in (*options.sources, *options.include_dirs, *options.library_dirs):
                if not (Path(name).is_absolute() or files.path(name).is_relative_to(root)):
                    raise OpwrightError(
                        f"a wheel cannot carry {name}, which is outside the project"
                    )
            shared = [path for path in files.libraries(device, ".so") if path.is_relative_to(root)]
            if shared and project.settings.wheel.prebuilt:
                raise OpwrightError(
                    f"a prebuilt wheel cannot link to {shared[0]}; use a static one"
                )
            found.update(files.of_kernel(file, device), files.libraries(device, ".a"), shared)
    found.update(files_under(root / "python"))
    return sorted(path.relative_to(root) for path in found if path.is_relative_to(root))


def stage_wheel(project: Project, site: Path) -> None:
    """Writes the package into `site`, with its hand-written parts inside it."""
    generated = project.generate(".", project.settings.wheel.selection)
    folder = site / project.package
    shutil.rmtree(folder, ignore_errors=True)  # setuptools keeps that of an earlier build
    _write(generated, folder)
    for path in hand_written_files(project, generated.library):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(project.root / path, folder / path)
    for path in files_under(project.specs) or [project.specs]:  # `opwright.trace` reads them
        inside = path.relative_to(project.specs) if project.specs.is_dir() else path.name
        (target := folder / SPECS_IN_WHEEL / inside).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    if project.settings.wheel.prebuilt:
        try:
            from opwright.packaging.prebuilding import prebuild
        except ModuleNotFoundError as error:
            raise OpwrightError(f"{error}: {NO_TORCH}") from None
        prebuild(project, folder)


def stage_editable(project: Project, site: Path) -> None:
    """Generates the package in the project, and writes into `site` a file that leads to it."""
    _write(project.generate(), project.folder)
    (site / f"_opwright_{project.package}.pth").write_text(f"{project.out.resolve()}\n", "utf-8")
