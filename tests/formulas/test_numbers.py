"""Numbers in a formula mean what they mean in Python beside torch, eager and compiled."""

import ast
import math
import random
from contextlib import suppress
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opwright
from opwright.runtime.library import build_all
from support.nested import decomposed
from support.projects import entry, problems, write_project
from support.tensors import assert_same, gradients

pytestmark = pytest.mark.usefixtures("on_device")

SIGNATURE = "Tensor x, int n = 0, int m = 0, bool a = true, bool b = true"
TOP = 2**63 - 1

#: A formula, the dtype and the value of `x`, the attributes, and the result or a part of the error.
CASES = [
    ("x / 10**19", "float64", 3, (), 3e-19),
    ("x / (2**n - 1)", "float64", 3, (64,), 3 / (2**64 - 1)),
    ("x / (2**n - 1)", "float64", 3, (200,), 3 / (2**200 - 1)),
    ("x / (2**n - 1)", "float64", 3, (2000,), "too large for a float"),
    ("x / (2**n - 1)", "float64", 3, (TOP,), "too large"),
    ("x * 2 ** (n - 70)", "float64", 3, (64,), 0.046875),
    ("x * floor(2 ** (n - 70))", "float64", 3, (64,), 0.0),
    ("x * (a + b)", "float64", 3, (), 6.0),
    ("x * (-a - b)", "float64", 3, (), -6.0),
    ("x * (n or 2) * (m and 5)", "float64", 3, (7, 9), 105.0),
    ("x * (n or 2) * (m and 5)", "float64", 3, (0, 9), 30.0),
    ("x * ((1 << n) + 1 - 2**m)", "float64", 3, (100, 100), 3.0),
    ("x * ((1 << n) + 1 - 2**m)", "float64", 3, (200, 200), "too large"),
    ("x * (n > 2.0**53)", "float64", 3, (2**53 + 1,), 3.0),
    ("x * (10 // n) * (10 // n) if n else x", "float64", 3, (0,), 3.0),
    ("exp(x) * (10 // n) if n else x", "float64", 3, (0,), 3.0),
    ("((x > 0) * n + 1 - m) * x", "float32", 3, (2**40, 2**40), 3.0),
    ("(x > 0) + n * n", "float32", 3, (2**40,), "cannot hold"),
    ("where(x > 1, 1000, 0) * 0.5", "uint8", 7, (), 500.0),
    ("((x > 1) * 200 + x) / 2", "uint8", 100, (), 150.0),
    ("(x > 1) * 200 + x", "uint8", 7, (), 207),
    ("(x > 1) * 200 + x", "uint8", 100, (), "300 as uint8"),
    ("min(x, 256)", "uint8", 7, (), 7),
    ("max(x, n)", "uint8", 7, (-1,), 7),
    ("max(x, n)", "uint8", 7, (256,), "256 as uint8"),
    ("clamp(x, 0, n)", "int32", 7, (TOP,), 7),
    ("where(x > 1, x, 300)", "uint8", 0, (), "300 as uint8"),
    ("where(x > 1, x, n) if a else x", "uint8", 0, (300, 0, False), 0),
    ("x == n", "uint8", 7, (263,), False),
    ("n < x", "uint8", 7, (-1,), True),
    ("x // n", "uint8", 200, (300,), "300 as uint8"),
    ("x >> n", "uint8", 200, (256,), 0),
    ("x + n", "uint8", 7, (-1,), 6),
    ("x + n * n", "int32", 7, (2**40,), "cannot hold"),
    ("x * 2 ** (n - 70)", "int32", 7, (64,), "negative integer powers"),
]
WRITTEN = list(dict.fromkeys((text, dtype) for text, dtype, *_ in CASES))

NUMBER_FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "(-{})", "abs({})"),
    *("({} ** (m % 5))", "(2 ** ({} % 140 - 20))", "({} << (m % 80))", "({} >> (m % 80))"),
    *("({} & {})", "({} | {})", "({} ^ {})", "max({}, {})", "min({}, {})", "round({})"),
    *("({} < {})", "({} == {})", "({} if {} else {})", "({} or {})", "({} and {})", "(not {})"),
]
LEAVES = ["n", "m", "a", "b", "n", "m", "3", "-7", "255", "10**19", "2**63", "True"]
#: Each meets a number. Those of integers give what Python gives for each element.
FLOAT_USES = ["x * {}", "x + {}", "where(x > 1, {}, x)", "(x > 1) * {} * x"]
INTEGER_USES = [
    *("x < {}", "{} <= x", "x == {}", "min(x, {})", "max(x, {})", "where(x > 1, x, {})"),
    *("x // {}", "x % {}", "where(x > 1, {}, 0) / 2", "((x > 1) * {} + x) > 100"),
]
NUMBERS = st.sampled_from([0, 1, -1, 2, 7, 64, 127, 255, 256, -129, 2**31, 2**40, TOP, -TOP - 1])


