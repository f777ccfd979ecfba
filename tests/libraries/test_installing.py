"""Opwright and a starter library, installed outside the checkout."""

import json
import re
import shutil
import subprocess
import tarfile
import zipfile
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement

import opwright
from support.environments import Environment
from support.projects import ROOT, TIMEOUT

pytestmark = pytest.mark.xdist_group("installing")

CALL = """python -c '
import torch, demo_ops
x = torch.tensor([0.0, 2.0], requires_grad=True)
(out := demo_ops.center(demo_ops.swish_gate(x, 4, 0.0))).backward(x)
print(out.tolist(), x.grad.tolist(), demo_ops.__file__)'"""
RESULT = "[-2.0, 2.0] [-2.0, 2.0]"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed. It lacks the generated package, which the build must make."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("codegen", "kernels", "python", "specs", "templates"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    commit = "git -c user.name=test -c user.email=test@localhost commit -qm all"
    command = f"git init -q && git add . && {commit}"
    subprocess.run(command, shell=True, cwd=folder, check=True, timeout=TIMEOUT)
    return folder


@pytest.fixture(scope="module")
def builder(repository, tmp_path_factory):
    """An environment with Opwright from a wheel, and no torch."""
    environment = Environment(tmp_path_factory.mktemp("builder"), without=["torch"])
    environment.run("python -c 'import torch'", status=1)
    environment.pip(f"wheel {repository}")
    environment.pip("install opwright-*.whl")
    return environment


@pytest.fixture(scope="module")
def user(builder, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("user"))
    environment.pip(f"install {builder.bin.parent}/opwright-*.whl")
    return environment


def names_in(wheel):
    with zipfile.ZipFile(wheel) as file:
        return file.namelist()


def accepts(wheel, package, version):
    """Whether pip may install the wheel beside this version."""
    (name,) = (each for each in names_in(wheel) if each.endswith("/METADATA"))
    needs = metadata.PathDistribution(zipfile.Path(wheel, name).parent).requires or []
    listed = [each for each in map(Requirement, needs) if each.name == package]
    return all(version in each.specifier for each in listed)


def test_opwrights_own_wheel_does_not_pin_itself(builder):
    assert accepts(next(builder.bin.parent.glob("opwright-*.whl")), "opwright", "99")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_opwright_works(ops, request, repository, tmp_path, source):
    if source == "git":
        environment = Environment(tmp_path / "venv")
        environment.pip(f"install git+{repository.as_uri()}")
    else:
        environment = request.getfixturevalue("user")
    own = {path.name for path in environment.site.glob("*") if not path.is_symlink()}
    assert {name for name in own if "." not in name} - {"__pycache__"} == {
        "opwright",
        "opwright_ops",
    }
    environment.run("opwright init demo", tmp_path)
    assert ("opwright @ git+" in (tmp_path / "demo/pyproject.toml").read_text()) == (
        source == "git"
    )
    environment.pip("wheel ./demo", tmp_path)
    assert "18 passed" in environment.run("opwright test demo --dtypes float32", tmp_path)
    code = "x = o.softmax(torch.ones(1)); print(o.cos(o.matmul(x, x) - 1), passes.Decision)"
    imports = "import torch, opwright_ops as o; from opwright_ops import passes"
    assert "tensor(1.) <class" in environment.run(f"python -c '{imports}; {code}'")


@pytest.mark.slow
def test_the_starters_own_tests_pass(user, tmp_path):
    user.run("opwright init . --package demo_ops; make generate", tmp_path)
    printed = user.run(
        "python -m pytest -p no:xdist -k 'fresh or (float64 and gradients)'", tmp_path
    )
    assert ("5 passed" if torch.cuda.is_available() else "3 passed, 2 skipped") in printed
    user.run("sed -i 's/beta = 1.0/beta = 2.0/' specs/ops.yaml", tmp_path)
    printed = user.run("python -m pytest -p no:xdist -k fresh", tmp_path, status=1)
    assert re.search(r"\+.*beta: float = 2\.0", printed)


