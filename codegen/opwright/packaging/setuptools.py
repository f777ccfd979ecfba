"""The hook for setuptools. It acts on a project that lists `opwright` among its build's needs."""

import re
from pathlib import Path
from typing import Any, ClassVar

from setuptools import Command

from opwright.base.toml_files import read_toml
from opwright.errors import OpwrightError

_COMMAND = "build_opwright"


def _is_library() -> bool:
    try:
        needs = read_toml(Path("pyproject.toml"))["build-system"]["requires"]
        return any(re.match(r"opwright(?![\w.-])", need, re.IGNORECASE) for need in needs)
    except (OpwrightError, LookupError, TypeError):
        return False


def _pin_after_reading(distribution: Any) -> None:
    """setuptools reads the project's own dependencies later, and they would replace ours."""
    from opwright.packaging.pins import pins
    from opwright.packaging.staging import reporting_errors
    from opwright.project import open_project

    read = distribution.parse_config_files

    def read_and_pin(*arguments: Any, **keywords: Any) -> None:
        read(*arguments, **keywords)
        if {"sdist", "editable_wheel"}.isdisjoint(distribution.script_args or ()):
            with reporting_errors():
                needs = [*(distribution.install_requires or ()), *pins(open_project("."))]
            distribution.install_requires = distribution.metadata.install_requires = needs

    distribution.parse_config_files = read_and_pin


def attach(distribution: Any) -> None:
    """setuptools calls this for every project, so the generator is imported only for ours."""
    if not _is_library():
        return
    from opwright.packaging.staging import reporting_errors
    from opwright.project import open_project

    with reporting_errors():
        is_prebuilt = open_project(".").settings.wheel.prebuilt
    if not Path("src").is_dir():  # or `specs` and `kernels` would be taken for packages
        distribution.py_modules = distribution.py_modules or []
    distribution.has_pure_modules = lambda: True
    if is_prebuilt:
        distribution.has_ext_modules = lambda: True
    _pin_after_reading(distribution)
    steps = distribution.get_command_class("build").sub_commands
    if _COMMAND not in dict(steps):
        steps.append((_COMMAND, lambda _: _is_library()))


class BuildOpwright(Command):
    """It follows setuptools' protocol for steps of `build`."""

    description = "generate an Opwright library's package"
    user_options: ClassVar[list[Any]] = []

    def initialize_options(self) -> None:
        self.build_lib: Any = None
        self.editable_mode = False

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_lib", "build_lib"))

    def run(self) -> None:
        from opwright.packaging.staging import reporting_errors, stage_editable, stage_wheel
        from opwright.project import open_project

        with reporting_errors():
            if self.editable_mode:
                install: Any = self.get_finalized_command("install")
                stage_editable(open_project("."), Path(install.install_lib))
            else:
                stage_wheel(open_project("."), Path(self.build_lib))

    def get_source_files(self) -> list[str]:
        """What an sdist needs."""
        from opwright.packaging.staging import files_under, hand_written_files, reporting_errors
        from opwright.project import open_project

        with reporting_errors():
            project = open_project(".")
            paths = [*files_under(project.specs), *hand_written_files(project, project.read()[0])]
        return list(map(str, paths))

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}
