"""Joins entries into a library: backward ops, `invoke` and selections."""
