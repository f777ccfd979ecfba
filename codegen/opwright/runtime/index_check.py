"""The op by which compiled code checks an index. A check inside a fused loop would abort."""

import torch
from torch import Tensor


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
