"""The compiled libraries that a wheel carries. One is used only where it is known to fit."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from opwright.jit.recipes import Host, Recipe
from opwright.jit.targets import visible_architectures

FOLDER, _INDEX = "_prebuilt", "index.json"

#: The index of each imported package that has one, by its folder.
_records: dict[Path, dict[str, list[dict[str, Any]]]] = {}


def _binary(folder: Path, digest: object) -> Path:
    """It is named by its content, since one may serve several ops."""
    return folder / f"{str(digest)[:24]}.so"


def write(package: Path, libraries: Iterable[tuple[Recipe, Path]]) -> None:
    (folder := package / FOLDER).mkdir()
    index: dict[str, list[dict[str, Any]]] = {}
    for recipe, path in libraries:
        digest = hashlib.sha256(binary := path.read_bytes()).hexdigest()
        _binary(folder, digest).write_bytes(binary)
        record = {"sources": recipe.source_digest(), "sha256": digest, **asdict(Host.of(recipe))}
        index.setdefault(recipe.name, []).append(record)
    (folder / _INDEX).write_text(json.dumps(index, indent=1, sort_keys=True), encoding="utf-8")


def offer(package: Path) -> None:
    _records.pop(folder := package / FOLDER, None)
    with suppress(OSError, ValueError, TypeError):
        _records[folder] = dict(json.loads((folder / _INDEX).read_bytes()))


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _serves(built: str, needed: str) -> bool:
    """A GPU also runs what was compiled for an earlier minor version of its architecture."""

    def runs(word: str) -> bool:
        earlier = re.fullmatch(r"(sm_\d+)(\d)", word)
        choices = [f"{earlier[1]}{n}" for n in range(int(earlier[2]) + 1)] if earlier else [word]
        return not {*choices, f"{word}a"}.isdisjoint(built.split())

    return all(map(runs, needed.split()))


def _misfit(record: dict[str, Any], host: Host, sources: str, binary: Path) -> str | None:
    for name, here in asdict(host).items():
        built = str(record.get(name))
        fits = built == here
        if name == "libc" and built and here:
            fits = _numbers(built) <= _numbers(here)
        if not (fits or (name == "instruction_set" and _serves(built, here))):
            return f"its {name.replace('_', ' ')} is {built}, where this process has {here}"
    if record.get("sources") != sources:
        return "it was built from other sources, with other flags, or by another Opwright"
    if not binary.is_file() or hashlib.sha256(binary.read_bytes()).hexdigest() != record["sha256"]:
        return "it is damaged"
    return None


def find(recipe: Recipe) -> tuple[Path | None, list[str]]:
    """A library that fits, or else a sentence on each one that does not."""
    offers = [
        (folder, record)
        for folder, index in list(_records.items())
        for record in index.get(recipe.name, ())
    ]
    if not offers:
        return None, []
    host, sources, misfits = Host.of(recipe), recipe.source_digest(), []
    # Container images list many architectures in TORCH_CUDA_ARCH_LIST, but only these must run it.
    if recipe.cuda and (needed := visible_architectures()):
        host = replace(host, instruction_set=needed)
    for folder, record in offers:
        binary = _binary(folder, record.get("sha256"))
        if (misfit := _misfit(record, host, sources, binary)) is None:
            return binary, []
        misfits.append(f"The prebuilt library in {folder.parent} cannot be used: {misfit}.")
    return None, misfits
