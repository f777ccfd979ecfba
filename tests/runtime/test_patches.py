"""Our patches of torch, against mocks of a torch that has changed."""

import json
import os
import subprocess
import sys

import pytest
import torch

from opwright.runtime.adapters import patches
from support.projects import ROOT, TIMEOUT

MOCK = ROOT / "tests" / "fixtures" / "changed_torch"
WRITES = {"doubled_", "doubled_ of a temporary"}
slow, long = pytest.mark.slow, pytest.mark.long

#: For each patch, how torch keeps the name that it replaces, but no longer uses it.
UNUSED = {
    "FxGraphHashDetails": ("_inductor.codecache", "class {0}({0}_v2): pass"),
    "get_aten_target": ("_functorch.compile_utils", "{0} = {0}_v2"),
    "additional_buffer_deps": (
        "_inductor.graph",
        "GraphLowering.{0} = __import__('collections').defaultdict(set)",
    ),
    "call_user_compiler": ("_dynamo.output_graph", "OutputGraph.{0} = OutputGraph.{0}_v2"),
    "same_meta": ("_inductor.fx_passes.post_grad", "{0} = {0}_v2"),
    "inplaceable_ops": ("_inductor.fx_passes.reinplace", "{0} = dict({0}_v2)"),
    "mutate_to": ("_inductor.lowering", "{0} = {0}_v2"),
    "_FromTorchTensor": ("distributed.tensor._api", "class {0}({0}_v2): pass"),
}


def unused(*names):
    return {name: (f"torch.{UNUSED[name][0]}", UNUSED[name][1].format(name)) for name in names}


def run(changes, *arguments, **variables):
    path = os.pathsep.join([str(MOCK), os.environ["PYTHONPATH"]])
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path, "CHANGED_TORCH": json.dumps(changes), **variables},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )


def refusals(changes, *arguments, **variables):
    """Return the message for each attempt that is refused, and what was logged."""
    process = run(changes, MOCK / "program.py", *arguments, **variables)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), process.stderr


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        pytest.param("same_meta", WRITES, marks=slow),
        pytest.param("remove_noop_ops", WRITES, marks=long),
        pytest.param("call_user_compiler", WRITES, marks=long),
        pytest.param("inplaceable_ops", WRITES, marks=long),
        pytest.param("mutate_to", WRITES, marks=long),
        pytest.param("get_aten_target", {"by_hand", "effect"}, marks=long),
        pytest.param("make_fallback", {"effect"}, marks=long),
        pytest.param("FxGraphHashDetails", {"doubled", "by_hand", "effect", *WRITES}, marks=long),
        pytest.param("redistribute_local_tensor", {"DTensors"}, marks=long),
    ],
)
def test_a_renamed_internal_refuses_only_the_ops_that_need_it(name, refused):
    found, _ = refusals({name: None})
    assert set(found) == refused
    assert all(name in message for message in found.values())


@long
def test_what_refuses_none_of_these_ops():
    names = ["fast_random_decomps", "_FromTorchTensor", "FxGraphHashDetails"]
    found, logged = refusals(dict.fromkeys(names), TORCH_COMPILE_FORCE_DISABLE_CACHES="1")
    assert found == {}
    assert "the ops of `patched` are not fused" in logged


@long
def test_an_untested_torch_is_probed_once(tmp_path):
    for count in (4, 1):  # only the probe that failed runs again
        found, logged = refusals(unused("same_meta"), tmp_path / "passed.json")
        assert set(found) == WRITES
        assert "its probe gave a wrong result" in found["doubled_"]
        assert logged.count("testing its patches") == count


@slow
def test_doctor_finds_that_each_patch_works():
    process = run({}, "-m", "opwright", "doctor")
    assert (process.returncode, process.stdout.count(" works\n")) == (0, len(patches.PATCHES))


@long
def test_doctor_finds_each_patch_that_torch_no_longer_uses(tmp_path):
    process = run(unused(*UNUSED), "-m", "opwright", "doctor", OPWRIGHT_CACHE_DIR=str(tmp_path))
    wrong = process.stdout.count("its probe gave a wrong result")
    assert (process.returncode, wrong) == (1, len(patches.PATCHES)), process.stdout


def test_a_patch_that_breaks_in_a_graph_leaves_that_graph_to_torch(monkeypatch):
    monkeypatch.setattr(patches, "_listeners", [lambda: told.append(True)])
    patch, told = patches.Patch("mock", "do its job"), []
    assert patch.guarded(lambda node: node.renamed, lambda node: node + 1)(1) == 2
    assert told == [True]
    with pytest.raises(patches.OpwrightError, match=r"ops::f could give wrong .* 'renamed'"):
        patches.require("ops::f", [patch])


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("2.13.0+cpu", True), ("2.14.1", True), ("2.14.0.dev20260801", False), ("2.99.0", False)],
)
def test_which_releases_count_as_tested(monkeypatch, version, is_tested):
    monkeypatch.setattr(torch, "__version__", version)
    assert patches.is_tested_torch() == is_tested
