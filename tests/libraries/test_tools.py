"""The JSON Schemas, the reference page, selection, `init`, `doctor` and the pre-commit hooks."""

import importlib
import json
import shlex

import jsonschema
import pytest
import torch
import yaml

import opwright
from opwright.compatibility import FORMAT
from opwright.spec.keys import FILES
from support.projects import ROOT, assert_one_mistake, entry, run_cli, shared_file, write_files


@pytest.fixture
def validators(capsys, tmp_path):
    assert run_cli(capsys, "schema", tmp_path)[0] == 0
    schemas = {role: json.loads((tmp_path / f"{role}.schema.json").read_text()) for role in FILES}
    for schema in schemas.values():
        jsonschema.Draft7Validator.check_schema(schema)
    return {role: jsonschema.Draft7Validator(schema) for role, schema in schemas.items()}


@pytest.mark.parametrize("source", ["ours", "paddle"])
def test_the_schemas_take_real_specs(validators, source):
    folders = [ROOT / "specs", ROOT / "tests", ROOT / "templates"]
    for folder in folders if source == "ours" else [shared_file("paddle-specs")]:
        paths = list(folder.rglob("*.yaml"))
        assert paths
        for path in paths:
            (role,) = (role for role in FILES if path.stem.endswith(role))
            validators[role].validate(yaml.load(path.read_text(), yaml.CSafeLoader))


@pytest.mark.parametrize(
    "more", ["inplce : (x -> out)", "autocast : half", "infer_meta : {axis : n}", "test : [x]"]
)
def test_the_schema_and_the_checker_refuse_the_same_entries(capsys, validators, tmp_path, more):
    write_files(tmp_path, {"specs/ops.yaml": (text := entry("x", more=more))})
    assert not validators["ops"].is_valid(yaml.safe_load(text))
    assert run_cli(capsys, "check", tmp_path)[0] == 1


@pytest.mark.parametrize(
    ("more", "code", "hint"),
    [
        ("test : {domain : {«y : [0, 1]}}", "unknown-key", "`test.domain`"),
        ("test : {domain : {x : «[2, 1]}}", "wrong-shape", "[low, high]"),
        ("test : {tolerance : «0}", "wrong-shape", "positive"),
        ("test : {samples : '«cases:f'}", "missing-function", "cases.py"),
        ("collective : «all_reduce", "conflicting-keys", "ring_id"),
    ],
)
def test_mistakes_in_the_keys_for_tests_and_rings(capsys, tmp_path, more, code, hint):
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": entry("x", more=more)}, code, hint)


def test_the_bundled_reference_page_is_fresh(capsys):
    page = run_cli(capsys, "docs", ROOT)[1]
    assert page == (ROOT / "generated" / "opwright_ops.md").read_text(), "run `make generate`"
    assert "| [`softmax`](#softmax) | floating | floating | none |" in page


def test_a_selection_keeps_what_a_python_kernel_uses(capsys, monkeypatch, ops, tmp_path):
    flags = ["--ops=softmax", "--devices=cpu", "--dtypes=float32", "--package=only_softmax"]
    assert run_cli(capsys, "generate", ROOT, "--out", tmp_path, *flags)[0] == 0
    monkeypatch.syspath_prepend(tmp_path)
    x = torch.randn(3, 4)
    torch.testing.assert_close(importlib.import_module("only_softmax").softmax(x), x.softmax(-1))


def test_a_build_can_select_ops_devices_and_dtypes(capsys, monkeypatch, ops, tmp_path):
    flags = ["--ops=relu,c_identity", "--devices=cpu", "--dtypes=float32", "--package=selected"]
    assert run_cli(capsys, "generate", ROOT, "--out", tmp_path, *flags)[0] == 0
    assert not list(tmp_path.rglob("*.cu"))
    monkeypatch.syspath_prepend(tmp_path)
    selected = importlib.import_module("selected")
    assert selected.__all__ == [
        *("c_identity", "c_identity_", "c_identity_grad", "relu", "relu_", "relu_grad")
    ]
    assert selected.relu(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
    with pytest.raises(NotImplementedError, match="no cpu kernel for float64"):
        selected.relu(torch.ones(1).double())
    assert "did you mean `float32`" in run_cli(capsys, "generate", ROOT, "--dtypes=flaot32")[2]


def test_init_overwrites_nothing(capsys, tmp_path):
    write_files(tmp_path, {"README.md": "mine", "Makefile": "mine"})
    status, _, errors = run_cli(capsys, "init", tmp_path)
    assert (status, "Makefile exists already" in errors, len(list(tmp_path.iterdir()))) == (
        1,
        True,
        2,
    )
    (tmp_path / "Makefile").unlink()
    assert run_cli(capsys, "init", tmp_path)[0] == 0
    assert (tmp_path / "README.md").read_text() == "mine"


def test_the_pre_commit_hooks_run(capsys, monkeypatch, tmp_path):
    run_cli(capsys, "init", tmp_path)
    monkeypatch.chdir(tmp_path)
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    for status in (0, 1):
        assert [run_cli(capsys, *shlex.split(hook["entry"])[1:])[0] for hook in hooks] == [
            status
        ] * 2
        write_files(tmp_path, {"specs/ops.yaml": "- op : f"})


def test_doctor(capsys, monkeypatch):
    status, printed, _ = run_cli(capsys, "doctor", "--no-probes")
    assert (status, f"torch            {torch.__version__}" in printed) == (0, True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, printed, _ = run_cli(capsys, "doctor")
    assert (status, "PROBLEM: the C++ compiler `no-such-compiler`" in printed) == (1, True)


@pytest.mark.parametrize(
    ("other", "advice"), [(FORMAT + 1, "upgrade `opwright`"), (FORMAT - 1, "an older Opwright")]
)
def test_a_package_of_another_format_is_refused_before_it_uses_the_runtime(
    capsys, monkeypatch, tmp_path, other, advice
):
    run_cli(capsys, "init", tmp_path, "--package", name := f"of_format_{other}")
    table = tmp_path / "generated" / name / "_table.py"
    text = table.read_text().replace(f"FORMAT = {FORMAT}", f"FORMAT = {other}")
    table.write_text(text.replace("    Backward,", "    NotInThisRuntime,"))
    monkeypatch.syspath_prepend(tmp_path / "generated")
    with pytest.raises(opwright.OpwrightError, match=f"{advice}.*`opwright generate`"):
        importlib.import_module(name)
