"""Runs all that needs a GPU, and writes one report. It installs nothing, and needs no network."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
FEATURES = "tests/gpu/features_check.py"
LIBRARIES = {
    ".": "opwright_ops",
    "tests/fixtures/tensors": "tensor_ops",
    "benchmarks/library": "bench_ops",
}
PARTS = ("build", "features", "ops", "sanitizer", "bench")
LAST_LINES = 150


def commands_of(part, device):
    """Those of one part. They run side by side."""
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--device={device}"]
    if part == "build":
        build = [sys.executable, "-m", "opwright", "build", "--no-stages", f"--device={device}"]
        return [[*build, folder, f"--package={name}"] for folder, name in LIBRARIES.items()]
    if part == "features":
        return [[*pytest, "-n4" if device == "cuda" else "-n0", FEATURES]]
    if part == "ops":
        emulated = "not cuda_on_host"
        return [
            [*pytest, "-nauto", "--maxprocesses=14", "-k", emulated, "tests/ops", "tests/formulas"]
        ]
    if part == "sanitizer":
        subset = [*pytest, "-n0", FEATURES, "-k", "tensor_formulas or multiply or rms_norm"]
        tools = ("memcheck", "racecheck", "synccheck")
        return [[sanitizer(), f"--tool={tool}", "--error-exitcode=9", *subset] for tool in tools]
    groups = ["calls", "kernels"]
    return [[sys.executable, "benchmarks/run.py", f"--device={device}", "--only", *groups]]


def sanitizer():
    name = "compute-sanitizer"
    return shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")


def run_part(part, options, deadline):
    """Return its outcome, and the files that have its output."""
    if part == "sanitizer" and not (options.device == "cuda" and sanitizer()):
        return "not run: it needs a GPU and compute-sanitizer", []
    if time.monotonic() >= deadline:
        return "not run: no time was left", []
    # torch's allocator would hide a read past the end of a tensor.
    own = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if part == "sanitizer" else {}
    commands = commands_of(part, options.device)
    logs = [options.out / f"{part}{number}.log" for number in range(len(commands))]
    processes = []
    for command, log in zip(commands, logs, strict=True):
        with log.open("w") as file:
            settings = {"stdout": file, "stderr": file, "cwd": ROOT, "env": os.environ | own}
            processes.append(subprocess.Popen(command, start_new_session=True, **settings))
    try:
        codes = [each.wait(max(deadline - time.monotonic(), 0)) for each in processes]
    except subprocess.TimeoutExpired:
        return "stopped: no time was left", logs
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return "failed" if any(codes) else "passed", logs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--seconds", type=int, default=590, help="for all parts together")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. Add `--device cpu` to rehearse without one.")

    os.environ.setdefault("OPWRIGHT_CACHE_DIR", str(ROOT / "build" / "cache"))
    options.out.mkdir(parents=True, exist_ok=True)
    machine = torch.cuda.get_device_name() if options.device == "cuda" else "a rehearsal on the CPU"
    table = [
        f"# {machine}, torch {torch.__version__}",
        "",
        "| Part | Outcome | Seconds |",
        "|---|---|---|",
    ]
    details, outcomes, deadline = [], [], time.monotonic() + options.seconds
    for part in (each for each in PARTS if each in options.only):
        start = time.monotonic()
        outcome, logs = run_part(part, options, deadline)
        outcomes.append(outcome)
        table.append(f"| {part} | {outcome} | {time.monotonic() - start:.0f} |")
        print(table[-1], flush=True)
        for log in logs:
            lines = log.read_text(errors="replace").splitlines()[-LAST_LINES:]
            details += ["", f"## {log.name}", "", "```text", *lines, "```"]
        (report := options.out / "report.md").write_text("\n".join([*table, *details, ""]))
    print(f"The report is {report}")
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    raise SystemExit(main())
