"""Calls for `opwright test`, of the ops whose signatures do not say what they take."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Make = Callable[..., Tensor]
Calls = Iterator[tuple[object, ...]]


def _indices(make: Make, end: int, *shape: int) -> Tensor:
    return make(*shape, low=0, high=end - 1, dtype=torch.int64)


def matmul(make: Make) -> Calls:
    yield make(2, 3), make(3, 4)
    yield make(5, 3, 2), make(4, 3), True, True
    yield make(2, 1, 2, 3), make(3, 4, 3), False, True
    yield make(3), make(2, 3, 4)


def gemm_epilogue(make: Make) -> Calls:
    yield make(2, 5, 3), make(3, 4), make(4)
    yield make(3, 2), make(4, 3), make(4), True, True, "gelu"
    yield make(3), make(4, 3), make(4), False, True, "relu"


def layer_norm(make: Make) -> Calls:
    yield make(2, 3, 4), make(12), make(3, 4)
    yield make(2, 3, 4), None, make(4), 1e-3, -1
    yield make(3, 67), make(67)


def rotary(make: Make) -> Calls:
    yield (make(2, 3, 4, 6),)
    yield make(2, 3, 2, 4), make(2, 3, 1, 4), make(2, 3, 1, 4), None, None, None, True, True
    yield make(2, 3, 2, 4), None, None, make(7, 4), make(7, 4), _indices(make, 7, 2, 3), False


def embedding(make: Make) -> Calls:
    yield _indices(make, 3, 2, 5), make(3, 4)
    yield _indices(make, 3, 9), make(3, 4), 1


def c_embedding(make: Make) -> Calls:
    yield make(3, 4), _indices(make, 8, 2, 5), 2, 8


def classes(make: Make) -> Calls:
    yield make(2, 3, 5), _indices(make, 5, 2, 3, 1)


def cross_entropy(make: Make) -> Calls:
    yield from classes(make)
    yield make(3, 9, low=0.25), _indices(make, 3, 1, 9), False, False, True, 1, 0
    yield make(2, 5), make(2, 5, low=0.1, high=1), True


def dropout_at_inference(make: Make) -> Calls:
    """In training its mask follows the layout of `x`, so no two calls could be compared."""
    for mode in ("upscale_in_train", "downgrade_in_infer"):
        yield make(2, 3), None, 0.25, True, mode


def seeded_mask(make: Make) -> Calls:
    yield make(4, 3), None, 0.5, 7


def with_bias(make: Make) -> Calls:
    """Its gradient is that of a bias which `x` already holds, so it is a constant here."""
    yield make(2, 3), make(3, dtype=torch.int64), 0


def reshape(make: Make) -> Calls:
    yield make(2, 3, 4), [0, -1, 2]
    yield make(2, 3), [-1]


def transpose(make: Make) -> Calls:
    yield make(2, 3, 4), [2, 0, 1]


def split(make: Make) -> Calls:
    yield make(2, 6), [1, -1, 2], 1


def slice_(make: Make) -> Calls:
    yield make(2, 3, 4), [0, 2], [1, -3], [2, 99], [], [0]
