"""Chooses the blocks of a call with matrix products: the fastest that fit in its scratch memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import prod

from opwright.base.block_table import Blocks, Step

_MOST_AXES = 3
# Values up to this many bytes are kept whole, and so computed once.
_SMALL = 1 << 18
# csrc/products/blocks.cpp adds up to so many elements to a long row.
_PADDING, _LONG_ROW = 48, 512
# The share of its time that a call must save to be worth the most scratch.
_PRICE_OF_MEMORY = 0.02


@dataclass(frozen=True, slots=True)
class Limits:
    """Times are in floating-point operations of a large product."""

    #: In bytes: the scratch that a call may always use, the most, and what stays in the caches.
    least: int
    most: int
    cached: int
    #: The time to start a step, and to move a byte that is not in a cache.
    step: float
    byte: float
    #: A product runs at half its speed if one of its three sizes is this.
    half_speed: int


CPU = Limits(least=2 << 20, most=100 << 20, cached=12 << 20, step=2e6, byte=4, half_speed=12)
GPU = Limits(least=32 << 20, most=1 << 30, cached=32 << 20, step=4e9, byte=200, half_speed=128)


@dataclass(frozen=True)
class Work:
    """What one call must compute."""

    blocks: Blocks
    sizes: Mapping[str, int]
    #: The axes of each tensor and of each value.
    axes: Mapping[str, Sequence[str]]
    #: The bytes for an element of each value that is needed, in the order of the values.
    itemsizes: Mapping[str, int]
    #: The values that lie in the op's outputs.
    outputs: frozenset[str]
    #: Each temporary that may overwrite another one, and that other.
    reuses: Mapping[str, str]
    threads: int

    def count(self, axes: Sequence[str], block: Mapping[str, int] | None = None) -> int:
        return prod((block or {}).get(axis, self.sizes[axis]) for axis in axes)

    @cached_property
    def products(self) -> list[Step]:
        return [
            s for s in self.blocks.steps if s.kind == "product" and s.gives[0] in self.itemsizes
        ]

    def groups(self, product: Step) -> list[set[str]]:
        """Return the axes of its batch, its rows, its columns and its terms."""
        left, right, result = ({*self.axes[name]} for name in (*product.takes, *product.gives))
        return [left & right & result, left - right, right - left, left - result]

    def shape(self, product: Step, block: Mapping[str, int] | None = None) -> list[int]:
        return [self.count([*each], block) for each in self.groups(product)]

    @cached_property
    def ancestors(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for name in self.itemsizes:
            needs = found.keys() & self.blocks.values[name].needs
            found[name] = needs.union(*(found[each] for each in needs))
        return found


class Passes:
    """The loops over the blocks along `axes`. A merged value can be read only in a later one."""

    def __init__(self, work: Work, axes: Sequence[str]) -> None:
        self._work, self._values, self.axes = work, work.blocks.values, axes
        self.merged = {n for n in work.itemsizes if {*axes} & {*self._values[n].over}}
        #: The other values exist only for one block at a time.
        self.whole = self.merged.union(work.outputs, work.blocks.checks)
        for name, itemsize in work.itemsizes.items():
            if {*axes}.isdisjoint(own := work.axes[name]) or work.count(own) * itemsize <= _SMALL:
                self.whole.add(name)
        #: Those of them that overwrite another one.
        self.reuses = {
            new: old for new, old in work.reuses.items() if self.whole.isdisjoint([new, old])
        }
        self._cones: dict[str, set[str]] = {}
        for name in work.itemsizes:
            needs = (self._cones.keys() & self._values[name].needs) - self.whole
            self._cones[name] = {name}.union(*(self._cones[each] for each in needs))
        levels = self._levels(self._delays(self._levels({})))
        #: The values that each pass computes.
        self.computed = [
            set[str]().union(*(self._cones[name] for name in self.whole if levels[name] == level))
            for level in sorted({levels[name] for name in self.whole})
        ]

    def _levels(self, least: Mapping[str, int]) -> dict[str, int]:
        levels: dict[str, int] = {}
        for name in self._work.itemsizes:
            ready = (
                levels[n] + (n in self.merged) for n in self._values[name].needs if n in levels
            )
            levels[name] = max([least.get(name, 0), *ready])
        return levels

    def _delays(self, levels: Mapping[str, int]) -> dict[str, int]:
        """A value waits for a later pass if that computes the same blocks of a product anyway."""
        delays, ancestors = dict[str, int](), self._work.ancestors
        for product in (each.gives[0] for each in self._work.products):
            users = [name for name in self.whole - {product} if product in self._cones[name]]
            for name in users:
                # What reads it through a merge must come a pass later.
                merges = {each for each in self.merged if name in {each, *ancestors[each]}}
                others = (levels[n] for n in users if merges.isdisjoint(ancestors[n]))
                delays[name] = max(delays.get(name, 0), *others)
        return delays

    def _bytes(self, name: str, block: Mapping[str, int]) -> int:
        work = self._work
        axes, own = work.axes[name], {} if name in self.whole else block
        row = work.count(axes[-1:], own)
        return (
            work.count(axes[:-1], own)
            * (row + _PADDING * (row >= _LONG_ROW))
            * work.itemsizes[name]
        )

    @cached_property
    def sums(self) -> int:
        """The bytes of the temporaries that merge the blocks, such as a float32 gradient."""
        return sum(self._bytes(name, {}) for name in self.merged - self._work.outputs)

    def scratch(self, block: Mapping[str, int]) -> int:
        """Return the bytes of the other temporaries."""
        kept = sum(self._bytes(n, block) for n in self.whole - self._work.outputs - self.merged)
        own = (each - self.whole - self.reuses.keys() for each in self.computed)
        return kept + max(sum(self._bytes(name, block) for name in each) for each in own)

    def time(self, block: Mapping[str, int], limits: Limits, *, is_cached: bool) -> float:
        work, triangle, total = self._work, self._work.blocks.triangle, 0.0
        counts = {axis: -(-work.sizes[axis] // size) for axis, size in block.items()}
        for computed in self.computed:
            steps = [each for each in work.blocks.steps if not computed.isdisjoint(each.gives)]
            loops = [axis for axis in block if any(axis in each.axes for each in steps)]
            for step in steps:
                # Its last block is kept only while the loops inside its own turn.
                last = max((at for at, axis in enumerate(loops) if axis in step.axes), default=-1)
                again = loops[: last + 1] if self.whole.isdisjoint(step.gives) else step.axes
                runs: float = prod(counts.get(axis, 1) for axis in again)
                if triangle and {triangle.row, triangle.column} <= {*step.axes}:
                    runs *= (1 + 1 / counts.get(triangle.row, 1)) / 2
                stored = (name for name in step.gives if name in computed - work.outputs)
                moved = (
                    work.count(work.axes[name], block) * work.itemsizes[name]
                    for name in stored
                    if not is_cached or name in self.whole
                )
                total += runs * (limits.step + 2 * limits.byte * sum(moved))
                if step.kind == "product":
                    batch, *sizes = work.shape(step, block)
                    # Threads that share one matrix each pack it.
                    slowness = sum(1 / each for each in sizes) * (1 + (batch < work.threads))
                    total += runs * 2 * batch * prod(sizes) * (1 + limits.half_speed * slowness)
        return total


def _halved(size: int, block: int) -> int:
    """Return the next power of two down, made smaller if that gives equal blocks."""
    count = -(-size // (1 << (block - 1).bit_length() - 1))
    even = -(-size // count)
    return min(-(-even // 16) * 16, block - 1) if even > 64 else even


class _Search:
    def __init__(self, work: Work, limits: Limits, most: Mapping[str, int]) -> None:
        self._work, self._limits, self._most = work, limits, most
        output = max(work.count(work.axes[name]) for name in work.outputs)
        counts = {
            name: work.count(work.axes[name]) for each in work.products for name in each.gives
        }
        large = {name: n * work.itemsizes[name] for name, n in counts.items() if n > output}
        #: The products that must not be stored whole.
        self._large = {name for name, size in large.items() if size > limits.least}
        half = sum(large.values()) // 2 if large else limits.most
        self._budget = max(limits.least, min(limits.most, half))

    def _rank(self, passes: Passes, block: Mapping[str, int]) -> tuple[float, ...]:
        limits, scratch = self._limits, passes.scratch(block)
        time = passes.time(block, limits, is_cached=scratch <= limits.cached)
        return (
            len(self._large & passes.whole),
            max(scratch, self._budget),
            max(passes.sums, limits.most // 4),
            time * (1 + _PRICE_OF_MEMORY * scratch / limits.most),
        )

    def _shrinking(self, passes: Passes) -> Iterator[dict[str, int]]:
        """Halve a block at a time, where that costs least, until the scratch fits in the caches."""
        sizes, enough = self._work.sizes, min(self._budget, self._limits.cached)
        block = {a: self._most.get(a) or _halved(sizes[a], sizes[a]) for a in passes.axes}
        yield block
        while (scratch := passes.scratch(block)) > enough:
            options = (
                {**block, a: _halved(self._most.get(a, sizes[a]), n)}
                for a, n in block.items()
                if n > 1
            )
            gains = [each for each in options if passes.scratch(each) < 0.9 * scratch]
            if not gains:
                return
            yield (block := min(gains, key=lambda x: passes.time(x, self._limits, is_cached=False)))

    def _axes(self) -> Iterator[tuple[str, ...]]:
        work, always = self._work, (*self._most,)
        yield always
        if Passes(work, ()).scratch({}) > min(self._budget, self._limits.cached):
            used = {a for name in work.itemsizes.keys() - work.outputs for a in work.axes[name]}
            axes = [a for a in work.blocks.axes if a in used - {*always} and work.sizes[a] > 1]
            for chosen in (c for n in range(_MOST_AXES) for c in combinations(axes, n + 1)):
                yield from dict.fromkeys([always + chosen, always + chosen[::-1]])

    def best(self) -> tuple[Passes, dict[str, int]]:
        every = (Passes(self._work, axes) for axes in self._axes())
        options = ((passes, block) for passes in every for block in self._shrinking(passes))
        return min(options, key=lambda option: self._rank(*option))


def choose_blocks(
    work: Work, limits: Limits, most: Mapping[str, int]
) -> tuple[Passes, dict[str, int]]:
    """Return the passes, and the size of a block along each of their axes, the outermost first.

    `most` has the largest size for the axes that must have blocks.
    """
    return _Search(work, limits, most).best()
