"""Reads one entry, and checks all that it says by itself."""
