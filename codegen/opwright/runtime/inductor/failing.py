"""Makes a traced program fail when it runs, where the kernel would raise."""

import torch
from torch import Tensor

from opwright.runtime.adapters import torch_internals


def onnx_shape(x: Tensor) -> Tensor:
    """Return the sizes that `x` has when the file runs. `x.shape` has those that were assumed."""
    return torch.onnx.ops.symbolic("Shape", [x], dtype=torch.int64, shape=[x.dim()])


def failing_if(is_wrong: Tensor, message: str, x: Tensor) -> Tensor:
    """Return `x`, in a program that fails if the 0-d `is_wrong` is true."""
    if not torch.onnx.is_in_onnx_export():
        torch_internals.assert_on_device(~is_wrong, message)
        return x
    # ONNX has no assertions, but a runtime must refuse an index that is out of range.
    # An optimiser would drop a cheaper op, such as a `Reshape`, whose result's shape it knows.
    is_float8 = x.is_floating_point() and x.element_size() == 1  # which `Gather` does not take
    values = x.float() if is_float8 else x
    return torch.onnx.ops.symbolic(
        "Gather",
        [values.unsqueeze(0), is_wrong.long()],
        dtype=values.dtype,
        shape=x.shape,
        metadata_props={"opwright.check": message},
    ).to(x.dtype)
