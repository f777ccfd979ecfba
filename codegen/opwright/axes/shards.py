"""The words in which a formula and a sharding plan speak of a sharded axis."""

from typing import Literal

#: How the ranks merge their parts of a value.
Merge = Literal["sum", "mean", "product", "max", "min"]
#: What a rank is told of its shard. "size" is that of the whole axis.
Fact = Literal["start", "size", "is_first"]
