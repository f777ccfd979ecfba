"""Reductions over all the tensors of a list, on tests/fixtures/totals."""

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.nn.utils import get_total_norm

import opwright
from support.nested import results_and_gradients
from support.on_host import load_emulated
from support.projects import ROOT, assert_one_mistake, entry, run_cli
from support.routes import by_inductor, by_onnx, by_package
from support.tensors import assert_same
from support.threaded_mesh import on_threads, spread
from support.traffic import Traffic

pytestmark = pytest.mark.xdist_group("totals")
FOLDER = ROOT / "tests" / "fixtures" / "totals"
SHAPES = [(6, 4), (), (0, 3), (301,), (5, 2, 7)]
slow, long = pytest.mark.slow, pytest.mark.long


@pytest.fixture(scope="module")
def ops():
    return opwright.load(FOLDER, package="totals")


def tensors(dtype=torch.float32, shapes=SHAPES):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def joined(given):
    return torch.cat([each.flatten() for each in given])


def clipped(given, limit):
    norm = joined(given).norm()
    return norm, [each * (limit / (norm + 1e-6)).clamp(max=1) for each in given]


def whitened(given, weight, shifts):
    terms = [each * weight for each in given]
    variance, mean = torch.var_mean(joined(terms), correction=0)
    rows = zip(terms, given, shifts, strict=True)
    return [(own - mean) * variance.rsqrt() + shift * x.sum() for own, x, shift in rows], variance


@pytest.mark.usefixtures("on_device")
def test_the_global_norm(ops):
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        given = [*tensors(dtype), torch.randn(9, 8, dtype=dtype).t()[::2]]
        assert_same(ops.global_norm(given), joined(given).double().norm().to(dtype))
    mixed = [*tensors(torch.bfloat16), *tensors()]
    assert_same(ops.global_norm(mixed), joined(mixed).norm())
    assert_same(ops.global_norm([]), get_total_norm([]))
    assert ops.global_norm([each.to("meta") for each in mixed]).shape == ()


@slow
@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("limit", [0.5, 1e3])
def test_clipping(ops, limit):
    norm, expected = clipped(given := tensors(), limit)
    assert_same([ops.clip(given, limit), *given], [norm, *expected])
    with pytest.raises(RuntimeError, match="totals::clip: the limit must be positive"):
        ops.clip(given, 0.0)


@slow
def test_each_reduction(ops):
    x = joined(given := tensors())
    expected = x.min().half(), x.max(), x.logsumexp(0), (x > 0).sum(), x.isinf().any()
    assert_same(ops.survey(given), (*expected, (1 + x / 64).prod()))
    mask, given[3][7] = [each.abs() > 1 for each in given], -torch.inf
    _, high, other, count, is_broken, _ = ops.survey(given, mask, torch.tensor(3.0))
    assert [high, other, count, is_broken] == [3 * joined(given).max(), 0, joined(mask).sum(), True]
    nothing = [each.item() for each in ops.survey([])]
    assert nothing == [torch.inf, -torch.inf, -torch.inf, 0, False, 1]


@long
def test_nested_totals_and_their_gradients(ops):
    given = tensors(torch.float64, [(2, 3), (3,), (4, 1, 3), (3,)])
    *given, weight = (each.requires_grad_() for each in given)
    arguments = given, weight, [0.5, 0.0, -2.0]
    assert_same(*(results_and_gradients(each, arguments) for each in (ops.whiten, whitened)))


