"""What a pass of an op may cost."""

import re
from dataclasses import dataclass

PROCESSORS = 132
MOST_BYTES, MOST_INSTRUCTIONS, LEAST_WIDE, LEAST_USED = 1.1, 11, 0.85, 0.8


@dataclass(frozen=True)
class Cost:
    launches: int
    #: Those of the launch that moves most, in a call on just over 1M elements.
    blocks: int
    #: As a multiple of the least bytes, and for each of those bytes.
    bytes: float
    instructions: float
    #: The share of the bytes that move 128 bits at a time, and that of each sector that is used.
    wide: float
    used: float
    registers: int

    @classmethod
    def of(cls, launches, least_bytes, small_launches):
        def total(field):
            return sum(getattr(each, field) for each in launches)

        main = max(launches, key=lambda each: each.bytes * bool(each.blocks))
        return cls(
            len(launches),
            max(each.blocks for each in small_launches if each.name == main.name),
            total("bytes") / least_bytes,
            total("instructions") / least_bytes,
            total("wide_bytes") / total("issued_bytes"),
            total("used") / total("requested"),
            main.registers,
        )

    def misses(self, *, most_launches=None, sums_rows=False):
        """Return the names of the fields that are over their budgets."""
        holds = {
            "launches": self.launches <= (most_launches or self.launches),
            "blocks": self.blocks >= PROCESSORS * (1 if sums_rows else 2),
            "bytes": self.bytes <= MOST_BYTES,
            "instructions": self.instructions <= MOST_INSTRUCTIONS,
            "wide": self.wide >= LEAST_WIDE,
            "used": self.used >= LEAST_USED,
        }
        return {name for name, is_held in holds.items() if not is_held}


#: For some passes of some ops, why a budget cannot hold.
_REASONS = {
    "dyt .* instructions": "`tanh` takes 20 an element, and a step finds four inputs by strides.",
    "group_norm forward instructions": "It walks a row three times, and sums the mean exactly.",
    "multimodal_rope backward instructions": "Each head chooses among three tables again.",
    "(poly|modulated_rms|group)_norm backward instructions": (
        "It has four or more sums beside its result, and no product is fused with an addition."
    ),
    "(kl_div forward|(linear_)?jsd .*) instructions": "Each element needs an accurate `log`.",
    "(grpo|cispo|sapo)_loss .* instructions": (
        "Its clips and masks are chosen for each element, of which a token has only one."
    ),
    "embedding backward instructions": (
        "A thread writes one pack, so that its sums stay in registers, and most rows get no term."
    ),
    "to_(mx|nv)fp4 forward instructions": "sm_90 cannot convert to a 4-bit float by itself.",
    "(dropout_add_rms_norm|stochastic_adamw) .* instructions": (
        "Philox takes ten rounds of products for its random numbers."
    ),
    "int[48]_linear forward instructions": (
        "A weight is a byte or less, and its product is not fused with its addition."
    ),
    "to_int4 forward instructions": "Each element needs a true division, and a group two extremes.",
    "unpermute backward instructions": (
        "A thread finds the terms of its row for only one pack, whose sums stay in registers."
    ),
    "route .* instructions": "A row has only 256 elements, and is searched once for each choice.",
    "sample forward instructions": "Each tile ranks the best keys of its threads by counting.",
    "causal_conv .* instructions": "Each tap is a pass, which reads two packs to shift one.",
    "selective_scan .* instructions": "Each element has 16 states, and each of those an `exp`.",
}


def reason(op, pass_, field):
    words = f"{op} {pass_} {field}"
    return next((text for pattern, text in _REASONS.items() if re.fullmatch(pattern, words)), "")
