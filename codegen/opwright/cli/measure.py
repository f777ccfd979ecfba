"""`opwright measure`: times collectives on the ranks at hand, and fits a cluster to them."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from opwright.cost import Cluster, Collective, Link, fit_link, phases
from opwright.errors import OpwrightError
from opwright.runtime.adapters import torch_internals

_KINDS = ("all_reduce", "all_gather", "reduce_scatter")
_SMALLEST = 1024
_ROUNDS = 9
_TIMEOUT = timedelta(minutes=5)


@dataclass(frozen=True, slots=True)
class _Timing:
    collective: Collective
    seconds: float
    is_fitted: bool


def _call(kind: str, size: int, group: dist.ProcessGroup, device: str) -> Callable[[], object]:
    """`size` is that of the whole tensor, in float32."""
    part = torch.zeros(size // 4 // group.size(), device=device)
    whole = part.repeat(group.size())
    if kind == "all_reduce":
        return lambda: dist.all_reduce(whole, group=group)
    if kind == "all_gather":
        return lambda: torch_internals.all_gather(whole, part, group=group)
    return lambda: torch_internals.reduce_scatter(part, whole, group=group)


def _seconds(call: Callable[[], object], repeats: int, device: str) -> float:
    rounds = []
    for _ in range(_ROUNDS + 1):
        dist.all_reduce(ready := torch.zeros(1, device=device))
        ready.item()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / repeats)
    return statistics.median(rounds[1:])


def _timings(groups: list[list[int]], largest: int, device: str) -> Iterator[_Timing]:
    """All groups work at once, as they do in a model. Every other size is kept out of the fit."""
    group, _ = dist.new_subgroups_by_enumeration(groups, _TIMEOUT)
    sizes = [largest >> 2 * step for step in range(32) if largest >> 2 * step >= _SMALLEST]
    for kind in _KINDS:
        for index, size in reversed(list(enumerate(sizes))):
            repeats = min(20, max(1, 2**22 // size))
            seconds = _seconds(_call(kind, size, group, device), repeats, device)
            given = size // group.size() if kind == "all_gather" else size
            yield _Timing(Collective(kind, given, groups[0]), seconds, is_fitted=index % 2 == 0)


def _fitted(timings: Sequence[_Timing], ranks_per_machine: int, phase: int) -> Link | None:
    if not timings:
        return None
    links = {}
    for kind in _KINDS:
        own = (each for each in timings if each.is_fitted and each.collective.kind == kind)
        samples = [(phases(t.collective, ranks_per_machine)[phase], t.seconds) for t in own]
        links[kind] = fit_link(samples)
    return replace(links.pop("all_reduce"), special=links)


def _report(cluster: Cluster, timings: Sequence[_Timing]) -> Iterator[str]:
    yield f"{'not fitted on':<15} {'ranks':>5} {'input bytes':>12} {'measured':>12} {'model':>12}"
    for each in (each for each in timings if not each.is_fitted):
        call, both = each.collective, (each.seconds, cluster.seconds(each.collective))
        times = " ".join(f"{seconds * 1e3:>9.3f} ms" for seconds in both)
        yield f"{call.kind:<15} {len(call.ranks):>5} {call.bytes:>12} {times}"


def _measure(out: Path, largest: int, device: str) -> None:
    count, near = dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if count < 2 or count % near:
        raise OpwrightError("measuring needs two ranks or more, and as many on each machine")
    machines = [list(range(start, start + near)) for start in range(0, count, near)]
    peers = [list(each) for each in zip(*machines, strict=True)]
    within = list(_timings(machines, largest, device)) if near > 1 else []
    across = list(_timings(peers, largest, device)) if len(machines) > 1 else []
    if dist.get_rank() == 0:
        cluster = Cluster(near, _fitted(within, near, 0), _fitted(across, near, 1))
        print("\n".join(_report(cluster, [*within, *across])))
        out.write_text(cluster.to_toml(), encoding="utf-8")
        print(f"wrote {out}")
        if "inf" in cluster.to_toml():
            print("warning: these sizes do not show every bandwidth; raise `--largest`")


def measure(out: Path, ranks: int, largest: int, device: str) -> int:
    """Under torchrun it is one of the ranks. Otherwise it starts `ranks` of them here."""
    if largest < 16 * _SMALLEST:
        raise OpwrightError(f"the largest size must be at least {16 * _SMALLEST} bytes")
    if device == "cuda" and not torch.cuda.is_available():
        raise OpwrightError("torch sees no GPU; measure with `--device cpu`")
    if "RANK" not in os.environ:
        if ranks < 2 or not out.parent.is_dir():
            raise OpwrightError(f"measuring needs two ranks or more, and the folder {out.parent}")
        launch = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        again = ["-m", "opwright", "measure", out, f"--largest={largest}", f"--device={device}"]
        return int(subprocess.call([sys.executable, *launch, *map(str, again)]) != 0)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=_TIMEOUT)
    try:
        _measure(out, largest, device)
    finally:
        dist.destroy_process_group()
    return 0
