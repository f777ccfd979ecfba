"""One load of a package: its ops in the dispatcher, and the functions that call them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch

from opwright.base.names import batched_name, buffered_name, deferred_name
from opwright.base.op_table import Formula, HandWritten, Op
from opwright.base.types import TENSOR, Family
from opwright.runtime.adapters import compiler_internals, torch_internals
from opwright.runtime.building import native
from opwright.runtime.building.sources import KernelSource
from opwright.runtime.calling.buffers import Buffered
from opwright.runtime.calling.keys import Drawing
from opwright.runtime.calling.overloads import general_calls
from opwright.runtime.calling.python_modules import PythonModules
from opwright.runtime.registry.binding import Binder
from opwright.runtime.registry.copying import Targets, write_by_copies, write_by_twin
from opwright.runtime.registry.namespace import Namespace, Overload
from opwright.runtime.registry.overlapping_writes import check_writes


@dataclass(slots=True)
class LoadedOp:
    op: Op
    #: Its name in messages.
    label: str
    #: The C++ runtime's entry.
    handle: object
    invoke: Callable[..., Any] | None
    targets: Targets
    #: The overloads of each form, by its name in torch. The first form is not in place.
    forms: dict[str, list[Any]] = field(default_factory=dict)
    #: For each form, the overload that takes the deferrable attributes as tensors.
    deferred: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return next(iter(self.forms))

    @property
    def first(self) -> Any:
        """The overload that writes nothing, and takes a tensor for each tensor."""
        return self.forms[self.name][0]

    @property
    def writing_name(self) -> str | None:
        """The name of the form that overwrites arguments without returning them."""
        return [*self.forms][-1] if self.op.mutates or len(self.forms) > 2 else None

    def overloads(self, form: str) -> list[Any]:
        return [*self.forms[form], *([self.deferred[form]] if self.deferred else [])]

    def functional(self, overload: Any) -> Any:
        """Return the overload that takes the same arguments, and writes to none."""
        own = self.overloads(self.name)
        return next(each for each in own if torch_internals.takes_alike(each, overload))

    @property
    def is_composite(self) -> bool:
        """Whether torch sees the ops that it calls, and so can fuse and differentiate them.

        A view must be composite, because torch tracks aliases for its own ops only.
        """
        return bool(self.op.views or (self.invoke and not self.op.backward))


def _names_its_device(op: Op, first: Any) -> bool:
    """Fake tensors take a result's device from the inputs, which these ops cannot rely on."""
    types = torch_internals.argument_types(first).values()
    is_traced = op.views or (isinstance(op.kernel, HandWritten) and op.kernel.invoke)
    has_place = any(type_.family is Family.DEVICE for type_ in types)
    return bool(op.shapes) and not is_traced and (has_place or TENSOR not in types)


def _allow_for_randomness(entry: LoadedOp) -> None:
    """A hand-written kernel may draw random numbers, so a compiler must not merge its calls."""
    for overload in (each for form in entry.forms for each in entry.overloads(form)):
        compiler_internals.never_merge(overload)
    for overload in () if entry.op.side_effects else entry.overloads(entry.name):
        # A compiler then folds no call into a constant, and gives a repeated call the same draws.
        torch_internals.add_tag(overload, torch.Tag.nondeterministic_seeded)


