"""Locks that the system releases when their holder is killed."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _is_current(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Excludes other processes and threads. Without `wait`, it may raise BlockingIOError.

    The file exists only while the lock is held, or after its holder was killed.
    """
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if not _is_current(descriptor, path):
                continue  # the last holder has removed it
            try:
                yield descriptor
            finally:
                path.unlink(missing_ok=True)
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may hold the file open
            return
        finally:
            os.close(descriptor)
