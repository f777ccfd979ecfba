"""Compiled libraries, keyed by content. Any number of processes can share the cache."""

import fcntl
import hashlib
import json
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from opwright.errors import BuildError
from opwright.locations import cache_root
from opwright.runtime import progress, torch_internals
from opwright.runtime.toolchain import Recipe, compile_library

_LIBRARY = "library.so"
_MANIFEST = "manifest.json"


def _key(recipe: Recipe) -> str:
    # The compiler is left out, because a warm start may have none.
    machine = (platform.system(), platform.machine(), _libc(), torch_internals.build_identity())
    flags = (recipe.flags, recipe.link_flags)
    content = (sorted(recipe.files.items()), recipe.units, flags, recipe.python_abi)
    return hashlib.sha256(json.dumps([machine, content]).encode()).hexdigest()[:24]


def _libc() -> str | None:
    has_glibc = "CS_GNU_LIBC_VERSION" in os.confstr_names
    return os.confstr("CS_GNU_LIBC_VERSION") if has_glibc else None


def _is_intact(entry: Path) -> bool:
    """Loading a truncated library kills the process, so check it first."""
    try:
        recorded = json.loads((entry / _MANIFEST).read_bytes())["sha256"]
        return bool(recorded == hashlib.sha256((entry / _LIBRARY).read_bytes()).hexdigest())
    except (OSError, ValueError, LookupError, TypeError):
        return False


@contextmanager
def _locked(path: Path, title: str) -> Iterator[None]:
    """Excludes other processes and threads. The system releases it if its holder is killed."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with progress.showing(f"waiting for another process to compile {title}"):
                fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may hold the file open


def _publish(entry: Path, binary: bytes, compiler: str) -> None:
    manifest = {
        "sha256": hashlib.sha256(binary).hexdigest(),
        "compiler": compiler,
        "torch": torch_internals.build_identity()[0],
    }
    draft = entry.with_name(f"{entry.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir()
        (draft / _LIBRARY).write_bytes(binary)
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        shutil.rmtree(entry, ignore_errors=True)  # only a damaged one can be there
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _entry(recipe: Recipe) -> Path:
    return cache_root() / "libraries" / f"{recipe.name}-{_key(recipe)}"


def is_cached(recipe: Recipe) -> bool:
    return _is_intact(_entry(recipe))


def cached_library(
    recipe: Recipe, build: Callable[[Recipe], tuple[bytes, str]] = compile_library
) -> Path:
    """Builds only if the cache lacks an intact copy."""
    entry = _entry(recipe)
    if not _is_intact(entry):
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with _locked(entry.with_name(f"{entry.name}.lock"), recipe.title):
                if not _is_intact(entry):
                    with progress.showing(f"compiling {recipe.title}"):
                        _publish(entry, *build(recipe))
        except OSError as error:
            raise BuildError(
                f"cannot build {recipe.title}: {error}. If the cache in {cache_root()} is "
                "read-only or full, set OPWRIGHT_CACHE_DIR to another folder."
            ) from None
    return entry / _LIBRARY
