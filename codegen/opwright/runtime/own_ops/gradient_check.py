"""The op by which traced code refuses a derivative that would be wrong, once it has the values."""

import torch
from torch import Tensor


def _refuse_gradient(gradient: Tensor, message: str) -> Tensor:
    """Return a zero. A compiled backward also runs for results that the loss did not use."""
    if gradient.any():
        raise RuntimeError(message)
    return gradient.new_zeros((), dtype=torch.float32)


_library = torch.library.Library("opwright", "FRAGMENT")
_library.define("refuse_gradient(Tensor gradient, str message) -> Tensor")
_library.impl("refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
_library.impl("refuse_gradient", lambda x, _: x.new_zeros((), dtype=torch.float32), "Meta")
torch.library.register_vmap(
    "opwright::refuse_gradient",
    lambda _, __, *arguments: (torch.ops.opwright.refuse_gradient(*arguments), None),
    lib=_library,
)


def refuse_if(is_wrong: Tensor, message: str) -> None:
    torch.fx.node.has_side_effect(torch.ops.opwright.refuse_gradient.default)
    torch.ops.opwright.refuse_gradient(is_wrong, message)
