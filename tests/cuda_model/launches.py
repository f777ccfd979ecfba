"""Runs a library on the emulator, where each launch is only sampled, and scales the counts up."""

import ctypes
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import cache

import numpy as np
import torch

import opwright
from cuda_model import machine_code
from cuda_model.sectors import ACCESS, SECTOR, Sectors
from cuda_model.warps import Warp
from opwright.jit.precompiled import kernel_library
from opwright.runtime import library
from opwright.runtime.building.ahead import compile_kernels
from support.on_host import emulating

_FLAGS = (
    "-DEMULATOR_RECORDS",
    "-fsanitize=kernel-address",
    "-U__SANITIZE_ADDRESS__",
    "--param=asan-instrumentation-with-call-threshold=0",
)
# A sample of a launch ends after so many blocks, accesses or instructions.
_MOST_BLOCKS, _MOST_ACCESSES, _MOST_INSTRUCTIONS = 64, 300_000, 12_000
# The threads of a launch that finds positions, and not of one that moves the rows.
_MOST_WHOLE = 2**18
_KERNELS_A_UNIT = 10
# The L1 of one of an H100's processors, and its share of the half of L2 that is near to it.
_CACHE_A_PROCESSOR = (192 + 192) * 1024
# The ops of torch that would be kernels of their own.
_MOVING = {"aten::copy_": 2, "aten::sum": 1, "aten::sort": 1, "aten::topk": 1, "aten::fill_": 1}
_ITEM_BYTES = {"float": 4, "long int": 8, "int": 4, "double": 8, "c10::BFloat16": 2, "c10::Half": 2}


class _Observed(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        *((name, ctypes.c_uint) for name in ("blocks", "team_size", "teams")),
        ("first_parameter", ctypes.c_void_p),
        ("parameter_bytes", ctypes.c_size_t),
        ("accesses", ctypes.c_void_p),
        ("run", ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint)),
    )

    @property
    def parameters(self):
        return ctypes.string_at(self.first_parameter, self.parameter_bytes)


@dataclass(frozen=True)
class Launch:
    """What one would cost. For one of torch's own, only the bytes are known."""

    name: str
    blocks: int = 0
    bytes: float = 0
    #: The bytes of the sectors that the warps ask for, and those of them that they use.
    requested: float = 0
    used: float = 0
    #: What the machine code moves, and what it moves 128 bits at a time.
    issued_bytes: float = 0
    wide_bytes: float = 0
    #: Counted for each lane of a warp, also an idle one.
    instructions: float = 0
    registers: int = 0

    def extended(self, larger, steps):
        """Return the launch that is so many times as far from this one as `larger` is."""
        pairs = zip(astuple(self)[1:], astuple(larger)[1:], strict=True)
        return Launch(self.name, *(round(own + steps * (other - own)) for own, other in pairs))


@cache
def _kernels_in(path):
    """Map the address of each kernel of a library to its name."""
    lines = [line.split(maxsplit=2) for line in machine_code.run("nm", "-C", path).splitlines()]
    offsets = {line[2]: int(line[0], 16) for line in lines if line[1:2] and line[1] in "tTW"}
    anchor = next(name for name in offsets if name.startswith("opwright_kernels_"))
    start = ctypes.cast(ctypes.CDLL(path)[anchor], ctypes.c_void_p).value - offsets[anchor]
    return {start + at: machine_code.plain_name(name) for name, at in offsets.items()}


