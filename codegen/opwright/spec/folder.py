"""Finds the spec files of a folder, and reads them into a library."""

import os
from collections.abc import Iterator
from pathlib import Path

from opwright.diagnostics import MistakeError, Reporter, Source, Span, Text, suggest
from opwright.spec.entries import EntryReader
from opwright.spec.library import build_library
from opwright.spec.model import Library, Op
from opwright.spec.sources import Sources
from opwright.spec.yaml_tree import List, Map, Node, parse_yaml, read_source

_SUFFIXES = (".yaml", ".yml")
_NAME_KEYS = {"ops": "op", "backward": "backward_op"}
_UNREAD_ROLES = ("op_compat", "op_version", "ops_exclude", "backward_exclude")
_ROLES = (*_NAME_KEYS, *_UNREAD_ROLES)


def _shown(path: Path) -> str:
    """The path for messages: relative where that is the shorter way to find the file."""
    absolute = Path(os.path.abspath(path))
    here = Path.cwd()
    return str(absolute.relative_to(here) if absolute.is_relative_to(here) else absolute)


def _start_of(path: Path) -> Span:
    return Span(Source(_shown(path), "", ""), 0, 0)


def _yaml_files(specs: Path) -> list[Path]:
    if specs.is_file():
        return [specs]
    return sorted(
        path
        for path in specs.rglob("*")
        if path.suffix.lower() in _SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(specs).parts)
    )


def _entry_nodes(source: Source, name_key: str, reporter: Reporter) -> Iterator[Node]:
    for document in parse_yaml(source, reporter):
        if isinstance(document, List):
            yield from document.items
        elif not isinstance(document, Text) or document.value:
            hint = f"start each entry with `- {name_key} : name`"
            raise MistakeError("wrong-shape", "expected a list of entries", document.span, hint)


class _Reader:
    def __init__(self, sources: Sources, reporter: Reporter) -> None:
        self._sources = sources
        self._reporter = reporter
        self._declared: dict[str, Text] = {}
        self.entries: dict[str, Op] = {}

    @property
    def broken(self) -> set[str]:
        return self._declared.keys() - self.entries.keys()

    def read_entry(self, node: Node, name_key: str) -> None:
        other_key = next(key for key in _NAME_KEYS.values() if key != name_key)
        if isinstance(node, Map) and other_key in node.keys and name_key not in node.keys:
            role = next(role for role, key in _NAME_KEYS.items() if key == other_key)
            raise MistakeError(
                "unknown-key",
                f"entries of this file start with `{name_key}`",
                node.keys[other_key].span,
                f"move this one to a file whose name ends in `{role}.yaml`",
            )
        reader, op = EntryReader(node, name_key, self._sources, self._reporter), None
        with self._reporter.attempt():
            op = reader.read()
        if name := reader.name:
            if first := self._declared.get(name.value):
                message = f"`{name.value}` is declared twice"
                related = (first.span, "first declared here")
                raise MistakeError("duplicate-name", message, name.span, "rename one", related)
            self._declared[name.value] = name
            if op:
                self.entries[op.name] = op


def read_library(specs: Path, root: Path, reporter: Reporter) -> Library:
    """`root` has `kernels/` and `python/`. Errors in `reporter` leave the library partial."""
    reader, has_ops, all_named = _Reader(Sources(root), reporter), False, True
    for path in _yaml_files(specs):
        role = next((role for role in _ROLES if path.stem.lower().endswith(role)), None)
        has_ops |= role == "ops"
        if role is None:
            hint = suggest(path.name, [f"{role}.yaml" for role in _ROLES])
            message = "this file is not read, as its name does not end in a role"
            reporter.warning("unknown-role", message, _start_of(path), hint)
        elif role in _UNREAD_ROLES:
            message = f"`{role}.yaml` is not read, as argument mappings are not generated"
            reporter.warning("unread-file", message, _start_of(path), "it has no effect on the ops")
        else:
            label = path.name if path == specs else path.relative_to(specs).as_posix()
            nodes: list[Node] | None = None
            with reporter.attempt():
                source = read_source(path, _shown(path), label)
                nodes = list(_entry_nodes(source, _NAME_KEYS[role], reporter))
            declared = len(reader.entries) + len(reader.broken)
            for node in nodes or []:
                with reporter.attempt():
                    reader.read_entry(node, _NAME_KEYS[role])
            found = len(reader.entries) + len(reader.broken) - declared
            all_named &= nodes is not None and found == len(nodes)
    if not has_ops:
        hint = "put the ops in `specs/ops.yaml`, or name their folder with `--specs`"
        reporter.error("no-specs", "there is no `ops.yaml` here", _start_of(specs), hint)
    # With entries whose names are unknown, every reference to them would be one more error.
    if not (has_ops and all_named):
        return Library(())
    return build_library(reader.entries, reader.broken, reporter)
