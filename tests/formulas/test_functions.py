"""Each function of the formula language against torch's, in value and in derivative."""

import itertools
import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import opwright
from opwright.compiler.forms.functions import FUNCTIONS
from opwright.compiler.ir.expr import Kind
from support.floats import EDGES, assert_same_bits, assert_within_ulps, spread_floats
from support.nested import decomposed, tensors_in
from support.projects import entry, write_project
from support.tensors import FLOATS, INTEGERS, SPECIAL, assert_same, gradients, leaf

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.xdist_group("functions")]

REFERENCES = {
    "equal": torch.eq,
    "sign": torch.sgn,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "silu": torch.nn.functional.silu,
    "softplus": torch.nn.functional.softplus,
    "gelu": lambda x: x * torch.special.ndtr(x),  # torch's own gives NaN for infinity in float32
    "logsigmoid": torch.nn.functional.logsigmoid,
    "bool": lambda x: x != 0,
    "float": lambda x: x * 1.0,
    "imag": lambda x: x.imag if x.is_complex() else torch.zeros_like(x * 1.0),
}
DTYPES = {
    Kind.BOOL: "bool",
    Kind.INTEGER: "integer",
    Kind.FLOATING: "floating",
    Kind.COMPLEX: "complex128",
}
# One op computes many functions, which saves compiling each. An op takes 60 arguments and outputs.
GROUP_SIZE = 26
OPAQUE = ["floor_divide", "remainder", "fmod"]
EXACT_NEAR_ZERO = ["erf", "tanh", "expm1", "log1p", "sin", "sinh", "asinh", "atanh"]


def accepts(name, kind):
    function = FUNCTIONS[name]
    if name == "where" or (name == "softplus" and kind == Kind.COMPLEX):
        return False
    return kind >= function.least and kind not in function.refuses


def each_function(kind):
    return pytest.mark.parametrize("name", [name for name in FUNCTIONS if accepts(name, kind)])


def groups_of(kind):
    """Those that Inductor is never shown have an op to themselves."""
    names = [name for name in FUNCTIONS if accepts(name, kind) and name not in OPAQUE]
    groups = [names[start : start + GROUP_SIZE] for start in range(0, len(names), GROUP_SIZE)]
    return groups + [OPAQUE] * accepts(OPAQUE[0], kind)


@pytest.fixture(scope="module")
def function_of(tmp_path_factory):
    """Maps a name and a dtype class to a callable of three tensors."""
    entries, places = [], {}
    for kind, dtypes in DTYPES.items():
        for number, group in enumerate(groups_of(kind)):
            op = f"{kind.label}{number}"
            places |= {(name, kind): (op, index) for index, name in enumerate(group)}
            lines = [f"{n}_of = {n}({', '.join('xyz'[: FUNCTIONS[n].arity])})" for n in group]
            entries.append(
                entry(
                    "\n".join(lines),
                    "Tensor x, Tensor y, Tensor z",
                    name=op,
                    output=", ".join(f"Tensor({name}_of)" for name in group),
                    dtypes=dtypes,
                    more="backward : auto" * (kind >= Kind.FLOATING),
                )
            )
    folder = write_project(tmp_path_factory.mktemp("functions"), "".join(entries))
    library = opwright.load(folder, package="functions")

    def find(name, kind, whole=False):
        op, index = places[name, kind]
        part = slice(None) if whole else index
        return lambda *inputs: tensors_in(getattr(library, op)(*inputs))[part]

    return find


def reference(name):
    function = REFERENCES.get(name) or getattr(torch, name)
    return lambda *inputs: function(*inputs[: FUNCTIONS[name].arity])


def grid(values, dtype):
    return torch.tensor(list(itertools.product(values, repeat=3)), dtype=dtype).T


@each_function(Kind.FLOATING)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(function_of, name, dtype):
    inputs = grid([*SPECIAL, 0.1, -0.3, 1.5, 1e-6, 25.0, 89.0], dtype)
    computed = inputs if dtype == torch.float64 else inputs.float()
    expected = reference(name)(*computed)
    expected = expected.to(dtype) if expected.is_floating_point() else expected
    assert_same(function_of(name, Kind.FLOATING)(*inputs), expected)


@pytest.mark.parametrize("name", EXACT_NEAR_ZERO)
def test_small_arguments_keep_their_digits(function_of, name):
    x = torch.logspace(-30, -0.01, 500)
    expected = reference(name)(x.double()).float()
    assert_same(function_of(name, Kind.FLOATING)(x, x, x), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("name", "ulps"), [("erf", 3), ("tanh", 2), ("sigmoid", 3), ("exp", 2)])
def test_our_own_vector_functions_are_right_to_a_few_ulps(function_of, name, ulps):
    x = torch.cat([torch.linspace(-11, 11, 400_001), torch.linspace(-87, 88, 100_001)])
    expected = reference(name)(x.double())
    spacing = torch.finfo(torch.float32).eps * expected.abs().log2().floor().exp2()
    ours = function_of(name, Kind.FLOATING)
    assert ((ours(x, x, x) - expected).abs() <= ulps * spacing).all()
    if shown := {"tanh": 2, "erf": 7}.get(name):
        assert ((decomposed(ours, x, x, x) - expected).abs() <= shown * spacing).all()


