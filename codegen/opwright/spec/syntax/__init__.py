"""The parsers: of YAML, and of the signatures, calls and defaults inside it."""
