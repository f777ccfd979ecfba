"""Sharding rules: how an op runs on tensors that are spread over a mesh. It needs no torch."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from opwright.diagnostics import suggest
from opwright.spmd.builtins import RULES
from opwright.spmd.engine import propagate
from opwright.spmd.rule import Rule, Shard
from opwright.spmd.specs import Plan, Specs, TensorSpec

__all__ = ["Plan", "Rule", "Shard", "TensorSpec", "infer"]


def infer(
    rule: str, mesh: Sequence[int], inputs: Sequence[Specs], attrs: Mapping[str, Any] | None = None
) -> Plan:
    """The layouts that a built-in `rule` needs of the `inputs`, and gives the outputs.

    `mesh` has the size of each mesh dim. `attrs` go by Paddle's names.
    """
    if rule not in RULES:
        raise ValueError(f"`{rule}` is not a sharding rule; {suggest(rule, RULES)}")
    known = inspect.signature(RULES[rule]).parameters
    for name in () if "_" in known else sorted((attrs or {}).keys() - known.keys()):
        raise ValueError(f"{rule} has no attribute `{name}`; {suggest(name, known)}")
    return propagate(RULES[rule](*inputs, **(attrs or {})), tuple(mesh), inputs)
