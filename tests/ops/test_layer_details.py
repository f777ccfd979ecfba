"""What is particular to each bundled op that is not a formula."""

import pytest
import torch
from torch import ones
from torch.autograd import gradcheck

from support import layers
from support.tensors import allocations, assert_same, gradients, leaf, saved_tensors

pytestmark = pytest.mark.usefixtures("on_device")


def ids(*values):
    return torch.tensor([values])


def rotary(ops, q=(1, 2, 3, 4), k=None, table=None, positions=None):
    sin = table and ones(table)
    return ops.fused_rotary_position_embedding(ones(q), k and ones(k), None, sin, sin, positions)


BAD_CALLS = [
    (
        lambda o: o.matmul(ones(2, 3), ones(4, 5)),
        "matmul: axis `k` has size 3 in `x`.* size 4 in `y`",
    ),
    (lambda o: o.matmul(ones(2, 1, 3), ones(5, 3, 1)), "size 2 in `x`.* size 5 in `y`"),
    (lambda o: o.matmul(ones(()), ones(3)), "at least 1 dim"),
    (lambda o: o.matmul(ones(2), ones(2, device="meta")), "same device"),
    (lambda o: o.matmul(ones(2), ones(2).double()), "`y` has dtype float64, but must be float32"),
    (lambda o: o.fused_gemm_epilogue(ones(2, 3), ones(3, 4), ones(3)), "axis `n` has size 4.* 3"),
    (lambda o: o.fused_gemm_epilogue(ones(3), ones(3, 4), ones(4), activation="elu"), '"elu"'),
    (
        lambda o: o.rms_norm(ones(2, 8), ones(7)),
        "rms_norm: axis `n` has size 8 in `x`.* 7 in `scale`",
    ),
    (lambda o: o.rms_norm(ones(2, 8), ones(1, 8)), "must have 1 dim"),
    (
        lambda o: o.rms_norm(ones(8), ones(8).half()),
        "`scale` has dtype float16, but must be float32",
    ),
    (lambda o: o.rms_norm(ones(8).int(), ones(8).int()), "no (cpu|cuda) kernel for int32"),
    (lambda o: o.rms_norm(ones(8), None), "`scale` must be a tensor"),
    (lambda o: o.rms_norm(ones(2, 2).to_sparse(), ones(2)), "dense"),
    (lambda o: o.rms_norm_grad(ones(2, 8), ones(8), ones(3), ones(2, 8)), "size 2.* size 3"),
    (lambda o: o.layer_norm(ones(2, 3, 4), ones(4)), "size 12 in `x`.* size 4 in `scale`"),
    (lambda o: o.layer_norm(ones(2, 3, 4), None, ones(4, 3)), r"`bias`.* must have shape \[3, 4\]"),
    (lambda o: o.layer_norm(ones(2, 3), begin_norm_axis=2), r"must be in \[-2, 1\]"),
    (lambda o: o.layer_norm_grad(ones(2, 3), None, None, ones(1), ones(2), ones(2, 3)), "`mean`"),
    (lambda o: o.softmax(ones(2, 3), -3), r"`axis` is -3, but must be in \[-2, 1\]"),
    (lambda o: o.softmax_grad(ones(2, 3), ones(3), 0), "`out_grad`"),
    (lambda o: o.softmax_(ones(3).expand(2, 3)), "more than one element"),
    (lambda o: o.swiglu(ones(2), ones(2).long()), "`y` has dtype int64"),
    (lambda o: o.swiglu(ones(2, 5)), "size 5 .* not a multiple of 2"),
    (lambda o: o.swiglu(ones(2, 4), ones(2, 2)), "axis `d` has size 4.* size 2"),
    (lambda o: o.swiglu_grad(ones(2, 4), None, ones(2, 4)), "size 8.* size 4"),
    (lambda o: rotary(o, q=(2, 3, 4)), "batch seq heads head_dim"),
    (lambda o: rotary(o, q=(1, 2, 3, 5)), "must be even"),
    (lambda o: rotary(o, k=(1, 3, 3, 4)), "axis `seq` has size 2 in `q`.* 3 in `k`"),
    (lambda o: rotary(o, table=(1, 4)), "axis `seq` has size 2 in `q`.* 1 in `sin`"),
    (lambda o: rotary(o, table=(2, 2)), "axis `head_dim`"),
    (lambda o: rotary(o, positions=ids(0, 1, 2)), "axis `seq`"),
    (lambda o: rotary(o, positions=ids(0.0, 1.0)), "must be int32 or int64"),
    (lambda o: o.fused_rotary_position_embedding(ones(1, 2, 3, 4), sin=ones(2, 4)), "both"),
    (lambda o: o.embedding(ones(2), ones(3, 4)), "must be int32 or int64"),
    (lambda o: o.embedding(ids(0), ones(3, 4), 3), "`padding_idx` 3"),
    (lambda o: o.cross_entropy_with_softmax(ones(2, 3), ids(0)), r"`label` has shape \[1, 1\]"),
    (lambda o: o.cross_entropy_with_softmax(ones(1, 3), ones(1, 3)), "unless `soft_label`"),
    (lambda o: o.cross_entropy_with_softmax(ones(1, 3), ids(0), axis=2), "axis 2 is out of range"),
    (lambda o: o.cast(ones(2), "flaot32"), "'flaot32' is not a dtype"),
    (lambda o: o.cast(ones(2), 5), "5 is not a dtype"),
    (lambda o: o.dropout(ones(2), p=1.5), "probability"),
    (lambda o: o.dropout(ones(2), mode="up"), "`mode`"),
    (lambda o: o.sum(ones(2), [1]), "out of range"),
    (lambda o: o.reshape(ones(6), [4, -1]), "invalid"),
    (lambda o: o.reshape(ones(6), [6, 0]), "keeps a dim"),
    (lambda o: o.transpose(ones(2, 3), [0, 0]), "duplicate"),
    (lambda o: o.concat([]), "at least one"),
    (lambda o: o.concat([ones(2, 3), ones(2, 4)]), "size 3 but got size 4"),
    (lambda o: o.split(ones(6), [2, 3]), "do not add up to size 6"),
    (lambda o: o.split(ones(6), [-1, -1]), "only one"),
    (lambda o: o.split_with_num(ones(6), 4), "no 4 equal parts"),
    (lambda o: o.slice(ones(6), [0], [0], [2], [], [0]), "size is 2, not 1"),
    (lambda o: o.slice(ones(6), [0, 0], [0, 0], [2, 2]), "distinct"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[message for _, message in BAD_CALLS])
def test_bad_calls_raise(ops, call, message):
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError), match=message):
        call(ops)


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_indices_out_of_range_raise(ops, index):
    # On a GPU these are device-side assertions, which would end the process's CUDA context.
    with torch.device("cpu"):
        for call in (
            lambda: rotary(ops, table=(3, 4), positions=ids(0, index)),
            lambda: ops.embedding(ids(index), ones(3, 4)),
            lambda: ops.cross_entropy_with_softmax(ones(1, 3), ids(index)),
        ):
            with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
                call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_follows_the_region(ops, device, dtype):
    x, y, bias = (leaf(*shape, dtype=torch.float32) for shape in ((2, 3), (3, 4), (4,)))
    with torch.autocast(device, dtype):
        assert_same(gradients(ops.matmul, x, y), gradients(torch.matmul, x, y))
        out, _ = ops.fused_gemm_epilogue(x, y, bias, activation="gelu")
        assert (out.dtype, ops.rms_norm(out, bias).dtype) == (dtype, dtype)
        assert ops.cross_entropy_with_softmax(out, ids(0, 1).T)[1].dtype == torch.float32
        assert ops.matmul(x.double(), y.double()).dtype == torch.float64
        assert torch.compile(ops.matmul, backend="aot_eager", fullgraph=True)(x, y).dtype == dtype
    out.sum().backward()
    assert {each.grad.dtype for each in (x, y, bias)} == {torch.float32}


