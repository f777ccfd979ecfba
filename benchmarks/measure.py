"""Times a function beside its peer, in turns, so that both meet the same machine."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

Work = Callable[[], object]

_ROUNDS = 31
_SECONDS_A_TURN = 0.02


@dataclass(frozen=True)
class Row:
    """A "speed" is the peer's time over ours. A "cost" is our time or memory over the peer's."""

    name: str
    kind: Literal["speed", "cost"]
    target: float
    ours: Sequence[float]
    peer: Sequence[float]
    unit: Literal["s", "B"] = "s"

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.peer, strict=True)
        return sorted(b / a if self.kind == "speed" else a / b for a, b in pairs)

    @property
    def holds(self) -> bool:
        ratio = statistics.median(self.ratios)
        return ratio >= self.target if self.kind == "speed" else ratio <= self.target

    def _amount(self, values: Sequence[float]) -> str:
        value = statistics.median(values)
        if self.unit == "B":
            return f"{value / 2**20:.1f} MB"
        scale, unit = (1e6, "us") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
        return f"{value * scale:.3g} {unit}"

    def __str__(self) -> str:
        ratios = self.ratios
        low, high = ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]
        target = f"{'>=' if self.kind == 'speed' else '<='} {self.target}"
        return (
            f"{self.name:<66} {self._amount(self.ours):>9} {self._amount(self.peer):>9}  "
            f"{self.kind:<5} {statistics.median(ratios):5.2f}x ({low:.2f} to {high:.2f})  "
            f"{target:<7} {'ok' if self.holds else 'MISSED'}"
        )


def _seconds(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def in_turns(
    ours: Work, peer: Work, *, calls: int = 0, rounds: int = _ROUNDS
) -> tuple[list[float], list[float]]:
    """The seconds for one call of each, in every round."""
    for work in (ours, peer):
        _seconds(work, 3)
    calls = calls or max(1, int(_SECONDS_A_TURN / _seconds(peer, 3)))
    times = [(_seconds(ours, calls), _seconds(peer, calls)) for _ in range(rounds)]
    return [first for first, _ in times], [second for _, second in times]
