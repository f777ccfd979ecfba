"""Rings, which name process groups for collective ops, and what such ops and their users need."""

from opwright.runtime.distributed.extremes import extreme_keys, from_extreme_keys
from opwright.runtime.distributed.recording import record_collectives, simulated_world
from opwright.runtime.distributed.rings import register_ring, ring, ring_size

__all__ = [
    "extreme_keys",
    "from_extreme_keys",
    "record_collectives",
    "register_ring",
    "ring",
    "ring_size",
    "simulated_world",
]
