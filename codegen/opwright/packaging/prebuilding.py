"""Compiles the runtime and the kernels of a wheel."""

from pathlib import Path

import torch

from opwright.compiler.ir.dtypes import DEVICES
from opwright.jit import prebuilt
from opwright.jit.precompiled import kernel_library
from opwright.project import Project
from opwright.project.loading import import_files
from opwright.runtime.building import native
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources


def prebuild(project: Project, folder: Path) -> None:
    """With no devices selected, it covers those that this build of torch has."""
    wheel = project.settings.wheel
    import_files(project.package, project.generate(project.root.resolve(), wheel.selection).files)
    recipes = []
    for device in wheel.selection.devices or DEVICES[: 1 + bool(torch.version.cuda)]:
        for instruction_set in (device == "cpu" and wheel.instruction_sets) or [""]:
            sources = kernel_sources(project.package, device, is_complete=True)
            recipes += compile_kernels(sources, instruction_set)
    kernels = ((recipe, kernel_library(recipe)) for recipe in recipes)
    prebuilt.write(folder, [*native.runtime_libraries(), *kernels])
