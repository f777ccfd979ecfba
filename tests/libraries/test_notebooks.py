"""Libraries from text, pickled ops, and the names in messages."""

import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import opwright
from support.projects import TIMEOUT, entry, output_of, write_project
from support.tensors import assert_same

X = torch.tensor([1.0, -2.0])


def times(factor, name="f"):
    """An op that needs no compiler."""
    return f"""
    - op : {name}
      args : (Tensor x)
      output : Tensor(out)
      invoke : aten::mul(x, {factor})
    """


def test_a_text_makes_a_library(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.opwright]\nnamespace = 'elsewhere'")
    monkeypatch.chdir(tmp_path)
    double, triple = opwright.load(text=times(2)), opwright.load(text="\ufeff" + times(3))
    assert_same((double.f(X), triple.f(X)), (2 * X, 3 * X))
    opwright.load(text=times(4), package="named")
    assert_same(torch.ops.named.f(X), 4 * X)
    assert [each.name for each in tmp_path.iterdir()] == ["pyproject.toml"]


def test_a_text_may_hold_backward_entries():
    backward = """  backward : f_grad
    - backward_op : f_grad
      forward : f (Tensor x) -> Tensor(out)
      args : (Tensor out_grad)
      output : Tensor(x_grad)
      invoke : aten::neg(out_grad)
    """
    library = opwright.load(text=times(2) + backward)
    assert_same(torch.func.grad(lambda x: library.f(x).sum())(X), -torch.ones(2))


def test_a_mistake_in_a_text_is_shown_there(tmp_path):
    with pytest.raises(opwright.SpecError, match=r"(?s)<text>:6:7.*sinn\(x\)"):
        opwright.load(text=entry("sinn(x)"))
    with pytest.raises(opwright.OpwrightError, match="not as both"):
        opwright.load(text=times(2), specs=tmp_path)


def test_an_op_pickles_across_a_reload(tmp_path):
    first = opwright.load(write_project(tmp_path, times(2)), package="pickled").f
    stored = pickle.dumps(first)
    second = opwright.load(write_project(tmp_path, times(3)), package="pickled").f
    torch.save({"op": second}, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)["op"]
    for each in (pickle.loads(stored), pickle.loads(pickle.dumps(first)), saved):
        assert_same(each(X), 3 * X)


def test_an_op_pickles_into_a_new_process(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path, times(2)))
    stored = pickle.dumps([opwright.load(package="moved").f, opwright.load(text=times(3)).f])
    monkeypatch.chdir("/")
    code = (
        f"import pickle, torch; print([f(torch.ones(())).item() for f in pickle.loads({stored})])"
    )
    assert output_of(code) == "[2.0, 3.0]"


def test_a_spawned_worker_follows_each_reload(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for factor in (2, 3):
            library = opwright.load(write_project(tmp_path, times(factor)), package="spawned")
            assert_same(pool.submit(library.f, X).result(TIMEOUT), factor * X)


def test_an_error_names_the_op_that_was_called(ops, tensor_ops, serving):
    invoking = opwright.load(
        text="""
        - {op : outer, args : "(Tensor x, Tensor y)", output : Tensor(out), invoke : inner}
        - {op : inner, args : "(Tensor x, Tensor y)", output : Tensor(out), invoke : "aten::mm"}
        """,
        package="invoking",
    )
    q, table, ids = torch.ones(1, 2, 1, 4), torch.ones(3, 4), torch.tensor([[0, 1]])
    rotary = ops.fused_rotary_position_embedding
    rotary(q, None, None, table, table, ids)  # the next call of these shapes is replayed
    for name, call in {
        "invoking::outer": lambda: invoking.outer(X, X),
        "opwright_ops::fused_rotary_position_embedding": lambda: rotary(
            q, None, None, table, table, ids + 5
        ),
        "tensor_ops::lookup": lambda: torch.vmap(tensor_ops.lookup, (None, 0))(table, ids + 5),
        "serving::squared_norms": lambda: serving.squared_norms([X.double()]),
        "serving::accumulate": lambda: torch.func.functionalize(serving.accumulate)(X, table),
    }.items():
        with pytest.raises((RuntimeError, IndexError), match=rf"^{name}[: ]") as raised:
            call()
        assert str(raised.value).count("::") == str(raised.value).count(name)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_sparse_or_jagged_tensor_gets_one_sentence(ops, mode):
    rows = [torch.ones(2, 4), torch.ones(3, 4)]
    with mode():
        for word, x in (
            ("sparse", rows[0].to_sparse()),
            ("sparse", rows[0].to_sparse_csr()),
            ("jagged", torch.nested.nested_tensor(rows, layout=torch.jagged)),
            ("nested", torch.nested.nested_tensor(rows)),
        ):
            for op, more in ((ops.cos, ()), (ops.softmax, ()), (ops.rms_norm, [rows[0][0]])):
                message = rf"^opwright_ops::{op.__name__} takes only dense [^.\n]*{word}[^.\n]*$"
                with pytest.raises(NotImplementedError, match=message):
                    op(x, *more)
