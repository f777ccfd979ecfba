"""Scratch projects, and the processes that use them."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from opwright.cli import main

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 300


def shared_file(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path


def example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def write_project(folder, ops, backward=None):
    (folder / "specs").mkdir(parents=True, exist_ok=True)
    for name, text in (("ops", ops), ("backward", backward)):
        if text is not None:
            (folder / "specs" / f"{name}.yaml").write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def entry(expr, args="Tensor x", *, name="f", output="Tensor(out)", dtypes=None, more=""):
    """The YAML of one formula op."""
    lines = [f"- op : {name}", f"  args : ({args})", f"  output : {output}", "  kernel :"]
    lines += ["    expr : |", *(f"      {line}" for line in expr.split("\n"))]
    lines += [f"    dtypes : [{dtypes}]"] if dtypes else []
    return "\n".join([*lines, *(f"  {line}" for line in more.splitlines()), ""])


def python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def run_python(code, **environment):
    """The finished process. Its output is text."""
    return subprocess.run(
        python_command(code),
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        check=False,
    )


def output_of(code, **environment):
    process = run_python(code, **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def run_cli(capsys, *arguments):
    """The exit status, and what was printed to stdout and stderr."""
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def problems(capsys, folder, *flags):
    return json.loads(run_cli(capsys, "check", folder, "--format", "json", *flags)[1])


def assert_one_mistake(capsys, folder, files, code, hint):
    """One of `files` has a « before the token that must be pointed at."""
    (name,) = (name for name, text in files.items() if "«" in text)
    lines = files[name].partition("«")[0].split("\n")
    write_files(folder, {name: text.replace("«", "") for name, text in files.items()})
    found = problems(capsys, folder)
    assert [(each["severity"], each["code"]) for each in found] == [("error", code)], found
    assert found[0]["file"].endswith(name)
    assert (found[0]["line"], found[0]["column"]) == (len(lines), len(lines[-1]) + 1)
    assert hint in found[0]["message"]
