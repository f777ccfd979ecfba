"""Compiled libraries, keyed by content. Any number of processes can share the cache."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from opwright.base.locks import locked
from opwright.errors import BuildError, MissingToolError
from opwright.jit import locations, progress
from opwright.jit.cuda_toolkit import find_toolkit
from opwright.jit.entries import MANIFEST, draft_of, lock_of
from opwright.jit.recipes import Host, Recipe

#: Gives the binary, and the command of the compiler that made it.
Build = Callable[[Recipe], tuple[bytes, str]]


def _for_nvcc(entry: Path) -> Path:
    """Each version of nvcc has its own entry. A machine that has no nvcc takes any."""
    with suppress(MissingToolError):
        return entry.with_name(f"{entry.name}-nvcc{find_toolkit().version.replace('.', '_')}")
    built = (each for each in entry.parent.glob(f"{entry.name}-nvcc*") if not each.suffix)
    return max(built, default=entry)


def _entry(recipe: Recipe) -> Path:
    # The C++ compiler is left out, because a warm start may have none.
    content = (
        asdict(Host.of(recipe)),
        recipe.source_digest(),
        recipe.link_flags,
        recipe.target.flags,
    )
    key = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]
    entry = locations.cache_root() / locations.LIBRARIES / f"{recipe.name}-{key}"
    return _for_nvcc(entry) if recipe.cuda else entry


def _is_intact(library: Path) -> bool:
    """Loading a truncated library kills the process, so check it first."""
    manifest = library.with_name(MANIFEST)
    if any(map(locations.others_can_write, (library.parent, library, manifest))):
        return False
    try:
        recorded = json.loads(manifest.read_bytes())["sha256"]
        return bool(recorded == hashlib.sha256(library.read_bytes()).hexdigest())
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _write(path: Path, data: bytes) -> None:
    with open(path, "xb", opener=partial(os.open, mode=locations.permissions(0o666))) as file:
        file.write(data)


def _publish(entry: Path, recipe: Recipe, binary: bytes, compiler: str) -> None:
    digest = hashlib.sha256(binary).hexdigest()
    manifest = {"sha256": digest, "compiler": compiler, **asdict(Host.of(recipe))}
    shutil.rmtree(draft := draft_of(entry), ignore_errors=True)
    try:
        draft.mkdir(locations.permissions(0o777))
        _write(draft / recipe.output, binary)
        _write(draft / MANIFEST, json.dumps(manifest, indent=2).encode())
        shutil.rmtree(entry, ignore_errors=True)  # only a damaged one can be there
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _acquire(stack: ExitStack, entry: Path, title: str) -> None:
    try:
        stack.enter_context(locked(lock_of(entry), wait=False))
    except BlockingIOError:
        with progress.showing(f"waiting for another process to compile {title}"):
            stack.enter_context(locked(lock_of(entry)))


def find_cached(recipe: Recipe) -> Path | None:
    return library if _is_intact(library := _entry(recipe) / recipe.output) else None


def _why_missing(recipe: Recipe, entry: Path) -> str:
    if entry.exists():
        return "its entry in the cache is damaged"
    hosts = []
    for manifest in entry.parent.glob(f"{recipe.name}-*/{MANIFEST}"):
        with suppress(OSError, ValueError, TypeError):
            hosts.append(dict(json.loads(manifest.read_bytes())))
    if not hosts:
        return "it is not in the cache yet"
    for name, here in asdict(Host.of(recipe)).items():
        if not (hosts := [each for each in hosts if each.get(name) == here]):
            return f"the cache does not have it for this {name.replace('_', ' ')}, {here}"
    return "the cache has it only for other sources or flags"


def _announced(recipe: Recipe, entry: Path, misfits: Sequence[str]) -> AbstractContextManager[None]:
    if misfits:
        return progress.showing(f"compiling {recipe.title}. {' '.join(misfits)}", stays=True)
    return progress.showing(f"compiling {recipe.title}: {_why_missing(recipe, entry)}")


def cached_library(
    recipe: Recipe, build: Build, misfits: Sequence[str] = (), *, is_built: bool = False
) -> Path:
    """Return the library's path. `build` runs only if the cache lacks an intact copy.

    `misfits` says why no prebuilt library serves. With `is_built`, `build` compiles nothing.
    """
    entry = _entry(recipe)
    if _is_intact(library := entry / recipe.output):
        return library
    try:
        with ExitStack() as stack:
            locations.made_cache_folder(locations.LIBRARIES)
            _acquire(stack, entry, recipe.title)
            if not _is_intact(library):
                with nullcontext() if is_built else _announced(recipe, entry, misfits):
                    _publish(entry, recipe, *build(recipe))
    except OSError as error:
        raise BuildError(
            f"cannot build {recipe.title}: {error}. If the cache in {locations.cache_root()} is "
            "read-only or full, run `opwright cache prune`, or set OPWRIGHT_CACHE_DIR to another "
            "folder."
        ) from None
    return library
