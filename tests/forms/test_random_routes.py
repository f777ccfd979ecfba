"""Random numbers when they are compiled, exported, emulated and sharded."""

import random
import threading
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import opwright
from opwright.base.names import keyed_name
from opwright.runtime.registry.loaded import loaded_ops
from support.deployment import Calling
from support.draws import RandomDraws, by_oracle, library, seeded
from support.nested import tensors_in
from support.on_host import load_emulated
from support.projects import write_project
from support.random_formulas import Operand
from support.random_sharding import RandomCalls, preferring_stages
from support.routes import by_onnx, by_package
from support.tensors import assert_same
from support.threaded_mesh import on_threads, spread

pytestmark = [pytest.mark.xdist_group("draws"), pytest.mark.usefixtures("on_device")]
slow, long = pytest.mark.slow, pytest.mark.long


@pytest.fixture
def draws():
    return library()


@pytest.mark.parametrize(
    "backend", [pytest.param("aot_eager", marks=slow), pytest.param("inductor", marks=long)]
)
def test_compiled_calls_share_no_numbers_and_keep_their_masks(draws, backend):
    def function(x):
        return draws.dropout(x), draws.dropout(x), checkpoint(draws.dropout, x, use_reentrant=False)

    compiled = torch.compile(function, fullgraph=True, backend=backend)
    x = torch.ones(500, requires_grad=True)
    results = [*seeded(compiled, x), *compiled(x)]
    assert len(torch.stack(results).unique(dim=0)) == 6
    assert_same(list(again := seeded(compiled, x)), results[:3])
    assert_same(again[0], seeded(draws.dropout, x))
    total = again[0] + 2 * again[1] + 4 * again[2]
    assert torch.equal(torch.autograd.grad(total.sum(), x)[0], total)


