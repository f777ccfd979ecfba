"""The cache of compiled libraries, on a library small enough to compile in an instant."""

import ctypes
import io
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from opwright import BuildError
from opwright.runtime.cache import cached_library
from opwright.runtime.toolchain import Recipe
from support.projects import TIMEOUT, python_command


def recipe(value="1", flags=()):
    files = {
        "main.cpp": '#include "value.h"\nextern "C" int answer() { return VALUE; }\n',
        "value.h": f"#define VALUE {value}\n",
    }
    return Recipe("tiny", "a tiny library", files, ("main.cpp",), flags)


def answer(*arguments):
    return ctypes.CDLL(str(cached_library(recipe(*arguments)))).answer()


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Gives an empty cache, and counts compiler runs. They stall while the file `hold` exists."""
    log, compiler = tmp_path / "log", tmp_path / "g++"
    compiler.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *main.cpp*) echo >> {log};; esac\n'
        f"while [ -e {tmp_path}/hold ]; do sleep 0.05; done\n"
        f'exec {os.environ.get("CXX", "c++")} "$@"\n'
    )
    compiler.chmod(0o755)
    log.touch()
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "a $cache: here"))
    return lambda: len(log.read_text())


def test_the_key_is_the_content(compiles):
    assert [answer("1"), answer("2"), answer("1"), compiles()] == [1, 2, 1, 2]
    assert [answer("N", ("-DN=3",)), answer("N", ("-DN=4",))] == [3, 4]


def test_a_warm_start_needs_no_compiler_and_writes_nothing(compiles, tmp_path, monkeypatch):
    cached_library(recipe())
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert answer() == 1
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    with pytest.raises(BuildError, match=r"`no-such-compiler` was not found\. Install g\+\+"):
        answer("2")


@pytest.mark.parametrize("name", ["library.so", "manifest.json"])
def test_a_truncated_file_is_built_again(compiles, name):
    os.truncate(cached_library(recipe()).with_name(name), 20)
    assert (answer(), compiles()) == (1, 2)


def test_every_waiter_sees_a_compile_error_and_a_retry_works(compiles):
    with ThreadPoolExecutor(2) as pool:
        attempts = [pool.submit(answer, "undeclared") for _ in range(2)]
        assert all("undeclared" in str(attempt.exception(TIMEOUT)) for attempt in attempts)
    assert answer() == 1


def test_a_cache_that_cannot_be_written_says_what_to_do(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "log" / "below a file"))
    with pytest.raises(BuildError, match="set OPWRIGHT_CACHE_DIR"):
        answer()


def test_waiters_outlive_a_killed_build_and_compile_once(compiles, tmp_path):
    (tmp_path / "hold").touch()
    code = f"""
        from opwright.runtime.cache import cached_library
        from opwright.runtime.toolchain import Recipe
        cached_library({recipe()!r})
    """
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with (
        subprocess.Popen(python_command(code), env=environment) as builder,
        ThreadPoolExecutor() as pool,
    ):
        try:
            deadline = time.monotonic() + TIMEOUT
            while not compiles() and builder.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
            waiters = [pool.submit(answer) for _ in range(4)]
        finally:
            builder.kill()
            (tmp_path / "hold").unlink()
        assert [waiter.result(TIMEOUT) for waiter in waiters] == [1] * 4
    assert (builder.returncode, compiles()) == (-signal.SIGKILL, 2)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only(compiles, monkeypatch, terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", Stream())
    answer()
    shown = "\r\x1b[Kopwright: compiling a tiny library ...\r\x1b[K"
    assert sys.stderr.getvalue() == shown * terminal
