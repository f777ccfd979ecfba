"""Reads the sources of kernels, and says how they and the C++ runtime are built."""
