"""Specs as people and programs save them, and specs that are too much."""

import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from opwright.base.types import Type
from opwright.diagnostics import Reporter, Span, SpecFile, Text
from opwright.project import open_project
from opwright.spec.model import Argument, Output, Symbol
from opwright.spec.syntax import signature
from support.projects import ROOT, problems, run_cli, write_files

CLEAN = """\
- op : gate
  doc : Größe 大小
  args : (Tensor x, Tensor y, Tensor z, int[] dims = {1, 2})
  output : Tensor(a), Tensor(b)
  optional : y, z
  inplace : (x -> a)
  kernel :
    expr : x + y, x - z
    dtypes : float32, float64
"""
LOADED = yaml.safe_load(CLEAN)
AS_LISTS = {
    "args": ["Tensor x", "Tensor y", "Tensor z", "int[] dims = {1, 2}"],
    "output": ["Tensor(a)", "Tensor(b)"],
    "optional": ["y", "z"],
    "inplace": ["(x -> a)"],
}
FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "comments": "# top\n---\n" + CLEAN.replace("\n", "  # note\n\n") + "...\n",
    "indented": yaml.safe_dump(LOADED, indent=7, width=20),
    "flow": yaml.safe_dump(LOADED, default_flow_style=True),
    "json": json.dumps([{**LOADED[0], "backward": None, "public": True}], indent=2),
    "lists": yaml.safe_dump([{**LOADED[0], **AS_LISTS}]),
    "merged": CLEAN.replace("  optional : y, z", "  <<: [&o {optional : [y, z]}, *o]"),
}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def generated(folder, data, name="ops.yaml"):
    (folder / "specs").mkdir(parents=True)
    (folder / "specs" / name).write_bytes(data)
    for empty, text in {"backward": "[]", "op_compat": "# none", "ops_exclude": "null"}.items():
        (folder / "specs" / f"{empty}.yml").write_text(text)
    result = open_project(folder, package="same").generate()
    assert result.warnings == ()
    return {path: text.replace(name, "ops.yaml") for path, text in result.files.items()}


@pytest.mark.parametrize("form", [*FORMS, *ENCODINGS])
def test_each_form_generates_the_same(tmp_path, form):
    data = FORMS[form].encode() if form in FORMS else CLEAN.encode(form)
    assert generated(tmp_path / "a", data, "my_ops.yml") == generated(
        tmp_path / "b", CLEAN.encode()
    )


LAUGHS = "- &a0 [x, x]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
REFUSED = [
    (CLEAN.replace("大小", "").encode("cp1252"), "not UTF-8"),
    (b"- {op : f, args : (Tensor x, Tensor y), output : Tensor}", "ends this text at the comma"),
    (CLEAN.replace("  args", "\xa0\xa0args").encode(), "NO-BREAK SPACE"),
    (b"- op : !!python/object/apply:os.getcwd []", "tags are not used"),
    (b"#" * (17 << 20), "larger than 16 MB"),
    (b"[" * 100_000, "nested more than 32 deep"),
    (LAUGHS.encode(), "aliases expand to more than"),
    (CLEAN.replace("x + y", "x + y" * 5000).encode(), "more than 20000 characters"),
]


@pytest.mark.parametrize(("data", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_refusal_names_its_cause(capsys, tmp_path, data, message):
    (write_files(tmp_path, {"specs/ops.yaml": ""}) / "specs" / "ops.yaml").write_bytes(data)
    (found,) = problems(capsys, tmp_path)
    assert message in found["message"]


def test_colour_is_for_terminals_and_a_spec_cannot_add_its_own(capsys, tmp_path, monkeypatch):
    write_files(tmp_path, {"specs/ops.yaml": CLEAN + '  "\\e[2J" : 1\n'})
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    plain = run_cli(capsys, "check", tmp_path)[1]
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    coloured = run_cli(capsys, "check", tmp_path)[1]
    assert "\x1b" not in plain
    assert re.sub("\x1b\\[[0-9;]+m", "", coloured) == plain != coloured


def test_every_code_is_in_the_manual():
    source = "".join(path.read_text() for path in (ROOT / "codegen").rglob("*.py"))
    calls = r"(?:MistakeError|\.error|\.warning|\.missing|_mistake|unknown_name)\(\s*"
    used = {*re.findall(calls + r'"([a-z-]+)"', source), "bad-inplace", "bad-view"}
    manual = (ROOT / "docs" / "diagnostics.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)` \|", manual, re.MULTILINE)) == used


NOWHERE = Span(SpecFile("", "", ""), 0, 0)
INTEGERS = st.integers(-(2**63), 2**63 - 1)
FLOATS = st.floats(allow_nan=False)
ITEMS = {
    "bool": st.booleans(),
    "int": INTEGERS,
    "int64_t": INTEGERS,
    "float": FLOATS,
    "double": FLOATS,
    "str": st.text(max_size=8),
    "Scalar": st.booleans() | INTEGERS | FLOATS,
}
DEFAULTS = {
    **{Type(base): values for base, values in ITEMS.items()},
    **{Type(base, True): st.lists(values, max_size=3).map(tuple) for base, values in ITEMS.items()},
    **{Type("Tensor", is_list): st.none() for is_list in (False, True)},
    Type("Scalar", holds="int"): INTEGERS,
    Type("IntArray"): st.lists(INTEGERS, max_size=3).map(tuple),
    Type("DataType"): st.sampled_from(["float32", "bool", None]).map(
        lambda n: Symbol("DataType", n)
    ),
    Type("Place"): st.sampled_from(["cpu", "cuda", None]).map(lambda n: Symbol("Place", n)),
}
NAMES = st.from_regex(r"[A-Za-z_][A-Za-z0-9_]{0,5}", fullmatch=True) | st.sampled_from(
    ["lambda", "no", "Tensor"]
)


@st.composite
def arguments(draw):
    type_ = draw(st.sampled_from(list(DEFAULTS)))
    default = draw(st.none() | DEFAULTS[type_])
    undefined = isinstance(default, Symbol) and default.name is None
    return Argument(draw(NAMES), type_, NOWHERE, default, undefined)


@st.composite
def outputs(draw):
    size = draw(st.sampled_from([None, None, "n", "x.size()", "axis<0 ? x.dims()[1] : 2"]))
    return Output(
        draw(NAMES),
        Type("Tensor", bool(size) or draw(st.booleans())),
        NOWHERE,
        size and Text(size, NOWHERE),
    )


@given(given=st.lists(arguments(), max_size=5), results=st.lists(outputs(), min_size=1, max_size=3))
def test_a_printed_signature_parses_back_to_itself(given, results):
    def printed(arguments, outputs):
        return f"f {signature.format_arguments(arguments)} -> {signature.format_outputs(outputs)}"

    text, reporter = printed(given, results), Reporter()
    parsed = signature.parse_forward(
        Text(text, Span(SpecFile("", "", text), 0, len(text))), reporter
    )
    assert (list(parsed.arguments), list(parsed.outputs), reporter.diagnostics) == (
        given,
        results,
        (),
    )
    assert printed(parsed.arguments, parsed.outputs) == text
