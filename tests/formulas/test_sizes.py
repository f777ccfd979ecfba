"""`infer_meta.sizes`, and the axes that no tensor has, on each route that a call can take."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.distributed.tensor import Replicate, Shard

import opwright
from opwright.project import open_project
from opwright.spec.link.selection import Selection
from opwright.testing.plan import checks_of
from opwright.testing.session import Session
from support.nested import decomposed, of_flat_tensors, results_and_gradients, tensors_in
from support.projects import ROOT, run_cli
from support.routes import by_inductor, by_onnx, by_package
from support.tensors import assert_same, leaf
from support.threaded_mesh import on_threads, spread

pytestmark = pytest.mark.xdist_group("sizes")

FOLDER = ROOT / "tests" / "fixtures" / "sizes"


def pool(x, w=3, stride=2):
    return x.unfold(-1, w, stride).logsumexp(-1)


def pair_norms(x, scale):
    return (x.square().view(len(x), len(scale), -1, 2).sum(-1) * scale[:, None]).flatten(1)


def front(x, pad=0):
    t = x.shape[1]
    return x[:, : max(min(t // 2, 4) - pad, 0) + t % 2] ** 2 * 6 / t


#: For each op: its plain torch, and its arguments for a row of even length `t`.
CASES = {
    "pool": (pool, lambda t: [leaf(4, t), 3, 2]),
    "pair_norms": (pair_norms, lambda t: [leaf(4, 2 * t), leaf(2)]),
    "front": (front, lambda t: [leaf(4, t + 1), 1]),
    "pooled": (
        lambda x, gain, step: pool(x, step + 1, 2 * step) * gain,
        lambda t: [leaf(4, t), leaf(t // 2), 1],
    ),
    "two_pools": (lambda x: pool(x, 2, 1).sum(1) * pool(x, 3, 1).sum(1), lambda t: [leaf(4, t)]),
    "centred_pool": (
        lambda x: (pool(x) * pool(x * x).mean(0))[..., None].expand(-1, -1, 2),
        lambda t: [leaf(4, t)],
    ),
    "every_nth": (lambda x, stride: x[..., ::stride], lambda t: [leaf(4, t), 3]),
    "doubled_evens": (lambda x: x[:, ::2] * 2, lambda t: [leaf(4, t)]),
}
WITH_ENTRIES = ("every_nth", "doubled_evens")


def each_of(names, quick=("pool",)):
    cases = [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in names]
    return pytest.mark.parametrize("name", cases)


@pytest.fixture(scope="module")
def library():
    return opwright.load(FOLDER, "sized_ops")


@each_of(CASES, quick=("pool", "pair_norms", "pooled", "every_nth"))
def test_values_and_gradients(library, name):
    plain, arguments = CASES[name]
    for given in map(arguments, (4, 6, 70)):
        found = results_and_gradients(getattr(library, name), given)
        assert_same(found, results_and_gradients(plain, given))


def test_each_call_has_the_sizes_of_its_own_attributes(library):
    x = leaf(2, 11).detach()
    for w, stride in ((3, 2), (3, 1), (2, 1), (11, 5), (1, 4)):
        assert_same(library.pool(x, w, stride), pool(x, w, stride))
    for pad in (0, 2, 9):
        assert_same(library.front(x, pad), front(x, pad))
    assert library.pool(x, 12, 2).shape == (2, 0)
    assert library.pool(x.to("meta"), 2, 3).shape == (2, 4)


def test_a_size_that_a_call_cannot_have_raises(library):
    x = leaf(2, 5).detach()
    for call, message in (
        (lambda: library.pool(x, 3, 0), r"`o`, `\(t - w\) // stride \+ 1`, divides by zero"),
        (lambda: library.pool(x, 8, 1), "is -2, which is negative .*`t` is 5, `w` is 8"),
        (lambda: library.pool(x, -1, 1), "`w` cannot have size -1"),
        (lambda: library.every_nth(x, 0), "divides by zero"),
        (lambda: library.pair_norms(x, x[0, :1]), "not a multiple of 2"),
        (lambda: library.pooled(x, x[0]), "`p` has size 2 in the spec, .* size 5 in `gain`"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()


def test_a_stack_fixes_the_last_of_three_factors(library):
    x, scale, zero = (leaf(*shape).detach() for shape in ((5, 12), (4, 2), (4, 2)))
    weight = torch.randint(256, (4, 6), dtype=torch.uint8)
    values = torch.stack([weight & 15, weight >> 4], -1).view(4, 2, 6)
    matrix = (values * scale[..., None] + zero[..., None]).flatten(1)
    assert_same(library.int4_linear(x, weight, scale, zero), x @ matrix.T)


@each_of(["pool", "front", "pooled"])
def test_the_second_order_and_forward_mode(library, name):
    function, given = getattr(library, name), CASES[name][1](6)
    assert gradcheck(function, given, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, given, check_fwd_over_rev=True)


@each_of(CASES)
def test_vmap_and_decomposed(library, name):
    function, (plain, arguments) = getattr(library, name), CASES[name]
    x, *others = given = arguments(6)
    batch = torch.stack([x, x * 2], 1)
    found = torch.vmap(lambda each: function(each, *others), 1)(batch)
    assert_same(found, torch.stack([plain(each, *others) for each in batch.unbind(1)]))
    with_gradients = of_flat_tensors(lambda *own: results_and_gradients(function, own), given)
    # Inductor is not shown a `//` of integers, which the two backward entries have.
    found = decomposed(with_gradients, *tensors_in(given), wholly=name not in WITH_ENTRIES)
    assert_same(list(found), results_and_gradients(plain, given))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compilation_serves_every_size(library, backend):
    compiled = torch.compile(library.pooled, backend=backend, dynamic=True, fullgraph=True)
    plain, arguments = CASES["pooled"]
    for stance, length in (("default", 10), ("fail_on_recompile", 14)):
        given = arguments(length)
        with torch.compiler.set_stance(stance):
            found = results_and_gradients(compiled, given)
        assert_same(found, results_and_gradients(plain, given))


@pytest.mark.slow
@pytest.mark.parametrize(
    "route", [by_onnx, by_inductor, pytest.param(by_package, marks=pytest.mark.long)]
)
def test_dynamic_sizes_on_other_routes(library, route):
    def function(x):
        return library.pool(x), library.front(x, 1), library.two_pools(x), library.every_nth(x, 3)

    run = route(function, [leaf(3, 9).detach()], dynamic=[[0, 1]])
    for x in (leaf(3, 9).detach(), leaf(5, 20).detach(), leaf(2, 6).detach()):
        assert_same(run(x), list(function(x)))


@pytest.mark.slow
def test_onnx_fails_where_it_would_round_a_size_wrongly(library):
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    run = by_onnx(lambda x: [library.every_nth(x, 3)], [leaf(3, 9).detach()], dynamic=[[1]])
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        run(leaf(3, 0).detach())


@each_of(CASES)
def test_shards_give_the_result_of_one_device(library, name):
    function, (plain, arguments) = getattr(library, name), CASES[name]
    x, *others = given = arguments(10)
    expected = plain(*given)
    gradient = torch.autograd.grad(expected.square().sum(), x)[0]

    def on_rank(mesh):
        for dim in (0, 1):
            own = spread(x, mesh, [Shard(dim)])
            rest = [spread(y, mesh, [Replicate()]) if torch.is_tensor(y) else y for y in others]
            out = function(own, *rest)
            assert dim or out.placements == (Shard(0),)
            assert_same(out.full_tensor(), expected)
            assert_same(torch.autograd.grad(out.square().sum(), own)[0].full_tensor(), gradient)

    on_threads((2,), on_rank)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_test_command_finds_samples(name):
    project = open_project(FOLDER, package="sized_ops")
    session, planned = Session(project), checks_of(project.read()[0], Selection((), ("cpu",), ()))
    results = [session.run(each) for each in planned if each.op == name]
    assert len(results) >= 6
    assert [each.message for each in results if each.status != "passed"] == []


@pytest.mark.slow
def test_the_cuda_kernels_on_the_emulator():
    from support.on_host import load_emulated

    library = load_emulated(FOLDER, "emulated_sized_ops")
    for name in ("pool", "front"):
        plain, given = CASES[name][0], CASES[name][1](70)
        found = results_and_gradients(getattr(library, name), given)
        assert_same(found, results_and_gradients(plain, given))


def test_explain_shows_the_sizes(capsys):
    text = run_cli(capsys, "explain", "pooled", FOLDER)[1]
    assert "size      p = (s - (step + 1)) // (2 * step) + 1\nsize      w = step + 1\n" in text
