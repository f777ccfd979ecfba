"""Virtual environments that borrow this one's packages, but not Opwright."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

from support.projects import TIMEOUT

SITE = Path(sysconfig.get_path("purelib"))


class Environment:
    def __init__(self, folder, without=()):
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        for path in SITE.iterdir():
            if "opwright" not in path.name and not path.name.startswith(("__pycache__", *without)):
                (self.site / path.name).symlink_to(path)

    def borrow_opwright(self):
        """The checkout's, with its entry points."""
        for path in SITE.glob("*opwright*"):
            (self.site / path.name).symlink_to(path)

    def run(self, command, folder=None, *, status=0, **variables):
        """A shell command, outside the checkout. Returns all that it printed."""
        path = os.pathsep.join([str(self.bin), sysconfig.get_path("scripts"), os.environ["PATH"]])
        environment = {**os.environ, "PATH": path, "PYTHONPATH": "", **variables}
        environment |= {"PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        process = subprocess.run(
            ["/bin/sh", "-ec", command],
            cwd=folder or self.bin.parent,
            env={name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT,
            check=False,
        )
        assert process.returncode == status, process.stdout
        return process.stdout

    def pip(self, arguments, folder=None, **options):
        verb, _, rest = arguments.partition(" ")
        flags = "--no-deps --no-build-isolation" + " --force-reinstall --no-compile" * (
            verb == "install"
        )
        return self.run(f"python -m pip {verb} {flags} {rest}", folder, **options)
