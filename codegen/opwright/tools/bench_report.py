"""What `opwright bench` has measured, as a table and as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

from opwright.tools.tables import aligned
from opwright.tools.timing import seconds_text


@dataclass(frozen=True, slots=True)
class Timing:
    seconds: float
    bytes_per_second: float
    peak_bytes: int


@dataclass(frozen=True, slots=True)
class Pass:
    #: The size of the tensors that it takes and gives.
    bytes: int
    copy_bytes_per_second: float
    #: For "opwright", and if they ran, for "eager" and "inductor".
    timings: Mapping[str, Timing]


@dataclass(frozen=True, slots=True)
class Measured:
    arguments: Mapping[str, str]
    notes: Sequence[str]
    passes: Mapping[str, Pass]

    @property
    def title(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.arguments.items())


@dataclass(frozen=True, slots=True)
class Report:
    op: str
    device: str
    machine: str
    torch: str
    cases: Sequence[Measured]


def bytes_text(count: float) -> str:
    return f"{count / 1e3:.1f} kB" if count < 1e5 else f"{count / 1e6:.1f} MB"


def _rows(case: Measured) -> Iterator[tuple[str, ...]]:
    yield "", "", "time", "to opwright", "bandwidth", "of a copy's", "peak memory"
    for title, each in case.passes.items():
        for name, timing in each.timings.items():
            yield (
                title if name == "opwright" else "",
                name,
                seconds_text(timing.seconds),
                f"{timing.seconds / each.timings['opwright'].seconds:.2f}x",
                f"{timing.bytes_per_second / 1e9:.2f} GB/s",
                f"{timing.bytes_per_second / (each.copy_bytes_per_second or 1):.0%}",
                bytes_text(timing.peak_bytes),
            )


def as_text(report: Report) -> str:
    parts = [f"`{report.op}` on {report.device}, {report.machine}, torch {report.torch}"]
    for case in report.cases:
        parts.append("\n".join([case.title, *case.notes, *aligned([*_rows(case)], range(2, 7))]))
    return "\n\n".join(parts)


def as_json(report: Report) -> str:
    return json.dumps(asdict(report), indent=2)
