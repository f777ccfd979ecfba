"""The op by which compiled or sharded code checks an index. One in a fused loop would abort."""

import torch
from torch import Tensor

from opwright.runtime.adapters import torch_internals


def _check_index(is_wrong: Tensor, position: Tensor, size: int, message: str) -> Tensor:
    """Return a zero, for the code that uses the index to depend on."""
    if is_wrong.any():
        is_wrong, position = torch.broadcast_tensors(is_wrong, position)
        raise IndexError(f"{message.format(int(position[is_wrong][0]))} of size {size}")
    return position.new_zeros(())


_library = torch.library.Library("opwright", "FRAGMENT")
_library.define("check_index(Tensor is_wrong, Tensor position, SymInt size, str message) -> Tensor")
_library.impl("check_index", _check_index, "CompositeExplicitAutograd")
_library.impl("check_index", lambda _, position, *__: position.new_zeros(()), "Meta")


def checked(is_wrong: Tensor, position: Tensor, subject: str, axis: str, size: int) -> Tensor:
    message = f"{subject} is {{}}, which is out of range for axis `{axis}`"
    zero: Tensor = torch.ops.opwright.check_index(is_wrong, position, size, message)
    return zero


def check_now(is_wrong: Tensor, position: Tensor, subject: str, axis: str, size: int) -> None:
    """For code that has no use for the zero. The host does not wait for another device."""
    if is_wrong.is_cpu:
        torch.fx.node.has_side_effect(torch.ops.opwright.check_index.default)
        checked(is_wrong, position, subject, axis, size)
    else:
        message = f"{subject} is out of range for axis `{axis}` of size {size}"
        torch_internals.assert_on_device(~is_wrong.any(), message)
