"""Shows that `make test-asan` would notice a kernel that reads out of bounds."""

import re

from support.on_host import ROW_SUM
from support.projects import ROOT, run_python, write_files, write_project

FILES = {
    "specs/ops.yaml": """\
- op : overrun
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta}
  kernel : {func : overrun, dtypes : [float32]}
""",
    "kernels/cpu/overrun.cpp": """\
namespace kernels {
template <typename T>
void overrun(const at::Tensor& x, at::Tensor& out) {
  *out.mutable_data_ptr<T>() = x.const_data_ptr<T>()[x.numel()];
}
}
""",
}


def test_a_read_past_the_end_is_caught(tmp_path):
    folder = write_files(tmp_path, FILES)
    code = f"import opwright, torch; opwright.load({str(folder)!r}).overrun(torch.ones(5))"
    assert "heap-buffer-overflow" in run_python(code).stderr


def test_a_read_past_the_end_is_caught_on_the_emulator(tmp_path):
    code = f"""
        import sys, torch
        sys.path.append({str(ROOT / "tests")!r})
        from support.on_host import load_emulated, planted
        headers = planted("loops.cuh", "first + kWidth <= span.end", "first < span.end")
        ops = load_emulated({str(write_project(tmp_path, ROW_SUM))!r}, "overread", headers)
        ops.f(torch.ones(5))
    """
    # The sanitizer's name for the fault depends on how wide a load the compiler has chosen.
    report = run_python(code).stderr
    assert "READ of size" in report
    assert re.search(r"is located 0 bytes (to the right of|after) 20-byte region", report), report