@long
def test_a_compiled_step_takes_new_rates_and_writes_in_place(draws):
    weights, expected = ([torch.ones(100, dtype=torch.bfloat16)] for _ in range(2))
    grads, step = [torch.ones_like(weights[0])], torch.compile(draws.descend, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for rate in (0.001, 0.002, 0.003, 0.004):
            seeded(step, weights, grads, rate)
            seeded(draws.descend, expected, grads, rate)
            assert_same(weights, expected, rtol=0, atol=0)


@slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_names_the_op_and_draws_at_each_call(draws, strict):
    x = torch.ones(200)
    program = torch.export.export(Calling(draws.dropout), (x,), strict=strict)
    assert "torch.ops.draws.dropout.default" in program.graph_module.code
    for module in (program.module(), program.run_decompositions().module()):
        assert torch.equal(seeded(module, x), by_oracle("dropout", x))
        assert not torch.equal(module(x), module(x))


@long
@pytest.mark.parametrize("route", [by_onnx, by_package])
def test_a_deployed_program_has_the_same_generator(draws, route):
    keyed = {name: loaded_ops["draws"].eager[keyed_name(name)] for name in ("noises", "narrow")}

    def function(x, key):
        rounded = (each.float() for each in keyed["narrow"](x, key)[:2])
        return *keyed["noises"](x, key), *rounded, draws.dropout(x)

    run = route(function, [torch.randn(3, 10), torch.tensor(1)], [[0, 1], []])
    given = torch.randn(4, 37), torch.tensor(2**61 + 12345)
    *found, dropped = run(*given)
    assert_same(found, list(function(*given)[:-1]))
    assert (
        torch.equal(dropped, given[0] * 2 * (dropped != 0)) and 40 < dropped.count_nonzero() < 110
    )
    assert not torch.equal(run(*given)[-1], dropped)


@slow
def test_a_compiled_vmap_takes_a_batch_of_any_size(draws):
    function = torch.vmap(draws.dropout, randomness="different")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert len(compiled(torch.ones(4, 200)).unique(dim=0)) == 4


@long
def test_onnx_draws_a_key_for_an_op_that_writes(draws):
    def function(x):
        draws.descend(weights := [x.bfloat16(), x.bfloat16()], [x.bfloat16()] * 2)
        return [each.float() for each in weights]

    run = by_onnx(function, [x := torch.ones(5000)])
    results = torch.stack([*run(x), *run(x)])
    assert len(results.unique(dim=0)) == 4
    assert_same(results.mean(1), torch.full([4], 0.999), rtol=0, atol=2e-4)


def on_mesh(shape, function):
    """Each rank draws a key of its own. That of the first is the one for the seed 0."""
    own, first = threading.local(), seeded(torch.randint, 2**62, ())

    def rank(mesh):
        own.key = first + mesh.get_rank()
        return function(mesh)

    with mock.patch.object(torch, "randint", lambda *_, **__: own.key.clone()):
        return on_threads(shape, rank)


@slow
def test_a_dropout_has_one_mask_on_any_mesh_and_moves_no_shard(draws):
    x = torch.ones(3, 7, 21)
    expected = by_oracle("dropout", x)

    def rank(mesh):
        for placements in product([Replicate(), *map(Shard, range(3))], repeat=2):
            leaf = spread(x.clone().requires_grad_(), mesh, placements)
            out = draws.dropout(leaf)
            (gradient,) = torch.autograd.grad(out, leaf, leaf.detach())
            assert out.placements == gradient.placements == placements
            assert_same([out.full_tensor(), gradient.full_tensor()], [expected] * 2)

    on_mesh((2, 2), rank)


@long
def test_three_later_dims_that_are_sharded_give_the_same_mask(draws):
    x = torch.ones(2, 3, 4, 5)
    placements = [Shard(1), Shard(2), Shard(3)]
    found = on_mesh((2, 2, 2), lambda m: draws.dropout(spread(x, m, placements)).full_tensor())
    assert_same(found, [by_oracle("dropout", x)] * 8)


@long
def test_lists_and_a_sharded_vocabulary(draws):
    logits, weights = torch.randn(6, 101), [torch.ones(5, 30, dtype=torch.bfloat16) for _ in "ab"]

    def rank(mesh):
        own = [spread(each, mesh, [Shard(dim)]) for dim, each in enumerate(weights)]
        draws.descend(own, [torch.ones_like(each) for each in own])
        return [x.full_tensor() for x in (draws.sample(spread(logits, mesh, [Shard(1)])), *own)]

    with preferring_stages():
        found = on_mesh((3,), rank)
    seeded(draws.descend, weights, [torch.ones_like(each) for each in weights])
    assert_same(found, [[seeded(draws.sample, logits), *weights]] * 3, rtol=0, atol=0)


def _as_leaf(value):
    if not isinstance(value, Operand):
        return value
    is_float = value.storage.is_floating_point()
    x = value.view(value.storage.double() if is_float else value.storage)
    return x.requires_grad_(is_float)


@long
@pytest.mark.parametrize("load", [opwright.load, load_emulated], ids=["cpu", "emulator"])
@pytest.mark.parametrize("number", [4, 6])
def test_compiled_random_formulas(tmp_path, load, number):
    formula, rng = RandomDraws(f"compiled draws {number}", number), random.Random(number)
    folder = write_project(tmp_path, formula.entry("f", "float64", "backward : auto"))
    ops = load(folder, f"random_draws_{load.__name__}_{number}")
    for _ in range(3):
        given = list(map(_as_leaf, formula.arguments(rng, formula.sizes(rng)).values()))
        leaves = [each for each in tensors_in(given) if each.requires_grad]
        sides = []
        for results in map(
            tensors_in, (seeded(ops.f, *given), by_oracle("f", *given, folder=folder))
        ):
            total = sum(x.sin().sum() for x in (*results, *leaves))
            sides.append([*results, *torch.autograd.grad(total, leaves)])
        assert_same(*sides, rtol=1e-9, atol=1e-9)


@long
def test_a_random_formula_on_shards(tmp_path):
    formula = RandomDraws("sharded draws 0", 0)
    folder = write_project(tmp_path, formula.entry("f", "float64", "backward : auto"))
    function = partial(seeded, opwright.load(folder, "sharded_draws").f)
    calls = RandomCalls(SimpleNamespace(f0=function), 0, 0, full=12, empty=2, formula=formula)
    with preferring_stages():
        on_mesh((2, 2), calls.compare_on)


@slow
def test_the_ranks_share_their_key_under_torch_func(draws):
    x = torch.ones(5, 40)

    def rank(mesh):
        return torch.func.vjp(draws.dropout, spread(x, mesh, [Shard(1)]))[0].full_tensor()

    assert_same(on_mesh((2,), rank), [by_oracle("dropout", x)] * 2)
