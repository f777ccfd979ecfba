import torch

from opwright.testing.simulation import simulate


def assert_sound(*arguments):
    """Each output is compared as it comes, so that a wrong value is what gets reported."""
    count = 0
    for found, expected in simulate(*arguments):
        torch.testing.assert_close(found, expected, equal_nan=True, check_dtype=False)
        count += 1
    assert count
