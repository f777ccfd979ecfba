"""The words in which a formula and a sharding plan speak of a sharded axis."""

from typing import Literal

#: How the ranks merge their parts of a value. Of `scan`, a "state" comes right after its "factor".
Merge = Literal["sum", "mean", "product", "max", "min", "best", "factor", "state"]
#: For the carry of a scan, a rank merges only the parts of the ranks on this side of it.
Side = Literal["", "lower", "higher"]
#: What a rank is told of its shard. "size" is that of the whole axis.
Fact = Literal["start", "size", "is_first", "run", "gap", "inner_run", "inner_gap"]
#: A shard of a later dim of `...` has runs of positions, and a gap after each. Here are the two
#: facts for each such dim.
RUNS: tuple[tuple[Fact, Fact], ...] = (("run", "gap"), ("inner_run", "inner_gap"))
