"""Puts a library's package into a wheel, for hatchling and setuptools alike."""
