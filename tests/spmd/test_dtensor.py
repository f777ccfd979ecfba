"""Ops on DTensors, with 2 ranks and on a 2x2 mesh. One group of processes runs ranks.py for all."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.projects import ROOT

pytestmark = pytest.mark.xdist_group("ranks")

RANKS = Path(__file__).with_name("ranks.py")
CHECKS = ["formulas", "in-place", "layers", "own-rules"]
CHECKS += re.findall(r"^def check_(\w+)", RANKS.read_text(), re.MULTILINE)
SECONDS = 800  # for an empty cache, which compiles kernels meanwhile


@pytest.fixture(scope="module")
def failures(ops, tmp_path_factory):
    """For each rank, the traceback or None of each check."""
    folder = tmp_path_factory.mktemp("ranks")
    environment = {
        **os.environ,
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{ROOT / 'tests'}",
    }
    seed, deadline = os.environ.get("SWEEP_SEED", "0"), time.monotonic() + SECONDS
    commands = [[sys.executable, RANKS, folder, str(rank), seed] for rank in range(4)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        codes = [each.wait(deadline - time.monotonic()) for each in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0] * 4
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("check", CHECKS)
def test_on_ranks(failures, check):
    found = [
        (name, text) for each in failures for name, text in each.items() if name.split()[0] == check
    ]
    assert found
    assert not (failed := {name: text for name, text in found if text}), "\n".join(
        f"{name}\n{text}" for name, text in failed.items()
    )
