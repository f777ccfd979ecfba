"""`opwright test` fails a kernel that was compiled from another formula than the spec's."""

import pytest

from opwright.project import open_project
from opwright.spec.link.selection import Selection
from opwright.testing.plan import checks_of
from opwright.testing.session import Session
from support.projects import entry, write_files, write_project

ROW = 'infer_meta : {axes : "... n -> ... n"}\nbackward : auto'
QUANTISED = "cast(round(x * 127 / max(abs(x), over=n)), int8)"


@pytest.mark.parametrize(
    ("name", "right", "wrong", "dtype", "failing"),
    [
        (
            "mean",
            "x - mean(x, over=n)",
            "x - sum(x, over=n) / (size(n) + 0.01)",
            "float32",
            {"values", "gradients"},
        ),
        ("step", QUANTISED, QUANTISED.replace("round", "floor"), "bfloat16", {"values"}),
        ("dtype", QUANTISED, QUANTISED.replace("int8", "int16"), "float32", {"shapes"}),
        ("stop", "x * detach(sum(x, over=n))", "x * sum(x, over=n)", "float64", {"gradients"}),
        ("rounding", "cast(x, bfloat16) * 3", "x * 3", "float32", {"values"}),
        (
            "second",
            "x * x + detach(x)",
            "detach(x) * (2 * x - detach(x) + 1)",
            "float64",
            {"gradients"},
        ),
    ],
)
def test_a_planted_fault_is_caught(tmp_path, name, right, wrong, dtype, failing):
    def project(text, folder):
        more = ROW.partition("\n")[0] if "cast(round" in right else ROW
        specs = entry(text, dtypes=dtype, more=more)
        return open_project(write_project(tmp_path / folder, specs), package=f"planted_{name}")

    session, library = Session(project(wrong, "wrong")), project(right, "right").read()[0]
    session._ops = {op.name: op for op in library.ops}
    results = {c.name: session.run(c) for c in checks_of(library, Selection((), ("cpu",), ()))}
    assert {name for name, each in results.items() if each.status == "failed"} == failing, results


@pytest.mark.parametrize(
    ("body", "failing"),
    [
        ("state += x", set()),
        ("state += x; x.zero_()", {"inputs", "writes", "opcheck", "sharding"}),
        ("state -= x", {"values"}),
        ("state += x; state.as_strided([1], [1], 0).add_(state.storage_offset())", {"writes"}),
    ],
)
def test_an_op_writes_only_what_it_declares(ops, tmp_path, body, failing):
    spec = """
        - op : f
          args : (Tensor state, Tensor x)
          mutates : state
          infer_meta : {axes : "n, n ->", replicate : n}
          kernel : {python : 'k:f', dtypes : [float64]}
          reference : k:reference
    """
    code = f"def reference(state, x): state += x\ndef f(state, x):\n    if len(x): {body}"
    write_files(write_project(tmp_path, spec), {"python/k.py": code})
    project = open_project(tmp_path, package="planted_write")
    session, planned = Session(project), checks_of(project.read()[0], Selection((), ("cpu",), ()))
    results = {each.name: session.run(each) for each in planned}
    assert {name for name, each in results.items() if each.status == "failed"} == failing, results
