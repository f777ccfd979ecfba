"""The table from a `ring_id` to its process group."""

from typing import Any

import torch
import torch.distributed as dist

from opwright.errors import RingError
from opwright.runtime.adapters import torch_internals
from opwright.runtime.adapters.compiler_internals import tag_compile_caches

#: None stands for a group that this rank is not in.
_groups: "dict[int, dist.ProcessGroup | None]" = {}


def register_ring(ring_id: int, process_group: Any) -> None:
    """Makes `ring_id` name `process_group` on this rank, in place of any group that it named.

    It takes what `torch.distributed.new_group` returns, also on a rank that is not a member.
    """
    if type(ring_id) is not int or ring_id < 1:
        raise RingError("a `ring_id` to register must be a positive int; 0 is the default group")
    if isinstance(process_group, dist.ProcessGroup):
        _groups[ring_id] = process_group
    elif isinstance(process_group, int) and process_group == dist.GroupMember.NON_GROUP_MEMBER:
        _groups[ring_id] = None
    else:
        raise TypeError(
            f"ring {ring_id} needs a ProcessGroup, not {type(process_group).__name__}; "
            "for a DeviceMesh, pass `mesh.get_group(dim)`"
        )


def ring(ring_id: int) -> "dist.ProcessGroup":
    """The process group that `ring_id` names. Raises `RingError` if there is none."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RingError(
            f"ring {ring_id} has no process group; call `torch.distributed.init_process_group`"
        )
    if ring_id == 0:
        assert dist.group.WORLD
        return dist.group.WORLD
    if ring_id < 0:
        raise RingError(f"ring {ring_id} is unknown; a `ring_id` is never negative")
    if ring_id not in _groups:
        raise RingError(
            f"ring {ring_id} is unknown; the rings are {[0, *sorted(_groups)]}. "
            f"Call `opwright.distributed.register_ring({ring_id}, process_group)` on every rank."
        )
    if (group := _groups[ring_id]) is None:
        raise RingError(f"rank {dist.get_rank()} is not a member of ring {ring_id}")
    if not torch_internals.is_live(group):
        raise RingError(f"the process group of ring {ring_id} was destroyed; register a new one")
    return group


def ring_size(ring_id: int) -> int:
    """The number of ranks in a ring. A shape function that depends on it must ask here."""
    size = ring(int(ring_id)).size()
    # Or torch.compile would reuse, from its disk cache, a graph for a ring of another size.
    tag_compile_caches(f"<ring-{int(ring_id)}>", lambda: size)
    return size


# For include/opwright/ring.h. It goes by name, which a group keeps in C++ too.
_library = torch.library.Library("opwright", "FRAGMENT")
_library.define("name_of_ring(int ring_id) -> str")
_library.impl("name_of_ring", lambda ring_id: ring(ring_id).group_name, "CompositeExplicitAutograd")