def _sampled_blocks(count):
    first = max(count // 2 - _MOST_BLOCKS, 0)
    return range(first, min(first + _MOST_BLOCKS, count))


def _cache_bytes(observed, function):
    """Return a block's share of the cache, beside as many others as a processor can hold."""
    threads = observed.team_size * observed.teams
    return _CACHE_A_PROCESSOR // min(32, 2048 // threads, 2**16 // (function.registers * threads))


def _run(observed, block):
    """Return how many accesses the block has made."""
    if (count := observed.run(block)) < 0:
        raise RuntimeError("a block has failed on the emulator")
    return count


def _sample(observed, count):
    """Yield the sectors of `count` blocks, or of enough, each with the keys that are new.

    If the first block shares much with the next ones, the sample goes on, to see how soon other
    blocks share something else.
    """
    seen, sizes, accesses = set(), [], 0
    for block in _sampled_blocks(observed.blocks)[:count]:
        own = _run(observed, block)
        recorded = ctypes.string_at(observed.accesses, own * ACCESS.itemsize)
        sectors = Sectors(np.frombuffer(recorded, ACCESS)) if own else None
        new = sectors.keys - seen if sectors else set()
        yield sectors, new
        seen |= new
        sizes.append(len(new))
        accesses += own
        is_enough = accesses > _MOST_ACCESSES * (4 if sizes[0] > 2 * sizes[-1] else 1)
        if is_enough and len(sizes) > 3 and not count:
            break


def _traffic(observed, function, sampled_blocks):
    """Return the bytes that go to or from memory, that are requested, and that are used.

    What several blocks touch stays in L2, and counts for the one that fetches it. So the first
    block stands only for itself.
    """
    sample, counts = list(_sample(observed, sampled_blocks)), []
    shared = set().union(*(sectors.keys - new for sectors, new in sample if sectors))
    for sectors, new in sample:
        missed = requested = used = 0
        if sectors:
            missed = sectors.missed(_cache_bytes(observed, function), shared) + len(new & shared)
            requested, used = sectors.requested()
        counts.append((SECTOR * missed, SECTOR * requested, used))
    return counts[0] + np.mean(counts[1:] or counts, axis=0) * (observed.blocks - 1)


def _issued(observed, function, **options):
    """Return the bytes, the wide bytes and the instructions."""
    warps, traced = -(-observed.team_size * observed.teams // 32), []
    for number, block in enumerate(_sampled_blocks(observed.blocks)[:8]):
        traced.append(Warp(function.code, observed, block, number % warps, **options).run())
        if sum(each.instructions for each in traced) > _MOST_INSTRUCTIONS:
            break
    counts = [(each.bytes, each.wide_bytes, 32 * each.instructions) for each in traced]
    return np.mean(counts, axis=0) * warps * observed.blocks


def _of_torch(profile):
    for event in profile.events():
        if event.name in _MOVING and getattr(event.cpu_parent, "name", "") not in _MOVING:
            pairs = list(zip(event.input_shapes, event.input_dtypes, strict=True))
            sizes = (np.prod(shape) * _ITEM_BYTES.get(dtype, 1) for shape, dtype in pairs)
            yield Launch(event.name, bytes=sum(list(sizes)[: _MOVING[event.name]]))


class Model:
    """`dtypes` gives, for the name of a kernel, the pattern of the C++ types to compile it for."""

    def __init__(self, folder, package, dtypes, headers=None):
        def narrowed(source):
            (name,) = (each for each in source.files if each.endswith(".cu"))
            unwanted = rf"  .*kernel<\w+<(?!(?:{dtypes(source.op)})>).*\n"
            files = {**source.files, name: re.sub(unwanted, "", source.files[name])}
            return replace(source, files=files, flags=(*source.flags, *_FLAGS))

        with emulating(headers, narrowed):
            self.ops = opwright.load(folder, package=package)
        self.sources = {each.op: each for each in library.kernel_sources(package, "cuda")}
        self._names, self._functions = {}, {}
        self._launches, self._errors, self._indices = [], [], []
        self._only_shapes, self._runs_whole, self._sampled_blocks = False, False, None
        self._observer = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Observed))(self._observe)

    def build(self, names):
        """Only these kernels can then be called."""
        sources = [self.sources[name] for name in dict.fromkeys(names)]
        count = max(-(-len(sources) // _KERNELS_A_UNIT), min(os.cpu_count(), len(sources)))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for found in pool.map(
                machine_code.functions_of, (sources[i::count] for i in range(count))
            ):
                self._functions |= found
        for path in (str(kernel_library(each)) for each in compile_kernels(sources)):
            slot = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "emulator_observer")
            slot.value = ctypes.cast(self._observer, ctypes.c_void_p).value
            self._names |= _kernels_in(path)

    def _observe(self, pointer):
        try:
            observed = pointer.contents
            launch = Launch(name := self._names[observed.kernel], observed.blocks)
            if not self._only_shapes:
                function = self._functions[name]
                threads = observed.blocks * observed.team_size * observed.teams
                for block in range(observed.blocks * self._runs_whole * (threads <= _MOST_WHOLE)):
                    _run(observed, block)
                traffic = _traffic(observed, function, self._sampled_blocks)
                issued = _issued(
                    observed, function, may_end_loops=self._runs_whole, indices=self._indices
                )
                launch = Launch(name, observed.blocks, *traffic, *issued, function.registers)
            self._launches.append(launch)
        except Exception as error:  # C++ is the caller
            self._errors.append(error)

    def launches(
        self, work, *, only_shapes=False, runs_whole=False, sampled_blocks=None, arguments=()
    ):
        """Call `work`, and return its launches. Only with `runs_whole` do small ones finish."""
        longs = (each for each in arguments if each.dtype == torch.int64)
        self._indices = [range(x.data_ptr(), x.data_ptr() + x.nbytes) for x in longs]
        self._launches, self._errors, self._sampled_blocks = [], [], sampled_blocks
        self._only_shapes, self._runs_whole = only_shapes, runs_whole
        with torch.profiler.profile(record_shapes=True) as profile:
            work()
        for error in self._errors:
            raise error
        return [*self._launches, *_of_torch(profile)]
