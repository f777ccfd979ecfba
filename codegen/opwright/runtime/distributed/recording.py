"""Lists the collectives that some code makes: Opwright's, DTensor's and torch's own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from opwright.cost import KINDS, Collective
from opwright.errors import OpwrightError
from opwright.runtime.adapters import torch_internals
from opwright.runtime.distributed.rings import ring
from opwright.runtime.registry.loaded import table_entry

_INPUT_NAMES = ("input", "inputs", "input_tensor", "input_tensors", "input_list", "tensors")


def _bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return sum(map(_bytes, value))


def _of_torch(name: str, arguments: Mapping[str, Any]) -> Collective | None:
    group = arguments.get("process_group", arguments.get("group_name"))
    if group is None:  # a wait
        return None
    ranks = tuple(dist.get_process_group_ranks(torch_internals.process_group_of(group)))
    plain = name.replace("_", "").replace("barrier", "allreduce")
    kind = next((each for each in KINDS if each.replace("_", "") in plain), name.strip("_"))
    given = next((arguments[each] for each in _INPUT_NAMES if each in arguments), ())
    return Collective(kind, _bytes(given), ranks)


def _describe(overload: Any, arguments: Mapping[str, Any]) -> Collective | None:
    namespace, name = torch_internals.name_of(overload)
    if namespace in torch_internals.COLLECTIVE_NAMESPACES:
        return _of_torch(name, arguments)
    op = table_entry(namespace, name)
    if op is None or op.collective is None or op.collective == "local":
        return None
    first = next(each for each in arguments.values() if isinstance(each, torch.Tensor))
    ranks = tuple(dist.get_process_group_ranks(ring(arguments["ring_id"])))
    return Collective(op.collective, _bytes(first), ranks)


@contextmanager
def record_collectives() -> Iterator[Sequence[Collective]]:
    """Gives a list that gets each collective made in the block, those of a backward included.

    Tensors may be real, or on the meta device. `opwright.cost.Cluster.seconds` prices the list.
    """
    found: list[Collective] = []

    def note(overload: Any, arguments: Mapping[str, Any]) -> None:
        if collective := _describe(overload, arguments):
            found.append(collective)

    with torch_internals.Watching(note):
        yield found


@contextmanager
def simulated_world(size: int, rank: int = 0) -> Iterator[None]:
    """Makes this process one rank of `size`, in a default group that moves no data.

    Shapes are right and values are not, so it serves to trace and to record collectives.
    """
    if dist.is_initialized():
        raise OpwrightError("a world cannot be simulated in a process that has a real one")
    torch_internals.init_fake_process_group(size, rank)
    try:
        yield
    finally:
        dist.destroy_process_group()
