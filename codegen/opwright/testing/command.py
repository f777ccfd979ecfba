"""`opwright test`. The checks run in another process, so that a crash is one more failure."""

import importlib.util
import json
import os
import pickle
import subprocess
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import opwright
from opwright.errors import OpwrightError
from opwright.project import Project
from opwright.testing.plan import Check, Result

Outcome = tuple[Check, Result]


def _answers(project: Project, planned: Sequence[Check]) -> Iterator[Result]:
    """It stops early, after a failure, if the worker dies."""
    # Where this module was found, which the worker's own path may lack.
    start = f"import runpy, sys; sys.path.append({str(Path(opwright.__file__).parents[1])!r}); "
    start += "runpy.run_module('opwright.testing.worker', run_name='__main__')"
    reading, writing = os.pipe()
    command = [sys.executable, "-c", start, str(writing)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, pass_fds=[writing]) as worker,
        os.fdopen(reading) as answers,
    ):
        try:
            os.close(writing)
            assert worker.stdin
            with worker.stdin as requests:
                pickle.dump((project, planned), requests)
            if not answers.readline():
                raise OpwrightError("the library could not be loaded, so nothing was tested")
            for _ in planned:
                if not (line := answers.readline()):
                    yield Result("failed", f"the process died with status {worker.wait()}")
                    return
                yield Result(*json.loads(line))
        finally:
            worker.kill()


def run_checks(project: Project, planned: Sequence[Check]) -> Iterator[Outcome]:
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")
    while planned:
        count = 0
        for count, result in enumerate(_answers(project, planned), 1):
            yield planned[count - 1], result
        last, rest = planned[count - 1], planned[count:]
        yield from (
            (each, Result("untested", "it has crashed")) for each in rest if each.op == last.op
        )
        planned = [each for each in rest if each.op != last.op]


def _tally(outcomes: Iterable[Outcome]) -> str:
    counts: Counter[str] = Counter(result.status for _, result in outcomes)
    words = {"passed": "passed", "failed": "failed", "untested": "not tested"}
    return ", ".join(
        f"{counts[key]} {word}" for key, word in words.items() if counts[key] or key == "passed"
    )


def _failures(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """One for each op and check, however many dtypes it fails on."""
    groups = defaultdict(list)
    for check, result in outcomes:
        if result.status == "failed":
            groups[check.op, check.device, check.name].append((check, result))
    for found in groups.values():
        check, result = max(found, key=lambda each: each[0].dtype == "float32")
        others = ", ".join(each.dtype for each, _ in found if each is not check)
        yield f"\nFAILED {check}" + f" (also {others})" * bool(others)
        yield textwrap.indent(result.message, "  ")
        flags = f"--ops {check.op} --devices {check.device} --dtypes {check.dtype}"
        yield f"\n  again: opwright test {flags}"


def _untested(outcomes: Sequence[Outcome]) -> Iterator[str]:
    groups = defaultdict(list)
    for check, result in outcomes:
        if result.status == "untested":
            groups[result.message].append(check)
    yield from ["\nNot tested:"] * bool(groups)
    for reason, checks in groups.items():
        yield f"  {len(checks)} check(s): {reason}"
        for part in ("op", "dtype", "name"):
            names = ", ".join(dict.fromkeys(getattr(check, part) for check in checks))
            label = f"    {part.replace('name', 'check')}s: "
            yield textwrap.fill(
                names, 100, initial_indent=label, subsequent_indent=" " * len(label)
            )


def _advice(outcomes: Sequence[Outcome]) -> list[str]:
    passed = ((check, result) for check, result in outcomes if result.status == "passed")
    lines = (f"  {check.op}: {line}" for check, r in passed for line in r.message.splitlines())
    found = list(dict.fromkeys(lines))
    return ["\nAdvice for `infer_meta`:", *found] if found else []


def report(outcomes: Iterable[Outcome], *, as_json: bool) -> int:
    """Prints them, and gives the exit status. A run in which nothing passed is no success."""
    every: list[Outcome] = []
    for op, group in groupby(outcomes, lambda outcome: outcome[0].op):
        every += (own := list(group))
        print(f"{op:<36} {_tally(own)}", file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps([asdict(check) | asdict(result) for check, result in every], indent=1))
    else:
        print(*_untested(every), *_advice(every), *_failures(every), f"\n{_tally(every)}", sep="\n")
    statuses = {result.status for _, result in every}
    return int("failed" in statuses or "passed" not in statuses)