@long
def test_the_transforms(ops):
    given = [each.requires_grad_() for each in tensors(torch.float64, [(2, 3), (2,)])]

    def norm(*each):
        return ops.global_norm(list(each))

    assert torch.autograd.gradcheck(norm, given, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(norm, given)
    expected = torch.stack([joined(pair).norm() for pair in zip(*given, strict=True)])
    assert_same(torch.vmap(norm)(*given), expected)


@slow
def test_shards_need_one_all_reduce(ops):
    norm, expected = clipped(given := tensors(shapes=[(5, 4), (1, 3), (7,), (2, 6)]), 0.5)
    places = [Shard(0), Shard(0), Replicate(), Shard(1)]

    def on_rank(mesh):
        own = [spread(x, mesh, [at]) for x, at in zip(given, places, strict=True)]
        with Traffic() as traffic:
            found = ops.clip(own, 0.5)
        assert traffic.sent == [("all_reduce", 1)] and found.placements == (Replicate(),)
        assert_same([each.full_tensor() for each in (found, *own)], [norm, *expected])

    on_threads((3,), on_rank)


@long
def test_shards_on_several_meshes(ops):
    given = [each.requires_grad_() for each in tensors(shapes=[(5, 4), (3, 3), (7,), (2,)])]
    expected = results_and_gradients(ops.global_norm, [given])
    survey = ops.survey([each.detach() for each in given])

    def on_rank(mesh):
        places = [Shard(0), Shard(1)], [Partial(), Shard(0)], [Replicate()] * 2
        own = [spread(x, mesh, at) for x, at in zip(given, places, strict=False)]
        own.append(spread(given[3], mesh[mesh.mesh_dim_names[1]], [Shard(0)]))
        norm = ops.global_norm(own)
        grads = torch.autograd.grad(-0.5 * norm, own)  # the cotangent of `expected`
        assert_same([norm, *(each.full_tensor() for each in grads)], expected)
        assert_same(ops.survey([each.detach() for each in own]), survey)

    on_threads((2, 2), on_rank)


@long
@pytest.mark.parametrize("route", [by_inductor, by_onnx, by_package])
def test_compiled_and_exported(ops, route):
    def function(*given):
        own = [each + 1 for each in given]
        return ops.global_norm(list(given)), ops.clip(own), *own

    given = tensors(shapes=[(6, 4), (9,)])
    assert_same(route(function, given)(*given), list(function(*given)))


@long
def test_on_the_emulator():
    norm, expected = clipped(given := tensors(), 0.5)
    assert_same(
        [load_emulated(FOLDER, "emulated_totals").clip(given, 0.5), *given], [norm, *expected]
    )


@long
def test_it_passes_opwright_test(capsys):
    status, out, _ = run_cli(capsys, "test", FOLDER, "--devices", "cpu")
    assert status == 0 and "not tested" not in out, out


@pytest.mark.parametrize(
    ("expr", "keys", "code", "hint"),
    [
        ("«sum(x)", {}, "formula-syntax", "`sum(x, over=list)`"),
        ("sum(x, «over=x)", {}, "formula-axes", "write `sum(v, over=list)`"),
        ("«argmax(x, over=list)", {}, "formula-syntax", "cannot run over the lists"),
        ("«cumsum(x, over=list)", {}, "formula-syntax", "cannot run over the lists"),
        ("sum(«1, over=list)", {}, "formula-axes", "this value has no axis"),
        ("«sum(x, over=list)", {"args": "Tensor x"}, "formula-axes", "takes no list of tensors"),
        ("«x * sum(x, over=list)", {}, "formula-axes", "is left over"),
        ("x * x", {"output": "«Tensor(out)"}, "formula-type", "as in `sum(v, over=list)`"),
        (
            "sum(x, over=list) + sum(x, over=...)",
            {"output": "«Tensor(out)"},
            "formula-type",
            "each position of the lists gives a value for `out`",
        ),
        (
            "sum(x, «over=(n, list))",
            {"more": 'infer_meta : {axes : "m n -> ()"}'},
            "formula-axes",
            "reduces all the axes",
        ),
    ],
)
def test_mistakes(capsys, tmp_path, expr, keys, code, hint):
    spec = entry(expr, **{"args": "Tensor[] x", **keys}).replace("«Tensor(", "Tensor(«")
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": spec}, code, hint)
