"""Measures Opwright beside its peers, and fails if a target is missed."""

import argparse
import os

import torch

from collectives import collectives
from edits import edits
from formulas import calls, fused
from generating import generating
from layers import layers
from sharded import sharded

GROUPS = {
    "calls": calls,
    "fused": fused,
    "layers": layers,
    "sharded": sharded,
    "collectives": collectives,
    "edits": edits,
    "generating": generating,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    torch.manual_seed(0)
    capability, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    print(f"torch {torch.__version__}, {options.device}, {capability}, {threads} thread(s)")
    print(f"{'':<66} {'Opwright':>9} {'peer':>9}  median ratio (quartiles)     target")
    missed = 0
    for group in options.only:
        for row in GROUPS[group](options.device):
            print(row, flush=True)
            missed += not row.holds
    return int(missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
