"""Computes a formula from its text, as a check on the compiler."""
