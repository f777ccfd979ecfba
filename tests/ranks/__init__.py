"""Checks that four gloo ranks run together, for tests/distributed/test_on_ranks.py."""
