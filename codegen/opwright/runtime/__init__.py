"""Registers a generated package with PyTorch, and serves its calls from Python."""