#: The largest error of each function in float32 on the CPU, in ulps.
ULPS = {
    **dict.fromkeys(("exp2", "pow"), 1),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tanh"), 2),
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh"), 3),
    **dict.fromkeys(("asin", "acos", "atan", "atan2", "erf", "softplus", "logsigmoid"), 3),
    **dict.fromkeys(("tan", "erfc"), 4),
    "fmod": 0,
    "remainder": 0.5,
}


def arguments_for(name):
    """Every pair of edge cases, and then pairs that are spread over all floats."""
    x = torch.cat([spread_floats(), torch.arange(1, 2**14) * 41 * (math.pi / 2)])
    y = x[torch.randperm(len(x))]
    if name == "pow":  # the results then spread over all floats too
        y = (torch.rand_like(x) * 304 - 152) / x.abs().log2()
        y = torch.where(x < 0, y.round(), y)
    elif name in ("fmod", "remainder"):  # half of the quotients are whole, or nearly so
        quotients = (torch.rand_like(x) * 26).exp2()
        y = x / torch.where(torch.rand_like(x) < 0.5, quotients.round(), -quotients)
    edges = torch.cartesian_prod(EDGES, EDGES)
    return torch.cat([edges[:, 0], x]), torch.cat([edges[:, 1], y])


@pytest.mark.parametrize("name", ULPS)
def test_errors_over_all_floats(function_of, name):
    with torch.device("cpu"):
        x, y = arguments_for(name)
        ours, order = function_of(name, Kind.FLOATING), torch.randperm(len(x))
        found, exact = ours(x, y, y), reference(name)(x.double(), y.double())
        if name == "logsigmoid":  # where it underflows it is 0 - 0, as torch's is in float32
            exact = torch.where(exact.float() == 0, reference(name)(x), exact)
        assert_within_ulps(found, exact, ULPS[name])
        assert_same_bits(ours(x[order], y[order], y), found[order])  # whatever its neighbours are


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_an_angle_in_doubles_has_the_same_bits_beside_any_other(function_of, name):
    with torch.device("cpu"):
        x = torch.logspace(-1, 17, 100_000, dtype=torch.float64)
        ours, order = function_of(name, Kind.FLOATING), torch.randperm(len(x))
        assert_same(found := ours(x, x, x), reference(name)(x), rtol=1e-15, atol=0)
        assert_same_bits(ours(x[order], x, x), found[order])


@pytest.mark.parametrize("name", ["sinh", "cosh", "fmod"])
def test_doubles_beside_lanes_that_take_the_slow_way(function_of, name):
    with torch.device("cpu"):
        x = [0.3, 5, -7, 700, -710.4, 1, 710.47, 711, 2, 2**52 + 1, -1e300, 3] * 3
        x, y = torch.tensor([x, [0.1, -3] * 18], dtype=torch.float64)
        # torch's vector versions overflow early, and it does not use them for one element.
        expected = torch.stack([reference(name)(*pair) for pair in zip(x, y, strict=True)])
        assert_same(function_of(name, Kind.FLOATING)(x, y, y), expected, rtol=1e-15, atol=0)


def test_results_that_a_float_can_hold_are_exact(function_of):
    def ours(name, x, y=0):
        return function_of(name, Kind.FLOATING)(x.float(), torch.as_tensor(y).float(), 0).double()

    with torch.device("cpu"):
        twos, tens = torch.arange(-149.0, 128).double(), torch.arange(11.0).double()
        assert torch.equal(ours("exp2", twos), 2**twos)
        assert torch.equal(ours("log2", 2**twos), twos)
        assert torch.equal(ours("log10", 10**tens), tens)
        x, y = torch.cartesian_prod(torch.arange(-15.0, 16), torch.arange(7.0)).double().T
        assert torch.equal(ours("pow", x, y), x**y)
        assert ours("cos", tens * 1e-5).eq(1).all()
        assert ours("erfc", tens * 0).eq(1).all()


def test_digits_are_kept_under_inductor(function_of):
    def compiled(names, *inputs):
        functions = [function_of(name, Kind.FLOATING) for name in names]
        return torch.compile(lambda: [each(*inputs) for each in functions], fullgraph=True)()

    x = torch.logspace(-30, -0.01, 512)
    found = compiled(EXACT_NEAR_ZERO, x, x, x)
    expected = [reference(name)(x.double()).float() for name in EXACT_NEAR_ZERO]
    assert_same(found, expected, rtol=1e-6, atol=0)
    x, y = torch.tensor([[1.0, 1e6, 1e10, 5.0], [0.1, 6.2831853, 3.0, torch.inf]]).repeat(1, 8)
    assert_same(compiled(OPAQUE, x, y, y), [reference(name)(x, y) for name in OPAQUE])


