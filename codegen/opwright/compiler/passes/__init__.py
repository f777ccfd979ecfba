"""The passes over a graph. Each asks the primitive of a node for its rule."""
