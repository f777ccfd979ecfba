"""PaddlePaddle's own specs, read with `allow_missing`."""

import json
import shutil

import pytest
import torch
import yaml

import opwright
from support.projects import problems, shared_file


def entries(pattern):
    paths = shared_file("paddle-specs").glob(pattern)
    return [entry for path in paths for entry in yaml.load(path.read_text(), yaml.CSafeLoader)]


@pytest.fixture(scope="module")
def ported(tmp_path_factory):
    specs, project = shared_file("paddle-specs"), tmp_path_factory.mktemp("ported")
    with pytest.warns(
        UserWarning, match=r"\d+ warnings\n +\d+ missing-kernel\n +\d+ missing-infer"
    ):
        return opwright.load(project, "ported", specs=specs, allow_missing=True)


def test_every_op_has_a_schema_a_wrapper_and_unless_excluded_a_mapping(ported):
    names = [each["op"] for each in entries("*ops.yaml")]
    names += [each["backward_op"] for each in entries("*backward.yaml")]
    assert len(names) == 585 + 389
    assert all(hasattr(ported, name) and hasattr(torch.ops.ported, name) for name in names)
    mapped = {mapping.op for mapping in ported.legacy._MAPPINGS}
    assert set(names) - mapped == set(entries("*_exclude.yaml")) & set(names)


def test_an_op_with_no_kernel_names_itself(ported):
    x = torch.ones(2, requires_grad=True)
    calls = {
        "acos": lambda: ported.acos(x),
        "zeros": lambda: ported.zeros([2]),
        "reshape": lambda: ported.reshape(x, [2]),
        "stack": lambda: ported.legacy.run("stack", {"X": [x, x]}, {}),
        "sgd": lambda: ported.sgd_(x.detach(), x, x),
    }
    for name, call in calls.items():
        with pytest.raises(NotImplementedError, match=f"ported::{name}"):
            call()


def test_signatures_equal_paddles(ported):
    recorded = json.loads(shared_file("reference/argument-mappings.json").read_text())
    assert len(recorded) == 646
    for op_type, (plain, *others) in recorded.items():
        # Those with another kernel are for sparse rows.
        for expected in [plain, *(each for each in others if each["kernel"] == plain["kernel"])]:
            found = ported.legacy.signature(op_type, set(expected["attrs"]) - set(plain["attrs"]))
            listed = [found.kernel, *map(list, (found.inputs, found.attrs, found.outputs))]
            assert listed == list(expected.values()), op_type


@pytest.fixture(scope="module")
def static_specs(tmp_path_factory):
    """The files that Paddle reads for its static graphs."""
    specs = tmp_path_factory.mktemp("static")
    for name in ("paddle-specs", "paddle-static-specs"):
        for path in shared_file(name).glob("*.yaml"):
            if not path.name.startswith("dygraph"):
                shutil.copyfile(path, specs / path.name)
    return specs


def test_the_static_entries_that_contradict_themselves_are_skipped(capsys, static_specs, tmp_path):
    found = problems(capsys, tmp_path, "--specs", static_specs, "--allow-missing")
    assert {each["severity"] for each in found} == {"warning"}
    assert sum("the entry is skipped" in each["message"] for each in found) == 9
    with pytest.warns(UserWarning, match="forward-mismatch"):
        library = opwright.load(tmp_path, "static", specs=static_specs, allow_missing=True)
    names = set(library.__all__)
    assert names >= {"embedding", "c_embedding", "share_data_", "sparse_momentum", "add_grad"}
    assert names.isdisjoint({"unique", "embedding_grad", "c_embedding_grad", "push_box_sparse"})
    mapped = {mapping.type: mapping.op for mapping in library.legacy._MAPPINGS}
    assert (mapped["share_data"], "sparse_momentum" in mapped) == ("share_data", False)


def test_without_the_flag_those_entries_are_errors(capsys, tmp_path):
    found = problems(capsys, tmp_path, "--specs", shared_file("paddle-static-specs"))
    errors = {each["code"] for each in found if each["severity"] == "error"}
    assert errors >= {"duplicate-key", "forward-mismatch", "unknown-argument", "unknown-gradient"}
