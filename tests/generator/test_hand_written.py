"""Mistakes in entries that are not formulas."""

import os
import subprocess

import pytest

from opwright.base.conditions import parse_condition, version_macro
from support.projects import ROOT, TIMEOUT, assert_one_mistake, problems, write_files

ABI = (ROOT / "codegen/opwright/include/opwright/abi.h").read_text()
VERSION_MACRO = next(line for line in ABI.splitlines() if "#define OPWRIGHT_VERSION" in line)
FILES = {
    "specs/ops.yaml": """\
- op : project
  args : (Tensor x, Tensor weight, bool transposed = false)
  output : Tensor(out), Tensor(norm)
  intermediate : norm
  infer_meta :
    axes : "... k, (n k if transposed else k n) -> ... n, ..."
    sum_over : k
    dtypes :
      norm : accumulate
  kernel :
    func : project
    python :
      xpu : mine:project
    param : [x, weight]
    data_type : x
    dtypes :
      cpu : [float32, bfloat16 if cuda >= 11.0]
      xpu : [float32]
  autocast : lower

- op : same
  args : (Tensor a)
  output : Tensor(b)
  infer_meta :
    func : UnchangedInferMeta
  kernel :
    python : mine:same

- op : square
  args : (Tensor z)
  output : Tensor(w)
  invoke : project(z, z, transposed = true)
""",
    "kernels/cpu/all.cpp": "// void other(\ntemplate <typename T>\nvoid project();",
    "python/mine.py": "1 / 0\ndef project(x, weight): ...\nfrom torch import clone as same",
}
# In the replacement, « stands before the token that must be pointed at.
MISTAKES = [
    ("if transposed", "if «transposd", "bad-axes", "`transposed`"),
    ("if transposed", "if «x", "bad-axes", "cannot be tested"),
    ("-> ... n,", "-> ... «m,", "bad-axes", "no input gives"),
    ("-> ... n, ...", "-> «... n", "bad-axes", "out, norm"),
    ('"... k,', '"«... k ...,', "bad-axes", "at most one"),
    ('"... k,', '"... («k k),', "bad-axes", "a*b"),
    ("k n) ->", "k n) «=>", "bad-axes", "expected"),
    ("sum_over : k", "sum_over : «q", "unknown-name", "drops"),
    ("norm : accumulate", "norm : «acumulate", "unknown-dtype", "`accumulate`"),
    ("intermediate : norm", "intermediate : «nrom", "unknown-name", "`norm`"),
    ("xpu : mine:project", "xpu : «mien:project", "missing-function", "`mine`"),
    ("mine:same", "mine:«sane", "missing-function", "`same`"),
    ("mine:same", "«mine.same", "bad-name", "module:function"),
    ("mine:same", "«mine:project", "wrong-arguments", "1 argument"),
    ("mine:same", "mine:same\n    uses : «projet", "unknown-name", "`project`"),
    ("mine:same", "mine:same\n    «python_in_place : mine:same", "conflicting-keys", "`inplace`"),
    ("[x, weight]", "[x, «wieght]", "unknown-name", "`weight`"),
    ("data_type : x", "data_type : «transposed", "unknown-name", "`DataType`"),
    ("if cuda >= 11.0", "if «cudnn >= 11.0", "bad-condition", "nccl"),
    ("cuda >= 11.0", "cuda «== 11.0", "bad-condition", ">="),
    ("      xpu : [f", "      «cuda : [float32]\n      xpu : [f", "missing-kernel", "project.cu"),
    ("autocast : lower", "autocast : «bfloat16", "unknown-name", "lower"),
    ("UnchangedInferMeta", "«UnchangedInfermeta", "missing-infer-meta", "`UnchangedInferMeta`"),
    ("UnchangedInferMeta", "«MatmulInferMeta", "missing-infer-meta", "takes (Tensor, Tensor"),
    (
        "same\n  args : (Tensor a)\n  output : Tensor(b)\n"
        "  infer_meta :\n    func : UnchangedInferMeta",
        "«same\n  args : (Tensor a)\n  output : Tensor(b)",
        "missing-infer-meta",
        "axes",
    ),
    ("mine:same", "mine:same\n  backward : «auto", "bad-backward", "needs a formula"),
    ("project(z, z,", "«projcet(z, z,", "unknown-op", "`project`"),
    ("project(z, z,", "project(z, «y,", "unknown-name", ""),
    ("project(z, z,", "«project(z,", "bad-invoke", "needs `weight`"),
    ("transposed = true", "«transpose = true", "unknown-name", "`transposed`"),
    ("transposed = true", "transposed = «z", "bad-invoke", "`bool transposed`"),
    ("project(z, z, transposed = true)", "«project(z, z, 2.5)", "bad-invoke", "a `float`"),
    ("project(z, z, transposed = true)", "«aten::relu_(z)", "bad-invoke", "overwrite"),
    ("      cpu : [f", "      «CPU : [f", "unknown-key", "`cpu`"),
    ("  autocast", "    «autocast", "unknown-key", "indent it"),
    ("- op : same", "  «op : same", "duplicate-key", "start each entry"),
    ("transposed = true", "transposed = «z + 1", "bad-literal", "literal"),
    ("project(z, z, transposed = true)", "«square(z)", "bad-invoke", "itself"),
]


def test_the_unedited_library_is_clean_and_nothing_is_imported(capsys, tmp_path):
    assert problems(capsys, write_files(tmp_path, FILES)) == []


@pytest.mark.parametrize(("old", "new", "code", "hint"), MISTAKES)
def test_a_mistake_is_reported_once_at_its_token(capsys, tmp_path, old, new, code, hint):
    files = {**FILES, "specs/ops.yaml": FILES["specs/ops.yaml"].replace(old, new, 1)}
    assert_one_mistake(capsys, tmp_path, files, code, hint)


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({"nccl": (2, 10, 0), "cuda": (11, 0, 0)}, True),
        ({"nccl": (2, 9, 9), "cuda": (12, 0, 0)}, False),
        ({"nccl": (2, 27, 0), "cuda": (10, 2, 0)}, False),
        ({"hip": (6, 0, 0)}, True),
        ({}, False),
    ],
)
def test_a_condition_and_its_guard_agree(versions, expected):
    for text, wanted in (
        ("(NCCL >= 2.10 and CUDA >= 11.0) or HIP", expected),
        ("not hip and (not nccl or nccl < 2.10 or cuda < 11)", not expected),
    ):
        condition = parse_condition(text)
        macros = [f"-D{version_macro(t)}=OPWRIGHT_VERSION{v}" for t, v in versions.items()]
        source = f"{VERSION_MACRO}\n#if {condition.guard}\nregistered\n#endif"
        command = [os.environ.get("CXX", "c++"), "-E", "-P", "-xc++", "-", *macros]
        seen = subprocess.check_output(command, input=source, text=True, timeout=TIMEOUT)
        assert (condition.holds(versions), "registered" in seen) == (wanted, wanted)
