"""Each way in which the teams of a GPU share a formula, on the emulator and beside plain torch."""

from functools import partial

import pytest
import torch

import opwright
from opwright.runtime.building.ahead import build_kernels
from opwright.runtime.library import kernel_sources
from support.nested import results_and_gradients
from support.on_host import emulating, load_emulated, planted
from support.projects import ROOT, write_project
from support.scans import recurrence
from support.tensors import assert_same

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.xdist_group("grids"),
    pytest.mark.slow,
]
FOLDER = ROOT / "tests" / "fixtures" / "grids"


@pytest.fixture(scope="module")
def grids():
    library = load_emulated(FOLDER, "emulated_grids")
    sources = kernel_sources("emulated_grids", "cpu")
    names = {name for each in library.__all__ for name in (each, f"{each}_grad", f"{each}_item")}
    build_kernels([each for each in sources if each.op.removeprefix("_reading_") in names])
    return library


def leaf(*sizes):
    return torch.randn(sizes, requires_grad=True)


def assert_alike(op, plain, arguments, tolerance=2e-5):
    found, expected = (results_and_gradients(each, arguments) for each in (op, plain))
    assert_same(found, expected, rtol=tolerance, atol=tolerance)


def calls_in(work, name):
    with torch.profiler.profile() as profile:
        work()
    return sum(event.name == name for event in profile.events())


def source_of(name):
    (source,) = (each for each in kernel_sources("emulated_grids", "cpu") if each.op == name)
    return "".join(source.files.values())


def copies_in(work):
    return calls_in(work, "aten::copy_")


def long_rows(x, weight, label):
    z = (x * weight).double()
    loss = z.logsumexp(-1) - z.gather(1, label[:, None].long())[:, 0]
    return z.softmax(-1).float(), loss.float(), z.argmax(-1)


@pytest.mark.parametrize("width", [37, 4096, 16392, 20001])
@pytest.mark.parametrize("trains_weight", [True, False])
def test_a_row_of_any_length(grids, width, trains_weight):
    weight = torch.randn(width, requires_grad=trains_weight)
    assert_alike(grids.long_rows, long_rows, [leaf(3, width), weight, torch.tensor([0, 7, 36])])


@pytest.mark.parametrize("width", [40, 20000])
def test_a_log_sum_in_one_pass_at_its_edges(grids, width):
    x = torch.arange(width).expand(6, -1) / 16 - 3000
    x[1], x[2, :-1], x[3, 20], x[4, 30], x[5] = -torch.inf, -torch.inf, torch.inf, torch.nan, -x[5]
    given = x, torch.ones(width), torch.full([6], width - 1)
    assert_same(grids.long_rows(*given)[1:], long_rows(*given)[1:], rtol=1e-6, atol=1e-6)


def test_bits_do_not_depend_on_the_other_rows(grids):
    x, weight, label = torch.randn(3, 20000), torch.randn(20000), torch.tensor([1, 2, 3])
    among_others = [each[:1] for each in grids.long_rows(x, weight, label)]
    assert_same(grids.long_rows(x[:1], weight, label[:1]), among_others, rtol=0, atol=0)
    x, scale, weight = torch.randn(3, 300, 24), leaf(3, 24), torch.randn(24)
    grads = [
        torch.autograd.grad(grids.modulated(x[:count], scale[:count], weight), scale, x[:count])[0]
        for count in (1, 3)
    ]
    assert torch.equal(grads[0][0], grads[1][0])


def likeliest(logits, k):
    best, token = logits.topk(k)
    return best.softmax(-1).cumsum(-1), token


