"""Says what is being compiled, and why: on one passing line of a terminal, or else in the log."""

import logging
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_activities: list[str] = []


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _redraw() -> None:
    if _is_terminal():
        line = f"opwright: {'; '.join(_activities)} ..." if _activities else ""
        sys.stderr.write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
        sys.stderr.flush()


@contextmanager
def showing(activity: str, *, stays: bool = False) -> Iterator[None]:
    """With `stays`, a terminal keeps the message too, and whole."""
    if stays or not _is_terminal():
        # Python prints no lower level for a program that has not set up its logging.
        logging.getLogger("opwright").warning("opwright: %s", activity)
        yield
        return
    with _lock:
        _activities.append(activity)
        _redraw()
    try:
        yield
    finally:
        with _lock:
            _activities.remove(activity)
            _redraw()
