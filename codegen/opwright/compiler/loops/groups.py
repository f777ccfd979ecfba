"""Finds the kernels of a GPU whose rows are groups of bytes, as those that share a scale are.

A group may be too short to fill a thread's loads. Where the groups lie end to end, one pass can run
through all of them, if each pack finds the values of its own group.
"""

from itertools import pairwise
from typing import NamedTuple

from opwright.axes.model import ELLIPSIS
from opwright.compiler.forms.leaves import index
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.frame import Frame
from opwright.compiler.loops import nest
from opwright.compiler.loops.cuda import CudaPlanner
from opwright.compiler.loops.grids import Cut
from opwright.compiler.loops.steps import Store


class Groups(NamedTuple):
    #: It counts the groups.
    axis: str
    #: What the elements of a group share, and the pass over those.
    shared: nest.Let
    loop: nest.Pass
    #: Those that the pass reads or writes along its axis.
    tensors: tuple[str, ...]


def _holds_bytes(name: str, frame: Frame) -> bool:
    return all(word in DTYPES and DTYPES[word].itemsize == 1 for word in frame.words(name))


def groups_of(planner: CudaPlanner) -> Groups | None:
    schedule, frame = planner.schedule, planner.schedule.frame
    if [grid.cut for grid in planner.grids] != [Cut.TILES]:
        return None
    (grid,) = planner.grids
    match planner.row(grid):
        case (nest.Let() as shared, nest.Pass() as loop) if len(grid.kept) > 1:
            axes = grid.kept[-1], loop.axis
        case _:
            return None
    if not {ELLIPSIS, *schedule.extents, *schedule.joinable}.isdisjoint(axes):
        return None
    stores = [step for step in loop.steps if type(step) is Store and not step.bounds]
    loads = [load for step in stores for load in step.loads]
    read = [load.args[0].name for load in loads if loop.axis in load.axes]
    tensors = tuple(dict.fromkeys([*(step.output for step in stores), *read]))
    patterns = {**frame.inputs, **frame.outputs}
    may_join = (
        len(stores) == len(loop.steps)
        and all(axes in pairwise(patterns[name]) for name in tensors)
        and not any(index(loop.axis) in step.nodes for step in stores)
        and all(at.uniform for load in loads for at in load.args[1:])
        and all({*axes}.isdisjoint(load.over) for load in loads)
    )
    has_bytes = any(_holds_bytes(name, frame) for name in read)
    return Groups(axes[0], shared, loop, tensors) if may_join and has_bytes else None