@pytest.mark.parametrize(
    ("width", "k"), [(300, 5), (4096, 70), (4097, 70), (16385, 64), (20000, 20000)]
)
def test_a_topk_of_a_long_row_and_what_follows_it(grids, width, k):
    logits = (torch.randperm(2 * width).view(2, -1) / 4096).requires_grad_()
    assert_alike(grids.likeliest, likeliest, [logits, k])
    assert calls_in(lambda: grids.likeliest(logits, k), "aten::topk") == (width > 4096 and k > 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ties_in_a_topk_of_a_long_row(grids, dtype):
    kinds = torch.tensor([torch.nan, -torch.nan, torch.inf, 2, 0.0, -0.0, -1e-40, -3, -torch.inf])
    x = kinds[torch.randint(9, (2, 16400))].to(dtype)
    expected = x.sort(stable=True, descending=True).indices
    assert torch.equal(grids.ranked(x, 9)[1], expected[:, :9])
    assert torch.equal(torch.vmap(lambda row: grids.ranked(row.float(), 16400)[1])(x), expected)


def test_long_rows_take_turns_in_the_scratch_of_a_topk(grids):
    x = torch.randperm(5 * 2**20).view(5, -1).float()
    assert calls_in(lambda: assert_same(grids.ranked(x, 65), x.topk(65)[:]), "aten::topk") == 2 + 1


#: Where the best of a row lie. The last puts them in the shares of as few threads as it can.
BEST = {
    "anywhere": lambda at: torch.randperm(len(at)),
    "first": lambda at: -at,
    "last": lambda at: at,
    "all equal": lambda at: torch.full_like(at, -torch.inf),
    "together": lambda at: -(at % 256 // 2),
}


@pytest.mark.parametrize("best", BEST)
@pytest.mark.parametrize(("width", "k"), [(16385, 64), (16384 + 100, 63), (20480, 1), (20001, 0)])
def test_tiles_list_the_best_of_a_long_row(grids, best, width, k):
    x = BEST[best](torch.arange(width).float()).float()
    x = torch.stack([x, x.roll(1000)])
    found = torch.vmap(lambda row: grids.ranked(row, k)[1])(x), grids.ranked(x, k)[1]
    assert_same(found, (x.sort(stable=True, descending=True).indices[:, :k],) * 2)


@pytest.mark.parametrize(("count", "bins"), [(0, 3), (40, 7), (2049, 5), (60_000, 50_000)])
def test_integers_are_sorted_and_counted_by_many_teams(grids, count, bins):
    ids = torch.randint(bins, (count,))
    last = torch.full([bins], -(2**63)).scatter_reduce(0, ids, torch.arange(count), "amax")
    expected = ids.sort(stable=True, descending=True).indices, ids.bincount(minlength=bins), last
    assert_same(grids.sorted_ids(ids, bins), expected)
    assert calls_in(lambda: grids.sorted_ids(ids, bins), "aten::searchsorted")


def test_rows_that_read_the_same_lines_are_sorted_together():
    headers = planted("orders.cuh", "= 1 << 23, kLeastSaved = 1 << 27", "= 1, kLeastSaved = 1")
    with emulating(headers):
        ops = opwright.load(FOLDER, package="emulated_orders")
    table, ids = torch.randn(9, 1100), torch.randint(9, (2, 3, 20))
    assert torch.equal(torch.vmap(ops.shared_lines, (None, 0))(table, ids), table[ids])
    assert calls_in(lambda: ops.shared_lines(table, ids[0]), "aten::searchsorted") == 1
    assert not calls_in(lambda: ops.shared_lines(table, ids[0, :, :3]), "aten::searchsorted")

    def plain(rows, place, weight):
        return (rows[place] * weight[..., None]).sum(1)

    given = [leaf(50, 1100), torch.randint(2, 45, (12, 4)), leaf(12, 4)]
    assert_alike(ops.mixed_lines, plain, given)
    work = partial(results_and_gradients, ops.mixed_lines, given)
    assert calls_in(work, "aten::searchsorted") == 2


@pytest.mark.parametrize("width", [37, 16400])
@pytest.mark.parametrize("trains", ["x", "gain", "x gain"])
@pytest.mark.parametrize("pools", [True, False])
def test_a_pass_runs_if_any_of_its_steps_is_needed(grids, width, trains, pools):
    def plain(x, mask, gain, pools):
        z = x.sum(1, keepdim=True) / mask.sum(1, keepdim=True) if pools else x
        return torch.where(mask, z.exp() * gain[:, None], 0)

    x, gain = torch.randn(3, width, requires_grad="x" in trains), torch.rand(3)
    given = [x, torch.rand(3, width) < 0.7, gain.requires_grad_("gain" in trains), pools]
    assert_alike(grids.pooled_if_asked, plain, given, 2e-4)


def test_listed_dtypes_are_read_as_they_lie(grids):
    given = torch.randn(3, 100), torch.randn(100).bfloat16(), torch.tensor([0, 7, 99]).int()
    assert_same(grids.long_rows(*given), long_rows(*given))
    assert not copies_in(lambda: grids.long_rows(*given))


def turn(q, k, angle):
    return q * angle[..., None, :], k + angle[..., None, :]


@pytest.mark.parametrize(("heads", "width"), [(33, 64), (5, 7), (9, 1100), (0, 8)])
@pytest.mark.parametrize("trains_angle", [True, False])
def test_teams_share_the_heads_of_a_row(grids, heads, width, trains_angle):
    angle = torch.randn(3, width, requires_grad=trains_angle)
    assert_alike(grids.turn, turn, [leaf(3, heads, width), leaf(3, 2, width), angle])


def test_leading_dims_with_two_strides_need_no_copy(grids):
    q, k = torch.randn(5, 3, 4, 16).transpose(0, 1), torch.randn(3, 5, 2, 16)
    assert_same(grids.turn(q, k, angle := torch.randn(5, 16)), turn(q, k, angle))
    assert not copies_in(lambda: grids.turn(q, k, angle))
    q = torch.randn(2, 5, 3, 4, 16).permute(2, 1, 0, 3, 4)
    assert_same(grids.turn(q, q, angle := torch.randn(16)), turn(q, q, angle))


@pytest.mark.parametrize(("groups", "width"), [(32, 128), (9, 40), (3, 17), (2, 1500), (70, 8)])
def test_teams_share_the_groups_of_a_row(grids, groups, width):
    x, residual = (torch.randint(-20, 20, (3, groups, width)).float() for _ in range(2))
    top = (total := x + residual).abs().amax((1, 2))
    expected = (total + top[:, None, None]).to(torch.int8), total.sum(-1), top, total
    found = []
    assert not copies_in(lambda: found.extend(grids.grouped(x, residual)))
    assert_same([*found, residual], list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("width", [8, 16, 24, 37, 1048])
def test_lines_of_bytes(grids, width):
    q, scale = torch.randint(-128, 128, (5, width), dtype=torch.int8), torch.randn(5)
    for each in (q, q[:, :1].expand(-1, width)):
        assert_same(grids.from_bytes(each, scale), each * scale[:, None], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("groups", "width"), [(512, 8), (7, 8), (3, 24), (70, 128), (5, 12), (1, 8), (0, 8), (4, 0)]
)
def test_one_pass_runs_through_groups_of_bytes(grids, groups, width):
    q = torch.randint(-128, 128, (3, groups, 2 * width), dtype=torch.int8)
    scale, shift = torch.randn(groups, 3).t(), torch.randn(3)
    factor = (scale + torch.arange(groups) * width)[..., None]
    for each in (q[..., :width].contiguous(), q[..., width:], q[..., ::2]):
        expected = each * factor + shift[:, None, None]
        assert_same(grids.from_groups(each, scale, shift), expected, rtol=0, atol=0)
    assert "group_size.quotient" in source_of("from_groups")


def modulated(x, scale, weight):
    return x * x.square().mean(-1, keepdim=True).rsqrt() * scale[:, None] * weight


#: The sums of the last three fit a block's memory if it asks for more, do not fit, and are cut.
@pytest.mark.parametrize(
    "shape", [(3, 200, 12), (2, 0, 8), (2, 5, 6400), (2, 3, 9001), (2, 3, 16400)]
)
def test_sums_for_each_sample(grids, shape):
    given = [leaf(*shape), leaf(shape[0], shape[2]), leaf(shape[2])]
    assert_alike(grids.modulated, modulated, given, 1e-4)


@pytest.mark.parametrize("width", [5, 3000])
def test_scatters_whose_terms_meet(grids, width):
    at, ids = torch.randint(5, (3, 100)), torch.randint(7, (500,)) * 2
    plain = lambda x, table, at, ids: (x.gather(1, at), table[ids])  # noqa: E731
    assert_alike(grids.pick, plain, [leaf(3, width), leaf(20), at, ids])


def test_vmap_with_scratch_and_sorts(grids):
    def gradients(function, *given):
        return torch.func.grad(lambda *a: sum(x.sin().sum() for x in function(*a)[:2]), (0, 1))(
            *given
        )

    at, ids = torch.randint(5, (2, 3, 40)), torch.randint(7, (2, 50))
    picking = torch.randn(2, 3, 5), torch.randn(2, 7), at, ids
    summing = torch.randn(2, 3, 16400), torch.randn(2, 16400), at[..., 0]
    for op, given in ((grids.pick, picking), (grids.long_rows, summing)):
        found = torch.vmap(lambda *a, op=op: gradients(op, *a))(*given)
        each = [gradients(op, *sample) for sample in zip(*given, strict=True)]
        assert_same(found, [torch.stack(x) for x in zip(*each, strict=True)], rtol=0, atol=0)


@pytest.mark.parametrize("count", [5, 4099])
def test_elementwise_formulas_of_mixed_dtypes(grids, count):
    for x in (torch.randn(count) * 50, (torch.randn(count + 1) * 50)[1:]):
        assert torch.equal(grids.to_fp8(x).float(), (x * 2).to(torch.float8_e4m3fn).float())
    params = [torch.randn(count) for _ in range(4)]
    grads = [torch.randn(count).to(each) for each in (torch.bfloat16, torch.half, torch.float32)]
    grads.append(torch.tensor([3], dtype=torch.bfloat16))
    expected = [param - 0.5 * grad.float() for param, grad in zip(params, grads, strict=True)]
    grids.step(params, grads)
    assert_same(params, expected, rtol=0, atol=0)


def test_sums_of_two_widths_in_an_elementwise_backward(grids):
    plain = lambda x, alpha, gamma, beta: gamma * (alpha * x).tanh() + beta  # noqa: E731
    for alpha, beta in ((leaf(1), leaf(8)), (leaf(8), leaf(70, 1, 8)), (leaf(8), leaf(70, 3, 8))):
        assert_alike(grids.affine, plain, [leaf(70, 3, 8), alpha, leaf(3, 8), beta], 1e-4)


#: With 8 states or more, the samples share the GPU: 22 teams each, or one.
CHANNELS = [(2, 5, 3, 37), (1, 150, 2, 16), (3, 1, 1, 300), (2, 0, 2, 8), (0, 2, 8, 8)]
CHANNELS += [(48, 25, 8, 136), (1100, 2, 8, 136)]


@pytest.mark.parametrize("sizes", CHANNELS)
def test_teams_share_the_channels_of_a_scan_in_its_backward(grids, sizes):
    def plain(u, decay, into, skip):
        states = recurrence(
            decay[..., None].expand(b, d, n, t), u[:, :, None] * into[:, None], 0, 3
        )
        return states.sum(2) + skip[:, None] * u

    b, d, n, t = sizes
    decay = torch.rand(d, n, requires_grad=True)
    assert_alike(grids.scanned_rows, plain, [leaf(b, d, t), decay, leaf(b, n, t), leaf(d)], 2e-4)
    assert ".kept_rows = b_size, .summed_rows = d_size" in source_of("scanned_rows_grad")


SCANNED_PRODUCT = """
- op : scanned_product
  args : (Tensor x, Tensor weight, Tensor decay, Tensor into)
  output : Tensor(out)
  infer_meta :
    axes : "t k, d k, d n, n t -> n t"
  kernel :
    expr : sum(scan(decay, dot(x, weight, over=k) * into, over=t), over=d)
    dtypes : [float32]
  backward : auto
"""


def test_only_the_gradient_of_a_scan_may_depend_on_the_batch(tmp_path):
    load_emulated(write_project(tmp_path, SCANNED_PRODUCT), "scanned_product")
    sources = kernel_sources("scanned_product", "cpu")
    exempt = {s.op for s in sources if "is_scan_gradient" in "".join(s.files.values())}
    assert exempt
    assert all("_grad" in name for name in exempt)
