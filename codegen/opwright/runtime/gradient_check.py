"""The op by which a compiled backward refuses a gradient that has reached a written argument."""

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
