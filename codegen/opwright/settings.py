"""Reads `[tool.opwright]` of a project's `pyproject.toml`."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from opwright.build_options import BuildOptions
from opwright.diagnostics import suggest
from opwright.errors import OpwrightError
from opwright.formula.dtypes import DEVICES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TEXTS = ("package", "specs", "out")
_LISTS = {each.name.replace("_", "-"): each.name for each in fields(BuildOptions)}


@dataclass(frozen=True, slots=True)
class Settings:
    package: str | None = None
    specs: str = "specs"
    out: str = "generated"
    build: Mapping[str, BuildOptions] = field(default_factory=dict)


def _checked(path: Path, title: str, table: object, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise OpwrightError(f"{path}: `{title}` must be a table")
    for key, value in table.items():
        if key not in known:
            raise OpwrightError(f"{path}: [{title}] has no `{key}`; {suggest(key, known)}")
        if key in _TEXTS and not isinstance(value, str):
            raise OpwrightError(f"{path}: `{key}` in [{title}] must be a string")
        if key not in _LISTS:
            continue
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise OpwrightError(f"{path}: `{key}` in [{title}] must be a list of strings")
        for name in value if key in ("sources", "include-dirs") else ():
            if not (path.parent / name).exists():
                raise OpwrightError(f"{path}: `{key}` lists {name}, which does not exist")
    return table


def read_settings(path: Path) -> Settings:
    if not path.is_file():
        return Settings()
    try:
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool")
    except (OSError, ValueError) as error:
        raise OpwrightError(f"cannot read {path}: {error}") from None
    written = tools.get("opwright", {}) if isinstance(tools, dict) else {}
    shared = _checked(path, "tool.opwright", written, (*_TEXTS, *_LISTS, *DEVICES))
    build = {}
    for device in DEVICES:
        own = _checked(path, f"tool.opwright.{device}", shared.get(device, {}), tuple(_LISTS))
        lists = {name: (*shared.get(key, ()), *own.get(key, ())) for key, name in _LISTS.items()}
        build[device] = BuildOptions(**lists)
    return Settings(build=build, **{key: shared[key] for key in _TEXTS if key in shared})
