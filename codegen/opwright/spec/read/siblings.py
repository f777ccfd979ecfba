"""Lets an entry ask about the others while it is read. Each is read when it is first needed."""

from collections.abc import Callable, Sequence

from opwright.diagnostics import MistakeError, Reporter, Text
from opwright.spec.link.backward import link
from opwright.spec.model import Backward, Op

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
            message = f"these calls form a cycle: {cycle}"
            raise MistakeError("formula-call", message, name.span, hint)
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

    def named(self, name: str) -> Op | None:
        """Return None for an entry that is absent, or that is still being read."""
        return self._read(name)[0] if name in self.names and name not in self.reading else None

    def forward_of(self, entry: Op) -> Op | None:
        return self.named(entry.forward.op.value) if entry.forward else None

    def gradient_arguments(self, entry: Op) -> set[str]:
        """Return the arguments of a backward entry that are gradients, of any order."""
        found, seen = set[str](), {entry.name}
        #: For each argument of `current`, the name that it has in `entry`.
        current, names = entry, {each.name: each.name for each in entry.arguments}
        while (forward := self.forward_of(current)) and forward.name not in seen:
            if not (backward := linked(forward, current)):
                return {each.name for each in entry.arguments}  # that mistake is reported later
            passed = [(names[a.name], origin) for a, origin in backward.sources if a.name in names]
            kinds = ("output_grad", "output") if forward.is_backward else ("output_grad",)
            found.update(name for name, origin in passed if origin.of in kinds)
            names = {forward.arguments[o.index].name: name for name, o in passed if o.of == "input"}
            seen.add((current := forward).name)
        return found


def linked(forward: Op, entry: Op) -> Backward | None:
    """Return None if the two do not match, which is reported when all entries are linked."""
    return link(forward, entry, Reporter())
