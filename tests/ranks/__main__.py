"""One rank. It runs the checks that `support/rank_group.py` asks for, and reports each step."""

import importlib
import os
import random
import sys
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import Connection

import pytest
import torch
import torch.distributed as dist

# On purpose before DTensor, while the library in tests/fixtures/sharded loads after it.
import opwright_ops  # noqa: F401

# isort: split
from torch.distributed.device_mesh import init_device_mesh

from opwright.distributed import register_ring
from ranks.rings import ACROSS, PAIR


def steps_of(module_name, check):
    """Return the named steps of a check. Only a sweep has more than one."""
    module = importlib.import_module(f"ranks.{module_name}")
    if function := getattr(module, f"check_{check}", None):
        return [(check, function)]
    steps = [(name, step) for name, step in module.sweeps() if name.split()[0] == check]
    assert steps
    return steps


def main(store, rank, descriptor):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Casting complex|DTensor random operators")
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=180), 4, int(rank))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    register_ring(PAIR, square.get_group("inner"))
    register_ring(ACROSS, square.get_group("outer"))
    parent, seed = Connection(int(descriptor)), os.environ.get("SWEEP_SEED", "0")
    while True:  # until the parent ends this process
        request = parent.recv()
        try:
            for name, step in steps_of(*request):
                parent.send(("started", name))
                random.seed(f"{name}{seed}")
                torch.manual_seed(random.getrandbits(32))
                torch.compiler.reset()
                step([square["inner"], square])
            parent.send(("passed", None))
        except (Exception, pytest.fail.Exception):
            parent.send(("failed", traceback.format_exc()))


main(*sys.argv[1:])
