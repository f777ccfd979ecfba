"""`opwright wheel`: has pip build a library's wheel, in the environment at hand."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from opwright.base.toml_files import read_toml
from opwright.errors import OpwrightError
from opwright.project import Project
from opwright.project.settings import wheel_variable


def build_wheel(project: Project, folder: Path, settings: Mapping[str, str]) -> int:
    """`settings` override [tool.opwright.wheel], where they are not empty."""
    system = read_toml(project.root / "pyproject.toml").get("build-system", {})
    backend = system.get("build-backend", "setuptools").partition(".")[0]
    is_required = any(need.startswith("opwright") for need in system.get("requires", ()))
    if not (is_required or (project.root / "hatch_build.py").exists()):
        raise OpwrightError(
            "the build would not generate the package: [build-system] lacks `opwright`"
        )
    for tool in ("pip", backend):
        if importlib.util.find_spec(tool) is None:
            raise OpwrightError(f"building this wheel needs {tool} in this environment; install it")
    overrides = {wheel_variable(key): value for key, value in settings.items() if value}
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
    command += ["--wheel-dir", str(folder), str(project.root.resolve())]
    return int(subprocess.call(command, env={**os.environ, **overrides}) != 0)
