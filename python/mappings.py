"""The hand-written parts of the argument mappings in op_compat.yaml."""

import warnings
from collections.abc import Set

import torch

from opwright import LegacyError
from opwright.legacy import Call, Signature, dtype_of_code


def align(call: Call) -> None:
    """`axis` is where the dims of the smaller operand start among those of the larger."""
    axis = call.take("axis", -1)
    if axis == -1 or any(len(call.inputs.get(name, ())) != 1 for name in "XY"):
        return
    larger, smaller = sorted("XY", key=lambda name: -call.inputs[name][0].dim())
    rank, operand = call.inputs[larger][0].dim(), call.inputs[smaller][0]
    shape = list(operand.shape)
    start = axis if axis >= 0 else rank - len(shape) + axis + 1
    while shape and shape[-1] == 1 and start + len(shape) > rank:
        shape.pop()
    if not 0 <= start <= rank - len(shape):
        raise LegacyError(
            f"{call.op_type}: with `axis` {axis}, shape {list(operand.shape)} does not fit "
            f"into {rank} dims"
        )
    if operand.dim():  # a 0-d operand fits anywhere, and must keep its small say in promotion
        call.inputs[smaller] = [operand.reshape(shape + [1] * (rank - start - len(shape)))]


def reduce_all(call: Call) -> None:
    if call.take("reduce_all", False):
        call.attrs["dim"] = []
        for carrier in ("DimTensor", "DimTensorList"):
            call.inputs.pop(carrier, None)


def cast_and_reduce_all(call: Call) -> None:
    """For a reduction that today has no dtype of its own."""
    reduce_all(call)
    if (code := call.take("out_dtype", -1)) != -1 and "X" in call.inputs:
        call.inputs["X"] = [x.to(getattr(torch, dtype_of_code(code))) for x in call.inputs["X"]]


def record_shape(call: Call) -> None:
    """`XShape` has the input's sizes after a 0, and so holds no data."""
    call.outputs["XShape"] = [x.new_empty(0, *x.shape) for x in call.inputs.get("X", ())]


def _first_of(present: Set[str], *names: str) -> str:
    return next((name for name in names if name in present), names[-1])


def reshape_signature(present: Set[str]) -> Signature:
    shape = _first_of(present, "ShapeTensor", "Shape", "shape")
    return Signature("reshape", ("X",), (shape,), ("Out",))


def reshape(call: Call) -> None:
    record_shape(call)
    if "ShapeTensor" in call.inputs:
        call.inputs.pop("Shape", None)


def split_signature(present: Set[str]) -> Signature:
    sections = _first_of(present, "SectionsTensor", "SectionsTensorList", "sections")
    return Signature(
        "split", ("X",), (sections, _first_of(present, "AxisTensor", "axis")), ("Out",)
    )


def split(call: Call) -> None:
    """A positive `num` asks for equal parts, whatever the sections are."""
    if (count := call.take("num", 0)) <= 0 or "X" not in call.inputs:
        return
    axis = int(call.inputs.get("AxisTensor", [call.attrs.get("axis", 0)])[0])
    size = call.inputs["X"][0].size(axis)
    if size % count:
        raise LegacyError(f"split: size {size} of axis {axis} has no {count} equal parts")
    call.attrs["sections"] = [size // count] * count
    for carrier in ("SectionsTensor", "SectionsTensorList"):
        call.inputs.pop(carrier, None)


def gemm_epilogue_grad_signature(_: Set[str]) -> Signature:
    return Signature(
        "fused_gemm_epilogue_grad",
        ("X", "Y", "ReserveSpace", "Out@GRAD"),
        ("trans_x", "trans_y", "activation"),
        ("X@GRAD", "Y@GRAD", "Bias@GRAD"),
    )


def mp_allreduce_sum_signature(_: Set[str]) -> Signature:
    return Signature("mp_allreduce_sum", ("X",), (), ("Out",))


def warn_of_model_parallel_gradient(call: Call) -> None:
    """In Paddle, that flag makes the gradient of `c_allreduce_sum` the identity."""
    if torch.compiler.is_compiling() or not call.attrs.get("use_model_parallel"):
        return
    if torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs.get("X", ())):
        warnings.warn(
            "c_allreduce_sum ignores `use_model_parallel`, so autograd sums its gradient over the "
            "ring. For the identity, use the type `mp_allreduce_sum`.",
            stacklevel=3,
        )
