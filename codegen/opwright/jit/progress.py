"""One line on a terminal that says what is being compiled. Logs and pipes get nothing."""

import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_activities: list[str] = []


def _redraw() -> None:
    if sys.stderr is None or not sys.stderr.isatty():
        return
    line = f"opwright: {'; '.join(_activities)} ..." if _activities else ""
    sys.stderr.write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
    sys.stderr.flush()


@contextmanager
def showing(activity: str) -> Iterator[None]:
    with _lock:
        _activities.append(activity)
        _redraw()
    try:
        yield
    finally:
        with _lock:
            _activities.remove(activity)
            _redraw()
