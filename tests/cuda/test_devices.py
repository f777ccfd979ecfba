"""What the runtime does for an accelerator, as far as that can be seen without one."""

import pytest
import torch

import opwright
from opwright.jit import targets
from opwright.runtime.registry.compiling import keep_cpu_operands_out_of_graphs
from opwright.runtime.registry.loaded import loaded_ops
from support.projects import entry, output_of, write_files

FILES = {
    "specs/ops.yaml": """\
- op : scaled
  args : (Tensor x, Tensor scale)
  output : Tensor(out)
  infer_meta : {axes : "... n, ... -> ... n", split : ...}
  kernel : {python : {privateuse1 : "kernels:scaled"}, dtypes : {privateuse1 : [float32]}}
""",
    "python/kernels.py": """\
def scaled(x, scale):
    print(scale.device.type, list(scale.shape))
    return x.new_empty(x.shape)
""",
}


def test_a_0_d_cpu_tensor_is_moved_before_a_kernel_gets_it(tmp_path):
    code = f"""
        import opwright, torch
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
        _setup_privateuseone_for_python_backend("toy")
        library = opwright.load({str(write_files(tmp_path, FILES))!r})

        def on_toy(shape, *_, **__):
            return torch._C._acc.create_empty_tensor(tuple(shape), torch.float32)

        aten = torch.library.Library("aten", "IMPL")
        for name in ("empty.memory_format", "empty_strided"):
            aten.impl(name, on_toy, "PrivateUse1")
        aten.impl("_copy_from", lambda source, target, *_: target, "PrivateUse1")
        aten.impl("as_strided", lambda x, shape, *_: on_toy(shape), "PrivateUse1")
        library.scaled(on_toy((2, 3)), torch.tensor(2.0))
        torch.vmap(library.scaled, (0, None))(on_toy((2, 3)), torch.tensor(2.0))
        torch.vmap(library.scaled, (None, 0))(on_toy((3,)), torch.ones(2))
    """
    assert output_of(code).splitlines() == ["toy [2]"] * 3


def test_seeded_dropout_stays_out_of_cuda_graphs(ops):
    assert torch.Tag.cudagraph_unsafe in torch.ops.opwright_ops.seeded_mask.default.tags
    assert torch.Tag.cudagraph_unsafe not in torch.ops.opwright_ops.cos.default.tags


def test_the_all_reduce_asks_for_the_current_stream(ops):
    code = """
        import torch, torch.distributed as dist, opwright_ops

        def allreduce(tensors, group, op, indices, async_op=True, timeout=-1):
            raise SystemExit(print(async_op))

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        (c10d := torch.library.Library("c10d", "IMPL")).impl("allreduce_", allreduce, "CPU")
        opwright_ops.mp_allreduce_sum(torch.ones(2), 0)
    """
    assert output_of(code) == "False"


def test_a_form_that_reads_a_deferred_number_stays_out_of_cuda_graphs(ops):
    forms = (
        overload
        for each in loaded_ops["opwright_ops"].entries.values()
        for overload in each.deferred.values()
    )
    assert {torch.Tag.cudagraph_unsafe in each.tags for each in forms} == {True}


def test_a_cpu_operand_keeps_an_op_out_of_cuda_graphs():
    spec = entry("x * y", "Tensor x, Tensor y", more="inplace : (x -> out)")
    op, x = opwright.load(text=spec, package="beside_the_cpu").f_, torch.ones(3, device="meta")
    keep_cpu_operands_out_of_graphs(loaded_ops["beside_the_cpu"])
    for y, is_unsafe in ((x + 1, False), (torch.tensor(2.0), True)):
        torch.compile(op, backend="aot_eager", fullgraph=True)(x, y)
        assert (torch.Tag.cudagraph_unsafe in torch.ops.beside_the_cpu.f.default.tags) == is_unsafe


@pytest.mark.parametrize(
    ("listed", "visible", "expected"),
    [
        ("6.0;7.0;9.0", "", "sm_70 sm_90"),
        ("6.0;9.0", "sm_61 sm_90", "sm_90"),
        ("6.0;6.1", "", "is sm_61"),
        ("6.0;9.0", "sm_60", "is sm_60"),
    ],
)
def test_formulas_need_sm_70(monkeypatch, listed, visible, expected):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(targets, "visible_architectures", lambda: visible)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert "sm_60" in targets.cuda_target().name  # a hand-written kernel may run there
    if expected.startswith("is"):
        with pytest.raises(opwright.BuildError, match=f"sm_70 or later.*{expected}"):
            targets.cuda_target(targets.OLDEST_GPU)
    else:
        assert targets.cuda_target(targets.OLDEST_GPU).name == expected
