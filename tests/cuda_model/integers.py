"""The meaning of sm_90's integer instructions, for all the lanes of a warp at once.

Each function takes the modifiers and the values that are read, and returns those that are written.
A register is an int64 from 0 to 2^32, where 2^32 is a negated 0. A predicate is a bool.
"""

import operator

import numpy as np

WORD = 2**32 - 1
_COMPARISONS = {n: getattr(operator, n.lower()) for n in ("LT", "LE", "GT", "GE", "EQ", "NE")}


def _signed(x, is_unsigned=False):
    return x & WORD if is_unsigned else ((x & WORD) ^ 2**31) - 2**31


def _add(_, *terms):
    total = sum(each.astype(np.int64) for each in terms)
    return total, total >> 32 >= 1, total >> 32 >= 2


def _multiply(modifiers, a, b, c, carry=0):
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return (a * b + c + carry,)
    product = _signed(a, "U32" in modifiers) * _signed(b, "U32" in modifiers)
    total = product + c + carry
    overflows = total.view(np.uint64) < product.view(np.uint64)
    return total >> 32 if "HI" in modifiers else total, overflows


def _address(modifiers, low, addend, *rest):
    if "HI" not in modifiers:
        return _add((), (low << rest[0]) & WORD, addend)
    high, shift, *carry = (_signed(low) >> 32, *rest) if "SX32" in modifiers else rest
    return _add((), (((high << 32 | low & WORD) << shift) >> 32) & WORD, addend, *carry)


def _shift(modifiers, low, count, high):
    is_long = "U64" in modifiers or "S64" in modifiers
    most = 63 if is_long else 32
    count = count & (63 if is_long else 31) if "W" in modifiers else np.minimum(count, most)
    both = high << 32 | low
    if "L" in modifiers:
        moved = both << count
    elif "S32" in modifiers or "S64" in modifiers:
        moved = both >> count
    else:
        moved = (both.view(np.uint64) >> count.view(np.uint64)).view(np.int64)
    return (moved >> 32 if "HI" in modifiers else moved,)


def _by_table(table, a, b, c):
    found = a ^ a
    for row in (row for row in range(8) if int(table[0]) >> row & 1):
        found = found | ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c))
    return found


def _compare(modifiers, a, b, other, of_low_words=None):
    holds = _COMPARISONS[modifiers[0]](*(_signed(each, "U32" in modifiers) for each in (a, b)))
    if of_low_words is not None:
        holds = np.where(a == b, of_low_words, holds)
    join = (
        operator.or_ if "OR" in modifiers else operator.xor if "XOR" in modifiers else operator.and_
    )
    return join(holds, other), join(~holds, other)


def _permute(_, low, selector, high):
    found, both = 0, high << 32 | low
    for place in range(4):
        own = selector >> 4 * place
        byte = both >> 8 * (own & 7) & 255
        found = found | np.where(own & 8, (byte >> 7) * 255, byte) << 8 * place
    return (found,)


def _extreme(modifiers, a, b, is_least):
    is_less = _signed(a, "U32" in modifiers) < _signed(b, "U32" in modifiers)
    return (np.where(is_less == is_least, a, b),)


def _each(function):
    return lambda modifiers, x: (np.array([function(modifiers, int(each)) for each in x]),)


def _highest_bit(modifiers, x):
    return 32 - x.bit_length() if "SH" in modifiers and x else x.bit_length() - 1


def _bits(floats):
    return floats.astype(np.float32).view(np.uint32).astype(np.int64)


def _floats(bits):
    return (bits & WORD).astype(np.uint32).view(np.float32).astype(np.float64)


def _reciprocal(x):
    with np.errstate(all="ignore"):
        return _bits(1 / _floats(x))


def _only(wanted, function):
    return lambda modifiers, x: (function(x) if ".".join(modifiers) == wanted else None,)


MEANINGS = {
    # A division of 32 bits begins with these three, and then corrects their estimate.
    "I2F": _only("U32.RP", _bits),
    "MUFU": _only("RCP", _reciprocal),
    "F2I": _only(
        "FTZ.U32.TRUNC.NTZ", lambda x: np.nan_to_num(_floats(x)).clip(0, WORD).astype(np.int64)
    ),
    "MOV": lambda _, x, *mask: (x,),
    "R2UR": lambda _, x: (x,),
    "IADD3": _add,
    "VIADD": _add,
    "IMAD": _multiply,
    "LEA": _address,
    "SHF": _shift,
    "LOP3": lambda _, a, b, c, table, other: (
        x := _by_table(table, a, b, c) & WORD,
        (x != 0) | other,
    ),
    "PLOP3": lambda _, a, b, c, *tables: tuple(_by_table(each, a, b, c) for each in tables),
    "ISETP": _compare,
    "SEL": lambda _, a, b, test: (np.where(test, a, b),),
    "PRMT": _permute,
    "VIMNMX": _extreme,
    "VIADDMNMX": lambda modifiers, a, b, *rest: _extreme(modifiers, a + b, *rest),
    "BREV": _each(lambda _, x: int(f"{x:032b}"[::-1], 2)),
    "FLO": _each(_highest_bit),
    "POPC": _each(lambda _, x: x.bit_count()),
}
