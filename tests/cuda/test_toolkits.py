"""Finding nvcc, and what a CUDA build is keyed on. Scripts stand in for the toolkits."""

import sys
from dataclasses import replace

import pytest
import torch

from opwright.errors import BuildError
from opwright.jit import cache, cuda_toolkit, prebuilt, toolchain
from opwright.jit.recipes import Recipe, Target

RECIPE = Recipe("f-cuda", "f", {"f.cu": ""}, ("f.cu",), (), target=Target("sm_80"), cuda=True)


def toolkit(home, version, top=""):
    (home / "bin").mkdir(parents=True)
    (nvcc := home / "bin" / "nvcc").write_text(
        f'#!/bin/sh\necho "release, V{version}"\n'
        f'echo "#$ _HERE_={home}/bin" >&2\necho "#$ TOP={home}/bin/../{top}" >&2\n'
    )
    nvcc.chmod(0o755)
    return home


@pytest.fixture(autouse=True)
def with_cuda_12(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)


def test_condas_nvcc_is_called_where_it_lies(monkeypatch, tmp_path):
    home = toolkit(tmp_path / "env", "12.9.1", "targets/x86_64-linux")
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=":")
    found = cuda_toolkit.find_toolkit()
    assert (found.nvcc, found.top) == (home / "bin" / "nvcc", home / "targets" / "x86_64-linux")


def test_pips_nvcc_is_preferred_to_one_of_another_major_version(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    monkeypatch.setenv("PATH", str(toolkit(tmp_path / "old", "11.8.0") / "bin"), prepend=":")
    with pytest.raises(BuildError, match=r"is of CUDA 11\.8\.0, and torch was built with CUDA 99"):
        cuda_toolkit.find_toolkit()
    home = toolkit(tmp_path / "site" / "nvidia" / "cu99", "99.1.0")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    assert cuda_toolkit.find_toolkit().home == home
    assert "-l:libcudart.so.99" in cuda_toolkit.find_toolkit().link_flags


def test_each_nvcc_has_its_own_cache_entry_and_none_is_needed_to_load(monkeypatch, tmp_path):
    def built_with(home, binary):
        monkeypatch.setenv("CUDA_HOME", str(home))
        return cache.cached_library(RECIPE, lambda _: (binary, "")).read_bytes()

    first, second = toolkit(tmp_path / "a", "12.4.1"), toolkit(tmp_path / "b", "12.8.0")
    assert [built_with(first, b"1"), built_with(second, b"2")] == [b"1", b"2"]
    assert [built_with(first, b"3"), built_with(tmp_path / "nothing", b"4")] == [b"1", b"2"]


@pytest.mark.parametrize("compiler", ["g++", "env g++ -m64"])
def test_nvcc_uses_the_compiler_that_cxx_names(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("CC", "another")
    assert set(toolchain._flags_for_this_compiler(RECIPE)) == {"-ccbin=g++", "-std=c++20"}


def test_a_wheel_needs_only_the_architectures_of_the_visible_gpus(monkeypatch, tmp_path):
    (binary := tmp_path / "library.so").write_bytes(b"1")
    prebuilt.write(tmp_path, [(RECIPE, binary)])
    monkeypatch.setattr(prebuilt, "_records", {})
    prebuilt.offer(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    listed = replace(RECIPE, target=Target("sm_75 sm_80 sm_90"))
    for capability, fits in (((8, 6), True), ((9, 0), False)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, own=capability: own)
        assert bool(prebuilt.find(listed)[0]) == fits
