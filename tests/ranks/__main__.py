"""One rank. It writes the traceback or None of each check to a JSON file."""

import importlib
import json
import os
import random
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

# On purpose before DTensor, while the library in tests/fixtures/sharded loads after it.
import opwright_ops  # noqa: F401

# isort: split
from torch.distributed.device_mesh import init_device_mesh

from opwright.distributed import register_ring
from ranks.rings import ACROSS, PAIR


def checks(names):
    for module in (importlib.import_module(f"ranks.{name}") for name in names):
        yield from getattr(module, "sweeps", list)()
        for name, check in list(vars(module).items()):
            if name.startswith("check_"):
                yield name.removeprefix("check_"), check


def main(folder, rank, seed, *modules):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Casting complex|DTensor random operators")
    os.chdir(folder)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=180), 4, int(rank))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    register_ring(PAIR, square.get_group("inner"))
    register_ring(ACROSS, square.get_group("outer"))
    failures = {}
    for name, check in checks(modules):
        random.seed(f"{name}{seed}")
        torch.manual_seed(random.getrandbits(32))
        torch.compiler.reset()
        try:
            check([square["inner"], square])
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        Path(f"{rank}.json").write_text(json.dumps(failures))
    os._exit(0)  # a rank may be gone by now, and the group could not be shut down


main(*sys.argv[1:])
