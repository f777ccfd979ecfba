"""What page faults cost: the other groups leave them out, and this one shows them."""

import os
import subprocess
import sys
from collections.abc import Iterator

from measure import Row
from opwright.tools.level_field import LEVEL_FIELD as LEVEL_FIELD

_TIMING = """
import timeit, torch, opwright_ops
x = torch.randn(2**24)
print(min(timeit.repeat(lambda: opwright_ops.silu(x), number=1, repeat=10)))
"""


def _seconds(setting: str) -> float:
    usual = {name: value for name, value in os.environ.items() if name not in LEVEL_FIELD}
    environment = usual | {"OPWRIGHT_HUGE_PAGES": setting}
    command = [sys.executable, "-c", _TIMING]
    return float(subprocess.check_output(command, env=environment, timeout=600))


def huge_pages(device: str) -> Iterator[Row]:
    if device == "cpu":
        ours, peer = zip(*((_seconds("1"), _seconds("0")) for _ in range(3)), strict=True)
        yield Row("huge pages", "silu, 16M float32", "small pages", "speed", 0, ours, peer)
