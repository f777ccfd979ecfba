"""Rings, which name process groups for collective ops, and the collectives that a step makes."""

from opwright.runtime.distributed.recording import record_collectives, simulated_world
from opwright.runtime.distributed.rings import register_ring, ring, ring_size

__all__ = ["record_collectives", "register_ring", "ring", "ring_size", "simulated_world"]