def test_complex_matmul_gradients(ops):
    x, y = leaf(2, 3, 2, dtype=torch.complex128), leaf(4, 3, dtype=torch.complex128)
    assert gradcheck(lambda x, y: ops.matmul(x, y, True, True), (x, y))


def test_softmax_in_place(ops):
    x = leaf(3, 5)
    for view in (lambda t: t, lambda t: t[:, 1:4], lambda t: t.T):

        def through(function, x, view=view):
            whole = x * 1
            function(view(whole))
            return whole

        expected = gradients(lambda x: through(lambda t: t.copy_(t.softmax(-1)), x), x)
        assert_same(gradients(lambda x: through(ops.softmax_, x), x), expected)
        compiled = torch.compile(
            lambda x: through(ops.softmax_, x), backend="aot_eager", fullgraph=True
        )
        assert_same(gradients(compiled, x), expected)
    plain = torch.randn(4, 9, device="cpu")
    assert allocations(lambda: ops.softmax_(plain)) == []


def test_only_what_the_backward_needs_is_saved(ops):
    x, scale, bias = leaf(4, 8), leaf(8), leaf(8)
    shapes = [tuple(each.shape) for each in saved_tensors(lambda: ops.layer_norm(x, scale, bias))]
    assert shapes == [(4, 8), (8,), (4,), (4,)]
    assert saved_tensors(lambda: ops.fused_rotary_position_embedding(leaf(1, 2, 3, 4))) == []


