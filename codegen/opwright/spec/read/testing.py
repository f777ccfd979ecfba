"""Reads what an entry tells `opwright test`: its `reference` and its `test` section."""

import math

from opwright.diagnostics import MistakeError, Reporter
from opwright.spec.compat.versions import read_value
from opwright.spec.keys import CHECKS, TEST
from opwright.spec.model import Argument, Op, Testing, Type, Value
from opwright.spec.read.definitions import Sources
from opwright.spec.syntax.fields import as_map, as_names, as_text, as_texts, known_names
from opwright.spec.syntax.yaml_tree import Map, Node


def _number(node: Node) -> float:
    value = read_value(node, Type("double"))
    assert isinstance(value, int | float)
    return float(value)


def _domain(node: Node, argument: Argument) -> tuple[Value, ...]:
    texts = as_texts(node, argument.name)
    if not argument.is_tensor and texts:
        return tuple(read_value(text, argument.type) for text in texts)
    bounds = tuple(map(_number, texts))
    if len(bounds) != 2 or not -math.inf < bounds[0] <= bounds[1] < math.inf:
        hint = "write `[low, high]` for a tensor, and a list of values for an attribute"
        raise MistakeError("wrong-shape", "this is not a domain", node.span, hint)
    return bounds


def _tolerance(node: Node) -> float:
    if not 0 < (factor := _number(node)) < math.inf:
        message, hint = "`tolerance` must be a positive number", "it is a factor, and 1 by default"
        raise MistakeError("wrong-shape", message, node.span, hint)
    return factor


def read_testing(entry: Map, op: Op, sources: Sources, reporter: Reporter) -> Testing:
    def function(node: Node | None, key: str, count: int | None) -> str | None:
        name = node and as_text(node, key)
        return name.value if name and sources.has_python(name, reporter, count) else None

    node = entry.values.get("test")
    given = as_map(node, "`test`", TEST, reporter).values if node else {}
    arguments, node = {each.name: each for each in op.arguments}, given.get("domain")
    domains = (
        as_map(node, "`test.domain`", arguments, reporter).values if node and arguments else {}
    )
    skipped = as_names(given["skip"], "skip") if "skip" in given else []
    return Testing(
        function(entry.values.get("reference"), "reference", None),
        function(given.get("samples"), "samples", 1),
        {name: _domain(domains[name], each) for name, each in arguments.items() if name in domains},
        _tolerance(given["tolerance"]) if "tolerance" in given else 1.0,
        known_names(skipped, CHECKS, "a check", reporter),
    )
