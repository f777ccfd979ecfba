"""`opwright init`: starts a library that builds, and passes its tests."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlparse

from opwright import __version__
from opwright.emit import templates
from opwright.errors import OpwrightError
from opwright.project import check_package, default_package, open_project
from opwright.project.writer import apply_changes, plan_changes
from opwright.spec.json_schema import schema_files

SCHEMAS = ".schemas"
BACKENDS = ("hatchling", "setuptools")


@dataclass(frozen=True, slots=True)
class _View:
    name: str
    package: str
    version: str
    requirement: str
    backend: str


def own_requirement() -> str:
    """Where this Opwright was installed from, so that pip finds it for a build environment."""
    with suppress(metadata.PackageNotFoundError, ValueError, LookupError):
        origin = json.loads(metadata.distribution("opwright").read_text("direct_url.json") or "")
        if vcs := origin.get("vcs_info"):
            url = origin["url"].replace("file:///", "file://localhost/")  # older pips need a host
            return f"opwright @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
        place = urlparse(origin["url"])
        if place.scheme != "file" or Path(unquote(place.path)).exists():
            return f"opwright @ {origin['url']}"
    return f"opwright>={__version__}"


def _files(package: str, backend: str) -> dict[str, str]:
    name = package.replace("_", "-").strip("-")
    view = _View(name, package, __version__, json.dumps(own_requirement()), backend)
    files = {f"{SCHEMAS}/{name}": text for name, text in schema_files().items()}
    for path in sorted((source := templates.FOLDER / "starter").rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            name = path.relative_to(source).as_posix().removesuffix(".jinja")
            text = path.read_text("utf-8")
            if path.suffix == ".jinja":
                text = templates.render(f"starter/{name}", view)
            files[name.removeprefix("dot")] = text
    return files


def start_library(root: Path, package: str | None, backend: str) -> str:
    """Returns the package's name. It overwrites nothing."""
    package = check_package(default_package(root) if package is None else package)
    files = _files(package, backend)
    for name in ("README.md", ".gitignore"):  # a new repository often has these already
        if os.path.exists(root / name):
            del files[name]
    if taken := [name for name in (*files, f"generated/{package}") if os.path.exists(root / name)]:
        raise OpwrightError(f"{root / taken[0]} exists already; no files were written")
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    project = open_project(root)
    apply_changes(plan_changes(project.folder, project.generate().files))
    return package
