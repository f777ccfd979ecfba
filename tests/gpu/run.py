"""Runs all that needs a GPU, into one report and one log. It installs and downloads nothing."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
FEATURES, ASSERTIONS = "tests/gpu/features_check.py", "tests/gpu/assertions_check.py"
LIBRARIES = {
    ".": "opwright_ops",
    "tests/fixtures/tensors": "tensor_ops",
    "benchmarks/library": "bench_ops",
}
#: The most valuable come first. The parts of a round run side by side, and may take this share of
#: the time that is left at its start.
ROUNDS = {("build",): 0.5, ("features",): 0.4, ("bench",): 0.5, ("sanitizer", "ops"): 1}
PARTS = [part for parts in ROUNDS for part in parts]
#: For a command that was interrupted to print its summary.
GRACE_SECONDS = 5
LAST_LINES = 60
#: Each has a session of its own, so Ctrl-C does not reach it.
_started = []


def commands_of(part, device):
    """Return the commands of one part by their names. They run side by side."""
    pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--failures-at-once"]
    pytest.append(f"--device={device}")
    if part == "build":
        build = [sys.executable, "-m", "opwright", "build", "--no-stages", f"--device={device}"]
        return {name: [*build, folder, f"--package={name}"] for folder, name in LIBRARIES.items()}
    if part == "features":
        return {"tests": [*pytest, "-n6" if device == "cuda" else "-n0", FEATURES, ASSERTIONS]}
    if part == "bench":
        run = [sys.executable, "benchmarks/run.py", f"--device={device}"]
        return {"rows": [*run, "--only", "kernels", "calls"]}
    if part == "sanitizer":
        subset = [*pytest, "-n0", FEATURES, "-k", "tensor_formulas or multiply or rms_norm"]
        return {
            tool: [sanitizer(), f"--tool={tool}", "--error-exitcode=9", *subset]
            for tool in ("memcheck", "racecheck", "synccheck")
        }
    workers, folders = ["-nauto", "--maxprocesses=13"], ["tests/formulas", "tests/ops"]
    return {"tests": [*pytest, *workers, "-k", "not cuda_on_host", *folders]}


def sanitizer():
    name = "compute-sanitizer"
    return shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")


class Report:
    """Both files are up to date at all times, since the machine may be taken away."""

    def __init__(self, folder, title):
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._log = folder / "report.md", folder / "log.txt"
        self._log.write_text("")
        self._title, self._lock = title, threading.RLock()
        self.outcomes, self._seconds, self._lines = {}, {}, {}

    def add_line(self, name, line):
        with self._lock, self._log.open("a") as log:
            log.write(f"[{name}] {line}")
            # The log has each test that passed, and the report only counts them.
            if not re.search(r"^tests/\S+::.*(PASSED| $)|\] PASSED |^$", line):
                self._lines.setdefault(name, []).append(line.rstrip("\n"))
                self._write()

    def set_outcome(self, name, outcome, seconds=0.0):
        with self._lock:
            self.outcomes[name], self._seconds[name] = outcome, seconds
            self._write()

    def _write(self):
        text = [f"# {self._title}", "", "| Part | Outcome | Seconds |", "|---|---|---|"]
        text += (f"| {n} | {each} | {self._seconds[n]:.0f} |" for n, each in self.outcomes.items())
        for name, lines in self._lines.items():
            shown = lines if name.startswith("bench") else lines[-LAST_LINES:]
            text += ["", f"## {name}", "", "```text", *shown, "```"]
        self.path.write_text("\n".join([*text, ""]))


def signal_group(process, number):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def run_command(name, command, seconds, report, **variables):
    """At its deadline it is interrupted first, so that pytest says what it has found."""
    start = time.monotonic()
    report.set_outcome(name, "running")
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    _started.append(process)
    reader = threading.Thread(target=lambda: [report.add_line(name, x) for x in process.stdout])
    reader.start()
    try:
        outcome = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "stopped: its time was up"
        signal_group(process, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    finally:
        signal_group(process, signal.SIGKILL)
    reader.join(GRACE_SECONDS)
    report.set_outcome(name, outcome, time.monotonic() - start)
    print(f"{name}: {outcome}", flush=True)


def commands_that_can_run(parts, device, seconds, report):
    for part in parts:
        if part == "sanitizer" and not (device == "cuda" and sanitizer()):
            report.set_outcome(part, "not run: it needs a GPU and compute-sanitizer")
        elif seconds <= 0:
            report.set_outcome(part, "not run: no time was left")
        else:
            # torch's allocator would hide a read past the end of a tensor.
            own = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if part == "sanitizer" else {}
            for name, command in commands_of(part, device).items():
                yield f"{part}, {name}", command, own


def run_round(parts, device, seconds, report):
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(run_command, name, command, seconds, report, **variables)
            for name, command, variables in commands_that_can_run(parts, device, seconds, report)
        ]
        try:
            return [each.result() for each in runs]
        except KeyboardInterrupt:
            for process in (each for each in _started if each.poll() is None):
                signal_group(process, signal.SIGKILL)
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--seconds", type=int, default=580, help="for all parts together")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Add `--device cpu` to rehearse without one.")

    os.environ.setdefault("OPWRIGHT_CACHE_DIR", str(ROOT / "build" / "cache"))
    machine = torch.cuda.get_device_name() if options.device == "cuda" else "a rehearsal on the CPU"
    report = Report(options.out, f"{machine}, torch {torch.__version__}")
    rounds = [each for each in ROUNDS if any(part in options.only for part in each)]
    deadline = time.monotonic() + options.seconds
    for each in rounds:
        parts = [part for part in each if part in options.only]
        share = 1 if each == rounds[-1] else ROUNDS[each]
        run_round(parts, options.device, share * (deadline - time.monotonic()), report)
    print(f"The report is {report.path}")
    return int(set(report.outcomes.values()) != {"passed"})


if __name__ == "__main__":
    raise SystemExit(main())
