"""Text from a spec stays text, and a name that is too long gets a message."""

import json
import math

import pytest
import torch
from markdown_it import MarkdownIt

import opwright
from support.projects import entry, problems, run_cli, write_files, write_project

LONG = "n" * 300


def page_of(capsys, folder, doc):
    spec = entry("x", more=f"doc : {json.dumps(doc)}") + entry("x", name="g")
    return MarkdownIt("js-default", {"html": True}).parse(
        run_cli(capsys, "docs", write_project(folder, spec))[1]
    )


@pytest.mark.parametrize(
    "doc",
    [
        "<script>alert(1)</script> &lt; <!-- open",
        "Before\n```python\nnever closed",
        "~~~\nnever closed",
        "# Title\nunderlined\n===\nand\n---",
        "[link](javascript:x) ![image](x)\n\n[label]: x",
        "x*y*z, _a_, a_b, a \\* b, $x$ and one ` tick",
        "> a | b\n--|--\n1 | 2",
    ],
)
def test_a_doc_is_shown_as_it_was_written(capsys, tmp_path, doc):
    tokens = page_of(capsys, tmp_path, doc)
    assert [each.tag for each in tokens if each.type == "heading_open"] == ["h1", "h2", "h2"]
    start, end = [i for i, each in enumerate(tokens) if each.type == "fence"][:2]
    assert {each.tag for each in tokens[start + 1 : end]} == {"p", ""}
    parts = [child for each in tokens[start + 1 : end] for child in each.children or ()]
    assert {each.type for each in parts} <= {"text", "softbreak"}
    assert "".join(each.content for each in parts) == doc.replace("\n", "")


def test_a_docs_code_stays_code(capsys, tmp_path):
    tokens = page_of(capsys, tmp_path, "If `a<b`:\n```py\nf(*x)\n```\nOr:\n\n    x <<= 1\n\nEnd")
    assert [each.content for each in tokens if each.type == "fence"][1:3] == [
        "f(*x)\n",
        "x <<= 1\n",
    ]
    spans = [child for each in tokens for child in each.children or () if child.markup == "`"]
    assert "a<b" in [each.content for each in spans]


def test_defaults_that_a_schemas_text_cannot_spell(tmp_path):
    args = 'Tensor x, Tensor y, int n = 2, str[] names = {"a", "b,\\""}, Scalar[] each = {1, 2.5}, '
    args += "float high = INFINITY, str[] none = {}"
    spec = entry("min(x + y, high) * n", args, dtypes="float32", more="optional : y")
    library = opwright.load(write_project(tmp_path, spec), package="defaulted")
    op, x = torch.ops.defaulted.f, torch.ones(1)
    defaults = [each.default_value for each in op.default._schema.arguments[2:6]]
    assert defaults == [2, ["a", 'b,"'], [1, 2.5], math.inf]
    compiled = torch.compile(library.f, fullgraph=True)
    assert [op(x), op(x, 3), compiled(x), compiled(x, 3)] == [2, 8, 2, 8]


def test_a_name_that_no_file_can_have(capsys, tmp_path):
    write_project(tmp_path, entry("x", name="n" * 235, more="backward : auto"))
    assert [each["code"] for each in problems(capsys, tmp_path)] == ["limit"]
    write_project(tmp_path, entry("x", more=f"reference : {LONG}.{LONG}:f"))
    assert [each["code"] for each in problems(capsys, tmp_path)] == ["missing-function"]


def test_the_longest_name_builds(tmp_path):
    library = opwright.load(write_project(tmp_path, entry("-x", name="n" * 240)), "p" * 240)
    assert getattr(library, "n" * 240)(torch.ones(1)) == -1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"specs": LONG}, "there is no `ops.yaml` here"),
        ({"specs": entry("x + " * 100 + "x")}, "pass YAML as `text`"),
        ({"package": LONG}, "more than 240 characters"),
        ({"directory": LONG}, "is not a folder"),
    ],
)
def test_a_path_that_is_too_long(tmp_path, options, message):
    with pytest.raises(opwright.OpwrightError, match=message):
        opwright.load(**{"directory": write_project(tmp_path, entry("x")), **options})


@pytest.mark.parametrize("key", ["sources", "modules", "specs", "out"])
def test_a_setting_that_is_too_long(capsys, tmp_path, key):
    value = f'["{LONG}"]' if key in ("sources", "modules") else f'"{LONG}"'
    write_files(tmp_path, {"pyproject.toml": f"[tool.opwright]\n{key} = {value}\n"})
    status, _, printed = run_cli(capsys, "generate", write_project(tmp_path, entry("x")))
    assert (status, "Errno" in printed, LONG in printed) == (1, False, True)
