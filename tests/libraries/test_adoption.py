"""A library that shares a namespace with existing ops, and calls existing code."""

import pytest
import torch

import opwright
from support.projects import problems, run_cli, write_files, write_project
from support.tensors import assert_same, gradients, leaf

ENTRY = "- op : {}\n  args : (Tensor x)\n  output : Tensor(out)\n  {}\n"
SHAPED = 'infer_meta : {axes : "... -> ..."}\n  kernel : '

_existing = torch.library.Library("_team", "FRAGMENT")
_existing.define("scaled(Tensor x, float by) -> Tensor")
_existing.impl("scaled", lambda x, by: x * by, "CompositeImplicitAutograd")
_existing.define("fill(Tensor(a!) out) -> Tensor")
_existing.impl("fill", lambda out: out.fill_(1).clone(), "CPU")

_old = torch.library.Library("old", "FRAGMENT")
for _schema, _kernel in {
    "add_(Tensor! to, Tensor!? too, float? by=None) -> ()": lambda to, _, by=None: (
        to.add_(by or 1),
        None,
    )[1],
    "pad(Tensor x, int[2] by=[1, 0], *, str mode='a: #', Generator? rng=None) -> Tensor": (
        lambda x, by=(1, 0), **_: torch.nn.functional.pad(x, by)
    ),
    "pad.both(Tensor[] xs, ScalarType dtype=long, *, Scalar from) -> (Tensor[], Tensor?)": (
        lambda xs, dtype=torch.int64, **given: ([x.to(dtype) + given["from"] for x in xs], None)
    ),
    "first(Tensor(a) x) -> Tensor(a)": lambda x: x[0],
    "count(Tensor x) -> int": len,
}.items():
    _old.define(_schema)
    _old.impl(_schema.partition("(")[0], _kernel, "CompositeImplicitAutograd")


def project(folder, namespace, **entries):
    files = {
        "pyproject.toml": f'[tool.opwright]\nnamespace = "{namespace}"',
        "specs/ops.yaml": "".join(ENTRY.format(*each) for each in entries.items()),
    }
    return write_files(folder, files)


def test_ops_join_an_existing_namespace_and_invoke_its_ops(ops, tmp_path):
    x = leaf(3)
    for factor in (2.0, 3.0):  # the second is a reload
        project(tmp_path, "_team", moved=f"invoke : _team::scaled(x, {factor})")
        library = opwright.load(tmp_path, package="adopting")
        for function in (library.moved, torch.ops._team.moved):
            assert_same(gradients(function, x), gradients(lambda x, by=factor: x * by, x))
    assert_same(torch.compile(library.moved, backend="aot_eager", fullgraph=True)(x), x * 3)
    assert_same(torch.ops._team.scaled(x, 5), x * 5)
    assert not hasattr(torch.ops.adopting, "moved")


def test_a_name_that_is_taken_is_refused_before_anything_is_registered(ops, tmp_path):
    project(tmp_path, "_team", early="invoke : aten::cos", scaled="invoke : aten::sin")
    with pytest.raises(opwright.OpwrightError, match="has registered _team::scaled"):
        opwright.load(tmp_path, package="clashing")
    assert not hasattr(torch.ops._team, "early")


@pytest.mark.parametrize("name", ["aten", "__C", "a.b", "", "_dir"])
def test_a_bad_namespace_is_refused(tmp_path, name):
    with pytest.raises(opwright.OpwrightError, match="the namespace cannot be named"):
        opwright.load(project(tmp_path, name, f="invoke : aten::cos"), package="misnamed")


def test_an_invoked_op_that_is_absent_or_writes_is_refused(ops, tmp_path):
    project(tmp_path, "refusing", absent="invoke : _team::nothing", writes="invoke : _team::fill")
    library, x = opwright.load(tmp_path, package="refusing"), torch.zeros(2)
    with pytest.raises(opwright.OpwrightError, match="Import its library first"):
        library.absent(x)
    with pytest.raises(opwright.OpwrightError, match="writes to `x`"):
        library.writes(x)
    assert not x.any()


def test_a_kernel_from_an_installed_module_is_not_imported_to_check_it(
    capsys, monkeypatch, ops, tmp_path
):
    site = {
        "team_code/__init__.py": f"open({str(tmp_path / 'imported')!r}, 'w').close()",
        "team_code/kernels.py": "def double(x): return 2 * x",
    }
    monkeypatch.syspath_prepend(write_files(tmp_path / "site", site))
    folder = project(tmp_path / "p", "borrowing", f=SHAPED + "{python : 'team_code.kernel:double'}")
    assert [each["code"] for each in problems(capsys, folder)] == ["missing-function"]
    project(folder, "borrowing", f=SHAPED + "{python : 'team_code.kernels:double'}")
    assert problems(capsys, folder) == []
    assert not (tmp_path / "imported").exists()
    assert opwright.load(folder, package="borrowing").f(torch.ones(1)) == 2


def test_imported_specs_call_the_ops_as_they_are(capsys, ops, tmp_path):
    status, text, _ = run_cli(capsys, "import", "old")
    assert status == 0
    assert "# count is left out, since it returns a value of type int" in text
    assert "# In pad, `rng` is left out" in text
    assert "# In pad_both, `dtype` has lost its default" in text
    library, x = opwright.load(write_project(tmp_path, text), package="imported"), torch.zeros(2)
    assert (library.add_(x), library.add_(x, None, 0.5)) == (None, None)
    assert library.pad(x).tolist() == [0, 1.5, 1.5]
    assert_same(library.pad_both([x], torch.int32, 2), ([torch.tensor([3, 3]).int()], None))
    assert library.first(x).data_ptr() == x.data_ptr()


@pytest.mark.parametrize("namespace", ["prims", "aten"])
def test_whatever_is_imported_passes_the_check(capsys, tmp_path, namespace):
    text = run_cli(capsys, "import", namespace)[1]
    assert text.count("- op :") > 100
    assert problems(capsys, write_project(tmp_path, text)) == []


def test_the_private_functional_form_gives_way_to_an_op_of_its_name(ops, tmp_path):
    spec = "".join(
        f"- {{op : {name}, args : (Tensor x), mutates : x, invoke : 'aten::add_(x, 1)'}}\n"
        for name in ("bump", "other")
    )
    spec += ENTRY.format("bump_functional", "invoke : aten::neg")
    library, x = opwright.load(write_project(tmp_path, spec), package="yielding"), torch.zeros(1)
    library.bump(x)
    torch.compile(library.bump, backend="aot_eager", fullgraph=True)(x)
    assert (x.item(), torch.ops.yielding.bump_functional(x).item()) == (2, -2)
    # An exported program may name the private form, so it keeps its name wherever it can.
    assert torch.ops.yielding.other_functional(x) == torch.ops.yielding.bump_functional2(x) == 3


def test_import_says_what_to_load(capsys):
    status, _, errors = run_cli(capsys, "import", "nowhere")
    assert (status, "--module or --library" in errors) == (1, True)
