"""Loads a library so that CPU tensors go to its CUDA kernels, with only the launch replaced."""

from dataclasses import replace
from functools import cache

import pytest

import opwright
from opwright.runtime import library
from opwright.runtime.sources import SourceReader
from support.projects import ROOT

HOST = ROOT / "tests" / "cuda" / "host"


@cache
def emulated_library():
    shims = {str(path.relative_to(HOST)): path.read_text() for path in HOST.rglob("*.cuh")}
    real_read = SourceReader.read

    def cuda_as_cpu(reader, op):
        if not (cuda := real_read(reader, op).get("cuda")):
            return {}
        files = {**cuda.files, **shims, "host.cpp": f'#include "{cuda.units[0]}"\n'}
        host = replace(cuda, device="cpu", units=("host.cpp",), files=files)
        return dict.fromkeys(("cpu", "cuda"), replace(host, flags=(*cuda.flags, "-O1")))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SourceReader, "read", cuda_as_cpu)
        package = opwright.load(ROOT, package="emulated")
    sources = library.kernel_sources("emulated", "cpu")
    assert sources
    assert all("/cuda/" in source.files["host.cpp"] for source in sources)
    return package
