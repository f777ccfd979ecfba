"""Sizes that depend on values, optional attributes, and launchers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.projects import ROOT, TIMEOUT, run_cli
from support.tensors import assert_same, gradients, leaf

X = torch.tensor([1.0, -2.0, 3.0, 0.5])


def test_the_kernel_allocates_an_output_whose_size_depends_on_values(serving):
    assert_same(serving.above(X), (X[[0, 2, 3]], torch.tensor([0, 2, 3])))
    assert_same(serving.above(X, 0.7, [2]), (X[:1], torch.tensor([0])))
    assert serving.above(-X.abs())[0].shape == (0,)
    with pytest.raises(RuntimeError, match="depends on values"):
        serving.above(X.to("meta"))


def test_a_fake_kernel_of_torch_library_serves_as_it_is(serving):
    x = torch.stack([X, X], 1)
    assert_same(serving.positives(x), (x[X > 0], 2 * x[X > 0]))
    with pytest.raises(
        RuntimeError, match=r"output 1 is float32\[2, 2\].* promises float32\[3, 2\]"
    ):
        serving.positives(x, True)
    torch.library.opcheck(torch.ops.serving.positives, (x,))


def test_threads_share_no_context_of_a_fake_kernel(serving, monkeypatch):
    def stale():
        raise RuntimeError("left behind by torch, on another thread")

    def count_rows(width):
        return serving.positives(X[:, None].expand(-1, width))[0].shape[0]

    monkeypatch.setattr(torch._library.fake_impl, "global_ctx_getter", stale)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(count_rows, range(10, 200), timeout=TIMEOUT)) == {3}
    assert torch._library.fake_impl.global_ctx_getter is stale
    with pytest.raises(RuntimeError, match="depends on values"):
        serving.above(X.to("meta"))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_each_traced_call_gets_a_size_of_its_own(serving, fullgraph):
    def both(x):
        rows = serving.positives(x[:, None])[1]
        return serving.above(x)[0] * 2, serving.above(-x)[0], rows

    compiled = torch.compile(both, backend="aot_eager", fullgraph=fullgraph)
    for x in (X, -X, X.abs()):
        assert_same(compiled(x), both(x))


def test_export_keeps_the_size_open(serving):
    class Above(torch.nn.Module):
        def forward(self, x):
            values, indices = serving.above(x)
            return values * indices

    assert_same(torch.export.export(Above(), (X,)).module()(-X), torch.tensor([2.0]))


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({}, lambda x: 2 * x),
        ({"cap": 0.5, "times": None}, lambda x: 0.5 * (2 * x).tanh()),
        ({"cap": 2, "times": 0, "mode": "other"}, lambda x: 0 * x),
        ({"mode": "negate", "times": 3}, lambda x: -3 * x),
    ],
)
def test_a_formula_tests_an_optional_attribute(serving, given, plain):
    x = leaf(5)
    for function in (serving.capped, torch.ops.serving.capped):
        assert_same(gradients(lambda x, f=function: f(x, **given), x), gradients(plain, x))


@pytest.mark.long
def test_inductor_decomposes_a_formula_with_an_absent_attribute(serving):
    def both(x):
        return serving.capped(x, None, None) + serving.capped(x, 0.5, 3, "negate")

    x = leaf(5)
    assert_same(gradients(torch.compile(both, fullgraph=True), x), gradients(both, x))


def test_a_launcher_takes_any_dtype_and_strides_and_shares_its_state(serving):
    x = torch.arange(12).reshape(6, 2)
    before = serving.count_calls(x, [1], "calls")
    serving.clamp_(column := x.double()[:, 1], 4.0)
    serving.clamp_(column, 0, 9)
    assert column.tolist() == [4, 4, 5, 7, 9, 9]
    assert_same(serving.count_calls(x, [2], "calls"), before.expand(2) + 2)
    assert serving.count_calls(x[::3], [], "stride") == 6
    torch.library.opcheck(torch.ops.serving.clamp_, (column, 5.0))


def test_a_launcher_that_differs_from_its_spec_is_refused(serving):
    with pytest.raises(
        TypeError, match=r"function \(Tensor, float, float\?\) -> \(\), but its spec"
    ):
        serving.mistyped(torch.ones(2), 1)


@pytest.mark.long
def test_opwright_test_passes_right_ops(serving, capsys):
    ops = "write_rows,rotate,quantize,adamw,capped,above"
    folder = ROOT / "tests" / "fixtures" / "serving"
    status, out, _ = run_cli(
        capsys, "test", folder, "--ops", ops, "--devices=cpu", "--dtypes=float32"
    )
    assert status == 0, out
