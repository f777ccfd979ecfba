"""The rows of a benchmark, and what measures them. `opwright bench` has the timers."""

import ctypes
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from opwright.tools.timing import Work as Work
from opwright.tools.timing import in_turns as in_turns
from opwright.tools.timing import kernels_in_turns as kernels_in_turns
from opwright.tools.timing import peak_bytes as peak_bytes
from opwright.tools.timing import seconds_text


@dataclass(frozen=True)
class Row:
    """A "speed" is the peer's time over ours. A "cost" is our time or memory over the peer's.

    A "share" is a count of cases over the count of all, which stands in the peer's place.
    """

    #: Rows with the same title and peer share a line of the chart.
    title: str
    case: str
    peer_name: str
    kind: Literal["speed", "cost", "share"]
    #: A speed or a share of 0 marks a row that only informs.
    target: float
    ours: Sequence[float]
    peer: Sequence[float]
    unit: Literal["s", "B", "cases"] = "s"

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.peer, strict=True)
        return sorted(b / a if self.kind == "speed" else a / b for a, b in pairs)

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def holds(self) -> bool:
        return self.ratio <= self.target if self.kind == "cost" else self.ratio >= self.target

    def _amount(self, values: Sequence[float]) -> str:
        value = statistics.median(values)
        if self.unit == "cases":
            return f"{value:g}"
        return f"{value / 2**20:.1f} MB" if self.unit == "B" else seconds_text(value)

    def __str__(self) -> str:
        ratios, name = self.ratios, ", ".join(filter(None, (self.title, self.case)))
        low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
        target = f"{'<=' if self.kind == 'cost' else '>='} {self.target}" * bool(self.target)
        return (
            f"{name:<64} {self._amount(self.ours):>9} {self._amount(self.peer):>9} "
            f"{self.peer_name:<16} {self.kind:<5} {self.ratio:5.2f}x ({low:.2f} to {high:.2f})  "
            f"{target:<7} {'ok' if self.holds else 'MISSED'}"
        )


def is_chosen(*parts: str) -> bool:
    """`BENCH_CASES` is a pattern for the rows to take, such as "norm.*1M"."""
    return bool(re.search(os.environ.get("BENCH_CASES", ""), ", ".join(parts)))


def mean_speed(title: str, rows: Sequence[Row], target: float) -> Row:
    ours = statistics.geometric_mean(statistics.median(row.ours) for row in rows)
    peer = ours * statistics.geometric_mean(row.ratio for row in rows)
    return Row(f"{title}, geometric mean", "", rows[0].peer_name, "speed", target, [ours], [peer])


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def gained_bytes(work: Work) -> int:
    """Return what the process gains at its peak, so that a kernel's own buffers count too."""
    ctypes.CDLL(None).malloc_trim(0)  # or `work` would reuse memory that the process has kept
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _resident_bytes("VmRSS")
    work()
    return _resident_bytes("VmHWM") - before


def on_two_ranks(file: str, device: str) -> Any:
    """Run a script on two ranks of one thread each, and return the JSON of its last line."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([*launch, file, device], env=environment, timeout=900)
    return json.loads(printed.splitlines()[-1])
