from pathlib import Path

from opwright.testing import assert_fresh, spec_tests

ROOT = Path(__file__).parents[1]

test_op = spec_tests(ROOT)


def test_the_generated_package_is_fresh():
    assert_fresh(ROOT)
