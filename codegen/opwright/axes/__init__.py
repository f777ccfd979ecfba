"""Named axes: their syntax, and what they say about a call. Shapes, vmap and sharding read that."""
