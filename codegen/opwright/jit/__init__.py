"""Compiles a recipe into a library, and caches it. Only `locations` and `entries` need no torch."""
