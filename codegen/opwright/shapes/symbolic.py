"""Decides comparisons of sizes, through the private node that torch keeps in a SymBool."""

from typing import Any


def expect(condition: Any) -> bool:
    """For a size that depends on data, this becomes an assertion in the traced program."""
    return condition if isinstance(condition, bool) else bool(condition.node.expect_true("", 0))


def known(condition: Any) -> bool:
    """False where the answer depends on data."""
    return condition if isinstance(condition, bool) else bool(condition.node.guard_or_false("", 0))
