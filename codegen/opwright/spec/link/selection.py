"""Narrows a library to some ops, devices and dtypes, for a smaller build."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from opwright.compiler.ir.dtypes import GROUPS, PLAIN_DTYPES
from opwright.diagnostics import suggest
from opwright.errors import OpwrightError
from opwright.spec.keys import PYTHON_DEVICES
from opwright.spec.model import HandWritten, Library, Op


def require_known(names: Iterable[str], known: Collection[str], what: str) -> list[str]:
    """Return the names that a flag or a setting gives, and raise at the first that is unknown."""
    for name in names:
        if name not in known:
            raise OpwrightError(f"`{name}` is not {what}; {suggest(name, known)}")
    return list(names)


@dataclass(frozen=True, slots=True)
class Selection:
    """An empty list selects all."""

    ops: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()

    def op_names(self, library: Library) -> list[str]:
        every = [op.name for op in library.ops]
        return require_known(self.ops, every, "an op") or every

    def device_names(self) -> list[str]:
        return require_known(self.devices or PYTHON_DEVICES, PYTHON_DEVICES, "a device")

    def dtype_names(self) -> list[str]:
        names = require_known(self.dtypes or PLAIN_DTYPES, [*PLAIN_DTYPES, *GROUPS], "a dtype")
        return [each for name in names for each in GROUPS.get(name, (name,))]

    def _needed(self, library: Library) -> set[str]:
        """The selected ops, and those that their `backward`, `invoke` and `uses` lead to."""
        ops, found = {op.name: op for op in library.ops}, set()
        waiting = self.op_names(library)
        while waiting:
            if (op := ops[waiting.pop()]).name not in found:
                found.add(op.name)
                waiting += [op.backward.op.name] if op.backward else []
                waiting += [op.invoke.target.value] if op.invoke and op.invoke.is_library_op else []
                waiting += (each.name for each in (op.item, op.keyed) if each)
                waiting += filter(ops.__contains__, op.hand_written.uses if op.hand_written else ())
        return found

    def _narrowed(self, op: Op) -> Op:
        devices, names = self.device_names(), self.dtype_names()
        dtypes = {
            device: kept
            for device, listed in op.kernel.dtypes.items()
            if device in devices and (kept := tuple(each for each in listed if each.name in names))
        }
        kernel = replace(op.kernel, dtypes=dtypes)
        if isinstance(kernel, HandWritten):
            files = {device: path for device, path in kernel.files.items() if device in dtypes}
            python = {device: name for device, name in kernel.python.items() if device in dtypes}
            takes_any = kernel.takes_any_dtype and not self.dtypes
            kernel = replace(kernel, files=files, python=python, takes_any_dtype=takes_any)
        item, keyed, uncut = (x and self._narrowed(x) for x in (op.item, op.keyed, op.uncut))
        return replace(op, kernel=kernel, item=item, keyed=keyed, uncut=uncut)

    def apply(self, library: Library) -> Library:
        if self == Selection():
            return library
        needed = self._needed(library)
        return Library(
            tuple(self._narrowed(op) for op in library.ops if op.name in needed),
            tuple((op, each) for op, each in library.mappings if op.name in needed),
            library.unmapped,
        )
