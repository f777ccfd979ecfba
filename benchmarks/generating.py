"""The time and memory that `opwright generate` takes on PaddlePaddle's own specs."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import yaml

from measure import Row

SPECS = Path(__file__).resolve().parents[2] / "shared" / "paddle-specs"

# A child's peak starts at its parent's size, so a small process stands between us and it.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""
# Where a spec file names an op.
_OP_NAMES = re.compile(
    r"^(?:- *(?:backward_)?op *:| +backward *:|-(?!.*:)).*|^ +(?:forward|invoke) *: *\w+",
    re.MULTILINE,
)


def _generate(specs: Path) -> tuple[float, float]:
    """The seconds and the peak bytes of a whole process."""
    with tempfile.TemporaryDirectory() as project:
        command = [
            sys.executable,
            "-m",
            "opwright",
            "generate",
            project,
            "--specs",
            os.fspath(specs),
        ]
        measured = [
            sys.executable,
            "-c",
            _MEASURE,
            *command,
            "--allow-missing",
            "--package",
            "ported",
        ]
        seconds, peak = subprocess.check_output(measured, timeout=600).split()
    return float(seconds), float(peak)


def _safe_load() -> float:
    start = time.perf_counter()
    for path in SPECS.glob("*.yaml"):
        yaml.safe_load(path.read_text(encoding="utf-8"))
    return time.perf_counter() - start


def _write_copy(folder: Path, prefix: str) -> None:
    """The same specs, with other names for all ops."""

    def renamed(match: re.Match[str]) -> str:
        key, colon, names = match[0].rpartition(":")
        return key + colon + re.sub(r"\b(?=\w)", prefix, names)

    folder.mkdir()
    for path in SPECS.glob("*.yaml"):
        text = _OP_NAMES.sub(renamed, path.read_text(encoding="utf-8"))
        (folder / path.name).write_text(text, encoding="utf-8")


def generating(device: str) -> Iterator[Row]:
    if not SPECS.is_dir():
        print(f"generating is not measured, as {SPECS} is absent")
        return
    rounds = [(*_generate(SPECS), _safe_load()) for _ in range(5)]
    seconds, peaks, loads = zip(*rounds, strict=True)
    yield Row("generate Paddle's specs", "", "yaml.safe_load", "cost", 2, seconds, loads)
    yield Row(
        "peak memory", "of generate", "200 MB", "cost", 1, peaks, [200 * 2**20] * len(peaks), "B"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for copy in range(10):
            _write_copy(Path(scratch, str(copy)), f"c{copy}_")
        pairs = [(_generate(Path(scratch))[0], _generate(SPECS)[0]) for _ in range(3)]
    many, once = zip(*pairs, strict=True)
    yield Row("generate ten times as many", "", "those once", "cost", 12, many, once)
