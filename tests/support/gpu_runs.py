"""Plugins for a run on a GPU, which may be cut short, and whose context a test may end."""

import os

import pytest


class FailuresAtOnce:
    def __init__(self, config):
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\n____ {report.nodeid}\n{report.longreprtext}")


class FreshContexts:
    """After a device-side assertion, each later test would fail. So the worker exits."""

    is_dead = False

    def pytest_runtest_logstart(self):
        if self.is_dead and os.environ.get("PYTEST_XDIST_WORKER"):
            os._exit(1)  # xdist reports this test as crashed, and then runs it on another worker

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self):
        import torch

        yield
        self.is_dead = True
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.is_dead = False
