"""`torch.compile` keeps a formula's kernel where fusing would lose, and exports never do."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.compile_fx import select_decomp_table
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import opwright
from support.nested import results_and_gradients
from support.projects import entry, write_project
from support.routes import by_onnx, by_package
from support.tensors import assert_same

#: For each op, its tensors, its axes, its formula and the dtypes that it lists.
FORMULAS = {
    "product": ("x w", "m k, k n -> m n", "sum(x * w, over=k)", ""),
    "dots": ("x w", "m k, m k -> m", "sum(x * w, over=k)", ""),
    "dequantised": ("w scale", "m k, m -> m k", "(w & 15) * scale", "w : uint8"),
    "quantised": ("x", "m k -> m k", "x * 2", "out : float8_e4m3fn"),
    "lookup": ("table ids", "v d, t -> t d", "take(table, ids, over=v)", "ids : int64"),
    "row_scaled": ("x s ids", "t d, v, t -> t d", "x * take(s, ids, over=v)", "ids : int64"),
    "shifted": ("x", "m t -> m t", "where(index(t) > 0, take(x, index(t) - 1, over=t), 0)", ""),
    "live_sum": ("x", "m s -> m", "sum(where(index(s) < 100, x, 0), over=s)", ""),
    "pairs": ("x", "m d*pair -> m d", "a, b = unstack(x, over=pair)\nout = a * b", ""),
    "halves": ("x", "m half*d -> m d", "a, b = unstack(x, over=half)\nout = a * b", ""),
    "norm": ("x w", "... n, n -> ... n", "x * rsqrt(mean(x * x, over=n)) * w", ""),
    "softmax": ("x", "... n -> ... n", "exp(x - logsumexp(x, over=n))", ""),
    "groups": ("x w", "b g*c p, g -> b g", "sum(x, over=(c, p)) * w", ""),
    "experts": ("x w", "t e d, t e -> t d", "sum(x * w, over=e)", ""),
    "weighted": ("x a b", "t d, t, t -> t d", "x * exp(a) + x * x * exp(b)", ""),
    "elu": ("x", "", "where(x > 0, x, expm1(x))", ""),
    "cube": ("x", "", "x * x * x", ""),
}


def spec_of(name, tensors, axes, expr, dtypes):
    more = f'infer_meta :\n  axes : "{axes}"\n' if axes else ""
    more += f"  dtypes : {{{dtypes}}}\n" if dtypes else ""
    more += "backward : auto" if name in ("norm", "lookup", "softmax") else ""
    args = ", ".join(f"Tensor {each}" for each in tensors.split())
    return entry(expr, args, name=name, dtypes="float32", more=more)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    specs = "".join(spec_of(name, *parts) for name, parts in FORMULAS.items())
    return opwright.load(write_project(tmp_path_factory.mktemp("fusing"), specs), package="fusing")


def kept_kernels(function, *inputs, mode="fake"):
    """Return the names of the ops that are left in the graph which Inductor gets."""
    traced = make_fx(lambda *given: function(*given), select_decomp_table(), mode)(*inputs)  # noqa: PLW0108
    targets = (str(node.target).split(".") for node in traced.graph.nodes)
    return [parts[1] for parts in targets if parts[0] == "fusing"]


def floats(*sizes):
    return torch.empty(sizes)


def ids(count):
    return torch.zeros(count, dtype=torch.int64)


LOSING = {
    "product": lambda n: [floats(n, n), floats(n, n)],
    "dequantised": lambda n: [floats(n, n).to(torch.uint8), floats(n)],
    "quantised": lambda n: [floats(n, n)],
    "lookup": lambda n: [floats(16 * n, n), ids(n)],
    "shifted": lambda n: [floats(n, n)],
    "live_sum": lambda n: [floats(n, n)],
    "pairs": lambda n: [floats(n, n)],
    "softmax": lambda n: [floats(n, n)],
    "weighted": lambda n: [floats(n, n), floats(n), floats(n)],
    "elu": lambda n: [floats(n, n)],
}


@pytest.mark.parametrize("name", LOSING)
def test_only_a_large_call_keeps_its_kernel(library, name):
    assert kept_kernels(getattr(library, name), *LOSING[name](512)) == [name]
    assert kept_kernels(getattr(library, name), *LOSING[name](16)) == []


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("dots", [floats(1024, 1024), floats(1024, 1024)]),
        ("row_scaled", [floats(1024, 1024), floats(9), ids(1024)]),
        ("halves", [floats(1024, 1024)]),
        ("norm", [floats(4, 256, 1024), floats(1024)]),
        ("experts", [floats(256, 4, 1024), floats(256, 4)]),
        ("cube", [floats(1024, 1024)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_inductor_does_well_is_fused_at_any_size(library, name, inputs):
    assert kept_kernels(getattr(library, name), *inputs) == []


@pytest.mark.parametrize(
    "x", [floats(1024, 1024).T, floats(2**18, 3), floats(4, 2**18)], ids=["across", "short", "long"]
)
def test_an_awkward_reduction_keeps_its_kernel(library, x):
    assert kept_kernels(library.norm, x, floats(x.shape[-1])) == ["norm"]


@pytest.mark.parametrize(("trains_weight", "kept"), [(True, ["norm_grad"]), (False, [])])
def test_only_the_wanted_gradients_count(library, trains_weight, kept):
    def gradients(x, weight):
        out = library.norm(x, weight)
        return torch.autograd.grad(out, [x, weight] if trains_weight else [x], out)

    x, weight = floats(1024, 1024).requires_grad_(), floats(1024).requires_grad_(trains_weight)
    assert kept_kernels(gradients, x, weight) == kept


def test_a_row_ends_at_the_first_axis_in_memory_that_is_not_reduced(library):
    assert kept_kernels(library.groups, floats(8, 128, 1024), floats(32)) == []
    assert kept_kernels(library.groups, floats(8, 1024, 128).mT, floats(32)) == ["groups"]


@pytest.mark.parametrize(("width", "kept"), [(3, ["softmax_grad"]), (256, [])])
def test_the_strides_of_an_input_that_was_not_saved_do_not_count(library, width, kept):
    def gradient(x):
        return torch.autograd.grad(out := library.softmax(x), x, out)

    assert kept_kernels(gradient, floats(2**16, width).requires_grad_()) == ["softmax", *kept]


def test_a_symbolic_size_counts_as_large(library):
    assert kept_kernels(library.product, floats(3, 4), floats(4, 5), mode="symbolic") == ["product"]
    assert kept_kernels(library.norm, floats(3, 4), floats(4), mode="symbolic") == []


def lookup_inputs(count):
    return [torch.randn(50, 256, requires_grad=True), torch.randint(50, [count])]


@pytest.mark.slow
def test_a_kept_kernel_runs_between_fused_loops(library):
    def function(table, positions):
        return library.lookup(table * 2, positions) + 1

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    first = lookup_inputs(3)
    _, codes = run_and_get_code(results_and_gradients, compiled, first)
    assert ["= torch.ops.fusing.lookup" in code for code in codes] == [True, True]
    for inputs in (first, lookup_inputs(999)):
        assert_same(*(results_and_gradients(each, inputs) for each in (compiled, function)))
    assert counter.frame_count == 1
    with pytest.raises((IndexError, RuntimeError), match="`ids` is 50"):
        compiled(first[0].cpu(), torch.tensor([0, 50, 1], device="cpu"))  # a GPU would assert


@pytest.mark.xdist_group("onnx")
@pytest.mark.parametrize(
    "route",
    [
        pytest.param(by_onnx, marks=pytest.mark.slow),
        pytest.param(by_package, marks=pytest.mark.long),
    ],
)
def test_an_export_still_gets_the_formula(library, route):
    inputs = [each.detach() for each in lookup_inputs(999)]
    assert kept_kernels(library.lookup, *inputs) == ["lookup"]
    run = route(lambda *given: [library.lookup(*given)], inputs)
    with torch.profiler.profile() as profile:
        found = run(*inputs)
    assert_same(found, [inputs[0][inputs[1]]])
    assert not [event for event in profile.events() if event.name.startswith("fusing::")]
