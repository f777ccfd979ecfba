"""Four gloo processes that run the checks in tests/ranks, one check at a time."""

import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Pipe, wait
from pathlib import Path

import pytest

from support.projects import ROOT, TIMEOUT


class RankGroup:
    """A failure leaves the ranks out of step, so the next check gets new processes."""

    def __init__(self, folder):
        self.folder = folder
        self._processes = {}

    def run(self, module, check):
        if not self._processes:
            self._start()
        try:
            for connection in self._processes:
                connection.send((module, check))
            self._await_reports()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for connection, process in self._processes.items():
            process.kill()
            process.wait(TIMEOUT)
            connection.close()
        self._processes = {}

    def _start(self):
        store = Path(tempfile.mkdtemp(dir=self.folder)) / "store"
        environment = {
            **os.environ,
            "KINETO_LOG_LEVEL": "6",
            "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{ROOT / 'tests'}",
        }
        for rank in "0123":
            ours, theirs = Pipe()
            with theirs:
                self._processes[ours] = subprocess.Popen(
                    [sys.executable, "-m", "ranks", store, rank, str(theirs.fileno())],
                    cwd=self.folder,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                )

    def _await_reports(self):
        """Each step has a timeout of its own, however long the earlier steps took."""
        ranks = list(self._processes)
        steps, passed = dict.fromkeys(ranks, "the imports"), 0
        while steps:
            if not (ready := wait(list(steps), TIMEOUT)):
                stuck = {ranks.index(connection): step for connection, step in steps.items()}
                pytest.fail(f"these ranks finished no step in {TIMEOUT} s: {stuck}")
            for connection in ready:
                place = f"rank {ranks.index(connection)}, in {steps[connection]}"
                try:
                    state, text = connection.recv()
                except (EOFError, ConnectionResetError):  # a check may end a rank on purpose
                    assert self._processes[connection].wait(TIMEOUT) == 0, f"{place}, has crashed"
                    del steps[connection]
                    continue
                if state == "started":
                    steps[connection] = text
                else:
                    assert state == "passed", f"{place}:\n{text}"
                    del steps[connection]
                    passed += 1
        assert passed
        if passed < len(ranks):
            self.stop()
