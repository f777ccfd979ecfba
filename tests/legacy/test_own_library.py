"""Mappings in a library of the user's."""

import pytest
import torch

import opwright
from support.projects import assert_one_mistake, problems, write_files

ODD = "a \"b\" \\ */ ''' \u2028é"
FILES = {
    "specs/ops.yaml": """\
- op : combine
  args : (Tensor x, Tensor y, Scalar alpha = 1)
  output : Tensor(out)
  invoke : aten::add(x, y, alpha = alpha)
  traits : pir::SideEffectTrait
  data_transform : {skip_transform : y}
  composite : combine(x, y, out)
  support_dygraph_mode : true

- op : sum
  args : (Tensor x, bool keep = false)
  output : Tensor(out)
  invoke : aten::sum.dim_IntList(x, {0}, keep)

- op : quiet
  args : (Tensor z)
  output : Tensor(w)
  invoke : aten::neg
""",
    "specs/op_compat.yaml": """\
- op : combine (sum)
  inputs : {x : X, y : "a \\"b\\" \\\\ */ \'\'\' \\Lé"}
  outputs : {out : F1-Score}
  scalar :
    alpha : {data_type : float, tensor_name : Alpha}

- op : combine (difference)
  constants : {alpha : -1}
  extra :
    attrs : [bool use_stream = true]

- op : sum (reduce)
  attrs : {keep : keep_dim}
""",
    "specs/op_version.yaml": """\
- op : reduce
  version :
    - checkpoint : It can drop the dim.
      action :
        - add_attr : keep_dim
          default : "true"
""",
    "specs/ops_exclude.yaml": "- quiet\n",
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return opwright.load(write_files(tmp_path_factory.mktemp("old"), FILES), "old_names")


def test_legacy_names_are_a_namespace_of_their_own_and_stay_text(library):
    x = torch.tensor([1.0, 2.0])
    assert library.legacy.op_types() == ["difference", "reduce", "sum"]
    results = library.legacy.run(
        "sum", {"X": [x], ODD: [x], "Alpha": [x[1]], "Unused": []}, {"op_role": 1}
    )
    assert results["F1-Score"][0].tolist() == [3, 6]
    assert library.sum(x) == 3


def test_a_retired_op_passes_its_constant(library):
    x = torch.tensor([1.0, 2.0])
    assert (
        library.legacy.run("difference", {"x": x, "y": 3 * x}, {"use_stream": False})["out"][0][1]
        == -4
    )
    assert library.legacy.signature("difference").attrs == ()
    with pytest.raises(opwright.LegacyError, match="no attribute `alpha`"):
        library.legacy.run("difference", {"x": x, "y": x}, {"alpha": 1})


def test_an_older_program_gets_the_default_of_its_day(library):
    shapes = [
        library.legacy.run("reduce", {"x": torch.ones(2)}, attrs)["out"][0].shape
        for attrs in ({}, {"keep_dim": False})
    ]
    assert shapes == [(1,), ()]


def test_an_excluded_op_has_all_but_a_mapping(library):
    assert library.quiet(torch.ones(1)) == -1
    with pytest.raises(opwright.LegacyError, match="`quiet` is on an exclude list"):
        library.legacy.signature("quiet")


def test_it_is_clean(capsys, tmp_path):
    assert problems(capsys, write_files(tmp_path, FILES)) == []


# In the replacement, « stands before the token that must be pointed at.
MISTAKES = [
    ("op : combine (difference)", "op : «combien (difference)", "unknown-op", "`combine`"),
    ("combine (difference)", "«combine (reduce", "bad-name", "name (legacy_name)"),
    ("op : sum (reduce)", "op : «smu (reduce)", "unknown-op", "`sum`"),
    ("- op : combine (sum)", "«```yaml\n- op : combine (sum)", "yaml-syntax", "Markdown fence"),
    ("{out : F1", "{«otu : F1", "unknown-name", "`out`"),
    ("inputs : {x : X,", "inputs : {«alpha : X,", "unknown-name", "a tensor argument"),
    ("  outputs :", "  «ouputs :", "unknown-key", "`outputs`"),
    ("  outputs :", "  backward : «combine_grad\n  outputs :", "unknown-name", "a backward op"),
    (
        "  attrs : {keep : keep_dim}",
        "  adapt : «mine:old\n  attrs : {keep : keep_dim}",
        "missing-function",
        "mine.py",
    ),
    ("tensor_name", "«tensor_nmae", "unknown-key", "`tensor_name`"),
    ("scalar :\n    alpha", "int_array :\n    «alpha", "wrong-shape", "`scalar`"),
    ("{alpha : -1}", "{alpha : «minus}", "bad-default", "literal"),
    ("bool use_stream", "«use_stream", "signature-syntax", "bool name"),
    (
        "- op : sum (reduce)",
        "- op : sum («difference)\n- op : sum (reduce)",
        "duplicate-name",
        "two ops",
    ),
    ("- op : reduce\n", "- op : «redcue\n", "unknown-op", "`reduce`"),
    ("add_attr : keep_dim", "add_attr : «keepdim", "unknown-name", "`keep_dim`"),
    ("{alpha : -1}", "{alpha : -1}\n  inputs : {x : «y}", "duplicate-name", "legacy name `y`"),
    (
        "alpha : {data_type : float, tensor_name : Alpha",
        "«alpha : {tensor_name : X",
        "duplicate-name",
        "`X`",
    ),
    ("bool use_stream", "«bol use_stream", "unknown-type", "`bool`"),
    ("add_attr", "«add_atr", "unknown-key", "`add_attr`"),
    ('default : "true"', "default : «maybe", "bad-default", "false"),
    ("- quiet\n", "- «queit\n", "unknown-op", "`quiet`"),
    ("pir::SideEffectTrait", "«pir::SideEfectTrait", "unknown-name", "SideEffectTrait"),
    ("skip_transform : y", "skip_transform : «q", "unknown-name", ""),
    ("skip_transform", "«skip_transfrom", "unknown-key", "`skip_transform`"),
    ("(x, y, out)", "(x, y, «otu)", "unknown-name", "`out`"),
    ("mode : true", "mode : «ture", "unknown-name", "true, false"),
]


@pytest.mark.parametrize(("old", "new", "code", "hint"), MISTAKES)
def test_a_mistake_is_reported_once_at_its_token(capsys, tmp_path, old, new, code, hint):
    name = next(name for name, text in FILES.items() if old in text)
    assert_one_mistake(
        capsys, tmp_path, {**FILES, name: FILES[name].replace(old, new, 1)}, code, hint
    )
