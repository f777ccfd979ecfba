"""Finds the spec files of a folder, and reads them into a library."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from opwright.diagnostics import Hint, MistakeError, Reporter, Span, SpecFile, Text, suggest
from opwright.spec.compat.entries import read_compat_entry
from opwright.spec.compat.mappings import LegacyLists, with_mappings
from opwright.spec.compat.versions import read_version_entry
from opwright.spec.keys import FILES
from opwright.spec.link.library import Flaws, link_ops
from opwright.spec.link.shadowing import check_shadowed_calls
from opwright.spec.model import Library, Op
from opwright.spec.read.definitions import Sources
from opwright.spec.read.entries import EntryReader
from opwright.spec.read.siblings import Siblings
from opwright.spec.syntax import yaml_tree
from opwright.spec.syntax.fields import as_text
from opwright.spec.syntax.signature import parse_names

_SUFFIXES = (".yaml", ".yml")
_NAME_KEYS = {"ops": "op", "backward": "backward_op"}


def _shown(path: Path) -> str:
    """The path for messages: relative where that is the shorter way to find the file."""
    absolute = Path(os.path.abspath(path))
    here = Path.cwd()
    return str(absolute.relative_to(here) if absolute.is_relative_to(here) else absolute)


def _start_of(path: Path) -> Span:
    return Span(SpecFile(_shown(path), "", ""), 0, 0)


def _yaml_files(specs: Path) -> list[Path]:
    if not os.path.isdir(specs):
        return [specs] * os.path.isfile(specs)
    return sorted(
        path
        for path in specs.rglob("*")
        if path.suffix.lower() in _SUFFIXES
        and (path.is_file() or not path.exists())
        and not any(part.startswith(".") for part in path.relative_to(specs).parts)
    )


def _items(source: SpecFile, role: str, reporter: Reporter) -> Iterator[yaml_tree.Node]:
    report = reporter.skipping if role in _NAME_KEYS else reporter.add
    for document in yaml_tree.parse_yaml(source, report):
        if isinstance(document, yaml_tree.List):
            yield from document.items
        elif isinstance(document, Text) and (role.endswith("exclude") or not document.value):
            yield document
        else:
            start = "name" if role.endswith("exclude") else f"{_NAME_KEYS.get(role, 'op')} : name"
            hint = f"start each entry with `- {start}`"
            raise MistakeError("wrong-shape", "expected a list of entries", document.span, hint)


def _name_of(node: yaml_tree.Node, role: str) -> str:
    name = node.values.get(_NAME_KEYS[role]) if isinstance(node, yaml_tree.Map) else None
    return name.value if isinstance(name, Text) else ""


class _Reader:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._reporter = sources.reporter
        self._declared: dict[str, Text] = {}
        self.entries: dict[str, Op] = {}
        self.flaws = Flaws()
        self.lists = LegacyLists()
        #: The entries of ops that are still to be read, each with its role.
        self._unread: dict[int, tuple[yaml_tree.Node, str]] = {}
        self._named: dict[str, int] = {}

    def _read_entry(self, node: yaml_tree.Node, role: str) -> bool:
        """Return whether the entry's name is known."""
        other = "backward" if role == "ops" else "ops"
        name_key, other_key = _NAME_KEYS[role], _NAME_KEYS[other]
        if isinstance(node, yaml_tree.Map) and other_key in node.keys and name_key not in node.keys:
            message = f"entries of this file start with `{name_key}`"
            hint = f"move this one to a file whose name ends in `{other}.yaml`"
            raise MistakeError("unknown-key", message, node.keys[other_key].span, hint)
        if self._reporter.allow_missing and yaml_tree.repeats_a_key(node):
            self.flaws.names.add(_name_of(node, "ops") or _name_of(node, "backward"))
            return True
        reader, op = EntryReader(node, name_key, self._sources, self._siblings), None
        with self._reporter.attempt():
            op = reader.read()
        if (name := reader.name) is None:
            return False
        if first := self._declared.get(name.value):
            message = f"`{name.value}` is declared twice"
            related = (first.span, "first declared here")
            raise MistakeError("duplicate-name", message, name.span, "rename one", related)
        self._declared[name.value] = name
        if reader.is_flawed(op):
            self.flaws.names.add(name.value)
        if reader.signature_failed:
            self.flaws.signatures.add(name.value)
        if op:
            self.entries[op.name] = op
        elif reader.backward:
            self.flaws.backward_names.append(reader.backward)
        return True

    def _read_item(self, node: yaml_tree.Node, role: str) -> None:
        is_named = role not in _NAME_KEYS
        with self._reporter.attempt():
            if role in _NAME_KEYS:
                is_named = self._read_entry(node, role)
            elif role == "op_compat":
                self.lists.compat.append(read_compat_entry(node, self._reporter))
            elif role == "op_version":
                self.lists.versions.append(read_version_entry(node, self._reporter))
            else:
                names = parse_names(as_text(node, "an excluded op"))
                self.lists.excluded += ((name, role == "backward_exclude") for name in names)
        self.flaws.has_unnamed |= not is_named

    def read_file(self, read: Callable[[], SpecFile], role: str, *, is_mixed: bool = False) -> None:
        nodes, entries_before = None, len(self.lists.compat)
        with self._reporter.attempt():
            nodes = list(_items(read(), role, self._reporter))
        self.flaws.has_unnamed |= nodes is None and role in _NAME_KEYS
        items = [node for node in nodes or [] if not isinstance(node, Text) or node.value]
        for node in items:
            if role not in _NAME_KEYS:
                self._read_item(node, role)
                continue
            own = "backward" if is_mixed and _name_of(node, "backward") else role
            if name := _name_of(node, own):
                self._named.setdefault(name, len(self._unread))
            self._unread[len(self._unread)] = node, own
        if role == "op_compat":
            is_read = nodes is not None and len(self.lists.compat) - entries_before == len(items)
            self.lists.is_whole &= is_read

    def _read_unread(self, number: int) -> None:
        if number in self._unread:
            node, role = self._unread.pop(number)
            self._siblings.reading.append(_name_of(node, role))
            self._read_item(node, role)
            self._siblings.reading.pop()

    def _read_named(self, name: str) -> tuple[Op | None, bool]:
        self._read_unread(self._named[name])
        return self.entries.get(name), name in self.flaws

    def read_entries(self) -> None:
        """After all files, since a formula may call one that is further on."""
        self._siblings = Siblings(list(self._named), self._read_named)
        for number in list(self._unread):
            self._read_unread(number)

    def library(self) -> Library:
        ops = link_ops(self.entries, self.flaws, self._reporter)
        check_shadowed_calls(ops, self._reporter)
        return with_mappings(ops, self.lists, self.flaws, self._sources)