@pytest.mark.parametrize(
    "backend", ["hatchling", pytest.param("setuptools", marks=pytest.mark.slow)]
)
def test_the_build_hook(builder, user, tmp_path, backend):
    builder.run(f"opwright init demo --backend {backend}; rm -r demo/generated", tmp_path)
    module = {"hatchling": "hatchling.build", "setuptools": "setuptools.build_meta"}[backend]
    builder.run(f"python -c 'import {module} as b; b.build_sdist(\"..\")'", tmp_path / "demo")
    with tarfile.open(sdist := next(tmp_path.glob("*.tar.gz"))) as file:
        assert any(name.endswith("kernels/cuda/center.cu") for name in file.getnames())
    builder.pip(f"wheel {sdist}", tmp_path)
    (wheel,) = tmp_path.glob("demo_ops-*-py3-none-any.whl")
    assert {"demo_ops/py.typed", "demo_ops/_specs/ops.yaml"} <= set(names_in(wheel))
    major, minor, _ = map(int, (version := opwright.__version__).split("."))
    versions = [f"{major}.{minor - 1}.9", version, f"{major}.{minor}.99", f"{major}.{minor + 1}"]
    assert [accepts(wheel, "opwright", each) for each in versions] == [False, True, True, False]
    assert accepts(wheel, "torch", "2.99")
    user.pip(f"install {wheel}")
    assert f"{RESULT} {user.site}" in user.run(CALL)

    user.pip("install -e demo", tmp_path)
    assert f"{RESULT} {tmp_path}/demo/generated" in user.run(CALL)
    user.run("python -m pip uninstall -y demo-ops; ! python -c 'import demo_ops'")

    builder.run("sed -i 's/sigmoid/sigmod/' demo/specs/ops.yaml", tmp_path)
    for flag in ("", "-e"):
        printed = builder.pip(f"install {flag} ./demo", tmp_path, status=1)
        assert "error[unknown-function]: `sigmod` is not a function" in printed
        assert "Traceback" not in printed


@pytest.mark.parametrize(
    "backend", ["hatchling", pytest.param("setuptools", marks=pytest.mark.long)]
)
@pytest.mark.slow
def test_a_prebuilt_wheel_needs_no_compiler(builder, user, tmp_path, backend):
    user.run(f"opwright init demo --backend {backend}", tmp_path)
    assert "must be installed" in builder.run("opwright wheel demo --prebuilt", tmp_path, status=1)
    user.run("opwright wheel demo --prebuilt --devices cpu", tmp_path)
    (wheel,) = tmp_path.glob("demo/dist/demo_ops-*-cp3*.whl")
    assert {name.partition("/")[0] for name in names_in(wheel)} == {
        "demo_ops",
        "demo_ops-0.1.0.dist-info",
    }
    assert not any(name.endswith(".cu") for name in names_in(wheel))
    for name, own in (("torch", metadata.version("torch")), ("opwright", opwright.__version__)):
        assert accepts(wheel, name, own)
        assert not accepts(wheel, name, ".".join([*own.split(".")[:2], "99"]))
    user.pip(f"install {wheel}")
    bare = {"PATH": user.bin, "CXX": "c++", "OPWRIGHT_CACHE_DIR": tmp_path / "cache"}
    assert RESULT in user.run(CALL, **bare)
    assert not (tmp_path / "cache").exists()
    if backend == "hatchling":
        assert_misfits_are_never_loaded(user, bare)
    user.run("python -m pip uninstall -y demo-ops")


def assert_misfits_are_never_loaded(user, bare):
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        printed = user.run(CALL, status=1, ATEN_CPU_CAPABILITY="default", **bare)
        assert "where this process has DEFAULT" in printed
    path = user.site / "demo_ops" / "_prebuilt" / "index.json"
    index = json.loads(path.read_text())
    index["center-cpu"][0]["torch"] = "2.0.0"
    path.write_text(json.dumps(index))
    (path.parent / f"{index['center-cpu'][0]['sha256'][:24]}.so").write_text("not a library")
    assert "cannot be used: its torch is 2.0.0" in user.run(CALL, status=1, **bare)
    assert RESULT in user.run(CALL)
