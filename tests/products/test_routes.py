"""Products under torch's transforms, in exports, and on the emulator of a GPU."""

import pytest
import torch

from opwright.runtime.building.ahead import build_kernels
from opwright.runtime.library import kernel_sources
from support.deployment import Calling
from support.nested import results_and_gradients, tensors_in
from support.on_host import load_emulated
from support.products import CASES, FOLDER, leaf
from support.routes import by_inductor, by_onnx, by_package
from support.tensors import assert_same

pytestmark = [
    pytest.mark.usefixtures("in_tiny_blocks"),
    pytest.mark.xdist_group("products"),
    pytest.mark.slow,
]


@pytest.mark.parametrize("dims", [(0, None, 0), (None, 0, None)])
def test_vmap_of_a_gradient(products, dims):
    reference, arguments = CASES["mean_loss"]
    pairs = zip(zip(arguments(), arguments(), strict=True), dims, strict=True)
    given = [pair[0] if dim is None else torch.stack(pair) for pair, dim in pairs]
    both = (torch.func.grad_and_value(each, (0, 1)) for each in (products.mean_loss, reference))
    assert_same(*(torch.vmap(each, dims)(*given) for each in both))


@pytest.mark.parametrize("name", ["linear_gelu", "saving_mlp", "sigmoid_attention"])
def test_forward_mode(products, name):
    reference, arguments = CASES[name]
    given, tangents = arguments(), arguments()
    assert_same(*(torch.func.jvp(f, given, tangents) for f in (getattr(products, name), reference)))


def test_autocast_treats_it_as_a_matmul(products, device):
    given = [each.detach().float().requires_grad_() for each in CASES["linear"][1]()]
    with torch.autocast(device, torch.bfloat16):
        out = products.linear(*given)
    exact = torch.nn.functional.linear(*(each.bfloat16().double() for each in given))
    assert_same(out, exact.bfloat16())
    assert {each.dtype for each in torch.autograd.grad(out.sum(), given)} == {torch.float32}


def test_integers_are_a_matrix_product_in_onnx(products):
    given = [torch.randint(-128, 128, each, dtype=torch.int8) for each in [(9, 30), (30, 11)]]
    program = torch.onnx.export(Calling(products.integer_product), (*given,), verbose=False)
    assert "MatMul" in {node.op_type for node in program.model_proto.graph.node}
    assert_same(
        by_onnx(products.integer_product, given)(*given)[0], products.integer_product(*given)
    )


def _several(products):
    def function(x, weight, label, query, key):
        attention = products.grouped_attention(query, key, key * 2, 2)
        return products.token_loss(x, weight, label), attention, *products.nearest(x[0], weight)

    return function


@pytest.mark.parametrize(
    "route", [by_inductor, by_onnx, pytest.param(by_package, marks=pytest.mark.long)]
)
def test_exports_with_dynamic_sizes(products, route):
    def arguments(rows):
        given = leaf(3, rows, 5), leaf(19, 5), torch.randint(19, (3, rows))
        return [x.detach() for x in (*given, leaf(2, rows, 24), leaf(2, rows + 3, 8))]

    function = _several(products)
    exported = route(function, arguments(7), [[1], [], [1], [1], [1]])
    for given in map(arguments, (7, 10)):
        assert_same(exported(*given), tensors_in(function(*given)))


@pytest.fixture(scope="module")
def emulated():
    library = load_emulated(FOLDER, "emulated_products")
    sources = kernel_sources("emulated_products", "cpu")
    steps = (each for each in sources if each.op.startswith("_block"))
    build_kernels([s for s in steps if "_stage" not in s.op and "_double_grad" not in s.op])
    return library


@pytest.mark.parametrize("name", CASES)
def test_the_cuda_kernels_between_the_host_s_products(emulated, name):
    reference, arguments = CASES[name]
    given = arguments()
    assert_same(*(results_and_gradients(f, given) for f in (getattr(emulated, name), reference)))
