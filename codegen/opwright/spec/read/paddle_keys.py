"""Checks and keeps the keys that say how Paddle's own framework treats an op."""

import re
from collections.abc import Collection
from dataclasses import replace

from opwright.diagnostics import MistakeError, Reporter, Text
from opwright.spec.keys import DATA_TRANSFORM
from opwright.spec.model import Op, PaddleKeys, Reference
from opwright.spec.read.hand_written import named_arguments
from opwright.spec.syntax.calls import parse_call
from opwright.spec.syntax.fields import as_bool, as_map, as_text, as_words, check_known
from opwright.spec.syntax.yaml_tree import Map, Node

_CLASSES = {
    "traits": (
        *("pir::SideEffectTrait", "pir::UnaryElementWiseTrait", "pir::BinaryElementWiseTrait"),
        *("paddle::dialect::ForwardOnlyTrait", "paddle::dialect::InplaceTrait"),
    ),
    "interfaces": (
        "paddle::dialect::InferSymbolicShapeInterface",
        "paddle::dialect::LayoutTransformationInterface",
        "paddle::dialect::InplaceTrait",
    ),
}
_CPP_NAME = re.compile(r"\w+(::\w+)*")


class _Reader:
    def __init__(self, entry: Map, op: Op, reporter: Reporter) -> None:
        self._values = entry.values
        self._op = op
        self._reporter = reporter

    def _check_all(self, names: list[Text], known: Collection[str], what: str) -> tuple[str, ...]:
        """These keys have no effect, so a name that leads nowhere may be allowed."""
        for name in names:
            with self._reporter.attempt(is_missing=True):
                check_known(name, known, what)
        return tuple(name.value for name in names)

    def _classes(self, key: str) -> tuple[str, ...]:
        names = as_words(self._values[key], key) if key in self._values else []
        for name in names:
            if not _CPP_NAME.fullmatch(name.value):
                hint = f"write names such as `{_CLASSES[key][0]}`, with commas between them"
                raise MistakeError("bad-name", "this is not a C++ name", name.span, hint)
        return self._check_all(names, _CLASSES[key], f"among the known {key}")

    def classes(self, keys: PaddleKeys) -> PaddleKeys:
        return replace(keys, traits=self._classes("traits"), interfaces=self._classes("interfaces"))

    def composite(self, keys: PaddleKeys) -> PaddleKeys:
        if "composite" not in self._values:
            return keys
        text = as_text(self._values["composite"], "composite")
        passed = [
            each for each in parse_call(text, self._op).arguments if isinstance(each, Reference)
        ]
        parts: dict[str, object] = {**self._op.passable, **self._op.outputs_by_name}
        self._check_all([Text(each.name, each.span) for each in passed], parts, "a part of this op")
        return replace(keys, composite=text.value)

    def dygraph_mode(self, keys: PaddleKeys) -> PaddleKeys:
        node = self._values.get("support_dygraph_mode")
        return replace(
            keys, support_dygraph_mode=bool(node and as_bool(node, "support_dygraph_mode"))
        )

    def _section(self, key: str) -> dict[str, Node]:
        node = self._values.get(key)
        return node.values if isinstance(node, Map) else {}

    def names(self, keys: PaddleKeys) -> PaddleKeys:
        op, node = self._op, self._values.get("data_transform")
        transforms = (
            as_map(node, "`data_transform`", DATA_TRANSFORM, self._reporter).values if node else {}
        )
        groups = (
            (transforms, DATA_TRANSFORM, op.passable, "an argument of this op"),
            (self._section("kernel"), ("backend", "layout"), op.passable, "an argument of this op"),
            (
                self._section("infer_meta"),
                ("local_shape", "global_shape"),
                op.outputs_by_name,
                "an output of this op",
            ),
        )
        names = {
            key: self._check_all(named_arguments(section[key], key), known, what)
            for section, wanted, known, what in groups
            for key in wanted
            if key in section
        }
        return replace(keys, names=names)


def read_paddle_keys(entry: Map, op: Op, reporter: Reporter) -> PaddleKeys:
    reader, keys = _Reader(entry, op, reporter), PaddleKeys()
    for step in (reader.classes, reader.composite, reader.dygraph_mode, reader.names):
        with reporter.attempt():
            keys = step(keys)
    return keys
