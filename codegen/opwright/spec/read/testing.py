"""Reads what an entry tells `opwright test`: its `reference` and its `test` section."""

import math

from opwright.base.types import Family, Type
from opwright.diagnostics import MistakeError
from opwright.spec.keys import CHECKS
from opwright.spec.model import Argument, Op, Testing, Value
from opwright.spec.read.definitions import Sources
from opwright.spec.syntax.defaults import read_value
from opwright.spec.syntax.fields import Fields, as_texts, known_names
from opwright.spec.syntax.yaml_tree import Node


def _number(node: Node) -> float:
    value = read_value(node, Type.of(Family.FLOAT))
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


def read_testing(entry: Fields, op: Op, sources: Sources) -> Testing:
    given, arguments = entry.section("test"), {each.name: each for each in op.arguments}
    domains = given.pairs("domain", arguments, "`test.domain`").nodes
    return Testing(
        sources.python_function(entry.text("reference")),
        sources.python_function(given.text("samples"), count=1),
        {name: _domain(domains[name], each) for name, each in arguments.items() if name in domains},
        _tolerance(given.nodes["tolerance"]) if "tolerance" in given else 1.0,
        known_names(given.texts("skip"), CHECKS, "a check", entry.reporter),
    )
