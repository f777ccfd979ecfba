"""A library that an earlier release started and generated, upgraded by the changelog's steps."""

import subprocess
import sys

import pytest

from support.projects import ROOT, TIMEOUT, entry, output_of, problems, run_cli, run_python

#: Formulas that those releases took, and how the changelog says to keep their meaning.
STEPS = {
    "max(x, -1)": ("maximum(x, -1)", "formula-axes"),
    "x * weight": ("x * (0 if weight is None else weight)", "formula-type"),
}
CALLS = """
    import torch, upgraded
    x = torch.tensor([-3.0, 1.0])
    print([each.tolist() for each in (upgraded.f0(x), upgraded.f1(x, None), upgraded.center(x))])
"""


def released(commit, folder):
    """Return a function that runs the command of that release."""
    git = ["git", "-C", ROOT, "archive", commit, "codegen", "templates"]
    archive = subprocess.run(git, capture_output=True, timeout=TIMEOUT, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {commit}")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, timeout=TIMEOUT, check=True)
    command, settings = [sys.executable, "-m", "opwright"], {"PYTHONPATH": str(folder / "codegen")}
    return lambda *words: subprocess.check_call([*command, *words], env=settings, timeout=TIMEOUT)


@pytest.mark.parametrize(
    "commit",
    [
        pytest.param("6ed584e", id="format 1", marks=pytest.mark.long),
        pytest.param("8a72637", id="format 2", marks=pytest.mark.slow),
    ],
)
def test_the_changelogs_steps(capsys, tmp_path, commit):
    old, library = released(commit, tmp_path / "release"), tmp_path / "library"
    old("init", library, "--package", "upgraded")
    specs = library / "specs" / "ops.yaml"
    added = [
        entry("max(x, -1)", name="f0", dtypes="float32"),
        entry(
            "x * weight",
            "Tensor x, Tensor weight",
            name="f1",
            dtypes="float32",
            more="optional : weight",
        ),
    ]
    specs.write_text(text := "\n".join([specs.read_text(), *added]))
    old("generate", library)
    path = f"{ROOT / 'codegen'}:{library / 'generated'}"
    assert "run `opwright generate`" in run_python(CALLS, PYTHONPATH=path).stderr

    errors = [each["code"] for each in problems(capsys, library) if each["severity"] == "error"]
    assert errors == [code for _, code in STEPS.values()]
    changelog = (ROOT / "CHANGELOG.md").read_text()
    for spelling, (kept, code) in STEPS.items():
        assert any(f"`{code}`" in line and spelling in line for line in changelog.splitlines())
        text = text.replace(f"      {spelling}\n", f"      {kept}\n")
    specs.write_text(text)
    assert run_cli(capsys, "generate", library)[0] == 0
    assert output_of(CALLS, PYTHONPATH=path) == "[[-1.0, 1.0], [-0.0, 0.0], [-2.0, 2.0]]"
