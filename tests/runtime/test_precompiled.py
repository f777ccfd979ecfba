"""torch's headers are compiled once, beside the runtime, and formulas then build on them."""

import os
from dataclasses import replace

import pytest

from opwright.jit.precompiled import compile_kernel, compile_with_headers
from opwright.runtime.building.recipes import kernel_recipe
from opwright.runtime.library import kernel_sources
from support.tiny import recipe


@pytest.mark.slow
def test_headers_are_used_where_they_can_be_and_change_nothing(ops, tmp_path, monkeypatch):
    log, refusing, compiler = tmp_path / "log", tmp_path / "refusing", tmp_path / "g++"
    compiler.write_text(
        "#!/bin/sh\n"
        f'case "$*" in *"-include headers"*) [ -e {refusing} ] && exit 1;; esac\n'
        f'exec {os.environ.get("CXX", "c++")} -H "$@" 2>> {log}\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "a $cache: here"))
    (source,) = (each for each in kernel_sources(ops.__name__, "cpu") if each.op == "silu")
    kernel = kernel_recipe(source)

    def built(kernel):
        """With whether it had to read at::vec's header."""
        log.write_text("")
        return compile_kernel(kernel)[0], "ATen/cpu/vec/vec_base.h" in log.read_text()

    compile_with_headers(recipe(), kernel)
    binary, has_read = built(kernel)
    assert not has_read
    assert built(replace(kernel, flags=(*kernel.flags, "-DOTHER_FLAGS"))) == (binary, True)
    refusing.touch()
    assert built(kernel) == (binary, True)
