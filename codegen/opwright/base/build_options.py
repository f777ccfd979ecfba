"""What a library adds to the build of its hand-written kernels."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BuildOptions:
    """For one device. Relative paths start at the project's folder."""

    sources: tuple[str, ...] = ()
    include_dirs: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()
