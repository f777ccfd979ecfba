"""Refuses traced writes that overlap, if their sizes are symbolic or autograd records the call.

csrc/tensors/overlap.cpp tests all other calls. Here each comparison of symbolic sizes becomes a
guard, so compiled code serves only the sizes for which the answer holds.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cmp_to_key
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.adapters import compiler_internals, torch_internals
from opwright.shapes.symbolic import known


@dataclass(frozen=True, slots=True, eq=False)
class _View:
    name: str
    #: Its first byte in the storage, and the size and the step in bytes of each dim. The bytes of
    #: one element are the last dim.
    start: Any
    dims: Sequence[tuple[Any, Any]]

    @classmethod
    def of(cls, name: str, x: Tensor) -> "_View":
        steps = [stride * x.element_size() for stride in x.stride()]
        dims = [*zip(x.shape, steps, strict=True), (x.element_size(), 1)]
        return cls(name, x.storage_offset() * x.element_size(), dims)

    @property
    def is_symbolic(self) -> bool:
        numbers = (self.start, *(number for dim in self.dims for number in dim))
        return any(isinstance(each, torch.SymInt) for each in numbers)

    def length(self, period: Any = None) -> Any:
        """How many bytes it spans, without the dims whose steps are multiples of `period`."""
        dims = (dim for dim in self.dims if period is None or not known(dim[1] % period == 0))
        return 1 + sum((size - 1) * step for size, step in dims)


def _lie_in_other_columns(a: _View, b: _View) -> bool:
    """As the query and the key inside one projection do."""
    for _, period in a.dims[:-1]:
        if known(period > 0):
            gap = (b.start - a.start) % period
            if known(a.length(period) <= gap) and known(gap + b.length(period) <= period):
                return True
    return False


def _share_a_byte(a: _View, b: _View) -> bool:
    """`a` starts first. This fixes the sizes at their present values."""
    layouts = [
        (
            [int(size) for size, _ in v.dims],
            [int(step) for _, step in v.dims],
            int(v.start - a.start),
        )
        for v in (a, b)
    ]
    count = max(int(a.length()), int(b.start - a.start + b.length()))
    with torch_internals.outside_tracing():
        marks = torch.zeros(count, dtype=torch.bool, device="cpu")
        marks.as_strided(*layouts[0]).fill_(True)
        return bool(marks.as_strided(*layouts[1]).any())


def _check_storage(label: str, views: list[_View]) -> None:
    views.sort(key=cmp_to_key(lambda a, b: -known(a.start < b.start)))
    for at, first in enumerate(views):
        for other in views[at + 1 :]:
            if known(first.start + first.length() <= other.start):
                break
            if not _lie_in_other_columns(first, other) and _share_a_byte(first, other):
                raise RuntimeError(
                    f"{label}: cannot write to `{first.name}`, which overlaps `{other.name}` "
                    "in memory. Clone one of the two."
                )


def check_writes(
    label: str, written: Mapping[int, str], arguments: Sequence[Any], *, is_recorded: bool
) -> None:
    """`written` has the name of each argument that the call writes to, by its position."""
    by_storage = defaultdict(list)
    for at, name in written.items():
        value: Any = arguments[at] if at < len(arguments) else None
        is_list = isinstance(value, list | tuple)
        for item, x in enumerate(value if is_list else [value]):
            if (storage := compiler_internals.traced_storage(x)) is not None:
                by_storage[storage].append((f"{name}[{item}]" if is_list else name, x))
    for sharing in (each for each in by_storage.values() if len(each) > 1):
        views = [_View.of(name, x) for name, x in sharing if not known(x.numel() == 0)]
        if is_recorded or any(each.is_symbolic for each in views):
            _check_storage(label, views)
