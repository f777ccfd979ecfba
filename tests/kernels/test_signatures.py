"""Every kind of argument, result and kernel, on the library in tests/fixtures/handwritten."""

import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import gradcheck, gradgradcheck

from support.nested import of_flat_tensors, results_and_gradients, tensors_in
from support.projects import ROOT, output_of
from support.tensors import allocations, assert_same, gradients, leaf, saved_tensors

DIFFERENTIABLE = {
    "running_sum": lambda: (leaf(2, 3), True),
    "project": lambda: (leaf(2, 5, 3), leaf(4, 3), True),
    "double_each": lambda: ([leaf(2), leaf(3, 1)],),
    "repeat": lambda: (leaf(2, 3), 3),
    "first_row": lambda: (leaf(2, 3),),
    "cube": lambda: (leaf(2, 3),),
    "average": lambda: (leaf(2, 3),),
    "fitted_gelu": lambda: (leaf(2, 3),),
}
each_op = pytest.mark.parametrize("name", DIFFERENTIABLE)


@each_op
def test_opcheck_and_gradcheck(by_hand, name):
    inputs = DIFFERENTIABLE[name]()
    torch.library.opcheck(getattr(torch.ops.by_hand, name).default, inputs)
    assert gradcheck(of_flat_tensors(getattr(by_hand, name), inputs), tensors_in(inputs))


@each_op
def test_compile_and_vmap(by_hand, name):
    inputs = DIFFERENTIABLE[name]()
    function, tensors = of_flat_tensors(getattr(by_hand, name), inputs), tensors_in(inputs)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(results_and_gradients(compiled, tensors), results_and_gradients(function, tensors))
    batched = torch.vmap(function)(*(torch.stack([x, x + 1]) for x in tensors))
    assert_same([each[1] for each in batched], function(*(x + 1 for x in tensors)))


def test_an_invoked_backward_is_differentiable_in_turn(by_hand):
    assert gradgradcheck(by_hand.running_sum, [leaf(2, 3)])


def test_every_type_reaches_a_cpp_kernel(by_hand):
    x, many = torch.ones(5), [torch.arange(6, dtype=torch.int32)[::2]] * 2
    facts, copies, echo = by_hand.describe(x, many)
    assert facts.tolist() == [4, 2, 4, 2, 3, 1.5, 1, 2, 5, 7, 3, len("two words")]
    assert_same((copies, echo), (many, None))
    facts, _, echo = by_hand.describe(x, [x.double()], x, 0.25, 9, "uint8", "", flags=[False])
    assert facts.tolist()[:7] == [8, 0.25, 9, 1, 0, 1.5, 0]
    assert_same(echo, x)
    with pytest.raises(
        RuntimeError, match=r"axis `n` has size 3 in `many\[0\]`.* 2 in `many\[1\]`"
    ):
        by_hand.describe(x, [many[0], many[0][1:]])


def test_an_op_with_no_tensor_argument(by_hand):
    assert_same(by_hand.count_up(3), torch.arange(3.0))
    assert_same(by_hand.count_up(2, torch.int64, torch.device("cpu")), torch.arange(2))
    assert by_hand.count_up(3, place="meta").is_meta
    with FakeTensorMode():
        assert by_hand.count_up(4).device.type == "cpu"
    compiled = torch.compile(
        lambda x: by_hand.count_up(len(x), "int64") + x,
        backend="aot_eager",
        dynamic=True,
        fullgraph=True,
    )
    assert compiled(torch.ones(3)).tolist() == [1, 2, 3]
    with pytest.raises(RuntimeError, match="axis `size` cannot have size -1"):
        by_hand.count_up(-1)


def test_dtypes_by_device_and_toolchain(by_hand):
    with pytest.raises(
        NotImplementedError, match=r"(?s)no cpu kernel for float64.*cpu: int64, float32$"
    ):
        by_hand.count_up(3, torch.float64)
    with pytest.raises(NotImplementedError, match="no cpu kernel for bfloat16") as raised:
        by_hand.running_sum(torch.ones(2).bfloat16())
    listed = dict(line.strip().split(": ") for line in str(raised.value).splitlines()[1:])
    assert listed["xpu"] == "int32, float16, float32"
    assert ("bfloat16" in listed["cuda"]) == torch.distributed.is_nccl_available()


def test_a_python_kernel_on_another_device(by_hand):
    code = f"""
        import opwright, torch
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
        _setup_privateuseone_for_python_backend("toy")
        library = opwright.load({str(ROOT / "tests" / "fixtures" / "handwritten")!r})

        def on_toy(shape):
            return torch._C._acc.create_empty_tensor(shape, torch.float32)

        torch.library.impl("aten::cumsum", "privateuseone")(lambda x, *_, **__: on_toy(x.shape))
        out = library.running_sum(on_toy((2, 3)))
        print(out.device.type, list(out.shape))
    """
    assert output_of(code) == "toy [2, 3]"


def test_axes_check_shapes_and_batch_in_one_call(by_hand):
    x, weight = torch.randn(7, 2, 3), torch.randn(3, 4)
    with pytest.raises(
        RuntimeError, match=r"by_hand::project: axis `k` has size 3 in `x`.* size 4 in `weight`"
    ):
        by_hand.project(x, weight, True)
    assert_same(torch.vmap(by_hand.project, (1, None))(x, weight), (x @ weight).movedim(1, 0))
    assert sys.modules["by_hand._python.samples"].calls[-1] == (2, 7, 3)


