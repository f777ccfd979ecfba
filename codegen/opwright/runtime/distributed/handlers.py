"""Tells DTensor about the ops of a package."""

from collections.abc import Mapping
from functools import partial

from opwright.base.names import batched_name
from opwright.runtime.adapters import shared_memory, torch_internals
from opwright.runtime.building import native
from opwright.runtime.distributed import adapter, compiled_views, gathered
from opwright.runtime.distributed.dispatch import DistributedOp
from opwright.runtime.distributed.formulas import DistributedFormula
from opwright.runtime.distributed.lists import DistributedLists
from opwright.runtime.distributed.spreads import SpreadPlanner
from opwright.runtime.registry.copying import Targets
from opwright.runtime.registry.loaded import LoadedOp, LoadedOps
from opwright.spmd.registration import (
    Elementwise,
    FromFormula,
    GradientOf,
    Invoked,
    OverLists,
    Replicated,
    RuleBook,
    Sharding,
)


def _needs_autograd(entry: LoadedOp, entries: Mapping[str, LoadedOp], book: RuleBook) -> bool:
    """Whether DTensors are taken apart above autograd, as no backward op has a rule for them."""
    if entry.is_composite or not entry.op.backward:
        return entry.is_composite
    if book.is_formula(entry.name):
        return False
    return isinstance(book.lines[entries[entry.op.backward.op].name], GradientOf | Replicated)


def _returned_targets(entry: LoadedOp, form: str) -> Targets:
    """For each output that the form returns, the argument that it overwrites."""
    count = torch_internals.count_results(entry.forms[form][0])
    # A writing form returns fewer, since it leaves out the outputs that have a target.
    return [None] * count if form == entry.name or count < len(entry.targets) else entry.targets


def _register_lists(loaded: LoadedOps, entry: LoadedOp, is_elementwise: bool) -> None:
    item = loaded.entries[entry.op.item]
    for index, (form, overloads) in enumerate(entry.forms.items()):
        own = list(item.forms)[min(index, 1)]
        targets = _returned_targets(entry, form), _returned_targets(item, own)
        written = {at for at in entry.targets if index and at is not None}
        functions = loaded.eager[form], loaded.eager[own]
        lists = DistributedLists(entry, *functions, *targets, is_elementwise, written)
        adapter.handle(overloads[0], lists.run)


def register_rules(loaded: LoadedOps, lines: Mapping[str, Sharding]) -> None:
    gathered.guard_from_local()
    shared_memory.graph_checks.add(compiled_views.checked_runner)
    lines = {**{batched_name(name): Replicated() for name in loaded.entries}, **lines}
    book = RuleBook(lines, lambda reference: loaded.modules.lazy(reference)())
    for entry in (each for each in loaded.entries.values() if not each.op.is_stage):
        (name, overloads), *in_place = entry.forms.items()
        if isinstance(line := lines[name], OverLists):
            _register_lists(loaded, entry, isinstance(lines[line.op], Elementwise))
            continue
        planner = SpreadPlanner(loaded.namespace, entry, book, loaded.eager[name])
        invoke = entry.invoke if isinstance(lines[name], Invoked) else None
        backward = loaded.entries[entry.op.backward.op].name if entry.op.backward else ""
        distributed = (
            DistributedFormula(planner, loaded.eager, name, backward)
            if isinstance(lines[name], FromFormula)
            else DistributedOp(planner, loaded.eager[name], invoke, is_view=bool(entry.op.views))
        )
        if not invoke and _needs_autograd(entry, loaded.entries, book):
            native.runtime().distribute(entry.handle, distributed.run_above_autograd)
        elif isinstance(distributed, DistributedFormula) and backward:
            native.runtime().distribute(entry.handle, distributed.run_and_hand_over)
        for overload in overloads:
            adapter.handle(overload, distributed.run)
        for writer, writers in in_place:
            targets = entry.targets, _returned_targets(entry, writer)
            run = partial(distributed.run_in_place, loaded.eager[writer], *targets)
            for overload in writers:
                adapter.handle(overload, run)
