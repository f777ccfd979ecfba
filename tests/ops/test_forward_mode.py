"""Tangents, beside those of plain torch."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import opwright
from support import tensor_ops as cases
from support.bundled import each_case
from support.layers import each_layer
from support.nested import tensors_in
from support.projects import write_files, write_project
from support.tensors import assert_same, leaf, random

pytestmark = pytest.mark.usefixtures("on_device")


def of_floats(function, arguments):
    """A function of only the tensors that want a gradient, and their values."""
    leaves = [x for x in tensors_in(arguments) if x.requires_grad]

    def call(*given):
        new = dict(zip(map(id, leaves), given, strict=True))
        filled = (
            [new[id(x)] for x in each] if isinstance(each, list) else new.get(id(each), each)
            for each in arguments
        )
        results = tensors_in(function(*filled))
        return tuple(x for x in results if x.is_floating_point() or x.is_complex())

    return call, tuple(x.detach() for x in leaves)


def assert_same_derivatives(ours, theirs, arguments):
    """Forward mode alone, over a backward, and over itself."""
    (ours, primals), (theirs, _) = of_floats(ours, arguments), of_floats(theirs, arguments)
    tangents, every = tuple(map(torch.randn_like, primals)), tuple(range(len(primals)))

    def first(function, *given):
        return jvp(function, given, tangents)[1]

    def curvature(function):
        def loss(*given):
            return sum((x * x.conj()).real.sum() for x in function(*given))

        return first(grad(loss, every), *primals)

    assert_same(first(ours, *primals), first(theirs, *primals))
    assert_same(curvature(ours), curvature(theirs))
    # By differences, since torch's own second tangent of `layer_norm` is wrong.
    ends = (
        first(theirs, *(x + step * t for x, t in zip(primals, tangents, strict=True)))
        for step in (1e-6, -1e-6)
    )
    second = tuple((a - b) / 2e-6 for a, b in zip(*ends, strict=True))
    assert_same(first(partial(first, ours), *primals), second, rtol=1e-5, atol=1e-5)


@each_case(lambda case: case.differentiable)
def test_an_elementwise_op(ops, case):
    assert_same_derivatives(case.ours(ops), case.reference, case.inputs(requires_grad=True))


@each_layer()
def test_a_layer(ops, layer):
    assert_same_derivatives(layer.ours(ops), layer.theirs, layer.inputs())


@pytest.mark.parametrize("name", cases.NAMES)
def test_a_tensor_formula(tensor_ops, name):
    reference, arguments = cases.case(name)
    assert_same_derivatives(getattr(tensor_ops, name), reference, arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128], ids=str)
def test_other_dtypes_numbers_and_broadcasts(ops, dtype):
    x, y = random((2, 3), dtype), random((3,), dtype)
    ours = jvp(lambda x, y: ops.scale(ops.divide(ops.multiply(x, 2), y), 3.0), (x, y), (x.cos(), y))
    x, y = (each.to(torch.promote_types(dtype, torch.float64)) for each in (x, y))
    theirs = jvp(lambda x, y: 6 * x / y, (x, y), (x.cos(), y))
    assert_same(ours[1], theirs[1].to(dtype), atol=0.1, rtol=0.03)


def test_jacobians_and_hessians(ops):
    x, weight = random((2, 4), torch.float64), random((4,), torch.float64)

    def ours(x):
        return ops.softmax(ops.layer_norm(ops.rms_norm(ops.cos(x), weight), weight, None, 1e-5, -1))

    def theirs(x):
        normed = torch.nn.functional.rms_norm(x.cos(), (4,), weight, 1e-6)
        centred = normed - normed.mean(-1, True)
        return (centred * (centred.square().mean(-1, True) + 1e-5).rsqrt() * weight).softmax(-1)

    for transform in (jacfwd, hessian, lambda f: jacrev(jacfwd(f)), lambda f: vmap(jacfwd(f))):
        assert_same(transform(ours)(x), transform(theirs)(x))


def test_a_power_of_a_negative_base_has_a_second_derivative(ops):
    x = torch.tensor([-1.0, 2.0])
    assert_same(jacrev(jacfwd(lambda x: ops.elementwise_pow(x, 3).sum()))(x), (6 * x).diag())


def test_dual_tensors_beside_reverse_mode(ops):
    x, weight = leaf(2, 3), leaf(3)
    options = {"check_forward_ad": True, "check_batched_forward_grad": True}
    for function in (ops.rms_norm, ops.divide, ops.swiglu, lambda x, y: ops.add_(ops.cos(x), y)):
        assert gradcheck(function, (x, weight), **options)
        assert gradgradcheck(function, (x, weight), check_fwd_over_rev=True, fast_mode=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.ones_like(x))
        assert ops.equal(dual, x).all()
        assert not forward_ad.unpack_dual(ops.cos(dual)).tangent.requires_grad
        ops.scale_(ops.add(dual, 1), 2.0)
        assert (forward_ad.unpack_dual(dual).tangent == 1).all()
        ops.multiply(dual, 3, out=(buffer := torch.empty_like(x)))
        assert (forward_ad.unpack_dual(buffer).tangent == 3).all()


def test_writes_lists_and_formulas_with_no_backward(serving):
    def ours(x, y):
        serving.add_rms_norm(x := x.clone(), y := y.clone(), y[0] * 2)
        return x, y, *serving.squared_norms([x, y[0]])

    def theirs(x, y):
        normed = torch.nn.functional.rms_norm(x + y, (4,), y[0] * 2, 1e-6)
        return normed, x + y, normed.square().sum(), (x + y)[0].square().sum()

    given = torch.randn(2, 2, 3, 4, device="cpu")
    assert_same(*(jvp(f, tuple(given[0]), tuple(given[1])) for f in (ours, theirs)))


def test_detach_and_cast_mean_what_they_do_for_gradients():
    library = opwright.load(
        text="""
        - op : f
          args : (Tensor x)
          output : Tensor(out)
          kernel :
            expr : cast(x * detach(x), float8_e5m2) + x % 0.75 + x // 2
            dtypes : [float64]
        """
    )
    x = random((5,), torch.float64)
    assert_same(jacfwd(library.f)(x), (x + 1).diag())


@pytest.mark.parametrize("name", ["running_sum", "repeat", "first_row", "cube", "straight_through"])
def test_a_hand_written_op_agrees_with_its_backward(by_hand, name):
    x, function = random((2, 3), torch.float64).cpu(), getattr(by_hand, name)
    assert_same(jacfwd(function)(x), jacrev(function)(x))


@pytest.fixture(scope="module")
def opaque(tmp_path_factory):
    """Ops of which autograd can follow neither the forward nor, but for `saves`, the backward."""
    ops = "".join(
        f"""
        - op : {name}
          args : (Tensor x)
          output : Tensor(out){", Tensor(kept)" * (name == "saves")}
          infer_meta : {{axes : "... -> ...{", ..." * (name == "saves")}"}}
          kernel : {{python : 'k:{name}', dtypes : [float64]}}
          {"intermediate : kept" * (name == "saves")}
          {f"backward : {name}_grad" * (name != "alone")}
        """
        for name in ("shifts", "rounds", "squares", "saves", "alone")
    )
    backward = """
        - {backward_op : shifts_grad, forward : "shifts (Tensor x) -> Tensor(out)",
           args : (Tensor out_grad), output : Tensor(x_grad), kernel : {python : "k:same"}}
        - {backward_op : rounds_grad, forward : "rounds (Tensor x) -> Tensor(out)",
           args : (Tensor out_grad), output : Tensor(x_grad), kernel : {python : "k:same"}}
        - {backward_op : squares_grad, forward : "squares (Tensor x) -> Tensor(out)",
           args : "(Tensor x, Tensor out_grad)", output : Tensor(x_grad),
           kernel : {python : "k:twice"}}
        - {backward_op : saves_grad, forward : "saves (Tensor x) -> Tensor(out), Tensor(kept)",
           args : "(Tensor kept, Tensor out_grad)", output : Tensor(x_grad), invoke : "k:twice"}
    """
    code = (
        "def shifts(x): return x + 7\ndef rounds(x): return x.round()\n"
        "def squares(x): return x * x\ndef saves(x): return x * x, x\ndef alone(x): return x\n"
        "def same(grad): return grad.detach()\ndef twice(x, grad): return 2 * x * grad\n"
    )
    folder = write_project(tmp_path_factory.mktemp("opaque"), ops, backward)
    return opwright.load(write_files(folder, {"python/k.py": code}), package="opaque")


def test_what_has_no_tangent_raises(opaque):
    x = random((5,), torch.float64)
    assert_same(jvp(opaque.shifts, (x,), (x * 1e-20,))[1] * 1e20, x)
    assert_same(hessian(lambda x: opaque.shifts(x).square().sum())(x), 2 * torch.eye(5).double())
    assert_same(jvp(opaque.saves, (x,), (x,))[1], 2 * x * x)
    for function, message in (
        (opaque.rounds, "rounds is not linear"),
        (opaque.squares, "its backward has no derivative.* it is not linear"),
        (opaque.alone, "has no `backward`"),
        (grad(lambda x: opaque.saves(x).sum()), "reads `kept`"),
    ):
        with pytest.raises(RuntimeError, match=message):
            jvp(function, (x,), (x.cos(),))


@each_layer(lambda layer: layer.name != "cast")  # `jacobian` takes no complex results
def test_batched_gradients(ops, layer):
    (ours, primals), (theirs, _) = (
        of_floats(function, inputs)
        for inputs in [layer.inputs()]
        for function in (layer.ours(ops), layer.theirs)
    )
    jacobian = torch.autograd.functional.jacobian
    assert_same(jacobian(ours, primals, vectorize=True), jacobian(theirs, primals))


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("rms_norm", "lookup") else pytest.param(name, marks=pytest.mark.long)
        for name in cases.NAMES
    ],
)
def test_jacobians_of_a_tensor_formula_nest_in_any_order(tensor_ops, name):
    reference, arguments = cases.case(name)

    def along_a_plane(function):
        call, primals = of_floats(function, arguments)

        def loss(at):
            moved = (x + at[0] * x.cos() + at[1] * (3 * x).sin() for x in primals)
            return sum(x.sin().sum() for x in call(*moved))

        return loss

    ours, points = along_a_plane(getattr(tensor_ops, name)), torch.rand(2, 2).double() / 4
    expected = torch.stack(
        [torch.autograd.functional.hessian(along_a_plane(reference), each) for each in points]
    )
    for second in (hessian(ours), jacfwd(jacfwd(ours)), jacrev(jacrev(ours))):
        assert_same(second(points[0]), expected[0])
    assert_same(vmap(hessian(ours))(points), expected)
    assert_same(hessian(lambda at: vmap(ours)(at).sum())(points)[1, :, 1], expected[1])
    if name != "causal_softmax":  # as in torch, its infinities give NaN in this order
        assert_same(jacrev(jacfwd(ours))(points[0]), expected[0])
