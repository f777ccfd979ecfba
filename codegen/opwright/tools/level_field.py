"""A process in which no side of a comparison pays for page faults."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

#: malloc then keeps the memory that is freed. It reads these when the process starts.
LEVEL_FIELD = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**36),
    "OPWRIGHT_HUGE_PAGES": "0",
}


def is_level() -> bool:
    return LEVEL_FIELD.items() <= os.environ.items()


def run_on_level_field(arguments: Sequence[str]) -> int:
    """Run the `opwright` command in such a process, and print what it prints."""
    start = f"import runpy, sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
    start += "runpy.run_module('opwright', run_name='__main__')"
    errors = None if sys.stderr.isatty() else subprocess.PIPE
    command, environment = [sys.executable, "-c", start, *arguments], os.environ | LEVEL_FIELD
    with tempfile.TemporaryFile("w+") as printed:
        with subprocess.Popen(
            command, env=environment, stdout=printed, stderr=errors, text=True
        ) as child:
            sys.stderr.writelines(child.stderr or ())
        printed.seek(0)
        print(printed.read(), end="")
    if child.returncode < 0:
        print(f"error: the process died of signal {-child.returncode}", file=sys.stderr)
    return int(child.returncode != 0)
