"""Each mistake is reported once, at its token, with a hint."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opwright import SpecError
from opwright.project import open_project
from support.projects import ROOT, assert_one_mistake, problems, run_cli, write_files, write_project

OPS = """\
- op : gate
  args : (Tensor x, Tensor y, float beta = 1.0)
  output : Tensor(out)
  kernel :
    expr : x * sigmoid(beta * y)
    dtypes : [float32, float64]
  inplace : (x -> out)
  backward : gate_grad

- op : other
  args : (Tensor z)
  output : Tensor(w)
  kernel :
    expr : |
      t = exp(z)
      w = t + 1
"""
BACKWARD = """\
- backward_op : gate_grad
  forward : gate (Tensor x, Tensor y, float beta) -> Tensor(out)
  args : (Tensor y, Tensor out_grad, float beta)
  output : Tensor(x_grad)
  kernel :
    expr : out_grad * sigmoid(y * beta)
"""
# In the replacement, « stands before the token that must be pointed at.
MISTAKES = [
    ("  inplace", "  «inplcae", "unknown-key", "`inplace`"),
    ("dtypes", "«dtype", "unknown-key", "`dtypes`"),
    ("  output : Tensor(w)", "  output : Tensor(w)\n  «output : Tensor(w)", "duplicate-key", ""),
    ("op : other", "op : «gate", "duplicate-name", "rename"),
    ("op : other", "op : «gate_", "duplicate-name", "taken"),
    ("op : other", "op : «my-op", "bad-name", "underscores"),
    ("op : other\n  args : (Tensor z)", "op : «other", "missing-key", "args :"),
    ("    expr : x", "«\texpr : x", "yaml-syntax", "tabs"),
    ("float beta = 1.0", "«flaot beta = 1.0", "unknown-type", "`float`"),
    ("beta = 1.0", 'beta = «"one"', "bad-default", "literal"),
    ("beta = 1.0", "beta = 1.0, int «n", "bad-default", "give it a default"),
    ("(Tensor z)", "(Tensor z «int n)", "signature-syntax", "the form is"),
    ("(Tensor z)", "(Tensor z, int «z)", "duplicate-name", "rename"),
    ("float64]", "«flaot64]", "unknown-dtype", "`float64`"),
    ("(x -> out)", "(x -> «otu)", "unknown-name", "`out`"),
    ("beta * y", "«betta * y", "unknown-name", "`beta`"),
    ("exp(z)", "«epx(z)", "unknown-function", "`exp`"),
    ("exp(z)", "«exp(z, z)", "formula-syntax", "takes 1"),
    ("exp(z)", "«z.sum()", "formula-syntax", "elementwise"),
    ("exp(z)", "«__import__('os')", "unknown-function", ""),
    ("t + 1", "t «+", "formula-syntax", ""),
    ("t + 1", "«t & 1", "formula-type", "floating"),
    (
        "expr : |\n      t = exp(z)\n      w",
        "expr : «|\n      t = z\n      v",
        "formula-output",
        "",
    ),
    ("backward : gate_grad", "backward : «gaet_grad", "unknown-backward", "`gate_grad`"),
    ("float beta) ->", "int «beta) ->", "forward-mismatch", "`float`"),
    ("gate (Tensor x, Tensor y", "gate (Tensor «y, Tensor x", "forward-mismatch", "position"),
    ("Tensor y, Tensor out_grad", "Tensor y, Tensor «u, Tensor out_grad", "unknown-argument", ""),
    ("Tensor(x_grad)", "Tensor(«xx_grad)", "unknown-gradient", "`x_grad`"),
]


@pytest.mark.parametrize(("old", "new", "code", "hint"), MISTAKES)
def test_a_mistake_is_reported_once_at_its_token(capsys, tmp_path, old, new, code, hint):
    files = {"specs/ops.yaml": OPS, "specs/backward.yaml": BACKWARD}
    edited = next(name for name, text in files.items() if old in text)
    files[edited] = files[edited].replace(old, new, 1)
    assert_one_mistake(capsys, tmp_path, files, code, hint)


def test_the_full_format(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(
        write_project(tmp_path, OPS, BACKWARD.replace("float beta) ->", "int beta) ->"))
    )
    assert run_cli(capsys, "check")[:2] == (
        1,
        """\
error[forward-mismatch]: `beta` has type `int` here, but `float` in the forward
 --> specs/backward.yaml:2:43
  |
2 |   forward : gate (Tensor x, Tensor y, int beta) -> Tensor(out)
  |                                           ^^^^
  |
 ::: specs/ops.yaml:2:37
  |
2 |   args : (Tensor x, Tensor y, float beta = 1.0)
  |                                     ---- declared here
  |
  = help: write `float`

1 error
""",
    )


def test_independent_mistakes_come_in_one_run(capsys, tmp_path):
    write_project(tmp_path, OPS.replace("float64", "f64").replace("exp(z)", "exp(q)"), BACKWARD)
    assert [found["line"] for found in problems(capsys, tmp_path)] == [6, 15]


def test_an_entry_is_read_on_after_each_mistake(capsys, tmp_path):
    edits = {
        "float beta = 1.0": "flaot beta = one",
        "kernel": "kernal",
        "x * sigmoid": "q * sigmod",
        "[float32, float64]": "[f32, f64]",
        "x -> out": "x -> o",
        ": gate_grad": ": gate_grda",
    }
    text = OPS
    for old, new in edits.items():
        text = text.replace(old, new, 1)
    found = problems(capsys, write_project(tmp_path, text, BACKWARD))
    assert [each["line"] for each in found] == [2, 2, 4, 5, 5, 6, 6, 7, 8]


TOKENS = re.compile(r"\w+|\s+|.")


@pytest.mark.long
@pytest.mark.parametrize("library", ["fixtures/samples", "fixtures/handwritten", "golden/legacy"])
@settings(max_examples=300)
@given(data=st.data())
def test_mutated_specs_give_diagnostics_or_valid_python(tmp_path_factory, library, data):
    root = ROOT / "tests" / library
    texts = {path.name: TOKENS.findall(path.read_text()) for path in sorted(root.glob("specs/*"))}
    for _ in range(data.draw(st.integers(1, 3))):
        tokens = texts[data.draw(st.sampled_from(list(texts)))]
        others = st.sampled_from(["", *tokens, *"\t\0é{}[]&*!|>'\"#%@`\\", "1e999", "None"])
        tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(others)
    folder = tmp_path_factory.getbasetemp() / f"mutated-{root.name}"
    write_files(folder, {f"specs/{name}": "".join(tokens) for name, tokens in texts.items()})
    try:
        files = open_project(root, specs=folder / "specs").generate().files
    except SpecError as error:
        assert "= help: " in str(error)
    else:
        for name in ("__init__.py", "_table.py", "legacy.py"):
            compile(files[name], name, "exec")
