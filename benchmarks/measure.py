"""Times a function beside its peers, in turns, so that all meet the same machine."""

import ctypes
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import torch

Work = Callable[[], object]

_MOST_ROUNDS, _FEWEST_ROUNDS = 75, 7
_SECONDS_A_TURN, _SECONDS_IN_ALL = 0.004, 0.6
_FILLER_BYTES, _FILLS = 2**30, 4


@dataclass(frozen=True)
class Row:
    """A "speed" is the peer's time over ours. A "cost" is our time or memory over the peer's."""

    #: Rows with the same title and peer share a line of the chart.
    title: str
    case: str
    peer_name: str
    kind: Literal["speed", "cost"]
    #: A speed of 0 marks a row that only informs.
    target: float
    ours: Sequence[float]
    peer: Sequence[float]
    unit: Literal["s", "B"] = "s"

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.peer, strict=True)
        return sorted(b / a if self.kind == "speed" else a / b for a, b in pairs)

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def holds(self) -> bool:
        return self.ratio >= self.target if self.kind == "speed" else self.ratio <= self.target

    def _amount(self, values: Sequence[float]) -> str:
        value = statistics.median(values)
        if self.unit == "B":
            return f"{value / 2**20:.1f} MB"
        scale, unit = (1e6, "us") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
        return f"{value * scale:.3g} {unit}"

    def __str__(self) -> str:
        ratios, name = self.ratios, ", ".join(filter(None, (self.title, self.case)))
        low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
        target = f"{'>=' if self.kind == 'speed' else '<='} {self.target}" * bool(self.target)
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


def _seconds(work: Work, calls: int) -> float:
    """On a GPU, until the last kernel has ended. For a small tensor, that is the call's cost."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def _kernel_seconds(work: Work, filler: torch.Tensor) -> float:
    """Writing `filler` empties the cache, and keeps the GPU busy until all kernels are queued."""
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(_FILLS):
        filler.zero_()
    first.record()
    work()
    last.record()
    last.synchronize()
    return float(first.elapsed_time(last)) / 1e3


def kernels_in_turns(*works: Work) -> list[list[float]]:
    """On a GPU, the seconds of each one's kernels from a cold cache, without those of its call."""
    if not torch.cuda.is_initialized():
        return in_turns(*works)
    filler = torch.empty(_FILLER_BYTES, dtype=torch.uint8, device="cuda")
    rounds = [[_kernel_seconds(work, filler) for work in works] for _ in range(_MOST_ROUNDS // 2)]
    return [list(times[2:]) for times in zip(*rounds, strict=True)]  # the first ones compile


def in_turns(*works: Work, calls: int = 0, rounds: int = 0) -> list[list[float]]:
    """For each, the seconds of one call in every round. The order turns from round to round."""
    first = [min(_seconds(work, 1) for _ in range(2)) for work in works]
    counts = [calls or max(1, int(_SECONDS_A_TURN / seconds)) for seconds in first]
    affordable = int(_SECONDS_IN_ALL / sum(max(seconds, _SECONDS_A_TURN) for seconds in first))
    times: list[list[float]] = [[] for _ in works]
    for number in range(rounds or min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS)):
        for index in ((number + step) % len(works) for step in range(len(works))):
            times[index].append(_seconds(works[index], counts[index]))
    return times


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


def peak_bytes(work: Work, device: str) -> int:
    """The most memory that tensors made by `work` hold at one time."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    recorded: Any = profile.profiler
    events = sorted(recorded.kineto_results.events(), key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in events)))


def on_two_ranks(file: str, device: str) -> Any:
    """Run a script on two ranks of one thread each, and return the JSON of its last line."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([*launch, file, device], env=environment, timeout=900)
    return json.loads(printed.splitlines()[-1])
