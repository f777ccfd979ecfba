"""`opwright test` passes what is right, and catches each planted fault."""

import json
import textwrap

import pytest
import torch

import opwright
from opwright.cli import main
from opwright.testing import spec_tests
from support.projects import ROOT, run_cli

FAULTY = ROOT / "tests" / "fixtures" / "faulty"

# tests/ops covers every dtype. `opwright test` does too, in about four times as long.
test_bundled = pytest.mark.slow(spec_tests(ROOT, devices=["cpu"], dtypes=["float64", "int32"]))


@pytest.fixture(scope="module")
def results(ops, tmp_path_factory):
    path = tmp_path_factory.mktemp("faulty") / "results.json"
    with pytest.MonkeyPatch.context() as patch, path.open("w") as file:
        patch.setattr("sys.stdout", file)
        assert main(["test", str(FAULTY), "--devices=cpu", "--format=json"]) == 1
    return json.loads(path.read_text())


def outcomes(results, op, status):
    return {r["name"]: r["message"] for r in results if (r["op"], r["status"]) == (op, status)}


@pytest.mark.xdist_group("faulty")
@pytest.mark.parametrize(
    ("op", "checks", "message"),
    [
        ("wrong_gradient", {"gradients"}, "the gradient of `x` differs"),
        ("wrong_gradient_alone", {"gradients"}, "against finite differences"),
        ("wrong_values", {"values"}, "against the reference"),
        ("wrong_shape", {"shapes"}, "the shapes are [[2]], and should be [[1]]"),
        ("ignores_strides", {"strided"}, "against contiguous inputs"),
        ("writes_its_input", {"inputs", "opcheck"}, "has written to its input `x`"),
        ("partial_through_relu", {"sharding"}, "from x S1, weight S0 to out P"),
        ("partial_through_square", {"sharding"}, "from x P to out P"),
        ("mixes_a_kept_axis", {"sharding"}, "from x S1 to out S1"),
        ("fails_when_empty", {"empty"}, "IndexError"),
        ("ignores_dim", {"values"}, "dim = 0"),
        ("crashes", {"shapes"}, "the process died with status -11"),
    ],
)
def test_a_planted_fault_is_caught(results, op, checks, message):
    failed = outcomes(results, op, "failed")
    assert failed.keys() == checks
    assert any(message in each for each in failed.values()), failed


@pytest.mark.xdist_group("faulty")
def test_what_cannot_be_tested_is_listed_and_never_passed(results):
    assert outcomes(results, "ignores_strides", "untested") == {"values": "it has no `reference`"}
    assert not outcomes(results, "needs_a_mode", "passed")
    assert "nothing gives `mode`" in outcomes(results, "needs_a_mode", "untested")["values"]
    assert "not safe" in outcomes(results, "wrong_shape", "untested")["values"]
    assert outcomes(results, "solve", "untested") == {"empty": "its spec skips this check"}
    assert not outcomes(results, "solve", "failed")
    for op in ("needs_positives", "has_a_domain", "variance"):
        assert {r["status"] for r in results if r["op"] == op} == {"passed"}


@pytest.mark.xdist_group("faulty")
def test_the_printed_case_reproduces_the_failure(results):
    opwright.load(FAULTY)
    *setup, call = textwrap.dedent(
        outcomes(results, "ignores_strides", "failed")["strided"].partition("\n\n")[2]
    ).splitlines()
    exec("\n".join(setup), names := {})
    assert names["x"].numel() <= 6
    assert not torch.allclose(eval(call, names), names["x"] * 2)


def test_the_report_and_a_run_in_which_nothing_passes(capfd):
    status, printed, _ = run_cli(capfd, "test", FAULTY, "--ops", "needs_a_mode", "--devices", "cpu")
    assert (status, printed.splitlines()[-1]) == (1, "0 passed, 7 not tested")
    assert "did you mean `crashes`" in run_cli(capfd, "test", FAULTY, "--ops", "crashs")[2]
