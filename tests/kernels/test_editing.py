"""Mistakes and edits in a library's hand-written files."""

import os
import subprocess

import pytest
import torch

import opwright
from support.projects import TIMEOUT, write_files

SPEC = """\
- op : f
  args : (Tensor x, int n = 1)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta}
  kernel : {KERNEL, dtypes : [float32]}
"""
CPP = """\
#include <opwright/function.h>
#include "value.h"

namespace kernels {

template <typename T>
void f(const at::Tensor& x, int64_t n, at::Tensor& out) { out.fill_(VALUE + linked()); }

}
"""


def test_a_wrong_signature_points_at_the_users_file(ops, tmp_path):
    files = {
        "specs/ops.yaml": SPEC.replace("KERNEL", "func : f"),
        "kernels/cpu/mine.cpp": CPP.replace("int64_t n", "int n"),
        "kernels/value.h": "#define VALUE 1\nint linked();",
    }
    library = opwright.load(write_files(tmp_path, files), package="mistaken")
    with pytest.raises(opwright.BuildError) as raised:
        library.f(torch.ones(1))
    first = next(line for line in str(raised.value).splitlines() if "error" in line)
    assert first.startswith("kernels/cpu/mine.cpp:7:")
    assert "void f(const at::Tensor& x, int64_t n, at::Tensor& out)" in first


def test_an_edited_header_with_an_old_date_odd_paths_and_a_linked_library(ops, tmp_path):
    settings = 'include-dirs = ["../a $dir"]\nlibraries = ["mine"]\nlibrary-dirs = ["../a $dir"]'
    files = {
        "project/pyproject.toml": f"[tool.opwright]\n{settings}",
        "project/specs/ops.yaml": SPEC.replace("KERNEL", "func : f"),
        "project/kernels/cpu/a space.cpp": CPP,
        "a $dir/mine.cpp": "int linked() { return 10; }",
    }
    write_files(tmp_path, files)
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "mine.cpp", "-o", "libmine.so"]
    subprocess.run(command, cwd=tmp_path / "a $dir", check=True, timeout=TIMEOUT)
    for value in (1, 2):
        write_files(tmp_path, {"a $dir/value.h": f"#define VALUE {value}\nint linked();"})
        os.utime(tmp_path / "a $dir" / "value.h", (0, 0))
        assert (
            opwright.load(tmp_path / "project", package="relinked").f(torch.ones(1)) == 10 + value
        )


def test_an_edited_python_kernel_is_reloaded(ops, tmp_path):
    write_files(tmp_path, {"specs/ops.yaml": SPEC.replace("KERNEL", 'python : "mine:f"')})
    for value in (1, 2):
        write_files(tmp_path, {"python/mine.py": f"def f(x, n):\n    return x * {value}"})
        os.utime(tmp_path / "python" / "mine.py", (0, 0))
        assert opwright.load(tmp_path, package="reimported").f(torch.ones(1)) == value
    assert not list(tmp_path.rglob("*.pyc"))


@pytest.mark.parametrize(
    ("kernel", "files", "message"),
    [
        ("func : f", {}, "absent::f has no kernel"),
        (
            'python : "mine:f"',
            {"python/mine.py": "f = print"},
            "absent::f has no usable `infer_meta`",
        ),
    ],
)
def test_what_is_allowed_to_be_missing_raises_when_called(ops, tmp_path, kernel, files, message):
    spec = SPEC.replace("KERNEL", kernel).replace("Unchanged", "Unknown")
    with pytest.warns(UserWarning, match="not built in"):
        library = opwright.load(
            write_files(tmp_path, {"specs/ops.yaml": spec, **files}), "absent", allow_missing=True
        )
    with pytest.raises(NotImplementedError, match=message):
        library.f(torch.ones(1))
