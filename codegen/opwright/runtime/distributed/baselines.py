"""Tells whether a tensor has been written since it was copied, without asking other ranks."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from opwright.runtime.adapters.torch_internals import outside_tracing
from opwright.runtime.distributed import adapter

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(local: Tensor) -> Tensor:
    """Return the values as integers, so that a NaN equals itself."""
    values = local.detach().resolve_conj().resolve_neg()
    values = torch.view_as_real(values) if values.is_complex() else values
    return values.view(_INTEGERS[values.element_size()])


class Baseline:
    """The state of a tensor at one time.

    A version counter misses writes through `to_local()` or `.data`, those of `_foreach` ops, and
    all in inference mode. So this also keeps the values of this rank's shard.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.renew()

    def renew(self) -> None:
        self._count, self._bits = adapter.count_writes(self._tensor), None
        if adapter.has_values(local := adapter.stored_local(self._tensor)):
            with outside_tracing():
                self._bits = _bits(local).clone()

    def has_counted_write(self) -> bool:
        """All ranks give the same answer, so they may follow it with a collective."""
        return adapter.count_writes(self._tensor) != self._count

    def is_outdated(self) -> bool:
        if self.has_counted_write() or any_outdated([self._tensor]):
            return True
        with outside_tracing():
            local = adapter.stored_local(self._tensor)
            return self._bits is not None and not torch.equal(_bits(local), self._bits)


class Copied:
    """A tensor that holds a copy, where on one device it would be a view."""

    __slots__ = ()

    #: The tensors that it would be a view of, as they were when they were copied.
    baselines: Sequence[Baseline] = ()


def baselines_of(values: Iterable[object]) -> list[Baseline]:
    copies = (each for each in values if isinstance(each, Copied))
    return list(dict.fromkeys(baseline for each in copies for baseline in each.baselines))


def any_outdated(values: Iterable[object]) -> bool:
    return any(baseline.is_outdated() for baseline in baselines_of(values))


def check_current(values: Iterable[object]) -> None:
    if any_outdated(values):
        raise RuntimeError(
            "a view of a resharded DTensor cannot follow a write that its input has had since. "
            "Take the view again after the write, or clone it before to keep the old values."
        )