def read_library(specs: Path, sources: Sources) -> Library:
    """Read a folder or a file of specs. The library is partial if errors were reported."""
    reader, reporter, has_ops = _Reader(sources), sources.reporter, False
    for path in _yaml_files(specs):
        role = next((role for role in FILES if path.stem.lower().endswith(role)), None)
        has_ops |= role == "ops"
        if role:
            label = path.name if path == specs else path.relative_to(specs).as_posix()
            reader.read_file(partial(yaml_tree.read_source, path, _shown(path), label), role)
        else:
            hint: Hint = suggest(path.name, [f"{role}.yaml" for role in FILES])
            message = "this file is not read, as its name does not end in a role"
            reporter.warning("unknown-role", message, _start_of(path), hint)
    reader.read_entries()
    if not has_ops:
        hint = "put the ops in `specs/ops.yaml`, or name their folder with `--specs`"
        if "\n" in str(specs):
            hint = "`specs` takes the path of a file or a folder; pass YAML as `text`"
            specs = sources.root
        reporter.error("no-specs", "there is no `ops.yaml` here", _start_of(specs), hint)
        return Library(())
    return reader.library()


def read_text(text: str, sources: Sources) -> Library:
    """Read the text of an `ops.yaml`, which may hold backward entries too."""
    reader = _Reader(sources)
    reader.read_file(partial(yaml_tree.spec_file, "<text>", "ops.yaml", text), "ops", is_mixed=True)
    reader.read_entries()
    return reader.library()
