"""Lets an entry ask about the others while it is read. Each is read when it is first needed."""

from collections.abc import Callable, Sequence

from opwright.diagnostics import MistakeError, Reporter, Text
from opwright.spec.link.backward import link
from opwright.spec.link.backward_shapes import axes_for_formula
from opwright.spec.model import InferMeta, Op

_DEEPEST_CALLS = 12


class Siblings:
    """`read` gives an entry, and whether a mistake in it has been reported."""

    def __init__(self, names: Sequence[str], read: Callable[[str], tuple[Op | None, bool]]) -> None:
        self.names = names
        self._read = read
        #: The entries that are being read, each of which waits for the next.
        self.reading: list[str] = []

    def formula(self, name: Text) -> Op | None:
        """The op that a formula calls. None if the library has no such op."""
        if name.value not in self.names:
            return None
        if name.value in self.reading:
            cycle = " -> ".join([*self.reading[self.reading.index(name.value) :], name.value])
            hint = "a call is inlined, so write out what the last op needs of the first"
            raise MistakeError(
                "formula-call", f"these calls form a cycle: {cycle}", name.span, hint
            )
        if len(self.reading) > _DEEPEST_CALLS:
            message = f"these calls nest more than {_DEEPEST_CALLS} deep"
            raise MistakeError("limit", message, name.span, "write one of the formulas out")
        op, is_flawed = self._read(name.value)
        if op and op.formula:
            return op
        hint = "a formula can call only the ops that have a `kernel.expr`"
        mistake = MistakeError("formula-call", f"`{name.value}` has no formula", name.span, hint)
        if is_flawed:  # that is the cause, and it has been reported
            mistake.diagnostics.clear()
        raise mistake

    def forward_of(self, entry: Op) -> Op | None:
        name = entry.forward.op.value if entry.forward else ""
        return self._read(name)[0] if name in self.names and name not in self.reading else None


def implied_axes(forward: Op, entry: Op) -> InferMeta | None:
    """The axes that a backward formula has from its forward op."""
    backward = link(forward, entry, Reporter())  # its mistakes are reported when entries are linked
    return axes_for_formula(forward, backward) if backward else None
