"""Loads a library so that CPU tensors go to its CUDA kernels, which tests/cuda/host emulates."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import pytest

import opwright
from opwright.base.op_table import Formula
from opwright.runtime import library
from opwright.runtime.building.sources import SourceReader
from support.projects import ROOT, entry

HOST = ROOT / "tests" / "cuda" / "host"
ROW_SUM = entry(
    "x - sum(x, over=n)", dtypes="float32", more='infer_meta : {axes : "... n -> ... n"}'
)


def planted(name, right, wrong):
    """A header of tensor formulas, with a fault in it."""
    path = f"include/opwright/tensor/cuda/{name}"
    text = (ROOT / "codegen" / "opwright" / path).read_text()
    assert text.count(right) == 1
    return {path: text.replace(right, wrong)}


def emulator_files():
    return {str(path.relative_to(HOST)): path.read_text() for path in HOST.rglob("*.*")}


def _without_nestings(op):
    """A call would plan for one of the CPU's, whose operands may differ from the GPU's."""
    has_some = isinstance(op.kernel, Formula) and op.kernel.nestings
    return replace(op, kernel=replace(op.kernel, nestings=())) if has_some else op


@contextmanager
def emulating(headers=None, edit=lambda source: source):
    """A library that is loaded inside gets emulated. `headers` take the place of Opwright's own,
    and `edit` may change each source."""
    real_read, real_register = SourceReader.read, library.register

    def cuda_as_cpu(reader, op):
        if not (cuda := (sources := real_read(reader, op)).get("cuda")):
            return sources
        unit = f"{op.name}_on_host.cpp"
        files = {**cuda.files, **emulator_files(), **(headers or {})}
        files[unit] = f'#include "{cuda.units[0]}"\n'
        host = replace(cuda, device="cpu", units=(unit,), files=files)
        return dict.fromkeys(("cpu", "cuda"), edit(replace(host, flags=(*cuda.flags, "-O1"))))

    def register(package, file, ops, *others, **options):
        return real_register(package, file, [*map(_without_nestings, ops)], *others, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SourceReader, "read", cuda_as_cpu)
        patch.setattr(library, "register", register)
        yield


def load_emulated(folder, package, headers=None):
    with emulating(headers):
        loaded = opwright.load(folder, package=package)
    sources = library.kernel_sources(package, "cuda")
    assert (formulas := [source for source in sources if source.is_formula])
    assert all(source.device == "cpu" for source in formulas)
    assert all("/cuda/" in source.files[source.units[0]] for source in formulas)
    return loaded


@cache
def emulated_library():
    return load_emulated(ROOT, "emulated")
