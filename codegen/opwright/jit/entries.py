"""Lists and prunes the cache. It needs no torch, and is safe beside running programs."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opwright.base.locks import locked
from opwright.jit.locations import LIBRARIES, PACKAGES, cache_root

LIBRARY, MANIFEST = "library.so", "manifest.json"

_DAY = 86400


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    bytes: int
    #: As far as the file system records reads. Most do so once a day.
    days_unused: float
    made_for: str


def _made_for(path: Path) -> str:
    if path.parent.name == PACKAGES:
        return "package " + " ".join(each.name for each in path.iterdir())
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        return f"torch {manifest['torch'].split()[0]} {manifest.get('instruction_set', '')}".strip()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return "damaged"


def entries() -> Iterator[Entry]:
    root = cache_root()
    for path in sorted([*root.glob(f"{LIBRARIES}/*"), *root.glob(f"{PACKAGES}/*")]):
        with suppress(OSError):  # another process may remove it meanwhile
            if path.is_dir() and not path.suffix:
                files = {each: each.stat() for each in path.rglob("*") if each.is_file()}
                reads = [status.st_atime for each, status in files.items() if each.name != MANIFEST]
                days = (time.time() - max([path.stat().st_mtime, *reads])) / _DAY
                yield Entry(path, sum(s.st_size for s in files.values()), days, _made_for(path))


def lock_of(entry: Path) -> Path:
    return entry.with_suffix(".lock")


def draft_of(entry: Path) -> Path:
    """Only the holder of the entry's lock may touch it."""
    return entry.with_suffix(".draft")


def _remove(path: Path, *, keeps_entry: bool = False) -> bool:
    """False if it is being built."""
    with suppress(BlockingIOError), locked(lock_of(path), wait=False):
        shutil.rmtree(draft_of(path), ignore_errors=True)
        if not keeps_entry and path.exists():
            shutil.rmtree(path.rename(draft_of(path)))
        return True
    return False


def prune(days: float) -> list[Entry]:
    """Removes what was last used that long ago, and what killed builds have left."""
    stale = [each for each in entries() if each.days_unused >= days or each.made_for == "damaged"]
    for leftover in cache_root().glob(f"{LIBRARIES}/*.*"):
        if leftover.suffix in (".lock", ".draft"):
            _remove(leftover.with_suffix(""), keeps_entry=True)
    return [entry for entry in stale if _remove(entry.path)]
