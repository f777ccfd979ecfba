"""Decides comparisons of sizes, through the private node that torch keeps in a SymBool."""

from typing import Any


def expect(condition: Any) -> bool:
    """For a size that depends on data, this becomes an assertion in the traced program."""
    return condition if isinstance(condition, bool) else bool(condition.node.expect_true("", 0))


def known(condition: Any) -> bool:
    """False where the answer depends on data."""
    return condition if isinstance(condition, bool) else bool(condition.node.guard_or_false("", 0))


def depends_on_data(condition: Any) -> bool:
    return hasattr(condition, "node") and not condition.node.has_hint()


def either(condition: Any, first: Any, second: Any) -> Any:
    """Return `first if condition else second` for a SymBool, without deciding it."""
    if any("float" in type(each).__name__.lower() for each in (first, second)):
        first, second = first * 1.0, second * 1.0
    return condition.__sym_ite__(first, second)


def smaller(a: Any, b: Any) -> Any:
    """`min`, which does not decide which of two symbolic sizes is smaller."""
    a, b = (b, a) if isinstance(a, int) else (a, b)
    return min(a, b) if isinstance(a, int) else a.__sym_min__(b)


def larger(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(a, int) else (a, b)
    return max(a, b) if isinstance(a, int) else a.__sym_max__(b)
