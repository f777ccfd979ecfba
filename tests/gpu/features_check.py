"""What only a GPU can show. With `--device cpu`, those that can be are rehearsed.

No default device is set here, so each call takes the fast way into the dispatcher.
"""

import pytest
import torch
import torch.distributed as dist

import opwright
from opwright.runtime.calling.values import map_tensors
from support import tensor_ops as plain
from support.bundled import each_case
from support.layers import LAYERS
from support.nested import results_and_gradients, tensors_in
from support.projects import ROOT
from support.tensors import assert_same


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("streams and graphs cannot be rehearsed on the CPU")


def moved(values, device):
    return map_tensors(lambda x: x.detach().to(device).requires_grad_(x.requires_grad), values)


def assert_as_on_the_cpu(ours, reference, inputs, device):
    def results(function, given):
        has_gradient = any(each.requires_grad for each in tensors_in(given))
        return (
            results_and_gradients(function, given) if has_gradient else tensors_in(function(*given))
        )

    found = results(ours, moved(inputs, device))
    assert {each.device.type for each in found} == {device}
    assert_same(moved(found, "cpu"), results(reference, inputs))


@each_case()
def test_elementwise_ops(ops, device, case):
    inputs = case.inputs(shape=(37, 264), requires_grad=True)
    assert_as_on_the_cpu(case.ours(ops), case.reference, inputs, device)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_layers(ops, device, layer):
    assert_as_on_the_cpu(layer.ours(ops), layer.theirs, layer.inputs(), device)


@pytest.mark.parametrize("name", plain.NAMES)
def test_tensor_formulas(tensor_ops, device, name):
    assert_as_on_the_cpu(getattr(tensor_ops, name), *plain.case(name), device)


def test_a_0_d_cpu_tensor_beside_others(tensor_ops, ops, device):
    x, label = torch.randn(4, 5, device=device), torch.tensor(2)
    assert_same(tensor_ops.cross_entropy(x, label), -x.log_softmax(-1)[:, 2])
    assert_same(torch.vmap(ops.multiply, (None, 0))(x, torch.ones(3)), x.expand(3, 4, 5))


@pytest.fixture
def block(ops, tensor_ops):
    """An elementwise formula, a tensor formula and a replayed Python kernel."""
    return lambda x, weight: ops.softmax(tensor_ops.rms_norm(ops.multiply(x, weight), weight))


def plain_block(x, weight):
    return plain.rms_norm(x * weight, weight).softmax(-1)


def block_inputs(device):
    return [
        torch.randn(s, device=device, dtype=torch.float64, requires_grad=True)
        for s in ((300, 520), 520)
    ]


@pytest.mark.usefixtures("gpu")
def test_a_side_stream(block):
    """A kernel on another stream would read the inputs before they are written."""
    inputs, late = block_inputs("cuda"), block_inputs("cuda")
    results_and_gradients(block, late)  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        for target, source in zip(late, inputs, strict=True):
            target.data.copy_(source)
        found = results_and_gradients(block, late)
    torch.cuda.synchronize()
    assert_same(found, results_and_gradients(plain_block, inputs))


@pytest.mark.usefixtures("gpu")
def test_a_captured_graph(block):
    graphed = torch.cuda.make_graphed_callables(block, tuple(block_inputs("cuda")))
    for _ in range(2):
        inputs = block_inputs("cuda")
        assert_same(*(results_and_gradients(f, inputs) for f in (graphed, plain_block)))


def test_reduce_overhead(ops, block, device):
    def step(x, weight, seed):
        return ops.dropout(block(x, weight), seed, 0.5)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):  # it records a graph at the second call, and then replays it
        inputs = [*block_inputs(device), torch.tensor([seed], device=device)]
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(*(results_and_gradients(f, inputs) for f in (compiled, step)))


def test_reduce_overhead_follows_numbers_on_the_host(tensor_ops, device):
    def step(x, weight, eps, label):
        return tensor_ops.cross_entropy(tensor_ops.rms_norm(x, weight, eps), label)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    for number in range(1, 6):
        inputs = [*(x.detach() for x in block_inputs(device)), number / 2, torch.tensor(number)]
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled(*inputs), step(*inputs))


def test_a_triton_kernel(device):
    pytest.importorskip("triton")
    library = opwright.load(ROOT / "tests" / "fixtures" / "triton", package="triton_sample")
    op, x = library.running_sum, torch.randn(37, 3, device=device).T
    assert_same(op(x), x.cumsum(-1))
    assert_same(torch.vmap(op, (0, None))(x, True), x.flip(-1).cumsum(-1).flip(-1))
    library.scan_into(out := torch.empty(3, 37, device=device), x)
    assert_same(out, x.cumsum(-1))
    assert out._version == 1  # which Triton itself leaves alone
    torch.library.opcheck(torch.ops.triton_sample.scan_into, (out, x))


def test_collectives_on_one_rank(ops, device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = torch.randn(4, 6, device=device, requires_grad=True)
        for op in (ops.mp_allreduce_sum, ops.all_reduce, ops.all_gather, ops.c_concat):
            found = results_and_gradients(lambda x, op=op: op(x * 2, ring_id=0) + 1, [x])
            assert_same(found, results_and_gradients(lambda x: x * 2 + 1, [x]))
    finally:
        dist.destroy_process_group()
