"""What `opwright test` compares the hand-written kernels with."""

from torch import Tensor


def center(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True)