@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "expm1", "erf"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_inductor_is_shown_what_rounds_as_the_kernel_does(function_of, name, dtype):
    every_half = torch.arange(-(2**15), 2**15).short().view(dtype)
    ours, inputs = function_of(name, Kind.FLOATING), [every_half] * 3
    found, expected, limits = decomposed(ours, *inputs), ours(*inputs), torch.finfo(dtype)
    assert_same(found, expected, rtol=limits.eps, atol=limits.tiny * limits.eps)
    assert torch.equal(found.signbit()[found == 0], expected.signbit()[found == 0])
    assert ((found != expected) & ~expected.isnan()).float().mean() < 1e-3


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.bfloat16, torch.float64], ids=str)
def test_what_inductor_is_shown(function_of, dtype):
    kind = (
        Kind.FLOATING
        if dtype.is_floating_point
        else Kind.BOOL
        if dtype == torch.bool
        else Kind.INTEGER
    )
    names = [group[0] for group in groups_of(kind) if group is not OPAQUE]
    inputs = grid([*SPECIAL, 0.1, 1.5] if dtype.is_floating_point else [1, 3, -7], torch.float64)
    inputs = [
        each.to(dtype).contiguous() for each in (inputs % 3 if dtype == torch.bool else inputs)
    ]

    def every_function(*tensors):
        # The first function of each op stands for all of that op's outputs.
        return [function_of(name, kind, whole=True)(*tensors) for name in names]

    found = decomposed(every_function, *inputs, wholly=kind != Kind.INTEGER)
    assert_same(found, every_function(*inputs))


@pytest.mark.slow
@each_function(Kind.FLOATING)
def test_float_derivatives(function_of, name):
    # Ties and zeros are here on purpose: there, torch's choice is the right one.
    inputs = grid([-2.5, -1.0, -0.3, 0.0, 0.4, 1.0, 2.0], torch.float64)
    inputs = [x.clone().requires_grad_() for x in inputs]
    ours, theirs = function_of(name, Kind.FLOATING), reference(name)
    if not theirs(*inputs).requires_grad or name == "floor_divide":
        out = ours(*inputs)
        assert not out.requires_grad or not any(g.any() for g in gradients(ours, *inputs)[1:])
        return
    inside = theirs(*inputs).isfinite()
    if name == "clamp":  # torch's releases differ at a bound, where ours passes the gradient on
        x, low, high = inputs
        at_bound = ((x == low) | (x == high)) & (low <= high)
        on_bounds = gradients(ours, *(each[at_bound] for each in inputs))
        assert_same(on_bounds[1], gradients(torch.clone, x[at_bound])[1])
        inside &= (x != low) & (x != high) & (low != high)
    inputs = [x[inside] for x in inputs]
    assert_same(gradients(ours, *inputs), gradients(theirs, *inputs))
    smooth = [[1.3, 1.8]] if name == "acosh" else [[0.35, 0.8]]
    smooth = torch.tensor([*smooth, [0.6, 0.3], [0.9, 0.7]], dtype=torch.float64)
    assert gradgradcheck(ours, [x.clone().requires_grad_() for x in smooth], fast_mode=True)


@each_function(Kind.COMPLEX)
def test_complex_numbers(function_of, name):
    inputs = [leaf(6, dtype=torch.complex128) for _ in range(3)]
    ours = function_of(name, Kind.COMPLEX)
    assert_same(ours(*inputs), reference(name)(*(x.detach() for x in inputs)))
    if name == "detach":
        assert not any(each.any() for each in gradients(ours, *inputs)[1:])
    elif ours(*inputs).requires_grad:
        assert gradcheck(ours, inputs, fast_mode=True)
        assert gradgradcheck(ours, inputs, fast_mode=True)


@each_function(Kind.INTEGER)
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(function_of, name, dtype):
    limits = torch.iinfo(dtype)
    x, y, z = grid([limits.min, limits.max, 0, 1, 2, 7, 9, 64, *[-1, -7] * dtype.is_signed], dtype)
    # Every output is computed, so none may divide by zero. The lowest over -1 traps in torch.
    usable = (y != 0) & ~((x == limits.min) & (y.long() == -1))
    inputs = x[usable], y[usable], z[usable]
    actual, expected = function_of(name, Kind.INTEGER)(*inputs), reference(name)(*inputs)
    assert_same(actual, expected)


def test_integer_division_does_not_trap(function_of, device):
    divide = function_of("floor_divide", Kind.INTEGER)
    lowest = torch.tensor([-(2**63)])
    assert divide(lowest, -1, 0).item() == -(2**63)
    with torch.device("cpu"), pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divide(torch.ones(100_000, dtype=torch.int32), 0, 0)


@each_function(Kind.BOOL)
def test_bools(function_of, name):
    inputs = grid([False, True], torch.bool)
    assert_same(function_of(name, Kind.BOOL)(*inputs), reference(name)(*inputs))
