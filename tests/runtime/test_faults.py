"""Builds that run at once, are killed, are interrupted, or find the disk full."""

import errno
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from opwright import BuildError
from opwright.jit import cache
from opwright.jit.locations import cache_root
from support.projects import TIMEOUT
from support.tiny import answer

# A fork has torch imported already, so its whole life is the build.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def start(compiles, monkeypatch, tmp_path):
    """Starts a process that exits with a library's answer. It leads a process group of its own."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    started = []

    def build(*arguments):
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.exit(answer(*arguments))

    def launch(*arguments):
        started.append(multiprocessing.get_context("fork").Process(target=build, args=arguments))
        started[-1].start()
        os.setpgid(started[-1].pid, started[-1].pid)
        return started[-1]

    yield launch
    (tmp_path / "hold").unlink(missing_ok=True)
    for process in started:
        process.kill()


def status_of(process):
    process.join(TIMEOUT)
    return process.exitcode


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def leftovers(tmp_path):
    return [*cache_root().glob("libraries/*.*"), *tmp_path.glob("opwright-build-*")]


def test_eight_ranks_compile_once(start, compiles):
    ranks = [start("7") for _ in range(8)]
    assert (list(map(status_of, ranks)), compiles()) == ([7] * 8, 1)


def test_processes_with_one_name_and_other_flags_get_their_own(start):
    ranks = [start("N", (f"-DN={number}",)) for number in (3, 4, 3, 4)]
    assert list(map(status_of, ranks)) == [3, 4, 3, 4]


def test_after_a_compile_error_no_process_gets_the_previous_binary(start, capfd):
    assert status_of(start("7")) == 7
    assert list(map(status_of, [start("undeclared") for _ in range(3)])) == [1] * 3
    assert capfd.readouterr().err.count("BuildError: the compiler") == 3


@pytest.mark.parametrize("kind", [signal.SIGKILL, signal.SIGTERM])
def test_waiters_outlive_a_killed_build_and_compile_once(start, compiles, tmp_path, kind):
    (tmp_path / "hold").touch()
    builder = start("7")
    wait_for(compiles)
    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(answer, "7") for _ in range(4)]
        os.kill(builder.pid, kind)
        (tmp_path / "hold").unlink()
        assert [waiter.result(TIMEOUT) for waiter in waiters] == [7] * 4
    assert (status_of(builder), compiles()) == (-kind, 2)


@pytest.mark.long
def test_twenty_builds_killed_at_random_moments(start, tmp_path):
    answer("100")
    began = time.monotonic()
    assert status_of(start("101")) == 101
    seconds, seeded, killed = time.monotonic() - began, random.Random(0), 0
    while killed < 20:
        builder = start(value := str(seeded.getrandbits(30)))
        time.sleep(seeded.uniform(0, seconds))
        seeded.choice([os.kill, os.killpg])(builder.pid, signal.SIGKILL)
        killed += status_of(builder) == -signal.SIGKILL
        assert answer(value) == int(value)
    # The next build sweeps up, once the compilers of the killed ones have ended.
    wait_for(lambda: answer(str(seeded.getrandbits(30))) and not list(tmp_path.glob("*/include")))
    assert not list(cache_root().glob("libraries/*.draft"))


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_an_interrupted_build_leaves_nothing(start, compiles, tmp_path, send):
    (tmp_path / "hold").touch()
    builder = start("7")
    wait_for(compiles)
    send(builder.pid, signal.SIGINT)
    assert status_of(builder) == 1
    assert (leftovers(tmp_path), list(cache_root().glob("libraries/*"))) == ([], [])


@pytest.mark.parametrize("name", ["library.so", "manifest.json"])
def test_a_full_disk_leaves_nothing(start, monkeypatch, tmp_path, name):
    def write_half(path, data, write=cache._write):
        write(path, data[: len(data) // 2] if path.name == name else data)
        if path.name == name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(cache, "_write", write_half)
        with pytest.raises(BuildError, match=r"No space left.*opwright cache prune"):
            answer("7")
    assert (leftovers(tmp_path), list(cache_root().glob("libraries/*"))) == ([], [])
    assert answer("7") == 7
