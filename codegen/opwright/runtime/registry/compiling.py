"""What is checked when a compiler meets an op: our patches of torch, and its CPU operands."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from opwright.base.op_table import HandWritten
from opwright.runtime.adapters import compiler_internals, patches, torch_internals
from opwright.runtime.calling.values import tensors_in
from opwright.runtime.registry.loaded import LoadedOp, LoadedOps


def _needed_patches(entry: LoadedOp, form: str) -> list[patches.Patch]:
    op, needed = entry.op, [patches.CACHE_KEYS]
    if op.side_effects or (isinstance(op.kernel, HandWritten) and not op.item):
        needed.append(patches.EQUAL_CALLS)
    if op.side_effects:
        needed.append(patches.CALL_ORDER)
    return needed if form == entry.name else [*needed, *patches.WRITES]


def _require(label: str, needed: Sequence[patches.Patch], *_: Any, **__: Any) -> None:
    if torch.compiler.is_exporting() and not compiler_internals.is_packaging():
        return
    is_cached = not torch.compiler.config.force_disable_caches
    patches.require(label, [each for each in needed if is_cached or each is not patches.CACHE_KEYS])


def require_patches(loaded: LoadedOps) -> None:
    """From now on, a compiler refuses each op that needs a patch which does not work."""
    for entry in (each for each in loaded.entries.values() if not each.is_composite):
        for form in entry.forms:
            check = partial(_require, entry.label, _needed_patches(entry, form))
            for overload in entry.overloads(form):
                compiler_internals.check_when_traced(
                    overload, check, name="patches", writes=form != entry.name
                )


def _note_cpu_operands(overloads: Sequence[Any], arguments: Sequence[Any], **_: Any) -> None:
    if {x.is_cpu for x in tensors_in(arguments)} == {True, False}:
        for overload in overloads:
            torch_internals.add_tag(overload, torch.Tag.cudagraph_unsafe)


def keep_cpu_operands_out_of_graphs(loaded: LoadedOps) -> None:
    """A kernel reads a 0-d CPU tensor on the host, so a CUDA graph would freeze its value.

    torch asks the op and not the call, so one such call keeps all its later calls out of graphs.
    """
    for entry in (each for each in loaded.entries.values() if not each.is_composite):
        overloads = [each for form in entry.forms.values() for each in form]
        for overload in overloads:
            check = partial(_note_cpu_operands, overloads)
            compiler_internals.check_when_traced(overload, check, name="devices", writes=False)
