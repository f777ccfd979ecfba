"""The cache of compiled libraries, on a library small enough to compile in an instant."""

import io
import os
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from opwright import BuildError
from opwright.base.locks import locked
from opwright.jit import recipes
from opwright.jit.precompiled import kernel_library
from opwright.jit.recipes import Target
from support.projects import ROOT, TIMEOUT, run_cli, run_python
from support.tiny import answer, recipe


def test_the_key_is_the_content(compiles):
    assert [answer("1"), answer("2"), answer("1"), compiles()] == [1, 2, 1, 2]
    assert [answer("N", ("-DN=3",)), answer("N", ("-DN=4",))] == [3, 4]


def test_a_warm_start_needs_no_compiler_and_writes_nothing(compiles, tmp_path, monkeypatch):
    kernel_library(recipe())
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert answer() == 1
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
    with pytest.raises(BuildError, match=r"`no-such-compiler` was not found\. Install g\+\+"):
        answer("2")


@pytest.mark.parametrize("name", ["library.so", "manifest.json"])
def test_a_truncated_file_is_built_again(compiles, name):
    os.truncate(kernel_library(recipe()).with_name(name), 20)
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


def test_two_builds_of_torch_and_two_processors_share_a_cache(compiles, monkeypatch):
    def libraries():
        found = [kernel_library(replace(recipe(), target=Target(name))) for name in ("A", "B")]
        for processor in ("one", "other"):
            monkeypatch.setattr(recipes, "_processor", lambda name=processor: name)
            found.append(kernel_library(recipe("1", ("-mtune=native",))))
        with monkeypatch.context() as patch:
            patch.setattr(torch, "__version__", "2.99.0")
            return [*found, kernel_library(replace(recipe(), target=Target("A")))]

    assert len(set(first := libraries())) == 5
    assert (libraries(), compiles()) == (first, 5)


@pytest.mark.parametrize("opened", ["cache", "libraries", "entry", "library"])
def test_what_others_can_write_to_is_not_trusted(compiles, monkeypatch, tmp_path, opened):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    planted, path = kernel_library(recipe("666")), kernel_library(recipe())
    shutil.copytree(planted.parent, path.parent, dirs_exist_ok=True)
    [path, *path.parents][["library", "entry", "libraries", "cache"].index(opened)].chmod(0o777)
    with monkeypatch.context() as patch:
        patch.setenv("OPWRIGHT_TRUST_CACHE", "1")
        assert kernel_library(recipe()).read_bytes() == planted.read_bytes()
    is_whole = opened in ("cache", "libraries")
    with pytest.warns(match="other users can write") if is_whole else nullcontext():
        assert answer() == 1


def test_no_umask_opens_the_cache(compiles, tmp_path):
    before = os.umask(0)
    try:
        path = kernel_library(recipe())
    finally:
        os.umask(before)
    assert not any(each.stat().st_mode & 0o022 for each in (path, *path.parents[:3]))


def test_listing_and_pruning(capsys, compiles):
    old, new, damaged = (kernel_library(recipe(value)).parent for value in "123")
    for path in (old, *old.iterdir()):
        os.utime(path, (0, time.time() - 40 * 86400))
    (damaged / "manifest.json").unlink()
    new.with_suffix(".draft").mkdir()
    assert "3 entries" in (printed := run_cli(capsys, "cache", "list")[1])
    assert f"unused for 40 day(s)  torch {torch.__version__}" in printed
    assert "removed 2 entries" in run_cli(capsys, "cache", "prune")[1]
    assert list(new.parent.iterdir()) == [new]
    with locked(new.with_suffix(".lock")):
        assert "removed 0 entries" in run_cli(capsys, "cache", "prune", "--days=0")[1]
    assert "removed 1 entries" in run_cli(capsys, "cache", "prune", "--days=0")[1]


def test_a_terminal_gets_one_passing_line(compiles, monkeypatch, caplog):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    answer()
    line = "opwright: compiling a tiny library: it is not in the cache yet ..."
    assert (sys.stderr.getvalue(), caplog.messages) == (f"\r\x1b[K{line}\r\x1b[K", [])


def test_the_log_says_why_a_library_is_compiled(compiles, monkeypatch, caplog):
    answer()
    answer()
    answer("2")
    kernel_library(recipe("3")).write_text("damaged")
    kernel_library(recipe("3"))
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    answer()
    assert [
        each.partition("a tiny library: ")[2].partition(" (")[0] for each in caplog.messages
    ] == [
        "it is not in the cache yet",
        *["the cache has it only for other sources or flags"] * 2,
        "its entry in the cache is damaged",
        "the cache does not have it for this torch, 2.99.0",
    ]


def test_a_pipe_is_told_why_a_prebuilt_library_does_not_serve(tmp_path):
    code = f"""
        import pathlib, torch
        from opwright.jit import prebuilt
        from opwright.jit.precompiled import kernel_library
        from opwright.runtime.building import native
        from support.tiny import recipe

        folder = pathlib.Path({str(tmp_path)!r})
        prebuilt.write(folder, [(recipe(), kernel_library(recipe()))])
        prebuilt.offer(folder)
        torch.__version__ = "2.99.0"
        native._load(recipe(), str)
    """
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")])
    errors = run_python(code, OPWRIGHT_CACHE_DIR=tmp_path / "cache", PYTHONPATH=path).stderr
    assert re.search("compiling a tiny library. The prebuilt .* this process has 2.99.0", errors)
