"""The numbers that compiled kernels draw: their values, their statistics, and what decides them."""

import math
from itertools import combinations

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from opwright.base.random import philox
from opwright.runtime.registry.loaded import loaded_ops
from support.draws import FOLDER, by_oracle, library, seeded
from support.on_host import load_emulated
from support.projects import run_cli
from support.tensors import assert_same

pytestmark = pytest.mark.xdist_group("draws")
slow, long = pytest.mark.slow, pytest.mark.long


@pytest.fixture(scope="module", params=["cpu", pytest.param("emulator", marks=long)])
def kernels(request):
    return library() if request.param == "cpu" else load_emulated(FOLDER, "emulated_draws")


@pytest.fixture
def draws():
    return library()


def test_a_kernel_gives_the_published_words(kernels):
    noises = loaded_ops[kernels.__name__].eager["_keyed_noises"]
    first = noises(torch.empty(16), torch.tensor(0))[0]
    assert (first[:4] * 2**24).tolist() == [0x6627E8, 0xE169C5, 0xBC57AC, 0x9B00DB]
    second = noises(torch.empty(16), torch.tensor(key := -0x123456789ABCDEF))[1]
    words = [each >> 8 for block in range(4) for each in philox((block, 0, 2, 0), key)]
    assert (second * 2**24).tolist() == words


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1,), (3, 64), (2, 5, 37), (9, 1), (0, 4), (4, 0)])
def test_the_numbers_are_those_of_the_oracle(kernels, shape, dtype):
    x = torch.empty(shape, dtype=dtype)
    found, expected = seeded(kernels.noises, x), by_oracle("noises", x)
    assert_same(found, expected)
    assert all(torch.equal(found[at], expected[at]) for at in (0, 1, 3, 4))


def test_they_have_their_distributions_and_are_independent(draws):
    x = torch.empty(500, 1000)
    first, second, gaussian, *_ = seeded(draws.noises, x)
    assert first.min() >= 0 and first.max() < 1
    quantiles = [first, second, torch.special.ndtr(gaussian), draws.noises(x)[0]]
    quantiles += [first.roll(shift) for shift in (1, 4, 1000)]
    limit, even = x.numel() ** -0.5, torch.linspace(0, 1, x.numel())
    for each in quantiles[:3]:  # Kolmogorov's test
        assert (each.flatten().sort().values - even).abs().max() < 2 * limit
    for a, b in combinations(quantiles, 2):
        assert abs(12 * ((a - 0.5) * (b - 0.5)).mean()) < 5 * limit


def test_a_call_takes_one_key_from_the_generator(draws):
    x = torch.ones(100)
    first, second, after = seeded(draws.dropout, x), draws.dropout(x), torch.rand(3)
    assert not torch.equal(first, second)
    assert torch.equal(seeded(torch.ops.draws.dropout, x), first)
    torch.randint(2**62, ())
    assert torch.equal(torch.rand(3), after)


def test_threads_strides_dtypes_and_writing_in_place_change_nothing(draws):
    x = torch.ones(3, 211, 301)
    expected, threads = by_oracle("dropout", x), torch.get_num_threads()
    others = x.mT.contiguous().mT, torch.ones(3, 211, 602)[..., ::2], x[:1, :1].expand(x.shape)
    for each in (*others, x.double()):
        assert torch.equal(seeded(draws.dropout, each).float(), expected)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(seeded(draws.dropout, x), expected)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(seeded(lambda: draws.dropout(x, out=torch.empty_like(x))), expected)
    assert seeded(draws.dropout_, x) is x and torch.equal(x, expected)


