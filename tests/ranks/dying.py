"""Ranks that hang or die. It comes last."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import opwright_ops as ops
from opwright.distributed import register_ring

COLLECTIVES = (ops.mp_allreduce_sum, ops.all_reduce, ops.all_gather, ops.reduce_scatter)


def fresh_rings(first, seconds):
    """A group that has failed once is of no more use."""
    for ring_id in range(first, first + len(COLLECTIVES)):
        register_ring(ring_id, dist.new_group(timeout=timedelta(seconds=seconds)))
    dist.barrier()
    return enumerate(COLLECTIVES, first)


def check_a_rank_that_stays_away_or_dies_fails_the_others(_):
    abandoned, broken = fresh_rings(10, 2), fresh_rings(20, 2)
    for ring_id, collective in abandoned if dist.get_rank() != 3 else ():
        with pytest.raises(RuntimeError, match=r"Timed out|closed|reset"):
            collective(torch.ones(4), ring_id)
    dist.barrier()
    if dist.get_rank() == 3:
        os._exit(0)
    for ring_id, collective in broken:
        with pytest.raises(RuntimeError, match=r"Timed out|closed|reset|Broken pipe"):
            collective(torch.ones(4), ring_id)