def test_intermediates_are_hidden_and_have_no_history(ops):
    x, scale = leaf(4, 8), leaf(8)
    out, inv_var = torch.ops.opwright_ops.rms_norm(x, scale)
    assert_same(ops.rms_norm(x, scale), out)
    assert_same(inv_var, (x.detach().pow(2).mean(-1) + 1e-6).rsqrt())
    assert not inv_var.requires_grad


def test_a_table_that_wants_a_gradient_is_refused(ops):
    sin = leaf(2, 4)
    out, _, _ = ops.fused_rotary_position_embedding(leaf(1, 2, 3, 4), None, None, sin, sin)
    with pytest.raises(NotImplementedError, match="gradient of `sin` is needed"):
        out.sum().backward()


def test_a_rotated_tensor_that_is_not_used(ops):
    q, k = leaf(1, 2, 3, 4), leaf(1, 2, 1, 4)
    for index in (0, 1):
        functions = (ops.fused_rotary_position_embedding, layers.rotary)
        assert_same(
            *(
                gradients(lambda q, k, f=f, i=index: f(q, k, *[None] * 4)[i], q, k)
                for f in functions
            )
        )


def test_views_share_memory_and_copies_do_not(ops):
    x = torch.zeros(2, 4)
    views = [ops.reshape(x, [-1]), ops.transpose(x, [1, 0]), ops.slice(x, [], [], [])]
    copies = [ops.cast(x, x.dtype), ops.dropout(x, is_test=True), ops.concat([x])]
    views += [*ops.split(x, [1, 1]), *ops.split_with_num(x, 2, 1)]
    x += 1
    assert all(each.all() for each in views)
    assert not any(each.any() for each in copies)


def test_paddles_argument_meanings(ops):
    x = torch.arange(6).view(2, 3)
    assert ops.reshape(torch.zeros(0, 3), [0, 1, 0]).shape == (0, 1, 0)
    assert ops.slice(x, [1], [-1], [0], [1], [1]).tolist() == [2, 5]
    assert ops.sum(x, 1, "float32").tolist() == [3.0, 12.0]
    assert ops.cross_entropy_with_softmax(ones(2, 3), torch.tensor([-100, 1]))[1][0] == 0


@pytest.mark.parametrize("mode", ["upscale_in_train", "downgrade_in_infer"])
@pytest.mark.parametrize("seeding", [{}, {"seed": 7, "fix_seed": True}], ids=str)
def test_dropout(ops, mode, seeding):
    x = leaf(10000)
    out = ops.dropout(x, p=0.25, mode=mode, **seeding)
    factor = (out != 0) * torch.tensor(4 / 3 if mode == "upscale_in_train" else 1, dtype=x.dtype)
    assert_same((out, *torch.autograd.grad(out.sum(), x)), (x * factor, factor))
    assert 0.72 < (out != 0).double().mean() < 0.78
    assert torch.equal(ops.dropout(x, p=0.25, mode=mode, **seeding), out) == bool(seeding)
    assert not ops.dropout(x, p=1, mode=mode, **seeding).any()
    assert_same(ops.dropout(x, p=0, mode=mode, **seeding), x)


def test_dropout_follows_its_seeds_when_compiled(ops):
    def twice(x, seed):
        return (
            ops.dropout(x),
            ops.dropout(x),
            ops.dropout(x, seed),
            ops.dropout(x, seed=3, fix_seed=True),
        )

    x = torch.ones(200)
    first, second, seeded, fixed = torch.compile(twice, fullgraph=True)(x, torch.tensor([3]))
    assert not torch.equal(first, second)
    assert_same((seeded, fixed), twice(x, torch.tensor([3]))[2:], rtol=0, atol=0)
