"""The bundled ops against results recorded from PaddlePaddle."""

import json

import pytest
import torch

from support.projects import shared_file
from support.tensors import assert_same

pytestmark = pytest.mark.usefixtures("on_device")


def to_tensor(record):
    if record is None:
        return None
    values = [
        complex(*map(float, value)) if isinstance(value, list) else value
        for value in record["data"]
    ]
    values = [float(value) if isinstance(value, str) else value for value in values]
    return torch.tensor(values, dtype=getattr(torch, record["dtype"])).reshape(record["shape"])


def check(function, case):
    inputs = [to_tensor(record) for record in case["inputs"]]
    expected_grads = case.get("grads") or [None] * len(inputs)
    for tensor, grad in zip(inputs, expected_grads, strict=True):
        if grad is not None:
            tensor.requires_grad_()
    out = function(*inputs, **case["attrs"])
    assert_same(out, to_tensor(case["outputs"][0]))
    if any(expected_grads):
        out.backward(to_tensor(case["out_grads"][0]))
    for tensor, grad in zip(inputs, expected_grads, strict=True):
        if grad is not None:
            assert_same(tensor.grad, to_tensor(grad))


RECORDED = (
    "cos sin exp rsqrt silu bitwise_not bitwise_and add divide multiply elementwise_pow equal "
    "not_equal scale gelu swiglu matmul cast softmax layer_norm"
)


@pytest.mark.parametrize("name", RECORDED.split())
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_values_and_gradients_match(ops, name):
    lines = shared_file("reference/value-cases.jsonl").read_text().splitlines()
    cases = [(number, json.loads(line)) for number, line in enumerate(lines, 1)]
    cases = [(n, case) for n, case in cases if case["op"] == name and "torch_differs" not in case]
    assert cases
    failures = []
    for number, case in cases:
        try:
            check(getattr(ops, name), case)
        except AssertionError as error:
            failures.append(f"line {number} ({case['kind']}): {error}")
    assert not failures, "\n".join(failures)