def number(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    form = rng.choice(NUMBER_FORMS)
    return form.format(*(number(rng, rng.randrange(depth)) for _ in range(form.count("{}"))))


def drawn(uses, dtypes, count, depth):
    rng = random.Random(dtypes)
    return [(uses[i % len(uses)], number(rng, depth), dtypes) for i in range(count)]


DRAWN = [*drawn(FLOAT_USES, "float64", 32, 4), *drawn(INTEGER_USES, "uint8, int32", 20, 2)]


@pytest.fixture(scope="module")
def op_of(tmp_path_factory, device):
    keys = [*WRITTEN, *((use.format(part), dtypes) for use, part, dtypes in DRAWN)]
    names = {key: f"f{index}" for index, key in enumerate(keys)}
    spec = "".join(entry(t, SIGNATURE, name=name, dtypes=d) for (t, d), name in names.items())
    library = opwright.load(write_project(tmp_path_factory.mktemp("numbers"), spec), "numeric")
    for each in {device, "cpu"}:  # a GPU would refuse by an assertion, so refusals run on the CPU
        build_all("numeric", each)
    return lambda *key: getattr(library, names[key])


def traced(op, x, *attributes):
    return decomposed(lambda x: op(x, *attributes), x, wholly=False)


@pytest.mark.xdist_group("numbers")
@pytest.mark.parametrize(("text", "dtype", "x", "attributes", "expected"), CASES)
def test_examples(op_of, text, dtype, x, attributes, expected):
    op, x = op_of(text, dtype), torch.tensor([x], dtype=getattr(torch, dtype))
    for run in (op, partial(traced, op)):
        if not isinstance(expected, str):
            assert run(x, *attributes).item() == pytest.approx(expected, rel=1e-15, abs=0)
        elif run is op or attributes != (200, 200):  # a trace has Python's own integers
            with pytest.raises(RuntimeError, match=expected):
                run(x.cpu(), *attributes)


@pytest.mark.long
@pytest.mark.xdist_group("numbers")
def test_attributes_that_become_symbolic(op_of):
    x = torch.tensor([3.0], dtype=torch.float64)
    compiled = torch.compile(op_of("x / (2**n - 1)", "float64"), fullgraph=True)
    for n in (2, 63, 64, 100):
        assert compiled(x, n).item() == pytest.approx(3 / (2**n - 1), rel=1e-15, abs=0)


def by_python(text, x, *attributes):
    names = dict(zip("nmab", attributes, strict=True), where=lambda c, a, b: a if c else b)
    return [eval(text, {**names, "x": each}) + 0 for each in x.tolist()]


def values_in(part, attributes):
    """Return what Python gives for `part`, and then for each expression inside it."""
    names, values = dict(zip("nmab", attributes, strict=True)), []
    for node in ast.walk(ast.parse(part, mode="eval")):
        if isinstance(node, ast.expr):
            with suppress(ArithmeticError, TypeError, ValueError):  # in a branch that is not taken
                values.append(eval(ast.unparse(node), names))
    return values


def is_out_of_range(use, value, dtype):
    """Whether `use` needs `value` in a dtype that cannot hold it, by docs/formulas.md."""
    lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return {
        **dict.fromkeys(("x < {}", "{} <= x", "x == {}"), False),
        "min(x, {})": value < lowest,
        "max(x, {})": value > highest,
        **dict.fromkeys(
            ("where(x > 1, x, {})", "x // {}", "x % {}"), not lowest <= value <= highest
        ),
        **dict.fromkeys(
            ("where(x > 1, {}, 0) / 2", "((x > 1) * {} + x) > 100"), not -TOP - 1 <= value <= TOP
        ),
    }[use]


def right_refusals(use, part, attributes, dtype):
    """Return a piece of each message with which a call may refuse what Python can compute."""
    values, refusals = values_in(part, attributes), []
    if any(isinstance(value, int) and abs(value) >= 2**127 for value in values):
        refusals.append("too large")
    if not dtype.is_floating_point:
        if isinstance(values[0], float):
            refusals.append("negative integer powers")
        elif is_out_of_range(use, values[0], dtype):
            refusals.append("cannot hold")
    return refusals


@pytest.mark.slow
@pytest.mark.xdist_group("numbers")
@pytest.mark.parametrize(("use", "part", "dtypes"), DRAWN)
@settings(max_examples=25)
@given(attributes=st.tuples(NUMBERS, NUMBERS, st.booleans(), st.booleans()), data=st.data())
def test_a_formula_gives_what_python_does_or_says_why_not(
    op_of, use, part, dtypes, attributes, data
):
    text, dtype = use.format(part), getattr(torch, data.draw(st.sampled_from(dtypes.split(", "))))
    op, x, expected = op_of(text, dtypes), torch.tensor([0, 1, 7, 200], dtype=dtype), None
    with suppress(ArithmeticError, TypeError, ValueError):
        expected = by_python(text, x, *attributes)
    refusals = right_refusals(use, part, attributes, dtype) if expected else []
    x = x.cpu() if refusals else x
    for run in (op, partial(traced, op)) if expected else ():
        try:
            found = run(x, *attributes).tolist()
        except RuntimeError as error:
            if not any(each in str(error) for each in refusals):
                raise
        else:
            is_float = any(isinstance(each, float) for each in found)
            assert found == (pytest.approx(expected, rel=1e-6, abs=0) if is_float else expected)


def test_gradients_skip_a_branch_that_attributes_rule_out(tmp_path):
    text = "where(x > 0, x * x * (10 // n), x) if n else x * 2 ** (m - 70)"
    spec = entry(text, SIGNATURE, dtypes="float64", more="backward : auto")
    op = opwright.load(write_project(tmp_path, spec), "ruled_out").f
    x = torch.tensor([3.0], dtype=torch.float64, requires_grad=True)
    assert_same(gradients(lambda x: op(x, 0, 64), x), gradients(lambda x: x / 64, x))


@pytest.mark.parametrize("number", [2**63, 10**19, 2**64 - 1])
def test_a_huge_integer_for_a_tensor_or_a_scalar(ops, number):
    x = torch.tensor([3.0], dtype=torch.float64, requires_grad=True)
    expected = gradients(lambda x: x * float(number), x)
    compiled = torch.compile(ops.multiply, fullgraph=True, backend="aot_eager")
    for op in (ops.multiply, ops.scale, compiled):
        assert_same(gradients(lambda x, op=op: op(x, number), x), expected)


def test_integers_at_the_edge_of_64_bits(ops):
    assert torch.ops.opwright_ops.multiply(torch.tensor([3.0]), 2**63).item() == 3 * 2.0**63
    assert ops.multiply(torch.ones(1, dtype=torch.uint64), 2**63).item() == 2**63
    with pytest.raises(OverflowError, match="`y` is an integer of more than 64 bits"):
        ops.multiply(torch.tensor([3]), 2**64)
    with pytest.raises(OverflowError, match="more than 64 bits"):
        ops.multiply(torch.tensor([math.pi]), 10**400)


def test_a_number_that_stands_for_a_narrow_tensor(ops):
    x = torch.tensor([7, 156], dtype=torch.uint8)
    for run in (lambda f: f(x), lambda f: decomposed(f, x)):
        assert run(lambda x: ops.equal(x, 263)).tolist() == [False, False]
        assert run(lambda x: ops.not_equal(x, -100)).tolist() == [True, True]
        assert_same(run(lambda x: ops.add(x, 300)), x + 300)
        with pytest.raises(RuntimeError, match="`y` is 300, which uint8 cannot hold"):
            run(lambda x: ops.where(x > 7, x, 300))


def test_a_size_that_depends_on_data_is_still_a_number(ops):
    def function(x):
        return ops.multiply(x, x.nonzero().shape[0])

    x = torch.tensor([0.0, 2.0, 3.0])
    assert_same(torch.compile(function, fullgraph=True, backend="aot_eager")(x), 2 * x)


def test_an_inverted_flag_that_is_counted_gets_a_warning(capsys, tmp_path):
    for text, warnings in (("x * ~a", 1), ("where(~a, x, 0) * (not a) * ~n", 0)):
        found = problems(capsys, write_project(tmp_path, entry(text, SIGNATURE)))
        assert [each["severity"] for each in found] == ["warning"] * warnings
