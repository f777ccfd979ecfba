"""What `check` says of writes, lists, launchers, and Paddle's rarer forms."""

import pytest
import torch

import opwright
from opwright.project import open_project
from support.projects import assert_one_mistake, problems, write_files, write_project

PYTHON = {"python/k.py": "def f(*arguments): pass"}
SHAPED = "(Tensor x)|output : Tensor|kernel : {python : 'k:f'}|infer_meta :"


@pytest.mark.parametrize(
    ("lines", "code", "hint"),
    [
        ("(Tensor x, int n)|mutates : «n|kernel : {python : 'k:f'}", "unknown-name", "a tensor"),
        ("(Tensor x, Tensor y)|mutates : x, y|kernel :|  expr : «x = y", "formula-output", "`y`"),
        ("(Tensor x, int n)|mutates : «n|kernel : {expr : n = x}", "unknown-name", "a tensor"),
        (
            "(Tensor x, Tensor m)|mutates : x|kernel :|  expr : [«m += 1, x -= m]",
            "formula-output",
            "under `mutates`",
        ),
        ("(Tensor x)|mutates : x|kernel :|  expr : «x * 2", "formula-output", "`x = ...`"),
        (
            "(Tensor x)|mutates : x|«autocast : lower|kernel : {python : 'k:f'}",
            "conflicting-keys",
            "copy",
        ),
        (
            "(Tensor x)|mutates : x|backward : «auto|kernel : {expr : x += 1}",
            "bad-backward",
            "no output",
        ),
        (
            "(Tensor x, Tensor y)|mutates : x|kernel : {python : 'k:f', param : «[y]}",
            "conflicting-keys",
            "`x`",
        ),
        (
            "(Tensor[] x, Tensor «y)|mutates : y|kernel : {expr : y += x}",
            "formula-type",
            "Tensor[]",
        ),
        ("(Tensor[] x)|output : Tensor(«out)|kernel : {expr : x}", "formula-type", "Tensor[]"),
        ("(Tensor x)|mutates : x|kernel : {launcher : «team::f}", "missing-kernel", "`sources`"),
        (
            SHAPED + "|  axes : n -> n|  dynamic : «n",
            "unknown-name",
            "only outputs",
        ),
        (
            SHAPED + "|  axes : n -> «2*m|  dynamic : m",
            "bad-axes",
            "factor",
        ),
    ],
)
def test_a_mistake(capsys, tmp_path, lines, code, hint):
    spec = "- op : f\n  args : " + lines.replace("|", "\n  ")
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": spec, **PYTHON}, code, hint)


@pytest.mark.parametrize(
    ("lines", "code"),
    [("kernel : {exprz : x}", "unknown-key"), ("mutates : y|kernel : {expr : x}", "unknown-name")],
)
def test_a_bare_formula_whose_op_lost_its_outputs(capsys, tmp_path, lines, code):
    write_project(tmp_path, f"- op : f|args : (Tensor x)|{lines}".replace("|", "\n  "))
    assert [each["code"] for each in problems(capsys, tmp_path)] == [code, "formula-output"]


@pytest.mark.parametrize("use", ["kernel : {expr : «g(x)}", "invoke : «g(x)"])
def test_a_write_cannot_hide_in_a_call(capsys, tmp_path, use):
    spec = f"""
- {{op : g, args : (Tensor x), output : Tensor, mutates : x, kernel : {{expr : [x += 1, x]}}}}
- op : f
  args : (Tensor x)
  output : Tensor
  {use}"""
    code = "bad-invoke" if "invoke" in use else "formula-call"
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": spec}, code, "writes to")


def test_a_launcher_is_found_by_its_body_and_its_namespace(tmp_path):
    files = {
        "pyproject.toml": '[tool.opwright]\nsources = ["csrc/norm.cpp", "csrc/other.cpp"]',
        "csrc/norm.cpp": "namespace team { void f(at::Tensor& x) { g(x); } }",
        "csrc/other.cpp": "namespace rivals { void f(at::Tensor& x) {} }",
        "kernels/cpu/caller.cpp": "void h(at::Tensor& x) { team::f(x); }",
        "kernels/cuda/caller.cu": "void h(at::Tensor& x) { team::f(x); }",
        "specs/ops.yaml": "- {op : f, args : (Tensor x), kernel : {launcher : 'team::f'}}",
    }
    (op,) = open_project(write_files(tmp_path, files)).read()[0].ops
    assert op.kernel.files == {"cpu": "csrc/norm.cpp"}


def test_paddles_rarer_forms_pass_with_warnings(capsys, ops, tmp_path):
    many = ", ".join(f"int a{number}" for number in range(61))
    spec = f"""
        - op : send
          args : (Tensor x, bool force_cpu = false)
          output :
          infer_meta :
            func : sparse::SendInferMeta
          kernel :
            func : send
            data_type : SendKernelKey
            force_backend : force_cpu
        - op : lower
          args : (Tensor a, Tensor b)
          output : Tensor(x@StringTensor), Tensor(y)
          inplace : (a -> x, b -> y)
        - op : huge
          args : (Tensor x, {many})
          output : Tensor
          backward : huge_grad
    """
    backward = f"""
        - backward_op : huge_grad
          forward : huge (Tensor x, {many}) -> Tensor(out)
          args : (Tensor out_grad)
          output : Tensor(x_grad)
    """
    found = problems(capsys, write_project(tmp_path, spec, backward), "--allow-missing")
    assert {each["severity"] for each in found} == {"warning"}
    assert {"limit", "missing-infer-meta", "unknown-name"} <= {each["code"] for each in found}
    with pytest.warns(UserWarning, match="limit"):
        library = opwright.load(tmp_path, package="rarer", allow_missing=True)
    assert library.__all__ == ["huge_grad", "lower", "lower_", "send"]
    assert str(torch.ops.rarer.lower_.default._schema).endswith("(Tensor(a!), Tensor(b!))")
    assert str(torch.ops.rarer.send.default._schema).endswith("-> ()")
