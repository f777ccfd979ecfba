"""From the accesses that the emulator records to the 32-byte sectors that they move."""

from collections import OrderedDict

import numpy as np

SECTOR, WARP = 32, 32
# What was asked for within so many accesses is still on its way, or in L1.
_RECENT = 64

ACCESS = np.dtype(
    [("address", "u8"), ("instruction", "u4"), ("thread", "u4"), ("bytes", "u4"), ("store", "u4")]
)


def _numbered(*keys):
    """Number the items that have the same keys, from 0 and in their order."""
    order, numbers = np.lexsort(keys), np.empty(len(keys[0]), np.int64)
    places = np.arange(len(order))
    numbers[order] = places - np.maximum.accumulate(np.where(_starts(order, *keys), places, 0))
    return numbers


def _starts(order, *keys):
    changes = np.any([np.diff(key[order].astype(np.int64)) != 0 for key in keys], axis=0)
    return np.concatenate([[True], changes])


class Sectors:
    """The accesses of one block, each cut at the ends of sectors."""

    def __init__(self, accesses):
        start = accesses["address"].astype(np.int64)
        end, thread = start + accesses["bytes"], accesses["thread"].astype(np.int64)
        counts = (end - 1) // SECTOR - start // SECTOR + 1
        of = np.repeat(np.arange(len(start)), counts)
        self.sector = start[of] // SECTOR + _numbered(of)
        low, high = (np.clip(each[of] - SECTOR * self.sector, 0, SECTOR) for each in (start, end))
        self.bytes = (1 << high) - (1 << low)  # a bit for each
        self.thread, self.store = thread[of], accesses["store"][of].astype(np.int64)
        self.step = _numbered(thread)[of]
        # The threads of a warp make one request for each time that they run an instruction.
        self.instruction = accesses["instruction"][of]
        self.turn = _numbered(thread, accesses["instruction"])[of]
        self._keys = 2 * self.sector + self.store
        #: One for each sector that is read, and one for each that is written.
        self.keys = set(self._keys.tolist())

    def _fresh(self):
        """Return all but the loads of bytes that the same warp has just loaded."""
        same = self.thread // WARP, self._keys, self.bytes
        order = np.lexsort((self.step, *same))
        return order[self._are_first(order, same) | (self.store[order] == 1)]

    def _are_first(self, order, keys):
        return _starts(order, *keys) | (np.diff(self.step[order], prepend=0) > _RECENT)

    def requested(self):
        """Return how many sectors the warps ask for, and how many of their bytes they use."""
        own, fresh = (self.thread, self._keys), self._fresh()
        order = fresh[np.lexsort([each[fresh] for each in (self.step, *own)])]
        is_new = self._are_first(order, own)
        first, used = order[is_new], np.bitwise_or.reduceat(self.bytes[order], is_new.nonzero()[0])
        keys = [each[first] for each in (self.sector, self.turn, self.instruction)]
        keys.append(self.thread[first] // WARP)
        order = np.lexsort(keys)
        used = np.bitwise_or.reduceat(used[order], _starts(order, *keys).nonzero()[0])
        return len(used), int(np.unpackbits(used.view(np.uint8)).sum())

    def missed(self, cache_bytes, shared):
        """Return how many sectors go to or from memory, apart from the `shared` keys."""
        keys = self._keys[np.argsort(self.step, kind="stable")]
        keys = keys[np.diff(keys, prepend=-1) != 0].tolist()
        cache, room, count = OrderedDict(), cache_bytes // SECTOR, 0
        for key in keys:
            if key in shared:
                continue
            sector, is_store = divmod(key, 2)
            is_written = cache.pop(sector, None)
            count += is_written is None or (is_store and not is_written)
            cache[sector] = bool(is_store or is_written)
            if len(cache) > room:
                cache.popitem(last=False)
        return count
