"""Edits that change an op's signature, in one process, through to its exit."""

import io

import pytest
import torch

import opwright
from support.projects import ROOT, entry, output_of, write_project


def load(folder, package, expr, args="Tensor x", **options):
    spec = entry(expr, args, dtypes="float32", more="backward : auto", **options)
    return opwright.load(write_project(folder, spec), package=package)


class Calls(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


def test_every_name_of_an_op_means_its_last_load(tmp_path):
    x = torch.tensor(1.0)
    load(tmp_path, "renewed", "x * 3")
    packet = torch.ops.renewed.f
    library = load(tmp_path, "renewed", "x * k", "Tensor x, float k = 5.0")
    compiled = torch.compile(lambda x: torch.ops.renewed.f(x), fullgraph=True, backend="aot_eager")  # noqa: PLW0108
    assert [f(x) for f in (library.f, packet, packet.default, compiled)] == [5] * 4
    load(tmp_path, "renewed", "x * k", "Tensor x, float k")
    assert packet(x, k=7.0) == 7
    with pytest.raises(RuntimeError, match="missing value for argument 'k'"):
        packet(x)
    load(tmp_path, "renewed", "x * 3", name="g")
    with pytest.raises(opwright.OpwrightError, match="renewed::f is no longer in its library"):
        packet(x)
    load(tmp_path, "renewed", "x * 3")
    assert packet(x) == 3


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_that_no_other_process_could_load_is_refused(tmp_path, strict):
    package, x = f"exported_{strict}".lower(), torch.tensor(1.0)
    load(tmp_path, package, "x * 2")
    program = torch.export.export(Calls(load(tmp_path, package, "x * 3").f), (x,), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    assert torch.export.load(file).module()(x) == 3
    library = load(tmp_path, package, "x * k", "Tensor x, float k = 5.0")
    packet = getattr(torch.ops, package).f
    for op in (library.f, packet, packet.default):
        with pytest.raises(Exception, match="Export it from a new process"):
            torch.export.export(Calls(op), (x,), strict=strict)


def test_a_compiled_graph_keeps_its_backward_through_a_new_signature(tmp_path):
    x = torch.tensor(3.0, requires_grad=True)
    out = torch.compile(load(tmp_path, "pending", "x * x").f, backend="aot_eager")(x)
    load(tmp_path, "pending", "x * x * x")
    assert torch.autograd.grad(out, x)[0] == 6


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_through_to_the_exit(tmp_path, seed):
    code = f"""
        import random, sys
        from pathlib import Path
        sys.path.insert(0, {str(ROOT / "tests")!r})
        import opwright, torch
        from support.projects import entry, write_project

        edits = [
            ("x * 2", "Tensor x", 2),
            ("x * 3", "Tensor x", 3),
            ("x * k", "Tensor x, float k = 5.0", 5),
            ("x * k", "Tensor x, float k = 7.0", 7),
        ]
        rng, x, pending = random.Random({seed}), torch.tensor(1.0, requires_grad=True), []
        for expr, args, factor in edits[:3] + rng.choices(edits, k=12):
            more = "backward : auto" + rng.choice(["", "\\ninplace : (x -> out)"])
            spec = entry(expr, args, dtypes="float32", more=more)
            library = opwright.load(write_project(Path({str(tmp_path)!r}), spec), package="edits")
            for op in (library.f, torch.ops.edits.f, torch.ops.edits.f.default):
                pending.append((op(x), factor))
        print(all(out == factor == torch.autograd.grad(out, x)[0] for out, factor in pending))
    """
    assert output_of(code) == "True"
