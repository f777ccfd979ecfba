"""Random formulas, on random shapes, strides and dtypes, against torch."""

import random
from functools import reduce

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opwright
from support.projects import entry, write_project
from support.tensors import FLOATS, INTEGERS, assert_same, gradients, operands, shapes

pytestmark = [pytest.mark.usefixtures("on_device"), pytest.mark.slow]

OPS, FORMULAS_PER_OP = 3, 8
# Each is well conditioned, so that a tight tolerance holds however they nest.
FLOAT_FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / (2 + abs({})))", "(-{})", "(0.5 * {} + 1)"),
    *("(alpha * {})", "({} / (n + 1))", "(tanh({}) ** 2)", "sin({})", "cos({})", "sigmoid({})"),
    *("exp(-abs({}))", "log1p(abs({}))", "sqrt(1 + {} ** 2)", "erf({})", "relu({})"),
    *("maximum({}, {})", "where(x > y, {}, {})", "where((z < 1) & ~(x > z), {}, 0.25)"),
    *("({} if flag else {})", "({} * (y >= 1))"),
]
INTEGER_FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} & {})", "({} | {})", "({} ^ {})", "(~{})"),
    *("({} // ({} | 1))", "({} % 7)", "({} << 2)", "({} >> ({} & 3))", "({} * n)", "abs({})"),
    *("minimum({}, {})", "where({} > {}, {}, {})", "({} + ({} == {}))", "({} if flag else {})"),
]
SIGNATURE = "Tensor x, Tensor y, Tensor z, float alpha, int n, bool flag"


def formula(rng, forms, depth):
    if depth == 0:
        return rng.choice("xyz")
    form = rng.choice(forms)
    depths = [depth - 1, *(rng.randrange(depth) for _ in range(form.count("{}") - 1))]
    return form.format(*(formula(rng, forms, each) for each in depths))


def formulas(name, forms):
    rng = random.Random(name)
    return [formula(rng, forms, 4) for _ in range(FORMULAS_PER_OP)]


FORMULAS = {
    **{f"floating{i}": formulas(f"floating{i}", FLOAT_FORMS) for i in range(OPS)},
    **{f"integer{i}": formulas(f"integer{i}", INTEGER_FORMS) for i in range(OPS)},
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    entries = [
        entry(
            ", ".join(texts),
            SIGNATURE,
            name=name,
            output=", ".join(f"Tensor(out{i})" for i in range(len(texts))),
            dtypes=name[:-1],
            more="backward : auto" * name.startswith("floating"),
        )
        for name, texts in FORMULAS.items()
    ]
    folder = write_project(tmp_path_factory.mktemp("random"), "".join(entries))
    return opwright.load(folder, package="random_formulas")


def by_torch(text, x, y, z, alpha, n, flag):
    x, y, z = torch.broadcast_tensors(x, y, z)
    return eval(text, vars(torch).copy(), locals())


def common_dtype(tensors):
    # Tensors with dims go first, so that the running result always has the priority it should.
    ordered = sorted(tensors, key=lambda tensor: tensor.dim() == 0)
    dims = [tensor for tensor in ordered if tensor.dim()]
    groups = [group for group in (dims, ordered[len(dims) :]) if group]
    return reduce(torch.add, [reduce(torch.add, group) for group in groups]).dtype


ATTRIBUTES = st.tuples(st.sampled_from([0.3, -1.5]), st.integers(0, 3), st.booleans())


@pytest.mark.parametrize("name", [name for name in FORMULAS if name.startswith("integer")])
@settings(max_examples=100)
@given(data=st.data(), shape=shapes(), attributes=ATTRIBUTES)
def test_integer_formulas(library, name, data, shape, attributes):
    inputs = [data.draw(operands(shape, INTEGERS)) for _ in range(3)]
    promoted = [tensor.to(common_dtype(inputs)) for tensor in inputs]
    expected = tuple(by_torch(text, *promoted, *attributes) for text in FORMULAS[name])
    assert_same(getattr(library, name)(*inputs, *attributes), expected)


@pytest.mark.parametrize("name", [name for name in FORMULAS if name.startswith("floating")])
@settings(max_examples=100)
@given(data=st.data(), shape=shapes(), attributes=ATTRIBUTES)
def test_float_formulas(library, name, data, shape, attributes):
    inputs = [data.draw(operands(shape, [*FLOATS, *FLOATS, *INTEGERS])) for _ in range(3)]
    dtype = common_dtype(inputs)
    dtype = dtype if dtype.is_floating_point else torch.float32
    # A wider 0-d operand may be rounded or not, so give it a value for which that is all one.
    inputs = [x if x.dim() else x.to(torch.bfloat16).to(x.dtype) for x in inputs]
    exact = [tensor.to(dtype).double() for tensor in inputs]
    expected = tuple(by_torch(text, *exact, *attributes).to(dtype) for text in FORMULAS[name])
    assert_same(getattr(library, name)(*inputs, *attributes), expected)


@pytest.mark.parametrize("name", [name for name in FORMULAS if name.startswith("floating")])
@settings(max_examples=60)
@given(data=st.data(), shape=shapes(), attributes=ATTRIBUTES)
def test_derived_gradients(library, name, data, shape, attributes):
    inputs = [data.draw(operands(shape, [torch.float64])) for _ in range(3)]
    for index in data.draw(st.sets(st.integers(0, 2), min_size=1)):
        inputs[index].requires_grad_()
    used = data.draw(st.sets(st.integers(0, FORMULAS_PER_OP - 1), min_size=1))

    def ours(*tensors):
        outputs = getattr(library, name)(*tensors, *attributes)
        return sum(outputs[index] for index in used)

    def theirs(*tensors):
        nothing = 0 * sum(tensors)  # an input that no formula reads still has a gradient
        return sum((by_torch(FORMULAS[name][i], *tensors, *attributes) for i in used), nothing)

    assert_same(gradients(ours, *inputs), gradients(theirs, *inputs))
