"""Runs the checks in tests/ranks. One group of four processes serves them all."""

import json
import os
import re
import subprocess
import sys
import time

import pytest

from support.llama import save_expected, save_tiny_model
from support.projects import ROOT

pytestmark = pytest.mark.xdist_group("ranks")

EVERY_MODULE = "dtensors sizes_and_views formulas collectives layers fusion llama training dying"
MODULES = os.environ.get("RANK_CHECKS", EVERY_MODULE).split()
CHECKS = ["formulas", "in-place", "layers", "own-rules"] * ("dtensors" in MODULES)
for module in MODULES:
    text = (ROOT / "tests" / "ranks" / f"{module}.py").read_text()
    CHECKS += re.findall(r"^def check_(\w+)", text, re.MULTILINE)
SECONDS = 800  # for an empty cache, which compiles kernels meanwhile


@pytest.fixture(scope="module")
def failures(ops, staged, random_sharded, tmp_path_factory):
    """For each rank, the traceback or None of each check."""
    folder = tmp_path_factory.mktemp("ranks")
    save_expected(save_tiny_model(folder / "llama"))
    environment = {
        **os.environ,
        "KINETO_LOG_LEVEL": "6",
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{ROOT / 'tests'}",
    }
    seed, deadline = os.environ.get("SWEEP_SEED", "0"), time.monotonic() + SECONDS
    commands = [[sys.executable, "-m", "ranks", folder, rank, seed, *MODULES] for rank in "0123"]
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
