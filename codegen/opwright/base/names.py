"""Turns the names in a spec into names that Python, torch and C++ accept."""

import keyword
from collections.abc import Container

# torch's schema parser has two keywords that Python lacks.
_SCHEMA_KEYWORDS = frozenset({*keyword.kwlist, "Ellipsis", "NoneType"})
# Attributes that every `torch.ops` namespace already has.
_NAMESPACE_ATTRIBUTES = frozenset({"name", "_dir"})

#: A name becomes that of a file, which has 255 bytes for it and for the suffixes of a build.
LONGEST_NAME = 240

#: The last argument of a keyed op.
KEY = "_random_key"

#: What a formula with totals over its lists invokes.
TOTALS = "opwright::totals"

#: Names that a generated package uses for itself.
RESERVED = frozenset(
    {"_compiling", "_eager", "_python", "_results", "_spmd", "_table", "_torch", "_traced"}
    | {"annotations", "legacy", KEY}
)


def python_name(name: str) -> str:
    """The name of a wrapper, or of an argument in Python and in schemas."""
    return f"{name}_" if name in _SCHEMA_KEYWORDS else name


def torch_name(name: str) -> str:
    """The name under `torch.ops`, where a trailing underscore would mean "in place"."""
    return f"{name}_op" if name in _SCHEMA_KEYWORDS | _NAMESPACE_ATTRIBUTES else name


def batched_name(name: str) -> str:
    """The name of the op that vmap calls in place of a tensor formula."""
    return f"_vmapped_{name}"


def exact_name(name: str) -> str:
    """The name of the op that runs a formula whose float kernel would round integer operands."""
    return f"_exact_{name}"


def keyed_name(name: str) -> str:
    """The name of the op that runs a formula with random numbers, and takes their key."""
    return f"_keyed_{name}"


def reader_name(name: str) -> str:
    """The name of the twin of a backward op that reads the reductions that its forward saved."""
    return f"_reading_{name}"


def saver_name(name: str) -> str:
    """The name of the twin of a formula that also gives what its backward would compute again."""
    return f"_saving_{name}"


def writing_name(name: str) -> str:
    """The name of the op that `torch.compile` traces in place of a hand-written in-place form."""
    return f"_writing_{name}"


def deferred_name(name: str) -> str:
    """The name of the op that `torch.compile` traces if a number is not known until it runs."""
    return f"_deferred_{name}"


def buffered_name(name: str) -> str:
    """The name of the function that a wrapper calls if it is given `out=`."""
    return f"_buffered_{name}"


def unused_name(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}{number}"
    return candidate


def nesting_name(op: str, number: int) -> str:
    """Return what C++ calls one nesting of an op's loops. No op's name starts with a digit."""
    return f"{number}_{op}" if number else op