def test_floats_promote_and_autocast_applies(by_hand):
    x, weight = leaf(2, 3, dtype=torch.float32), leaf(3, 4)
    assert_same(
        gradients(by_hand.project, x, weight), gradients(lambda a, b: a.double() @ b, x, weight)
    )
    with torch.autocast("cpu", torch.float16):
        assert by_hand.project(x, weight.float()).dtype == torch.float16
        assert [each.dtype for each in by_hand.double_each([x.bfloat16(), x])] == [
            torch.float32
        ] * 2


def test_a_python_kernel_is_held_to_its_word(by_hand):
    x = torch.randn(3, 2)
    for how in ("alias", "strided"):
        out = by_hand.misbehave(x, how)
        assert torch.equal(out, x) and out.is_contiguous() and out.data_ptr() != x.data_ptr()
    for how, message in {
        "shape": "promises",
        "dtype": "promises",
        "none": "missing",
        "text": "must be a tensor",
    }.items():
        with pytest.raises((RuntimeError, TypeError), match=f"by_hand::misbehave.*{message}"):
            by_hand.misbehave(x, how)


@pytest.mark.parametrize("compiled", [False, True])
def test_in_place_on_lists_views_and_optionals(by_hand, compiled):
    def update(a, b, moment):
        by_hand.double_each_([a, b])
        by_hand.running_sum_(a[::2])
        by_hand.step_(a, None, b)
        by_hand.step_(b, moment, a)
        by_hand.fitted_gelu_(moment)

    a, b, moment = torch.tensor([1.0, 2, 3]), torch.ones(3), torch.zeros(3)
    (torch.compile(update, backend="aot_eager", fullgraph=True) if compiled else update)(
        a, b, moment
    )
    assert (a.tolist(), b.tolist()) == ([0, 2, 6], [2, 0, -4])
    assert_same(moment, torch.nn.functional.gelu(a, approximate="tanh"))


def test_in_place_under_autograd(by_hand):
    x = leaf(2, 3)
    assert gradcheck(lambda x: by_hand.running_sum_(x.clone().T), [x])
    assert gradcheck(lambda x: by_hand.double_each_([x.clone(), x.sin()]), [x])
    kept = x.exp()
    by_hand.running_sum_(kept.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        kept.sum().backward()


def test_a_view_follows_its_base(by_hand):
    def through_view(first_row, x):
        base = x * 1
        first_row(base).mul_(3)
        return base

    x = leaf(2, 3)
    assert_same(
        *(
            gradients(lambda x, f=f: through_view(f, x), x)
            for f in (by_hand.first_row, lambda t: t[0])
        )
    )


def test_no_need_buffer_keeps_only_the_shape(by_hand):
    assert saved_tensors(lambda: by_hand.repeat(leaf(2, 3))) == []


def test_a_backward_entry_overrides_what_is_invoked(by_hand):
    x = torch.tensor([0.3, 1.6], requires_grad=True)
    for function in (
        by_hand.straight_through,
        torch.compile(by_hand.straight_through, backend="aot_eager"),
    ):
        assert [each.tolist() for each in gradients(function, x)] == [[0, 2], [0.25, 1]]


def test_a_private_op_has_no_wrapper(by_hand):
    assert not hasattr(by_hand, "hidden")
    x = torch.arange(3.0) + 2
    assert (by_hand.average(x), *torch.ops.by_hand.hidden(x, x)) == (3, 1, 3)


def test_a_missing_backward_raises(by_hand):
    with pytest.raises(RuntimeError, match="derivative of by_hand::misbehave is not implemented"):
        by_hand.misbehave(leaf(2, 2), "alias").sum().backward()


@pytest.mark.parametrize("how", ["kept", "kept view"])
def test_a_result_that_the_kernel_keeps_is_copied(by_hand, how):
    for _ in range(2):
        assert by_hand.misbehave(torch.ones(3), how).add_(1).tolist() == [1, 1, 1]


def test_a_fresh_result_is_not_copied(ops):
    x, y, bias = torch.ones(2, 8, 8), torch.ones(8, 8), torch.ones(8)
    for inference in (False, True):
        with torch.inference_mode(inference):
            assert allocations(lambda: ops.matmul(x, y)) == [x.nbytes]
            assert (
                allocations(lambda: ops.fused_gemm_epilogue(x, y, bias, activation="relu"))
                == [x.nbytes] * 2
            )


def test_an_op_without_view_gives_a_copy_in_every_mode(by_hand):
    def total(x):
        base = x * 1
        by_hand.transposed_copy(base).mul_(2)
        return base.sum()

    x = torch.ones(2, 2)
    assert (total(x), torch.vmap(total)(x[None]), torch.func.grad(total)(x).sum()) == (4, 4, 4)


def test_in_place_on_a_list_under_torch_func(by_hand):
    def total(x):
        parts = [x * 1, x * 3]
        by_hand.double_each_(parts)
        return sum(parts).sum()

    assert torch.func.grad(total)(torch.ones(2)).tolist() == [8, 8]
