"""Follows one warp through a kernel's machine code, and counts what it issues.

Integers are computed, so loops and options go as they would on a GPU. Floats are not: their values
are None. At a branch on one, a warp takes both sides, but no call. Calls are the slow paths of
division and of roots, for zeros and tiny numbers.
"""

import ctypes
import re
from dataclasses import dataclass

import numpy as np

from cuda_model.integers import MEANINGS, WORD

LANES = np.arange(32)
_PARAMETERS, _MOST_STEPS, _DONE = 0x210, 2_000_000, 2**40
_WAITS = {"BSYNC", "WARPSYNC", "BAR"}
_WRITES_NOTHING = {*_WAITS, "BSSY", "BREAK", "NOP", "YIELD", "STS", "ENDCOLLECTIVE", "DEPBAR"}
_PREDICATE, _REGISTER = re.compile(r"!?U?P[0-7T]$"), re.compile(r"(U?R)(\d+|Z)")
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


@dataclass
class Issued:
    instructions: int = 0
    #: In global memory: all that the lanes move, and what they move 128 bits at a time.
    bytes: int = 0
    wide_bytes: int = 0


def _width(instruction):
    return next((_WIDTHS[each] for each in instruction.modifiers if each in _WIDTHS), 4)


def _after(register, count):
    kind, number = _REGISTER.match(register).groups()
    return register if number == "Z" else f"{kind}{int(number) + count}"


def _clears_a_flag(operands):
    """Spare predicates are kept in the bits of a register, whose other bits are garbage."""
    target, source, mask, _, table, *_ = operands
    cleared = int(mask, 16) ^ WORD if mask.startswith("0x") else 0
    return target == source and table == "0xc0" and cleared.bit_count() == 1 and cleared < 2**31


