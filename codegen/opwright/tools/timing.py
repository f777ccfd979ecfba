"""Times functions in turns, so that all meet the same machine. Opwright's benchmarks use it too."""

import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

Work = Callable[[], object]

_MOST_ROUNDS, _FEWEST_ROUNDS = 75, 7
_SECONDS_A_TURN, _SECONDS_IN_ALL = 0.004, 0.6
_FILLER_BYTES, _FILLS = 2**30, 4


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
    return int(max(accumulate(event.nbytes() for event in events), default=0))


def seconds_text(seconds: float) -> str:
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"
