"""AOTInductor packages."""

import pytest
import torch

import opwright
from support.deployment import Calling, everything, writing
from support.nested import tensors_in
from support.projects import output_of, write_files, write_project
from support.tensors import assert_same

# Each compiles for half a minute. The short suite has the package of docs/deployment.md.
pytestmark = pytest.mark.long


def packaged(model, inputs, path):
    exported = torch.export.export(model, inputs)
    return torch._inductor.aoti_compile_and_package(exported, package_path=str(path))


def test_a_package_of_formulas_needs_no_opwright(ops, tensor_ops, serving, tmp_path):
    model, make = everything(ops, tensor_ops)

    def forward(x, weight, label):
        return *tensors_in(model(x, weight, label)), *writing(serving)(x.float(), x.float().cos())

    inputs, path = make(4), tmp_path / "model.pt2"
    packaged(Calling(forward), inputs, path)
    torch.save((inputs, forward(*inputs)), tmp_path / "case.pt")
    code = f"""
        import sys, torch
        sys.modules["opwright"] = None
        inputs, expected = torch.load({str(tmp_path / "case.pt")!r})
        found = torch._inductor.aoti_load_package({str(path)!r})(*inputs)
        torch.testing.assert_close(found, expected)
        print(len(found))
    """
    assert output_of(code) == "13"


def test_a_reduction_may_write_to_two_inputs(serving, tmp_path):
    def forward(x, residual, weight):
        serving.add_rms_norm(x, residual, weight)
        return x * 2

    given = torch.randn(4, 8), torch.randn(4, 8), torch.randn(8)
    ours, theirs = ([x.clone() for x in given] for _ in range(2))
    loaded = torch._inductor.aoti_load_package(
        packaged(Calling(forward), given, tmp_path / "m.pt2")
    )
    assert_same((loaded(*ours), ours), (forward(*theirs), theirs))


def test_an_empty_list_stays_one(tmp_path):
    spec = """
        - op : f
          args : (Tensor x, IntArray sizes, float[] reals)
          output : Tensor(out)
          infer_meta : {axes : "... -> ..."}
          kernel : {python : 'k:f'}
    """
    code = "def f(x, sizes, reals): return x + (sizes == []) + (reals == [])"
    folder = write_files(write_project(tmp_path, spec), {"python/k.py": code})
    library, x = opwright.load(folder, package="empty_lists"), torch.zeros(2)
    path = packaged(Calling(lambda x: library.f(x, [], [])), (x,), tmp_path / "model.pt2")
    assert_same(torch._inductor.aoti_load_package(path)(x), x + 2)
