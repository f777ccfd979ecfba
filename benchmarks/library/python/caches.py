from torch import Tensor


def write_rows(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    cache.index_copy_(0, slots, rows)
