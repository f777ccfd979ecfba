"""Where Opwright keeps what it makes. What it finds there is run, so it must be safe to trust."""

import grp
import os
import pwd
import stat
import tempfile
import warnings
from functools import cache
from pathlib import Path

from opwright.errors import BuildError

LIBRARIES, PACKAGES = "libraries", "packages"


def _is_shared_on_purpose() -> bool:
    return os.environ.get("OPWRIGHT_TRUST_CACHE", "0") not in ("", "0")


@cache
def _is_private_group(gid: int) -> bool:
    """Many systems give each user a group of their own, and let it write to all their files."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid != 0 and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def others_can_write(path: Path) -> bool:
    """False for a path that does not exist, and in a cache that is shared on purpose."""
    try:
        status = path.stat()
    except OSError:
        return False
    by_group = status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid)
    is_open = status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH or by_group
    return bool(is_open) and not _is_shared_on_purpose()


def permissions(mode: int) -> int:
    """`mode` for something new in the cache, so that no umask can open it to others."""
    return mode if _is_shared_on_purpose() else mode & ~0o022


def named_cache() -> Path:
    if chosen := os.environ.get("OPWRIGHT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "opwright"


def is_trusted(root: Path) -> bool:
    return not any(map(others_can_write, (root, root / LIBRARIES, root / PACKAGES)))


def cache_root() -> Path:
    """The named cache, or a private one in its place if other users can write to it."""
    if is_trusted(root := named_cache()):
        return root
    private = Path(tempfile.gettempdir(), f"opwright-cache-{os.geteuid()}")
    advice = (
        f"other users can write to the cache {root}, so it is not trusted. Make it yours with "
        "`chmod -R go-w`, or set OPWRIGHT_TRUST_CACHE=1 if you trust them all"
    )
    private.mkdir(0o700, exist_ok=True)
    if private.is_symlink() or not is_trusted(private):
        raise BuildError(advice)
    warnings.warn(f"{advice}. Until then, {private} takes its place.", stacklevel=1)
    return private


def made_cache_folder(name: str) -> Path:
    """LIBRARIES or PACKAGES, which exists afterwards."""
    (root := cache_root()).mkdir(permissions(0o777), parents=True, exist_ok=True)
    # The writer of packages follows the umask, so others are kept out of that folder altogether.
    is_private = name == PACKAGES and not _is_shared_on_purpose()
    (root / name).mkdir(0o700 if is_private else permissions(0o777), exist_ok=True)
    return root / name
