"""Random tensor formulas that read bits, round to 4 bits, or take and give packed tensors."""

import torch

from support.random_formulas import BINARY, FORMS, REST, Operand, RandomFormula, Term, joined

# Each rounds only an input, on which float32 and float64 agree, and none leaves [-6, 6].
BITS = [
    "(cast(4 * {x}, float4_e2m1fn) / 4)",
    "bitcast(cast(bitcast(cast({x}, float32), int32) & -65536, int32), float32)",
    "((bitcast(cast({x}, bfloat16), int16) >> 7 & 255) / 128)",
    "(bitcast(cast({x}, float16), uint16) / 65536)",
    "bitcast(cast({x}, float16), bfloat16)",
    "cast(abs({x}), float8_e8m0fnu)",
    "bitcast(cast(cast(32 * {x}, int32) & 0xBF, uint8), float8_e4m3fn)",
    "(bitcast(cast({x}, float8_e5m2), int8) / 128)",
    "bitcast(cast(124 + (bitcast(cast({x}, float32), uint32) >> 21) % 5, uint8), float8_e8m0fnu)",
]


class RandomBits(RandomFormula):
    def __init__(self, seed, number):
        self._number = number
        super().__init__(seed, FORMS[number % len(FORMS)])

    def _bits(self):
        self._number += 1
        x = self._read(self.rng.choice("xy"))
        return Term(BITS[self._number % len(BITS)].format(x=x.text), x.axes)

    def term(self, depth):
        term = super().term(depth)
        if depth <= 0 and (self.rng.random() < 0.6 or not self.lines):
            return joined(self.rng.choice(BINARY[:3]), self._bits(), term)
        return term


class RandomPacked(RandomFormula):
    """`w` and the output `q` are packed along `packed`, which other forms may index or reduce."""

    def __init__(self, seed, number):
        self.packed = None
        super().__init__(seed, FORMS[number % len(FORMS)])
        self.lines.append(f"q = 3 * {self._input_along(self.packed).text} - w")
        others = {*self._input_along(self.packed).axes, *self.axes} - {self.packed}
        self.outputs["q"] = [*self._pattern(others), (self.packed,)]

    def term(self, depth):
        if not self.packed:
            self.packed = self.rng.choice(self.named)
            others = set(self._some(self.axes, 0)) - {self.packed}
            self.inputs["w"] = [*self._input(others), (self.packed,)]
        term = super().term(depth)
        if depth <= 0 and self.rng.random() < 0.6:
            return joined(self.rng.choice(BINARY[:3]), term, joined("({} / 3)", self._read("w")))
        return term

    def entry(self, name, dtype, more=""):
        listed = "dtypes : {w : float4_e2m1fn_x2, q : float4_e2m1fn_x2"
        text = super().entry(name, dtype, more).replace("dtypes : {", f"{listed}, ")
        return text if self.indices else text.replace('"\n', f'"\n    {listed}}}\n', 1)

    def sizes(self, rng, *, empty=False):
        sizes = super().sizes(rng, empty=empty)
        return sizes | {self.packed: sizes[self.packed] + sizes[self.packed] % 2}

    def arguments(self, rng, sizes):
        given = super().arguments(rng, sizes)
        *front, last = given["w"].shape
        if (REST,) in self.inputs["w"]:  # an index may not add rows to it
            front = [*sizes[REST], *front[len(front) - len(self.inputs["w"]) + 2 :]]
        given["w"] = Operand(rng, [*front, last // 2], 256)
        given["w"].storage = given["w"].storage.to(torch.uint8).view(torch.float4_e2m1fn_x2)
        return given
