"""`opwright bench`."""

import json
import re
from xml.etree import ElementTree

import pytest
import torch

from opwright.project import open_project
from opwright.runtime.adapters.plain_graphs import plain_graph
from opwright.testing.plan import Check
from opwright.testing.session import Session
from opwright.tools import bench
from opwright.tools.bench_arguments import read_calls, samples_for
from opwright.tools.level_field import LEVEL_FIELD
from opwright.tools.peers import plain_function
from opwright.tools.usual_ops import UsualOps
from support.projects import ROOT, entry, run_cli, write_files, write_project
from support.tensors import assert_same

FIXTURES = ROOT / "tests" / "fixtures"
TOOLS = FIXTURES / "tools", "--package=tool_ops"

pytestmark = pytest.mark.xdist_group("tools")


@pytest.fixture
def in_process(monkeypatch):
    """Run the command here, with no Inductor and with one round of timing."""
    for name, value in LEVEL_FIELD.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bench, "by_inductor", lambda function: function)
    monkeypatch.setattr(bench, "kernels_in_turns", lambda *works: [[1.0] for _ in map(call, works)])


def call(work):
    return work()


@pytest.fixture(scope="module")
def specs():
    return {op.name: op for op in open_project(FIXTURES / "tensors").read()[0].ops}


def test_sizes_dtypes_and_what_the_axes_imply(specs):
    op, given = specs["group_norm"], ["x=2x4x3x3,1x6x2x2:bfloat16", "groups=2", "groups=3"]
    samples = [next(samples_for(op, specs, each, "cpu")) for each in read_calls(op, given)]
    assert [(s["bias"].shape, s["bias"].dtype, s["groups"], s["eps"]) for s in samples] == [
        ((4,), torch.bfloat16, 2, 1e-5),
        ((6,), torch.bfloat16, 3, 1e-5),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nrom", "did you mean `norm`"),
        ("norm", "give `x`, as in `--arg x="),
        ("norm --arg x=4by4", "cannot read `x=4by4`"),
        ("norm --arg x=4x4:bf16", "did you mean `bfloat16`"),
        ("norm --arg x=4:int32", "no cpu kernel for int32"),
        ("norm --arg x=4,8 --arg weight=4,8,16", "have 2 and 3 values"),
    ],
)
def test_misuse(capsys, in_process, arguments, message):
    op, *flags = arguments.split()
    status, _, errors = run_cli(capsys, "bench", op, *TOOLS, *flags)
    assert (status, message in errors) == (1, True), errors


@pytest.mark.slow
def test_the_table_and_the_plot(capsys, in_process, tools, tmp_path):
    flags = ["--arg", "x=50x1000,100x1000", "--plot", tmp_path / "plot.svg"]
    status, printed, _ = run_cli(capsys, "bench", "norm", *TOOLS, *flags)
    assert status == 0
    assert "x=100x1000:float32 weight=1000:float32\nThe results agree with plain torch." in printed
    assert [line.split()[:2] for line in printed.splitlines() if "ward" in line] == [
        ["forward", "opwright"],
        ["backward", "opwright"],
    ] * 2
    assert re.findall(r"forward +opwright .* (\S+) MB", printed) == ["0.2", "0.4"]  # its result
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}circle")) == 2 * 2 * 4


@pytest.mark.parametrize(
    ("arguments", "moved"),
    [
        ("quantise x=4x8", 32 * 4 + 32 + 16),
        ("noisy_product x=4x8 weight=2x8", (32 + 16 + 8) * 4),
        ("ranked_totals x=16 n=4", 16 * (4 + 8) + 2 * 4),
        ("write_rows cache=1000x8 key=2x8", 2 * (16 * 4 + 2 * 8)),
    ],
)
def test_each_family_of_forms(capsys, in_process, tools, arguments, moved):
    op, *given = arguments.split()
    flags = [f"--arg={each}" for each in given]
    status, printed, errors = run_cli(capsys, "bench", op, *TOOLS, *flags, "--format=json")
    assert status == 0, errors
    (case,) = json.loads(printed)["cases"]
    assert case["notes"][0] == "The results agree with plain torch."
    assert list(case["passes"]["forward"]["timings"]) == ["opwright", "eager", "inductor"]
    assert case["passes"]["forward"]["bytes"] == moved


def test_the_timed_peer_computes_the_formula_by_torchs_own_ops(tmp_path):
    lines = [
        "best, _ = topk(sum(x, over=t, by=group, into=n), over=n, into=n)",
        "out = cumsum(cumprod(best, over=n) + cummin(-best, over=n, reverse=true), over=n)",
    ]
    axes = 'infer_meta : {axes : "t, t -> n", dtypes : {group : int64}}'
    spec = entry("\n".join(lines), "Tensor x, Tensor group, int n", more=axes)
    session = Session(open_project(write_project(tmp_path, spec), package="timed_peer"))
    subject = session.subject(Check("f", "cpu", "float32", "bench"))
    x, group = torch.randn(9), torch.arange(9) % 4
    peer = plain_function(subject, sample := {"x": x, "group": group, "n": 4}, UsualOps)
    assert_same(peer(x, group), subject.reference(sample)[0].float())
    code = peer.__self__.code
    assert ("aten.topk" in code, "aten.cumprod" in code, "float64" in code) == (True, True, False)


@pytest.mark.parametrize("kernel", ["x * 2", "x.detach() * 3 + (x - x.detach())"])
def test_a_wrong_op_is_not_timed(capsys, in_process, tmp_path, kernel):
    spec = "- {op : f, args : (Tensor x), output : Tensor, invoke : 'm:f', reference : 'm:right'}"
    code = f"def f(x): return {kernel}\ndef right(x): return x * 3"
    write_files(tmp_path, {"specs/ops.yaml": spec, "python/m.py": code})
    status, printed, errors = run_cli(
        capsys, "bench", "f", tmp_path, "--package=wrong", "--arg=x=8"
    )
    assert (status, printed, "`f` is wrong" in errors) == (1, "", True)
    assert ("gradient" in errors) == ("detach" in kernel)


def test_the_plain_graph_has_only_what_one_would_write():
    def lookup(table, ids):
        rows = table[None].expand(3, 5, 4).gather(1, ids[:, None, None].expand(3, 1, 4))
        return rows.clone().view(3, 1, 4) * torch.scalar_tensor(2, dtype=torch.float64).float()

    given = torch.randn(5, 4), torch.tensor([4, 0, 4])
    assert_same((graph := plain_graph(lookup, *given))(*given), lookup(*given))
    assert not any(
        word in graph.code for word in ("gather", "clone", "scalar_tensor.", "_to_copy.")
    )


@pytest.mark.slow
def test_the_whole_command(capsys, tools):
    flags = ["--arg", "x=64x512", "--format", "json"]
    status, printed, errors = run_cli(capsys, "bench", "norm", *TOOLS, *flags)
    assert status == 0, errors
    (case,) = json.loads(printed)["cases"]
    assert case["arguments"] == {"x": "64x512:float32", "weight": "512:float32"}
    assert case["passes"]["forward"]["bytes"] == (2 * 64 + 1) * 512 * 4
    for each in (case["passes"][name] for name in ("forward", "backward")):
        assert list(each["timings"]) == ["opwright", "eager", "inductor"]
        assert all(value > 0 for timing in each["timings"].values() for value in timing.values())
