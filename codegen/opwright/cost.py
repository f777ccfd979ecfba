"""What collectives cost on a cluster: latency, plus bytes over bandwidth. It needs no torch."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from opwright.base.toml_files import read_toml
from opwright.diagnostics import suggest
from opwright.errors import OpwrightError

__all__ = ["Cluster", "Collective", "Link"]

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")


@dataclass(frozen=True, slots=True)
class Collective:
    kind: str
    #: The size of one rank's input.
    bytes: int
    #: The global ranks that take part.
    ranks: Sequence[int]


@dataclass(frozen=True, slots=True)
class Link:
    """The seconds for a step, and the bytes a second that each rank sends while all do."""

    latency: float
    bandwidth: float
    #: Other figures for the kinds of collective that have their own.
    special: Mapping[str, "Link"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (0 <= self.latency < math.inf and self.bandwidth > 0):
            raise ValueError("a latency cannot be negative, and a bandwidth must be positive")

    def seconds(self, kind: str, steps: float, sent: float) -> float:
        link = self.special.get(kind, self)
        return steps * link.latency + sent / link.bandwidth


@dataclass(frozen=True, slots=True)
class Phase:
    """The steps that a rank takes on one kind of link, and the bytes that it sends in them."""

    steps: int
    sent: float


def phases(collective: Collective, ranks_per_machine: int) -> tuple[Phase, Phase]:
    """A ring within each machine, and a tree across machines for each rank's share."""
    kind, size, count = collective.kind, collective.bytes, len(collective.ranks)
    if kind not in KINDS:
        raise OpwrightError(f"the cost model has no `{kind}`; it knows {', '.join(KINDS)}")
    sharing = Counter(rank // ranks_per_machine for rank in collective.ranks)
    near, machines = max(sharing.values()), len(sharing)
    depth = math.ceil(math.log2(machines))
    if kind == "all_to_all":
        sent = size / count
        return Phase(near - 1, sent * (near - 1)), Phase(depth, sent * (count - near))
    whole = size * count if kind == "all_gather" else size
    # A sum is scattered and then gathered, and so is what is broadcast.
    rounds = 2 if kind in ("all_reduce", "broadcast") else 1
    return (
        Phase(rounds * (near - 1), rounds * whole * (near - 1) / near),
        Phase(rounds * depth, rounds * whole / near * (machines - 1) / machines),
    )


@dataclass(frozen=True, slots=True)
class Cluster:
    """As under torchrun, consecutive ranks share a machine."""

    ranks_per_machine: int
    within: Link | None = None
    across: Link | None = None

    def __post_init__(self) -> None:
        if type(self.ranks_per_machine) is not int or self.ranks_per_machine < 1:
            raise ValueError("`ranks_per_machine` must be a positive integer")

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "Cluster":
        """From a TOML file, such as `opwright measure` writes."""
        table = read_toml(Path(path))
        try:
            _check_keys(table, "a cluster", ["ranks_per_machine"], ["within", "across"])
            links = {key: _link(table[key], key) for key in ("within", "across") if key in table}
            return cls(table["ranks_per_machine"], **links)
        except ValueError as error:
            raise OpwrightError(f"{path}: {error}") from None

    def to_toml(self) -> str:
        lines = [f"ranks_per_machine = {self.ranks_per_machine}"]
        for name, link in (("within", self.within), ("across", self.across)):
            if link is None:
                continue
            special = {f"{name}.{kind}": each for kind, each in link.special.items()}
            for title, each in {name: link, **special}.items():
                lines += ["", f"[{title}]", f"latency = {each.latency:.3e}"]
                lines.append(f"bandwidth = {each.bandwidth:.3e}")
        return "\n".join([*lines, ""])

    def seconds(self, collectives: Collective | Iterable[Collective]) -> float:
        """The time for them all, one after the other, with no overlap."""
        if not isinstance(collectives, Collective):
            return sum(map(self.seconds, collectives))
        total, links = 0.0, {"within": self.within, "across": self.across}
        for name, phase in zip(links, phases(collectives, self.ranks_per_machine), strict=True):
            if link := links[name]:
                total += link.seconds(collectives.kind, phase.steps, phase.sent)
            elif phase.steps:
                raise OpwrightError(
                    f"a collective of {len(collectives.ranks)} ranks needs the link `{name}`, "
                    f"which this cluster lacks. Add [{name}] with a `latency` and a `bandwidth`."
                )
        return total


def _check_keys(table: Any, title: str, needed: Sequence[str], others: Sequence[str]) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{title} must be a table")
    for key in sorted(table.keys() - {*needed, *others}):
        raise ValueError(f"{title} has no `{key}`; {suggest(key, [*needed, *others])}")
    for key in needed:
        if type(table.get(key)) not in (int, float):
            raise ValueError(f"{title} needs a number for `{key}`")


def _link(table: Any, title: str) -> Link:
    _check_keys(table, f"[{title}]", ["latency", "bandwidth"], () if "." in title else KINDS)
    special = {kind: _link(table[kind], f"{title}.{kind}") for kind in KINDS if kind in table}
    return Link(table["latency"], table["bandwidth"], special)


def fit_link(samples: Sequence[tuple[Phase, float]]) -> Link:
    """The link that gives these seconds with the least squared relative error."""
    rows = [(phase.steps / seconds, phase.sent / seconds) for phase, seconds in samples]
    ss, sb, bb = (sum(row[i] * row[j] for row in rows) for i, j in ((0, 0), (0, 1), (1, 1)))
    s, b = map(sum, zip(*rows, strict=True))
    determinant = ss * bb - sb * sb
    latency, slowness = (s * bb - b * sb) / determinant, (b * ss - s * sb) / determinant
    if latency < 0:
        return Link(0.0, bb / b)
    return Link(latency, 1 / slowness) if slowness > 0 else Link(s / ss, math.inf)
