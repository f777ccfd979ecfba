"""Reads `[tool.opwright]` of a project's `pyproject.toml`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from opwright.base.build_options import BuildOptions
from opwright.base.names import RESERVED
from opwright.base.toml_files import read_toml
from opwright.compiler.ir.dtypes import DEVICES
from opwright.diagnostics import suggest
from opwright.errors import OpwrightError
from opwright.spec.link.selection import Selection, require_known

WHEEL_LISTS = ("ops", "devices", "dtypes", "instruction-sets")
INSTRUCTION_SETS = ("default", "avx2", "avx512")

_TEXTS = ("package", "namespace", "specs", "out")
_LISTS = {each.name.replace("_", "-"): each.name for each in fields(BuildOptions)}


@dataclass(frozen=True, slots=True)
class WheelSettings:
    prebuilt: bool = False
    selection: Selection = field(default_factory=Selection)
    #: For a prebuilt wheel. If empty, that of the machine that builds it.
    instruction_sets: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Settings:
    package: str | None = None
    specs: str = "specs"
    out: str = "generated"
    build: Mapping[str, BuildOptions] = field(default_factory=dict)
    modules: tuple[str, ...] = ()
    wheel: WheelSettings = field(default_factory=WheelSettings)
    #: The name under `torch.ops`, if it is not the package's.
    namespace: str | None = None


def _checked(path: Path, title: str, table: object, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise OpwrightError(f"{path}: `{title}` must be a table")
    for key, value in table.items():
        if key not in known:
            raise OpwrightError(f"{path}: [{title}] has no `{key}`; {suggest(key, known)}")
        if key in _TEXTS and not isinstance(value, str):
            raise OpwrightError(f"{path}: `{key}` in [{title}] must be a string")
        if key == "prebuilt" and not isinstance(value, bool):
            raise OpwrightError(f"{path}: `{key}` in [{title}] must be true or false")
        if key not in (*_LISTS, *WHEEL_LISTS, "modules"):
            continue
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise OpwrightError(f"{path}: `{key}` in [{title}] must be a list of strings")
        for name in value if key in ("sources", "include-dirs") else ():
            if not os.path.exists(path.parent / name):
                raise OpwrightError(f"{path}: `{key}` lists {name}, which does not exist")
    return table


def _modules(path: Path, names: list[str]) -> tuple[str, ...]:
    for name in names:
        stem = path.parent / "python" / name
        listed = f"{path}: `modules` lists `{name}`"
        if not name.isidentifier() or name[0] == "_" or name in (*RESERVED, "kernels", "python"):
            raise OpwrightError(f"{listed}, which cannot be a public module")
        if not (os.path.isfile(f"{stem}.py") or os.path.isdir(stem)):
            raise OpwrightError(f"{listed}, but python/ has no such module")
    return tuple(names)


def wheel_variable(key: str) -> str:
    """It overrides that key of [tool.opwright.wheel], since pip passes no flags to a hook."""
    return f"OPWRIGHT_WHEEL_{key.upper().replace('-', '_')}"


def _wheel(path: Path, table: object) -> WheelSettings:
    given = _checked(path, "tool.opwright.wheel", table, ("prebuilt", *WHEEL_LISTS))
    overrides = {key: os.environ.get(wheel_variable(key), "") for key in ("prebuilt", *WHEEL_LISTS)}
    ops, devices, dtypes, sets = (
        tuple(overrides[key].replace(",", " ").split() or given.get(key, ())) for key in WHEEL_LISTS
    )
    require_known(sorted(sets), INSTRUCTION_SETS, "an instruction set")
    prebuilt = (overrides["prebuilt"] or str(given.get("prebuilt", False))).lower()
    return WheelSettings(prebuilt not in ("0", "false"), Selection(ops, devices, dtypes), sets)


def read_settings(path: Path) -> Settings:
    tools = read_toml(path).get("tool") if path.is_file() else None
    written = tools.get("opwright", {}) if isinstance(tools, dict) else {}
    known = (*_TEXTS, *_LISTS, "modules", "wheel", *DEVICES)
    shared = _checked(path, "tool.opwright", written, known)
    build = {}
    for device in DEVICES:
        own = _checked(path, f"tool.opwright.{device}", shared.get(device, {}), tuple(_LISTS))
        lists = {name: (*shared.get(key, ()), *own.get(key, ())) for key, name in _LISTS.items()}
        build[device] = BuildOptions(**lists)
    texts = {key: shared[key] for key in _TEXTS if key in shared}
    modules = _modules(path, shared.get("modules", []))
    wheel = _wheel(path, shared.get("wheel", {}))
    return Settings(build=build, modules=modules, wheel=wheel, **texts)
