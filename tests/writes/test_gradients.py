"""An op that writes, and has a backward entry: no gradient is lost, and state needs none."""

import copy
import re

import pytest
import torch

import opwright
from support.projects import assert_one_mistake, write_files, write_project
from support.tensors import assert_same, leaf

OPS = """
    - op : {kind}_residual
      args : (Tensor x, Tensor residual)
      output : Tensor(out)
      mutates : residual
      infer_meta :
        axes : "m n, m n -> m n"
      kernel : {residual}
      backward : {kind}_residual_grad

    - op : {kind}_centre
      args : (Tensor x, Tensor running)
      output : Tensor(out)
      mutates : running
      infer_meta :
        axes : "m n, n -> m n"
      kernel : {centre}
      backward : {kind}_centre_grad

    - op : {kind}_tracked
      args : (Tensor x, Tensor running)
      output : Tensor(out)
      mutates : running
      infer_meta :
        axes : "m n, n -> m n"
      kernel : {tracked}
      backward : {kind}_tracked_grad
"""
BACKWARD = """
    - backward_op : {kind}_residual_grad
      forward : {kind}_residual (Tensor x, Tensor residual) -> Tensor(out)
      args : (Tensor out_grad)
      output : Tensor(x_grad)
      invoke : aten::mul(out_grad, 2)

    - backward_op : {kind}_centre_grad
      forward : {kind}_centre (Tensor x, Tensor running) -> Tensor(out)
      args : (Tensor out_grad)
      output : Tensor(x_grad)
      invoke : aten::mul(out_grad, 2)

    - backward_op : {kind}_tracked_grad
      forward : {kind}_tracked (Tensor x, Tensor running) -> Tensor(out)
      args : (Tensor out_grad)
      output : Tensor(x_grad)
      invoke : aten::mul(out_grad, 2)
"""
KINDS = {
    "formula": {
        "residual": r'{expr : "residual += x\nout = x * 2", dtypes : [float64]}',
        "centre": r'{expr : "out = 2 * (x - running)\n'
        'running = 0.9 * running + 0.1 * mean(x, over=m)", dtypes : [float64]}',
        "tracked": r'{expr : "out = 2 * (x - running)\n'
        'running = 0.9 * running + 0.1 * mean(detach(x), over=m)", dtypes : [float64]}',
    },
    "python": {
        "residual": "{python : kernels:residual}",
        "centre": "{python : kernels:centre}",
        "tracked": "{python : kernels:centre}\n      state : running",
    },
}
OTHERS = """
    - op : derived_residual
      args : (Tensor x, Tensor residual)
      output : Tensor(out)
      mutates : residual
      kernel : {expr : "residual += x\\nout = x * 2", dtypes : [float64]}
      backward : auto

    - op : derived_scale
      args : (Tensor x, Tensor running)
      output : Tensor(out)
      mutates : running
      kernel : {expr : "out = x * running\\nrunning += detach(x)", dtypes : [float64]}
      backward : auto

    - op : formula_observe
      args : (Tensor x, Tensor running)
      mutates : running
      kernel : {expr : running += detach(x), dtypes : [float64]}

    - op : python_observe
      args : (Tensor x, Tensor running)
      mutates : running
      state : running
      kernel : {python : kernels:observe}
"""
KERNELS = """
def residual(x, residual):
    residual += x
    return x * 2


def observe(x, running):
    running += x


def centre(x, running):
    out = 2 * (x - running)
    running.lerp_(x.mean(0), 0.1)
    return out
"""
LOST = "no gradient flows through a write"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    ops = "".join(OPS.format(kind=kind, **kernels) for kind, kernels in KINDS.items())
    backward = "".join(BACKWARD.format(kind=kind) for kind in KINDS)
    folder = write_project(tmp_path_factory.mktemp("writers"), ops + OTHERS, backward)
    return opwright.load(write_files(folder, {"python/kernels.py": KERNELS}), package="writers")


def compiled(function, backend):
    return torch.compile(function, backend=backend, fullgraph=True) if backend else function


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float64)


@pytest.mark.parametrize("kind", [*KINDS, "derived"])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_gradient_through_the_written_argument_raises(library, kind, backend):
    function, x = getattr(library, f"{kind}_residual"), leaf(2, 3)
    inside = compiled(lambda x, residual: function(x, residual) + residual, backend)
    with pytest.raises(RuntimeError, match=LOST):
        inside(x, zeros(2, 3)).sum().backward()
    out = compiled(function, backend)(x, residual := zeros(2, 3))
    assert_same(residual, x)
    assert_same(torch.autograd.grad(out.sum(), x, retain_graph=True)[0], zeros(2, 3) + 2)
    with pytest.raises(RuntimeError, match=LOST):
        torch.autograd.grad((out + residual).sum(), x)


@pytest.mark.parametrize("name", ["accumulate", "write_rows"])
def test_that_holds_after_compiled_code_for_an_op_with_no_backward(serving, name):
    rows, cache = leaf(3, 4, dtype=torch.float32), torch.zeros(3, 4)
    slots = [torch.arange(3)] * (name == "write_rows")
    compiled(getattr(serving, name), "aot_eager")(cache, rows, *slots)
    with pytest.raises(RuntimeError, match=LOST):
        (cache + rows).sum().backward()