class Warp:
    """If it `may_end_loops`, one that depends on an unknown value takes a single turn.

    `indices` has the addresses of each tensor of int64, so that it can tell those from floats.
    """

    def __init__(self, code, launch, block, number, *, may_end_loops=False, indices=()):
        self._code, self.issued, self._values = code, Issued(), {}
        self._may_end_loops, self._indices = may_end_loops, indices
        shape = np.array([launch.team_size, launch.teams, 1, launch.blocks, 1, 1], np.uint32)
        self._constants = shape.tobytes().ljust(_PARAMETERS, b"\0") + launch.parameters + bytes(8)
        thread, zeros = 32 * number + LANES, 0 * LANES
        self._fixed = {
            **dict.fromkeys(("RZ", "URZ", "SRZ", "SR_CTAID.Y", "SR_CgaCtaId", "SR_SWINHI"), zeros),
            **dict.fromkeys(("PT", "UPT"), zeros == 0),
            "SR_TID.X": thread % launch.team_size,
            "SR_TID.Y": thread // launch.team_size,
            "SR_CTAID.X": zeros + block,
            "SR_LANEID": LANES,
        }
        self._places = np.where(thread < launch.team_size * launch.teams, 0, _DONE)
        self._active = self._places == 0
        #: The ends of the branches whose other side it takes too.
        self._ignored = set()

    def _read(self, text, *, is_long=False):
        if text in self._fixed:
            return self._fixed[text]
        if text[0] in "!~-" and not text[1].isdigit():
            value = self._read(text[1:], is_long=is_long)
            if value is None or text[0] == "!":
                return value if value is None else ~value
            return (~value if is_long else value ^ WORD) + (text[0] == "-")
        if "0x" in text[:3]:
            return 0 * LANES + (int(text, 16) & WORD)
        if text.startswith("c["):
            return self._constant(text, 8 if is_long else 4)[0]
        low = self._values.get(text)
        if not is_long or low is None:
            return low
        high = self._values.get(_after(text, 1))
        return None if high is None else high << 32 | low

    def _offset(self, text):
        """Return the sum in the last brackets of an operand."""
        terms = text[text.rindex("[") + 1 : -1].split("+")
        values = [
            0 * LANES + int(each, 16)
            if "0x" in each
            else self._read(each.partition(".")[0], is_long=each.endswith(".64"))
            for each in terms
        ]
        return None if any(each is None for each in values) else sum(values)

    def _constant(self, text, width, *, is_signed=False):
        if not text.startswith("c[0x0]") or (offsets := self._offset(text)) is None:
            return [None]
        parts = (self._constants[at : at + width] for at in offsets.tolist())
        return [
            np.array(
                [int.from_bytes(each, "little", signed=is_signed or width == 8) for each in parts]
            )
        ]

    def _write(self, name, value, words=1):
        if name in self._fixed:
            return
        if value is not None and _REGISTER.match(name):
            if words == 2:
                self._write(_after(name, 1), value >> 32)
            value = value & WORD
        elif words > 1:
            self._write(_after(name, 1), None, words - 1)
        old = self._values.get(name)
        if value is not None and name[0] == "U":
            value = value[self._active.argmax()] + np.zeros_like(value)
        elif value is not None and old is not None:
            value = np.where(self._active, value, old)
        self._values[name] = value

    def _access(self, instruction):
        is_load, width = instruction.name.startswith("LD"), _width(instruction)
        places = self._offset(instruction.operands[is_load])
        if instruction.name.endswith("G"):
            own = self._active.sum() if places is None else len(set(places[self._active].tolist()))
            self.issued.bytes += width * own
            self.issued.wide_bytes += width * own * (width == 16)
        if is_load and instruction.name == "LDG" and self._are_indices(places, width):
            self._load_indices(instruction.operands[0], places, width)
        elif is_load:
            self._write(instruction.operands[0], None, max(width // 4, 1))

    def _load_indices(self, target, places, width):
        for start in range(0, width, 8):
            own = zip((places + start).tolist(), self._active, strict=True)
            value = [ctypes.c_int64.from_address(at).value if on else 0 for at, on in own]
            self._write(_after(target, start // 4), np.array(value), 2)

    def _are_indices(self, places, width):
        if places is None:
            return False
        first = int(places[self._active.argmax()])
        return width == 8 or (width == 16 and any(first in each for each in self._indices))

    def _compute(self, instruction):
        name, modifiers, operands = instruction.name, instruction.modifiers, instruction.operands
        name = name[1:] if name[0] == "U" else name
        count = 2 if name.endswith("SETP") or name in ("PLOP3", "SHFL") else 1
        while name in ("IADD3", "LEA", "IMAD") and _PREDICATE.match(operands[count]):
            count += 1
        count += name == "LOP3" and bool(_PREDICATE.match(operands[0]))
        written, is_wide = list(operands[:count]), name == "IMAD" and "WIDE" in modifiers
        long_at = count + 2 if name == "IMAD" and (is_wide or "HI" in modifiers) else -1
        read = [
            self._read(x, is_long=at == long_at) for at, x in enumerate(operands) if at >= count
        ]
        if name == "LOP3" and read[0] is None and _clears_a_flag(operands):
            read[0] = 0 * LANES
        is_known = name in MEANINGS and all(each is not None for each in read)
        results = MEANINGS[name](modifiers, *read) if is_known else [None] * count
        written = written[::-1] if name == "LOP3" else written
        is_wide |= (
            name[0] == "D" or "F64" in modifiers[:1] or (name == "F2I" and "S64" in modifiers)
        )
        for at, (target, value) in enumerate(zip(written, results, strict=False)):
            self._write(target, value, 1 + (is_wide and at == 0 and target[0] != "P"))

    def _execute(self, instruction):
        name, operands = instruction.name, instruction.operands
        if name in ("LDG", "STG", "LD", "ST", "LDS"):
            self._access(instruction)
        elif name in ("LDC", "ULDC"):
            width, is_signed = _width(instruction), any(m[0] == "S" for m in instruction.modifiers)
            (value,) = self._constant(operands[1], width, is_signed=is_signed)
            self._write(operands[0], value, 1 + (width == 8))
        elif name in ("S2R", "S2UR", "CS2R"):
            self._write(operands[0], self._fixed.get(operands[1]), 1 + (name == "CS2R"))
        elif name == "HFMA2" and operands[1:3] == ("-RZ", "RZ"):  # it loads a constant
            halves = np.array([each.replace("QNAN", "NAN") for each in operands[:2:-1]], np.float16)
            self._write(operands[0], 0 * LANES + int(halves.view(np.uint32)[0]))
        elif name == "R2UR" and _PREDICATE.match(operands[0]):  # it asks if lanes have diverged
            self._write(operands[0], LANES < 0)
        elif name in ("VOTE", "VOTEU"):
            self._vote(instruction)
        elif name == "SHFL" and "IDX" in instruction.modifiers:
            value, lane = map(self._read, operands[2:4])
            self._write(operands[1], None if value is None or lane is None else value[lane % 32])
        elif name in ("P2R", "R2P"):
            self._move_predicates(instruction)
        elif name in ("STL", "LDL"):
            self._use_stack(instruction)
        elif name not in _WRITES_NOTHING:
            self._compute(instruction)

    def _vote(self, instruction):
        *ballots, verdict, test = instruction.operands
        votes = self._read(test)
        mask = None if votes is None else 0 * LANES + ((votes & self._active) << LANES).sum()
        for each in ballots:
            self._write(each, mask)
        join = np.all if "ALL" in instruction.modifiers else np.any
        self._write(verdict, None if votes is None else np.full(32, join(votes[self._active])))

    def _move_predicates(self, instruction):
        target, *others, mask = instruction.operands
        bits = [bit for bit in range(7) if int(mask, 16) >> bit & 1]
        if instruction.name == "R2P":
            register, _, byte = others[0].partition(".B")
            value, low = self._read(register), 8 * int(byte or 0)
            for bit in bits:
                self._write(f"P{bit}", None if value is None else value >> low + bit & 1 == 1)
            return None
        value, own = self._read(others[1]), [self._read(f"P{bit}") for bit in bits]
        if any(each is None for each in (value, *own)) or instruction.modifiers:
            return self._write(target, None)
        moved = sum(each.astype(np.int64) << bit for each, bit in zip(own, bits, strict=True))
        return self._write(target, value & ~int(mask, 16) | moved)

    def _use_stack(self, instruction):
        is_load = instruction.name == "LDL"
        register, place = instruction.operands[:: 1 if is_load else -1]
        offsets = self._offset(place)
        for word in range(max(_width(instruction) // 4, 1)):
            slot = None if offsets is None else f"stack{offsets[0] + 4 * word}"
            if is_load:
                self._write(_after(register, word), self._values.get(slot))
            elif slot:
                self._values[slot] = self._read(_after(register, word))

    def _guess(self, at, target):
        """Return whether to take a branch on a float."""
        if target <= at:
            if not self._may_end_loops:
                raise ValueError(f"the loop that ends at {16 * at:#x} depends on an unknown value")
            return False
        skipped = self._code[at + 1 : target]
        first_jump = next((each for each in skipped if each.name in ("BRA", "CALL")), None)
        if first_jump and first_jump.name == "CALL":
            return True
        if skipped and skipped[-1].name == "BRA" and not skipped[-1].guard:
            self._ignored |= (
                {target - 1} if int(skipped[-1].operands[-1], 16) > 16 * target else set()
            )
        return False

    def _jump(self, at, instruction, holds):
        name, operands = instruction.name, instruction.operands
        if name == "EXIT":
            if holds is None:
                raise ValueError(f"the exit at {16 * at:#x} depends on a value that is unknown")
            return np.where(holds, _DONE, at + 1)
        if name == "RET":
            return self._read(operands[0]) // 16
        if "DIV" in instruction.modifiers or at in self._ignored:
            self._ignored.discard(at)
            return at + 1
        for other in (self._read(each) for each in operands[:-1] if _PREDICATE.match(each)):
            holds = None if holds is None or other is None else holds & other
        target = int(operands[-1], 16) // 16
        if holds is None:
            holds = name == "BRA" and self._guess(at, target)
        return np.where(holds, target, at + 1)

    def run(self):
        while places := sorted(set(self._places.tolist()) - {_DONE}):
            at = next((p for p in places if self._code[p].name not in _WAITS), places[0])
            instruction, here = self._code[at], self._places == at
            holds, following = self._read(instruction.guard or "PT"), at + 1
            self._active = here if holds is None else here & holds
            if instruction.name in ("BRA", "EXIT", "CALL", "RET"):
                following = self._jump(at, instruction, holds)
            elif instruction.name in ("BRX", "BPT"):
                raise ValueError(f"cannot follow the {instruction.name} at {16 * at:#x}")
            elif self._active.any():
                self._execute(instruction)
            self._places = np.where(here, following, self._places)
            self.issued.instructions += 1
            if self.issued.instructions > _MOST_STEPS:
                raise ValueError("a warp does not end")
        return self.issued