def test_the_backward_draws_again_and_saves_only_the_key(draws):
    x, saved = torch.ones(1000, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = draws.dropout(x)
    draws.dropout(x)
    assert [each.numel() for each in saved] == [1]
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_draws_the_same(draws, is_reentrant):
    x = torch.ones(1000, requires_grad=True)
    out = checkpoint(lambda x: draws.dropout(draws.dropout(x) ** 2), x, use_reentrant=is_reentrant)
    out.sum().backward()
    assert torch.equal(x.grad, 2 * out) and 150 < out.count_nonzero() < 350


@pytest.mark.parametrize("form", ["wrapper", "torch.ops"])
@pytest.mark.parametrize("is_batched", [True, False])
def test_vmap_follows_its_randomness(draws, form, is_batched):
    x, dropout = torch.ones(4, 200), (draws if form == "wrapper" else torch.ops.draws).dropout

    def function(row):
        return dropout(row if is_batched else x[0]) * row

    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(function)(x)
    same = seeded(torch.vmap(function, randomness="same"), x)
    assert torch.equal(same, seeded(dropout, x[0]).expand(x.shape))
    assert len(torch.vmap(function, randomness="different")(x).unique(dim=0)) == 4


def test_a_fake_call_draws_nothing(draws):
    state = torch.get_rng_state()
    assert draws.noises(torch.empty(3, 5, device="meta"))[3].shape == (3,)
    assert torch.equal(torch.get_rng_state(), state)


@slow
def test_both_orders_and_forward_mode(draws):
    given = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(3, 5), 5]]

    def function(*arguments):
        return seeded(draws.jitter, *arguments)

    assert_same(function(*given), by_oracle("jitter", *given))
    assert torch.autograd.gradcheck(function, given, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, given)
    x = given[0].detach().float()
    assert_same(function(x, 0.5), function(x, torch.tensor(0.5)))


@slow
def test_stochastic_rounding_picks_a_neighbour_by_its_share(kernels):
    edges = [0.0, -0.0, 1.0, 448.0, 460.0, 65510.0, 3.4e38, 1e-40, 2e-45, math.inf, math.nan]
    x = torch.cat([torch.tensor(edges), torch.randn(3000) * torch.logspace(-12, 6, 3000)])
    for ours, expected in zip(seeded(kernels.narrow, x), by_oracle("narrow", x), strict=True):
        assert_same(ours.double(), expected.double(), rtol=0, atol=0)
    for ours in seeded(kernels.narrow, torch.full([100_000], value := 1.2345)):
        below, above = ours.double().unique().tolist()
        assert below < value < above
        assert abs(ours.double().mean() - value) < 0.008 * (above - below)


@slow
def test_rounding_to_a_chosen_dtype_and_to_packed_floats(draws):
    x = torch.randn(5, 38) * 3
    for dtype in (torch.bfloat16, torch.float8_e5m2):
        chosen, packed = seeded(draws.narrow_as_chosen, x, dtype)
        expected = by_oracle("narrow_as_chosen", x, dtype)
        assert chosen.dtype == dtype and torch.equal(chosen.double(), expected[0])
        assert torch.equal(packed.view(torch.uint8), expected[1])
    with pytest.raises(RuntimeError, match=r"must be a float.*int8"):
        draws.narrow_as_chosen(x, torch.int8)


@slow
def test_each_position_of_a_list_is_a_place(draws):
    weights = [torch.ones(20_000, dtype=torch.bfloat16) for _ in range(3)]
    seeded(draws.descend, weights, [torch.ones_like(each) for each in weights])
    assert all(abs(each.double().mean() - 0.999) < 1e-4 for each in weights)
    assert not any(torch.equal(*pair) for pair in combinations(weights, 2))
    draws.descend([], [])
    with pytest.raises(RuntimeError, match=r"draws::descend.*`weights` has 3.*`grads` has 1"):
        draws.descend(weights, weights[:1])


@long
def test_gumbel_noise_samples_a_softmax(kernels):
    logits = torch.tensor([0.0, 1.0, -math.inf, 2.0, -1.0])
    tokens = seeded(kernels.sample, logits.expand(20_000, 5))
    assert_same(tokens.bincount() / len(tokens), logits.softmax(0), rtol=0, atol=0.015)


@long
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("dropout_norm", [(2, 3, 1030), (3, 1030), (1030,)]),
        ("dropped_attention", [(2, 300, 16), (2, 310, 16), (2, 310, 24)]),
    ],
)
def test_fused_with_a_norm_and_with_products(kernels, name, shapes):
    given = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    results = seeded(getattr(kernels, name), *given), by_oracle(name, *given)
    assert_same(*([x, *torch.autograd.grad(x.sin().sum(), given)] for x in results))


@long
def test_opwright_test_passes(capsys):
    ops = "dropout,noises,sample,narrow,descend,dither"
    status, out, _ = run_cli(capsys, "test", FOLDER, "--ops", ops, "--dtypes", "float32")
    assert status == 0, out
