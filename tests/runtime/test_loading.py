"""When kernels compile, and what a reload changes."""

import platform
import re

import pytest
import torch

import opwright
from opwright.compatibility import require_runtime
from opwright.jit.precompiled import kernel_library
from opwright.runtime.building import native
from opwright.runtime.building.recipes import first_part_recipe, kernel_recipe, second_part_recipe
from opwright.runtime.library import kernel_sources
from support.projects import ROOT, entry, output_of, run_cli, write_project
from support.tensors import assert_same


def load(folder, expr, package, args="Tensor x"):
    spec = entry(expr, args, dtypes="float32", more="backward : auto")
    return opwright.load(write_project(folder, spec), package=package)


def test_each_source_of_the_runtime_is_in_one_part():
    parts = first_part_recipe(), second_part_recipe()
    units = "".join(part.files[unit] for part in parts for unit in part.units)
    sources = [name for name in parts[0].files if re.fullmatch(r"csrc/.*\.cpp", name)]
    assert sorted(re.findall(r'#include "(.*\.cpp)"', units)) == sorted(sources)


def test_the_second_part_of_the_runtime_waits_for_its_first_use():
    code = """
import torch, opwright_ops as ops
from concurrent.futures import ThreadPoolExecutor
from opwright.runtime.building.native import load_second_part
x = torch.ones(3, 2)
assert ops.multiply(x, torch.tensor([2.0, 3.0])).sum() == 15
print(load_second_part.cache_info().currsize)
x.requires_grad_()
print(sum(ThreadPoolExecutor(4).map(lambda n: ops.multiply(x, n).sum().item(), range(4))))
print(load_second_part.cache_info().currsize)
"""
    assert output_of(code).split() == ["0", "36.0", "1"]


def test_only_a_real_call_compiles(tmp_path, monkeypatch):
    native.load_second_part()
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    library = load(tmp_path, "x * x", "lazy")

    def compiled():
        return sorted(path.parent.name.split("-")[0] for path in tmp_path.rglob("library.so"))

    class Module(torch.nn.Module):
        def forward(self, x):
            return library.f(x)

    x = torch.ones(2, requires_grad=True)
    torch.export.export(Module(), (x,))
    library.f(x.detach().to("meta").requires_grad_()).sum().backward()
    assert compiled() == []
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        with pytest.raises(opwright.BuildError, match="lazy::f for cpu"):
            library.f(x)
    out = library.f(x)
    assert compiled() == ["f"]
    out.sum().backward()
    assert compiled() == ["f", "f_grad"]


def test_after_a_build_no_tool_is_needed(capsys, tmp_path):
    write_project(tmp_path, entry("x * x", dtypes="float32", more="backward : auto"))
    for command in ("generate", "build"):
        assert run_cli(capsys, command, tmp_path, "--package", "built")[0] == 0
    code = f"""
        import sys, torch
        sys.path.insert(0, {str(tmp_path / "generated")!r})
        import built
        x = torch.tensor(3.0, requires_grad=True)
        built.f(x).backward()
        heavy = "jinja2", "yaml", "torch._dynamo", "torch.utils.cpp_extension"
        print(x.grad.item(), [name for name in heavy if name in sys.modules])
    """
    assert output_of(code, PATH="", CXX="no-such-compiler") == "6.0 []"


def test_a_reload_leaves_live_graphs_as_they_were(tmp_path):
    x = torch.tensor(3.0, requires_grad=True)
    old = load(tmp_path, "x * x", "reloaded").f(x)
    new = load(tmp_path, "x * x * x", "reloaded").f(x)
    assert torch.ops.reloaded.f(x) == 27
    assert [torch.autograd.grad(out, x)[0].item() for out in (old, new)] == [6, 27]


def test_a_changed_signature_gets_a_new_overload(tmp_path):
    x = torch.tensor(3.0)
    load(tmp_path, "x * x", "resigned")
    retained = torch.ops.resigned.f.default
    library = load(tmp_path, "x * n", "resigned", "Tensor x, int n")
    assert (retained(x), library.f(x, 2), torch.ops.resigned.f(x, 2)) == (9, 6, 6)


@pytest.mark.slow
def test_compiled_code_follows_an_edited_backward(tmp_path):
    code = f"""
        import opwright, torch
        library = opwright.load({str(tmp_path)!r}, package="edited")
        x = torch.tensor(3.0, requires_grad=True)
        torch.compile(library.f, fullgraph=True)(x).backward()
        print(x.grad.item(), torch.compiler.config.cache_key_tag.split()[0])
    """
    # The first saves `x` and calls a backward op, and the second passes the gradient on.
    for expr, expected in (("x * x", "6.0 mine"), ("x + 1", "1.0 mine")):
        write_project(tmp_path, entry(expr, dtypes="float32", more="backward : auto"))
        assert output_of(code, TORCH_COMPILE_CACHE_KEY_TAG="mine") == expected


def test_code_that_is_compiled_already_follows_a_reload(tmp_path):
    compiled = torch.compile(load(tmp_path, "x * x", "live").f, backend="aot_eager", fullgraph=True)
    for expr, expected in (("x * x", (9, 6)), ("x * x * x", (27, 27))):
        load(tmp_path, expr, "live")
        out = compiled(x := torch.tensor(3.0, requires_grad=True))
        assert (out, *torch.autograd.grad(out, x)) == expected


def test_two_libraries_with_the_same_op_names(tmp_path):
    first, second = (
        load(tmp_path / "a", "x * x", "twin_a"),
        load(tmp_path / "b", "x * x * x", "twin_b"),
    )
    x = torch.tensor(3.0, requires_grad=True)
    outs = first.f(x), second.f(x)
    assert [(out, *torch.autograd.grad(out, x)) for out in outs] == [(9, 6), (27, 27)]


def test_a_package_from_a_newer_release_is_refused():
    with pytest.raises(opwright.OpwrightError, match="upgrade `opwright`"):
        require_runtime("future", 999)


def test_a_name_that_is_imported_is_not_replaced(tmp_path):
    with pytest.raises(opwright.OpwrightError, match="already imported"):
        load(tmp_path, "x", "pytest")
    assert_same(load(tmp_path, "x * x", "free_name").f(torch.tensor(2.0)), torch.tensor(4.0))


@pytest.mark.long
@pytest.mark.parametrize("capability", ["default", *["avx2"] * (platform.machine() == "x86_64")])
def test_narrower_instruction_sets(capability):
    code = f"""
        import opwright, opwright_ops as ops, torch
        samples = opwright.load({str(ROOT / "tests" / "fixtures" / "samples")!r}, package="samples")
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            x, y = torch.randn(2, 77).to(dtype)
            expected = (x.double() * x.double().sigmoid() * y).to(dtype)
            torch.testing.assert_close(samples.swish_gate(x, y), expected)
            assert torch.equal(ops.where(x > y, x, y), torch.maximum(x, y))
        print(torch.backends.cpu.get_cpu_capability())
    """
    assert output_of(code, ATEN_CPU_CAPABILITY=capability) == capability.upper()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("op", ["silu", "softmax_rows", "matvec"])
def test_kernels_compile_for_avx512_even_where_it_cannot_run(ops, monkeypatch, op):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    (source,) = (each for each in kernel_sources("opwright_ops", "cpu") if each.op == op)
    recipe = kernel_recipe(source)
    assert "-mavx512f" in recipe.target.flags
    assert f"opwright_kernels_{op}".encode() in kernel_library(recipe).read_bytes()
