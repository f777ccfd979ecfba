"""Reads and checks spec files, and builds the model."""
