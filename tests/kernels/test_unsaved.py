"""A backward may use the shape and dtype of a tensor under `no_need_buffer`, but not its values."""

import pytest
import torch

import opwright
from support.projects import assert_one_mistake, write_files
from support.tensors import assert_same, saved_tensors

pytestmark = pytest.mark.xdist_group("unsaved")

KERNELS = """\
import torch

def same(x): return x + 0
def threshold(x, grad): return torch.where(x <= 0, 0, grad)
def through_numpy(x, grad): return grad * torch.from_numpy(x.numpy() > 0)
def sized(x, grad): return grad.view_as(x) + torch.zeros_like(x.contiguous()[:1]) * x.shape[0]
def like(x, grad): return grad.expand_as(x).type_as(x) + x.new_zeros(())
def second(x, grad): return torch.where(x <= 0, 0, grad)
"""
CPP = """\
#include <ATen/core/Tensor.h>

namespace kernels {
template <typename T>
void scan(const at::Tensor& x, const at::Tensor& grad, bool reads, at::Tensor& x_grad) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    const bool is_cut = reads && x.const_data_ptr<T>()[i] <= 0;
    x_grad.mutable_data_ptr<T>()[i] = is_cut ? 0 : grad.const_data_ptr<T>()[i];
  }
}
}  // namespace kernels
"""
TARGETS = """\
- {op : by_formula, args : "(Tensor x, Tensor g)", output : Tensor,
   kernel : {expr : "where(x > 0, g, 0)"}}
- {op : by_torch, args : "(Tensor x, Tensor g)", output : Tensor,
   invoke : "aten::threshold_backward(g, x, 0)"}
- {op : reading, args : "(Tensor x, Tensor g)", output : Tensor,
   infer_meta : {axes : "..., ... -> ..."}, kernel : {python : "kernels:threshold"}}
- {op : sizing, args : "(Tensor x, Tensor g)", output : Tensor,
   infer_meta : {axes : "..., ... -> ..."}, kernel : {python : "kernels:sized"}}
"""
READING = {
    "python_kernel": "kernel : {python : 'kernels:threshold'}",
    "numpy_kernel": "kernel : {python : 'kernels:through_numpy'}",
    "cpp_kernel": "kernel : {func : scan, param : [x, out_grad, true], dtypes : [float32]}",
    "python_invoke": "invoke : kernels:threshold",
    "library_invoke": "invoke : reading(x, out_grad)",
}
SIZING = {
    "sized_kernel": "kernel : {python : 'kernels:sized'}",
    "replayed_kernel": "kernel : {python : 'kernels:like', replay : true}",
    "sized_cpp": "kernel : {func : scan, param : [x, out_grad, false], dtypes : [float32]}",
    "sized_invoke": "invoke : kernels:sized",
    "sized_library": "invoke : sizing(x, out_grad)",
    "torch_shape": "invoke : aten::reshape(out_grad, x.shape())",
    "torch_copy": "invoke : aten::copy(x, out_grad)",
    "torch_as": "invoke : aten::expand_as(out_grad, other = x)",
    "torch_pool": "invoke : aten::avg_pool2d_backward(out_grad, x, {1, 1}, {1, 1}, {0, 0}, "
    "false, true, None)",
}


def forward(name):
    return (
        f"- {{op : {name}, args : (Tensor x), output : Tensor(out), backward : {name}_grad,\n"
        "   infer_meta : {axes : '... -> ...'}, kernel : {python : 'kernels:same'}}\n"
    )


def backward(name, how, unsaved="x"):
    return (
        f"- backward_op : {name}_grad\n  forward : {name} (Tensor x) -> Tensor(out)\n"
        "  args : (Tensor x, Tensor out_grad)\n  output : Tensor(x_grad)\n"
        f"  no_need_buffer : {unsaved}\n  {how}\n"
    )


def files(entries):
    return {
        "python/kernels.py": KERNELS,
        "kernels/cpu/scan.cpp": CPP,
        "specs/ops.yaml": TARGETS + "".join(map(forward, entries)),
        "specs/backward.yaml": "".join(backward(*each) for each in entries.items()),
    }


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    written = files(READING | SIZING)
    written["specs/ops.yaml"] += forward("twice") + forward("listed_gradient")
    written["specs/backward.yaml"] += (
        backward("listed_gradient", "invoke : kernels:sized", "x, out_grad")
        + backward("twice", "kernel : {python : 'kernels:sized'}\n  backward : twice_second")
        + "- backward_op : twice_second\n"
        "  forward : twice_grad (Tensor x, Tensor g) -> Tensor(h)\n"
        "  args : (Tensor x, Tensor h_grad)\n  output : Tensor(g_grad)\n"
        "  invoke : kernels:second\n"
    )
    return opwright.load(write_files(tmp_path_factory.mktemp("unsaved"), written), "unsaved")


def signs():
    return torch.tensor([[[-1.0, 2.0]]], requires_grad=True)


def gradient(function):
    return torch.autograd.grad(function(x := signs()).sum(), x)[0].flatten().tolist()


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    "call",
    [
        "aten::threshold_backward(out_grad, «x, 0)",
        "aten::threshold_backward(out_grad, self = «x, threshold = 0)",
        "aten::expand_as(«x, out_grad)",
        "by_formula(«x, out_grad)",
        "by_torch(g = out_grad, x = «x)",
    ],
)
def test_check_refuses_a_read_that_the_spec_shows(capsys, tmp_path, call):
    written = files({"f": f"invoke : {call}"})
    assert_one_mistake(capsys, tmp_path, written, "conflicting-keys", "reads `x`")


@pytest.mark.parametrize("name", READING)
def test_any_other_read_raises(library, name):
    with pytest.raises(RuntimeError, match=f"{name}_grad: it reads `x`, whose values were not"):
        gradient(getattr(library, name))


@pytest.mark.parametrize("name", READING)
def test_a_traced_read_raises_or_gets_the_values(library, name):
    op = getattr(library, name)
    if name.endswith("kernel"):
        with pytest.raises(RuntimeError, match="it reads `x`"):
            gradient(compiled(op))
    else:
        assert gradient(compiled(op)) == [0, 1]
        assert torch.func.grad(lambda x: op(x).sum())(signs()).tolist() == [[[0, 1]]]


def test_a_read_raises_under_compiled_autograd(library):
    torch.compiler.reset()
    loss = library.python_invoke(signs()).sum()
    with (
        torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")),
        pytest.raises(RuntimeError, match="it reads `x`"),
    ):
        loss.backward()


@pytest.mark.parametrize("name", [*SIZING, "listed_gradient"])
def test_the_shape_and_the_dtype_may_be_used(library, name):
    def overwriting(x):
        result = getattr(library, name)(copy := x * 1)
        copy.zero_()
        return result

    assert not saved_tensors(lambda: getattr(library, name)(signs()))
    assert [gradient(f) for f in (overwriting, overwriting, compiled(overwriting))] == [[1, 1]] * 3


def test_the_values_are_kept_for_a_second_order_that_reads_them(library):
    x, seed = signs(), torch.ones(1, 1, 2, requires_grad=True)
    (first,) = torch.autograd.grad(library.twice(x), x, seed, create_graph=True)
    assert_same(torch.autograd.grad(first.sum(), seed)[0], torch.tensor([[[0.0, 1.0]]]))
