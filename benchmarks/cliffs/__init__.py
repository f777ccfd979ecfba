"""Formulas as a user first writes them, with no thought for the loops that they become."""
