"""Reads a TOML file."""

import sys
from pathlib import Path
from typing import Any

from opwright.errors import OpwrightError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OpwrightError(f"cannot read {path}: {error}") from None
