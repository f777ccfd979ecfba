import torch

from opwright.testing.simulation import simulate


def assert_sound(*arguments):
    pairs = list(simulate(*arguments))
    assert pairs
    for found, expected in pairs:
        torch.testing.assert_close(found, expected, equal_nan=True, check_dtype=False)
