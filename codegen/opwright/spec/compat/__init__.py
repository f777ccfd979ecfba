"""Reads the names and defaults that old programs have for an op."""
