"""The checks that a library's specs imply, and what can come of one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from opwright.compiler.ir.dtypes import DEFAULT_DTYPES, DEVICES
from opwright.compiler.ir.expr import Kind
from opwright.emit.spmd import shardings
from opwright.spec.link.selection import Selection
from opwright.spec.model import Library, Op
from opwright.spmd.registration import Invoked, LocalOnly, OverLists, Replicated, Sharding

# A rule is the same for all dtypes, and sums of parts are most exact in the first of these.
_FOR_SHARDING = ("float64", "float32", "complex128", "int64", "int32", "complex64")


@dataclass(frozen=True, slots=True)
class Check:
    op: str
    device: str
    dtype: str
    name: str

    def __str__(self) -> str:
        return f"{self.op} {self.device} {self.dtype} {self.name}"


@dataclass(frozen=True, slots=True)
class Result:
    status: Literal["passed", "failed", "untested"]
    message: str = ""


class UntestedError(Exception):
    """A check cannot be made. The message says why."""


class MismatchError(Exception):
    """An op has done something wrong."""


class DifferenceError(MismatchError):
    """Its numbers are not those that were expected."""


def has_edges(op: Op) -> bool:
    """A formula with a derived backward has no second statement of its edges to differ from."""
    is_declared = bool(op.backward and not op.backward.op.derived_from)
    return bool(op.testing.reference or (op.formula and is_declared))


def _names(op: Op, kind: Kind, sharding: Sharding | None) -> Iterator[str]:
    # Shapes go first, since a kernel may write past an output that is too small.
    yield from ("shapes", "values", "inputs", "strided", "empty")
    if op.inplace:
        yield "writes" if op.mutates else "inplace"
    has_gradients = op.uncut.backward_name if op.uncut else op.backward or op.invoke or op.views
    if kind >= Kind.FLOATING and op.declared_outputs and has_gradients:
        yield "gradients"
    if has_edges(op):
        yield "edges"
    yield "opcheck"
    if op.collective:
        yield "ranks"
    if not isinstance(sharding, Invoked | LocalOnly | OverLists | Replicated | None):
        yield "sharding"


def checks_of(library: Library, selection: Selection) -> list[Check]:
    """A backward op is tested through its forward, unless it is selected by name."""
    ops = selection.op_names(library)
    ops += [op.keyed.name for op in library.ops if op.keyed and op.name in ops]
    ops += [op.item.name for op in library.ops if op.item and op.name in ops]
    # The parts of a formula with totals have no text, and are tested through it.
    parts = {
        name for op in library.ops if op.uncut and op.hand_written for name in op.hand_written.uses
    }
    parts |= {op.item.name for op in library.ops if op.item and op.name in parts}
    devices, dtypes, lines = selection.device_names(), selection.dtype_names(), shardings(library)
    checks: list[Check] = []
    for op in library.ops:
        if op.name not in ops or op.name in parts or (op.is_backward and not selection.ops):
            continue
        # An op that invokes another takes what that one does.
        kernels = op.kernel_owner.kernel.dtypes or dict.fromkeys(DEVICES, DEFAULT_DTYPES)
        for device in filter(devices.__contains__, kernels):
            listed = {each.name: each for each in kernels[device] if each.name in dtypes}
            widest = next((name for name in (*_FOR_SHARDING, *listed) if name in listed), None)
            for name, dtype in listed.items():
                sharding = lines[op.forms[0].torch_name] if name == widest else None
                names = _names(op, dtype.kind, sharding)
                checks += (Check(op.name, device, name, each) for each in names)
    return checks