class LoadedOps:
    """`torch_forms` reads the package's `_inductor.py`, and `derivatives` serves forward mode.

    `share_keys` gives the ranks of a mesh one key for their random numbers.
    """

    def __init__(
        self,
        namespace: Namespace,
        modules: PythonModules,
        torch_forms: Callable[[], Mapping[str, Any]],
        derivatives: Callable[["LoadedOps", str], Any],
        share_keys: Callable[..., Any],
    ) -> None:
        self._namespace, self._share_keys = namespace, share_keys
        self.namespace = namespace.name
        self.torch_forms = cache(torch_forms)
        self.entries: dict[str, LoadedOp] = {}
        self.eager: dict[str, Callable[..., Any]] = {}
        self.traced: dict[str, Callable[..., Any]] = {}
        self.modules = modules
        #: The functions of hand-written legacy mappings, once one has been used.
        self.hooks: dict[str, Callable[..., Any]] = {}
        self._handles: dict[str, object] = {}
        self._binder = Binder(modules, self.eager, partial(derivatives, self), self._handles)

    def add(
        self, op: Op, label: str, overloads: Sequence[Overload], sources: Mapping[str, KernelSource]
    ) -> None:
        """`overloads` has one overload for each of `op.schemas`, and then of `deferred_schemas`."""
        runtime, namespace = native.runtime(), self._namespace
        first = namespace.resolve(overloads[0])
        names = [(f"{namespace.name}::{each.name}", each.defined) for each in overloads]
        keyed = list(self.entries[op.keyed].forms) if op.keyed else []
        drawing = partial(Drawing.of, first, share=self._share_keys)
        draw = drawing(self.eager[keyed[bool(op.mutates)]], None).invoke if keyed else None
        binding = self._binder.bind(op, label, names, first, sources, draw)
        backward = self.entries.get(op.backward.op) if op.backward else None
        item = self.entries[op.item] if op.item else None
        exact = self.entries.get(op.kernel.exact) if isinstance(op.kernel, Formula) else None
        reader = self.entries.get(op.backward.reader) if op.backward else None
        saver = self.entries.get(op.backward.saver) if op.backward else None
        related = backward, self.entries.get(batched_name(op.name)), item, exact, reader, saver
        handle = runtime.define(op, binding, *(each and each.handle for each in related))
        self._handles[op.name] = handle
        entry = self.entries[op.name] = LoadedOp(
            op, label, handle, binding.invoke, runtime.targets(handle)
        )
        if _names_its_device(op, first):
            namespace.register_fake(overloads[0], lambda *given: runtime.fake(handle, given))
        deferred = {each.name: namespace.resolve(each) for each in overloads[len(op.schemas) :]}
        for name, group in groupby(overloads[: len(op.schemas)], lambda each: each.name):
            form = {each.written: namespace.resolve(each) for each in group}
            entry.forms[name], qualified = list(form.values()), f"{namespace.name}::{name}"
            if deferred:
                entry.deferred[name] = deferred[deferred_name(name)]
            for overload in entry.forms[name] if op.side_effects else ():
                is_compiled = name == entry.name and not entry.is_composite
                compiler_internals.keep_every_call(overload, is_compiled=is_compiled)
            general, self.traced[name] = general_calls(
                qualified, form, entry.deferred.get(name), takes_nested=entry.is_composite
            )
            self.eager[name] = runtime.entry_point(handle, qualified, general)
        for name, inner in zip(entry.forms, keyed, strict=False):
            for functions in (self.eager, self.traced):
                functions[name] = drawing(functions[inner], functions[name]).call
        if isinstance(op.kernel, HandWritten) and not (op.item or entry.is_composite):
            _allow_for_randomness(entry)
        if not op.mutates:
            self._add_buffered(entry)
        if len(entry.forms) > 1 and not op.mutates:
            self._trace_by_twin(entry)
        for name in list(entry.forms)[1:]:
            self._keep_traced_writes(entry, name)

    def _keep_traced_writes(self, entry: LoadedOp, form: str) -> None:
        targets, first = entry.targets, entry.forms[form][0]
        names, types = zip(*torch_internals.argument_types(first).items(), strict=True)
        written = {at: names[at] for at in targets if at is not None}
        has_list = any(types[at].is_list for at in written)
        for overload in entry.overloads(form) if has_list or len(written) > 1 else ():
            check = partial(check_writes, entry.label, written)
            compiler_internals.check_when_traced(overload, check, name="overlaps")
        # TorchScript takes a write to a list for one to the list itself, and not to its tensors.
        for overload in entry.forms[form] if has_list else ():
            self._namespace.serve_jit_trace(
                overload, partial(write_by_copies, entry.functional(overload), targets, overload)
            )

    def _trace_by_twin(self, entry: LoadedOp) -> None:
        """Give a compiler the writing form, if there is one, in place of the in-place form.

        torch wraps an op in `auto_functionalized` only if it returns no alias.
        """
        twins = entry.overloads(entry.writing_name) if entry.writing_name else []
        for overload in entry.overloads(list(entry.forms)[1]):
            twin = next((t for t in twins if torch_internals.takes_alike(t, overload)), None)
            by_twin = twin and partial(write_by_twin, twin, entry.targets)
            compiler_internals.trace_as(overload, by_twin)

    def _add_buffered(self, entry: LoadedOp) -> None:
        op, name = entry.op, entry.name
        count = torch_internals.count_results(entry.first)
        visible = tuple(at for at in range(count) if at not in op.intermediates)
        eager = Buffered(entry.label, self.eager[name], count, visible, op.autocast != "off")
        self.traced[buffered_name(name)] = replace(eager, function=self.traced[name]).call
        self.eager[buffered_name(name)] = native.runtime().buffered_entry_point(
            entry.handle, eager.call, eager.deliver
        )


#: The latest load of each package.
loaded_ops: dict[str, LoadedOps] = {}


def table_entry(namespace: str, torch_name: str) -> Op | None:
    """Return None for an op that is not of an Opwright library."""
    loads = (each for each in loaded_ops.values() if each.namespace == namespace)
    entries = (entry for each in loads for entry in each.entries.values())
    return next((entry.op for entry in entries if torch_name in entry.forms), None)
