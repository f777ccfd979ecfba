import os

import pytest


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Gives an empty cache, and counts compiler runs. They stall while the file `hold` exists."""
    log, compiler = tmp_path / "log", tmp_path / "g++"
    compiler.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *main.cpp*) echo >> {log}\n'
        f"  while [ -e {tmp_path}/hold ]; do sleep 0.05; done;; esac\n"
        f'exec {os.environ.get("CXX", "c++")} "$@"\n'
    )
    compiler.chmod(0o755)
    log.touch()
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "a $cache: here"))
    return lambda: len(log.read_text())
