"""Builds, verifies and times the op of a case beside the faster of eager torch and Inductor."""

import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from measure import Row, in_turns, is_chosen, mean_speed
from opwright.project import open_project
from opwright.project.loading import import_files
from opwright.runtime.building.ahead import build_kernels
from opwright.runtime.building.sources import KernelSource
from opwright.runtime.library import kernel_sources
from opwright.spec.link.selection import Selection
from passes import Function, compiled, outputs

_FOLDER = Path(__file__).resolve().parent
FORWARD, BOTH = "forward", "both passes"
EAGER, COMPILED = "eager", "compiled"

#: One op of a spec, as YAML gives it.
Entry = dict[str, Any]


def _is_trained(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


@dataclass(frozen=True)
class Maker:
    """Makes random tensors. Floats have the dtype under test."""

    device: str
    dtype: torch.dtype

    def __call__(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, device=self.device, dtype=self.dtype)

    def integers(self, end: int, *sizes: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(end, sizes, device=self.device, dtype=dtype)


@dataclass(frozen=True)
class Case:
    name: str
    entry: Entry
    #: The same maths in plain torch, which runs both eagerly and under Inductor.
    plain: Function
    make_inputs: Callable[[Maker], Sequence[Tensor]]
    dtype: str = "float32"
    #: One call of torch that does it all, which is a further eager peer.
    builtin: Function | None = None
    target: float = 0.9
    #: Whether Inductor is a peer for both passes too.
    has_compiled_backward: bool = True

    @property
    def label(self) -> str:
        return f"{self.name}, {self.dtype}"

    @property
    def package(self) -> str:
        return f"cliffs_{self.entry['op']}_{self.dtype}"

    def operands(self, device: str, which: str) -> tuple[list[Tensor], list[Tensor]]:
        """Return the inputs and the results' gradients for a pass. A forward records no graph."""
        torch.manual_seed(0)  # so that a row does not depend on which others are chosen
        inputs = list(self.make_inputs(Maker(device, getattr(torch, self.dtype))))
        if which == FORWARD:
            return inputs, []
        grads = [*map(torch.randn_like, filter(_is_trained, outputs(self.plain, inputs)))]
        return [each.detach().requires_grad_(_is_trained(each)) for each in inputs], grads


def read_entries(file: str) -> dict[str, Entry]:
    text = (_FOLDER / "specs" / file).read_text(encoding="utf-8")
    return {entry["op"]: entry for entry in yaml.safe_load(text)}


def load_ops(wanted: Sequence[tuple[Case, Collection[str]]], device: str) -> list[Function]:
    """Return each case's op. Only its dtype and the kernels of the given passes are compiled."""
    libraries, sources = {}, dict[tuple[str, str], KernelSource]()
    for case, passes in wanted:
        name, package = case.entry["op"], case.package
        if package not in libraries:
            project = open_project(_FOLDER, package=package)
            project = replace(project, text=yaml.safe_dump([case.entry], sort_keys=False))
            generated = project.generate(_FOLDER, Selection((), (device,), (case.dtype,)))
            libraries[package] = import_files(package, generated.files)
        needed = {name, f"{name}_grad"} if BOTH in passes else {name}
        sources |= {(package, s.op): s for s in kernel_sources(package, device) if s.op in needed}
    build_kernels(list(sources.values()))
    return [getattr(libraries[case.package], case.entry["op"]) for case, _ in wanted]


def run_passes(
    function: Function, inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor]:
    """Return the results, and then the gradients if `grads` has those of the results."""
    results = outputs(function, inputs)
    if not grads:
        return list(results)
    trained = [each for each in inputs if each.requires_grad]
    return [*results, *torch.autograd.grad([*filter(_is_trained, results)], trained, grads)]


def verify(
    functions: Sequence[Function],
    plain: Function,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> None:
    """Against the plain code in float64, to two roundings at the size of the largest value.

    Where terms cancel, no code is that close. So twice the plain code's own error is allowed too.
    """
    wide = [
        each.detach().double().requires_grad_(each.requires_grad) if _is_trained(each) else each
        for each in inputs
    ]
    exact = [each.detach() for each in run_passes(plain, wide, [each.double() for each in grads])]

    def gap(found: Tensor, expected: Tensor) -> float:
        assert found.shape == expected.shape, (found.shape, expected.shape)
        return float((found.detach() - expected).abs_().max())

    allowed = [
        2 * max(torch.finfo(own.dtype).eps, 1e-5) * float(expected.abs().max())
        + 2 * gap(own, expected)
        if own.is_floating_point()
        else 0
        for own, expected in zip(run_passes(plain, inputs, grads), exact, strict=True)
    ]
    for function in functions:
        gaps = list(map(gap, run_passes(function, inputs, grads), exact))
        assert all(a <= b for a, b in zip(gaps, allowed, strict=True)), (gaps, allowed)


def _rows_of_pass(
    title: str, case: Case, op: Function, device: str, which: str, modes: Sequence[str]
) -> Iterator[Row]:
    inputs, grads = case.operands(device, which)
    ours = [compiled(op) if mode == COMPILED else op for mode in modes]
    peers = {"eager": case.plain}
    if which == FORWARD or case.has_compiled_backward:
        peers["Inductor"] = compiled(case.plain)
    if case.builtin:
        peers["torch's own op"] = case.builtin
    verify(ours, case.plain, inputs, grads)
    times = in_turns(
        *(partial(run_passes, each, inputs, grads) for each in (*ours, *peers.values()))
    )
    peer, fastest = min(
        zip(peers, times[len(ours) :], strict=True), key=lambda pair: statistics.median(pair[1])
    )
    for mode, own in zip(modes, times, strict=False):
        yield Row(title, f"{case.label}, {which}, {mode}", peer, "speed", case.target, own, fastest)


def chosen_rows(
    title: str,
    cases: Sequence[Case],
    device: str,
    passes: Sequence[str] = (FORWARD, BOTH),
    modes: Sequence[str] = (EAGER,),
) -> Iterator[Row]:
    """Yield a row for each case, pass and way to run our op, if `BENCH_CASES` chooses it."""

    def modes_by_pass(case: Case) -> dict[str, list[str]]:
        kept = {which: [m for m in modes if is_chosen(case.label, which, m)] for which in passes}
        return {which: own for which, own in kept.items() if own}

    wanted = [(case, chosen) for case in cases if (chosen := modes_by_pass(case))]
    for (case, chosen), op in zip(wanted, load_ops(wanted, device), strict=True):
        for which, own in chosen.items():
            yield from _rows_of_pass(title, case, op, device, which, own)


def with_mean(title: str, rows: Iterator[Row], target: float) -> Iterator[Row]:
    seen = []
    for row in rows:
        seen.append(row)
        yield row
    if seen:
        yield replace(mean_speed(title, seen, target), peer_name="the faster peer")