@pytest.mark.parametrize("kind", KINDS)
def test_it_raises_through_a_view_a_statistic_and_an_earlier_write(library, kind):
    x, other, memory = leaf(2, 3), leaf(2, 3), zeros(3, 3)
    for each in (x, other):
        getattr(library, f"{kind}_residual")(each, memory[1:])
    out = getattr(library, f"{kind}_centre")(x, running := zeros(3))
    for written in (memory[1:], running):
        with pytest.raises(RuntimeError, match=LOST):
            torch.autograd.grad((out + written).sum(), x, retain_graph=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(("name", "shape"), [("centre", [3]), ("residual", [2, 3])])
def test_it_raises_at_any_rank_and_after_the_backward_of_the_call(
    library, kind, backend, name, shape
):
    function, x = compiled(getattr(library, f"{kind}_{name}"), backend), leaf(2, 3)
    function(x, written := zeros(*shape)).sum().backward()
    with pytest.raises(RuntimeError, match=f"{LOST}|through the graph a second time"):
        (written + x).sum().backward()


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")
@pytest.mark.parametrize(
    ("kind", "hint"), [("formula", "detach(...)"), ("python", "state : running")]
)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_later_call_that_reads_the_write_says_how_to_declare_state(library, kind, hint, backend):
    function, running = compiled(getattr(library, f"{kind}_centre"), backend), zeros(3)
    function(leaf(2, 3), running)
    with pytest.raises(RuntimeError, match=re.escape(hint)):
        function(leaf(2, 3), running).sum().backward()


@pytest.mark.parametrize(
    ("lines", "code", "hint"),
    [
        ("state : «x\n  kernel : {python : kernels:centre}", "unknown-name", "under `mutates`"),
        ("«state : running\n  kernel : {expr : running += x}", "conflicting-keys", "detach(x)"),
        ("«state : running\n  invoke : aten::add_(running, x)", "conflicting-keys", "detach(x)"),
    ],
)
def test_mistakes_in_state(capsys, tmp_path, lines, code, hint):
    spec = f"- op : f\n  args : (Tensor x, Tensor running)\n  mutates : running\n  {lines}\n"
    files = {"specs/ops.yaml": spec, "python/kernels.py": KERNELS}
    assert_one_mistake(capsys, tmp_path, files, code, hint)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
@pytest.mark.parametrize("kind", KINDS)
def test_the_transforms_of_torch_func_give_the_whole_derivative_or_raise(library, kind):
    def total(x):
        residual = torch.zeros_like(x)
        return (getattr(library, f"{kind}_residual")(x, residual) + residual).sum()

    with pytest.raises(NotImplementedError, match="does not take it"):
        torch.func.grad(total)(zeros(2, 3))
    if kind == "formula":
        assert_same(torch.func.jacfwd(total)(zeros(2, 3)), zeros(2, 3) + 3)
    else:
        with pytest.raises(NotImplementedError, match="does not take the gradient"):
            torch.func.jacfwd(total)(zeros(2, 3))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("make", [lambda: zeros(3), lambda: zeros(2, 3).unbind()[1]])
def test_declared_state_is_a_plain_tensor_between_steps(library, kind, backend, make):
    function = compiled(getattr(library, f"{kind}_tracked"), backend)
    running, expected = make(), zeros(3)
    for calls in (1, 2, 1):
        x = leaf(2, 3)
        sum(function(x, running).sum() for _ in range(calls)).backward()
        for _ in range(calls):
            expected = 0.9 * expected + 0.1 * x.detach().mean(0)
        assert_same(x.grad, zeros(2, 3) + 2 * calls)
        assert not running.requires_grad
        assert_same(copy.deepcopy(running), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_state_that_is_passed_detached_gets_no_history(library, kind, backend):
    function = getattr(library, f"{kind}_residual")
    step = compiled(lambda x, state: function(x, state.detach()) + state, backend)
    x, state = leaf(2, 3), zeros(2, 3)
    for count in (1, 2):
        assert_same(torch.autograd.grad(step(x, state).sum(), x)[0], zeros(2, 3) + 2)
        assert_same(state, count * x.detach())


@pytest.mark.parametrize("kind", KINDS)
def test_torch_func_reads_the_state_of_an_op_with_no_backward_as_a_constant(library, kind):
    def total(x):
        getattr(library, f"{kind}_observe")(x, running := torch.zeros_like(x))
        return (x * running).sum()

    assert_same(torch.func.grad(total)(zeros(3) + 5), zeros(3) + 5)


@pytest.mark.parametrize("kind", KINDS)
def test_declared_state_that_requires_a_gradient_is_told_to_be_detached(library, kind):
    with pytest.raises(RuntimeError, match=r"It is state, .* pass `running.detach\(\)`.$"):
        getattr(library, f"{kind}_tracked")(leaf(2, 3), leaf(3))


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_backward_sees_the_state_from_before_the_write(library, backend):
    function = compiled(library.derived_scale, backend)
    x, running = leaf(3), zeros(3) + 1
    assert_same(torch.autograd.grad(function(x, running).sum(), x)[0], zeros(3) + 1)
    assert_same(running, 1 + x.detach())
