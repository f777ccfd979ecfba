"""Runs the probes of our patches, and remembers their answers for each build of torch.

They run in a process of their own, since their answers are needed in the middle of a trace.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from opwright.base.locks import locked
from opwright.jit import locations, progress, torch_build

#: Starts each line on which the probes' process gives an answer.
ANSWER = "opwright-probe: "
_SECONDS = 900

#: For each probe that this process has asked for, what went wrong. Empty if nothing did.
_faults: dict[str, str] = {}


def run_probes(names: Sequence[str]) -> dict[str, str]:
    command = [sys.executable, "-m", "opwright.runtime.probes", *names]
    # The settings of a user's own compilations must not turn off what is probed.
    prefixes = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE_")
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(prefixes) or name == "TORCHINDUCTOR_CACHE_DIR"
    }
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "OPWRIGHT_TRUST_TORCH": "1"}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return dict.fromkeys(names, f"its probe did not run: {error}")
    lines = (each for each in done.stdout.splitlines() if each.startswith(ANSWER))
    answers = dict(json.loads(each.removeprefix(ANSWER)) for each in lines)
    last_words = done.stderr.strip().rpartition("\n")[2]
    return {name: answers.get(name, f"its probe died: {last_words}") for name in names}


def _record() -> Path:
    """Return the file that lists the probes which have passed, for this torch and these patches."""
    runtime = Path(__file__).parents[1]
    paths = sorted([runtime / "probes.py", *runtime.glob("[ad]*/*.py")])  # adapters, distributed
    digest = hashlib.sha256(torch_build.build_identity().encode())
    digest.update(b"".join(each.read_bytes() for each in paths))
    return locations.cache_root() / locations.LIBRARIES / f"probes-{digest.hexdigest()[:24]}.json"


def _passed(record: Path) -> set[str]:
    with suppress(OSError, ValueError, TypeError):
        return set() if locations.others_can_write(record) else set(json.loads(record.read_bytes()))
    return set()


def probe_and_record(names: Sequence[str], *, again: bool = False) -> dict[str, str]:
    """A failure is not recorded, since its cause may be a missing compiler or a full disk."""
    record = _record()
    with ExitStack() as stack:
        if again or not _passed(record).issuperset(names):
            with suppress(OSError):  # the cache may be read-only
                locations.made_cache_folder(locations.LIBRARIES)
                stack.enter_context(locked(record.with_suffix(".lock")))
        passed, faults = _passed(record), {}
        if unknown := [name for name in names if again or name not in passed]:
            with progress.showing(f"testing its patches on torch {torch.__version__}"):
                faults = run_probes(unknown)
            passed = passed.difference(faults) | {name for name in faults if not faults[name]}
            with suppress(OSError):
                record.write_text(json.dumps(sorted(passed)), encoding="utf-8")
                record.chmod(locations.permissions(0o666))
    return {name: faults.get(name, "") for name in names}


def remembered_faults(names: Sequence[str]) -> dict[str, str]:
    if unknown := [name for name in names if name not in _faults]:
        _faults.update(probe_and_record(unknown))
    return {name: _faults[name] for name in names}
