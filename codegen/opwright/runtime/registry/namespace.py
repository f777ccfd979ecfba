"""The schemas of one package under `torch.ops`, through any number of reloads."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opwright.base.op_table import Op
from opwright.errors import OpwrightError
from opwright.runtime.adapters import shared_memory, torch_internals
from opwright.runtime.building import native

_SCHEMA = re.compile(r"(\w+)(?:\.(\w+))?(\(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Overload:
    name: str
    #: Its overload name in the table, and the one that it has in this process.
    written: str
    defined: str


def schema_name(schema: str) -> str:
    match = _SCHEMA.fullmatch(schema)
    assert match
    return match[1]


def _unless_exporting(label: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_exporting():
        raise OpwrightError(
            f"{label} has changed since this process first loaded it, so here it has a name that "
            "no other process would know. Export it from a new process."
        )
    return call(*args, **kwargs)


def _call_one_of(label: str, overloads: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    if not overloads:
        raise OpwrightError(f"{label} is no longer in its library, which was loaded again")
    fitting = (each for each in overloads if torch_internals.accepts(each, args, kwargs))
    return next(fitting, overloads[0])(*args, **kwargs)


class Namespace:
    """No schema is ever removed, since a handle that someone has kept would call another op.

    A changed one is defined under a new overload name, such as `v2`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        shared_memory.protect_writes(name)
        self._library = torch.library.Library(name, "FRAGMENT")
        self._versions: Counter[tuple[str, str]] = Counter()
        #: By name and written overload name, the latest definition and what it was made from.
        self._latest: dict[tuple[str, str], tuple[Overload, object]] = {}
        self._handles: dict[Overload, Any] = {}
        self._jit_kernels: dict[Any, Callable[..., Any]] = {}
        #: The ops whose names torch would not resolve to what the last load has.
        self._redirected: set[str] = set()

    def check_free(self, schemas: Iterable[str]) -> None:
        """Raise if another library has one of these ops. Several may share a namespace."""
        names = set(map(schema_name, schemas))
        for name in sorted(names.difference(name for name, _ in self._latest)):
            if hasattr(getattr(torch.ops, self.name), name):
                hint = "Remove its old registration, or rename the op."
                raise OpwrightError(f"another library has registered {self.name}::{name}. {hint}")

    def define(self, schema: str, op: Op, identity: str) -> Overload:
        """Reuse the latest definition if it was made from the same, and with this `identity`."""
        match = _SCHEMA.fullmatch(schema)
        assert match
        name, written, signature = match[1], match[2] or "", match[3]
        key, made_from = (name, written), (schema, repr(op.defaults), op.uncapturable, identity)
        if key in self._latest and self._latest[key][1] == made_from:
            return self._latest[key][0]
        self._versions[key] += 1
        version = self._versions[key]
        overload = Overload(
            name, written, f"{written}_v{version}".lstrip("_") if version > 1 else written
        )
        suffix = f".{overload.defined}" * bool(overload.defined)
        text = f"{self.name}::{name}{suffix}{signature}"
        # A deferred form reads its numbers on the host, so a CUDA graph would freeze them.
        is_deferred = schema in op.deferred_schemas
        defaults = {} if is_deferred else dict(op.defaults)
        native.runtime().define_schema(text, defaults, op.uncapturable or is_deferred)
        handle = self._handles[overload] = torch_internals.new_overload(
            self.name, name, overload.defined
        )
        if version > 1:
            label = f"{self.name}::{name}"
            torch_internals.intercept(handle, lambda call: partial(_unless_exporting, label, call))
        self._latest[key] = overload, made_from
        return overload

    def publish(self, current: Collection[Overload], backward_ops: Collection[str]) -> None:
        """Make `torch.ops.<package>.<op>` mean the `current` overloads, as in a new process."""
        self._redirected.update(each.name for each in self._handles.keys() - set(current))
        for name in self._redirected:
            packet = getattr(getattr(torch.ops, self.name), name)
            own = {each.written: self.resolve(each) for each in current if each.name == name}
            call = partial(_call_one_of, f"{self.name}::{name}", list(own.values()))
            torch_internals.intercept(packet, lambda _, call=call: call)  # type: ignore[misc]
            # A compiled graph that is still to run its backward looks that up by its old name.
            for written, handle in own.items() if name not in backward_ops else ():
                setattr(packet, written or "default", handle)

    def register_fake(self, overload: Overload, kernel: Callable[..., Any]) -> None:
        torch.library.register_fake(
            self.resolve(overload), kernel, lib=self._library, allow_override=True
        )

    def serve_jit_trace(self, overload: Any, kernel: Callable[..., Any]) -> None:
        """`torch.jit.trace` then records what `kernel` calls, in place of the op."""
        if overload not in self._jit_kernels:
            self._library.impl(overload, partial(self._run_jit_kernel, overload), "Tracer")
        self._jit_kernels[overload] = kernel

    def _run_jit_kernel(self, overload: Any, *given: Any) -> Any:
        return self._jit_kernels[overload](*given)

    def resolve(self, overload: Overload) -> Any:
        return self._handles[overload]
