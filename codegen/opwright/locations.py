"""Where Opwright keeps what it makes."""

import os
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("OPWRIGHT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "opwright"
