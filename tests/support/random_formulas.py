"""Random tensor formulas, and random arguments for them."""

import math
import random
from dataclasses import dataclass

import torch

from support.projects import entry

SIZES = (1, 7, 16, 17, 33, 300, 2, 3)
MOST_ELEMENTS = 40_000
REST, PARTS = "...", "k"

# Each is smooth and grows slowly, so that a tight tolerance holds however they nest.
UNARY = [
    *("tanh({})", "sin({})", "sigmoid({})", "silu({})", "gelu({})", "logsigmoid({})", "erf({})"),
    *("sqrt(1 + {} ** 2)", "(alpha * {})", "(0.5 - {})", "exp(-square({}))"),
]
BINARY = [
    *("({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (2 + square({})))"),
    *("({} if flag else {})", "({} * detach({}))"),
]
NORMS = [
    "({v} - mean({v}, over={over}))",
    "({v} * rsqrt(mean({v} * {v}, over={over}) + 0.5))",
    "exp({v} - logsumexp({v}, over={over}))",
    "({v} - max({v}, over={over}))",
]
#: Formulas take turns to start with each, so that a short sweep has them all.
FORMS = [
    *("norm", "take_by_row", "halves", "causal", "reduction", "take_by_lane", "pairs", "argmax"),
    *("optional", "thirds", "shift", "position", "condition"),
]


@dataclass(frozen=True)
class Term:
    text: str
    axes: frozenset = frozenset()


def joined(form, *terms):
    axes = frozenset().union(*(each.axes for each in terms))
    return Term(form.format(*(each.text for each in terms)), axes)


def axes_of(pattern):
    return frozenset(axis for dim in pattern for axis in dim)


def spelled(patterns):
    return ", ".join(" ".join(map("*".join, each)) or "()" for each in patterns)


class RandomFormula:
    """A pattern is a list of dims, and a dim is a tuple of axes."""

    def __init__(self, seed, first_form, axes=(1, 2, 2, 3)):
        self.rng = rng = random.Random(seed)
        self.first_form = first_form
        self.named = list("abcd"[: rng.choice(axes)])
        self.parts = {"halves": 2, "pairs": 2, "thirds": 3}.get(first_form, 0)
        self.axes = [*[REST] * (rng.random() < 0.7), *self.named, *[PARTS] * bool(self.parts)]
        #: The axes whose size is an attribute, and those that must have an element to take.
        self.attributes, self.indexed = set(), set()
        #: For each tensor of integers, the axis that it indexes.
        self.indices = {}
        #: Pairs of axes of which the first may not be the longer.
        self.selections = []
        self.lines, self.temporaries = [], []

        own = [each for each in self.axes if rng.random() < 0.85]
        other = {*self._some(self.axes, 0), *(each for each in self.axes if each not in own)}
        self.inputs = {"x": self._input(own), "y": self._input(other)}
        self.outputs = {}
        for number in range(rng.choice([1, 1, 2])):
            term = getattr(self, first_form)(2) if number == 0 else self.term(1)
            term = joined(rng.choice(BINARY[:3]), term, self.term(rng.choice([0, 0, 1])))
            kept = {
                axis for axis in self.axes if rng.random() < (0.75 if axis in term.axes else 0.2)
            }
            self._output(f"out{number}", self._within(term, kept), kept)
        if first_form == "argmax":
            term = self._where_best(rng.choice(self.named))
            self._output("best", term, term.axes)

    def _some(self, axes, least=1):
        return self.rng.sample(sorted(axes), self.rng.randint(least, len(axes)))

    def _pattern(self, axes):
        rng, dims = self.rng, [(axis,) for axis in self.named if axis in axes]
        if rng.random() < 0.35:
            rng.shuffle(dims)
        if len(dims) > 1 and rng.random() < 0.25:
            at = rng.randrange(len(dims) - 1)
            dims[at : at + 2] = [dims[at] + dims[at + 1]]
        if PARTS in axes and dims and rng.random() < 0.85:
            is_inner = {"halves": False, "pairs": True}.get(self.first_form, rng.random() < 0.5)
            dims[-1] = (*dims[-1], PARTS) if is_inner else (PARTS, *dims[-1])
        elif PARTS in axes:
            dims.insert(rng.randint(0, len(dims)), (PARTS,))
        return [(REST,)] * (REST in axes) + dims

    def _input(self, axes):
        pattern = self._pattern(axes)
        for dim in pattern:
            if len(named := [axis for axis in dim if axis != PARTS]) > 1:
                self.attributes.add(self.rng.choice(named))
        return pattern

    def _output(self, name, term, axes):
        self.lines.append(f"{name} = {term.text}")
        self.outputs[name] = self._pattern(axes)

    def _read(self, name):
        return Term(name, axes_of(self.inputs[name]))

    def _stored(self, term):
        if not term.text.isidentifier():
            self.lines.append(f"t{len(self.lines)} = {term.text}")
            self.temporaries.append(term := Term(f"t{len(self.lines) - 1}", term.axes))
        return term

    def _over(self, axes):
        return axes[0] if len(axes) == 1 else f"({', '.join(axes)})"

    def _reduced(self, term, axes):
        name = self.rng.choice(["sum", "sum", "mean", "mean", "max", "min", "logsumexp"])
        text = f"{name}({term.text}, over={self._over(axes)})"
        if name == "sum":  # or sums of sums would outgrow the precision of what reads them
            text = f"({text} / sqrt(1 + {' * '.join(f'size({axis})' for axis in axes)}))"
        return Term(text, term.axes - set(axes))

    def _within(self, term, axes):
        while extra := term.axes - axes:
            term = self._reduced(term, self._some(extra))
            if self.rng.random() < 0.4:
                term = joined(self.rng.choice(UNARY), term)
        return term

    def _along(self, axis, depth):
        """Return a term that has the axis."""
        term = self.term(depth - 1)
        if axis in term.axes:
            return term
        return joined(self.rng.choice(BINARY[:3]), term, self._input_along(axis))

    def _input_along(self, axis):
        return self.rng.choice([t for t in map(self._read, "xy") if axis in t.axes])

    def term(self, depth):
        rng = self.rng
        if depth <= 0:
            return rng.choice([*map(self._read, "xxy"), *self.temporaries[-2:]])
        if (choice := rng.random()) < 0.2:
            return joined(rng.choice(UNARY), self.term(depth - 1))
        if choice < 0.4:
            return joined(rng.choice(BINARY), self.term(depth - 1), self.term(rng.randrange(depth)))
        forms = [each for each in FORMS if self.parts or each not in ("halves", "pairs", "thirds")]
        return getattr(self, rng.choice([*forms, "reduction", "reduction", "norm"]))(depth)

    def reduction(self, depth):
        term = self._along(self.rng.choice(self.axes), depth)
        return self._stored(self._reduced(term, self._some(term.axes)))

    def norm(self, depth):
        term = self._stored(self._along(self.rng.choice(self.axes), depth))
        over = self._over(self._some(term.axes))
        return Term(self.rng.choice(NORMS).format(v=term.text, over=over), term.axes)

    def _taken(self, term, position, axis):
        text = f"take({term.text}, {position.text}, over={axis})"
        return Term(text, term.axes - {axis} | position.axes)

    def _take_by_input(self, depth, axis, axes):
        name = f"i{len(self.indices)}"
        self.inputs[name], self.indices[name] = self._input(axes), axis
        self.indexed.add(axis)
        return self._taken(self._along(axis, depth), self._read(name), axis)

    def take_by_row(self, depth):
        axis = self.rng.choice(self.named)
        outer = self.axes[: self.axes.index(axis)]
        return self._take_by_input(depth, axis, self._some(outer, min(len(outer), 1)))

    def take_by_lane(self, depth):
        axes = {self.named[-1], *self._some(self.axes, 0)}
        return self._take_by_input(depth, self.rng.choice(self.named), axes)

    def shift(self, depth):
        axis, other = self.rng.choice(self.named), self.rng.choice(self.named)
        at = self.rng.choice(["index({}) - 1", "index({}) + 2", "index({}) // 2", "5 - index({})"])
        at = Term(at.format(other), frozenset([other]))
        taken = self._taken(self._along(axis, depth), at, axis)
        if len(taken.text) % 2:
            return Term(f"{taken.text[:-1]}, fill=0.25)", taken.axes)
        return joined(f"where(({{0}} >= 0) & ({{0}} < size({axis})), {{1}}, 0.25)", at, taken)

    def _where_best(self, axis):
        # Of an input, in which float32 and float64 see the same ties.
        term = joined(self.rng.choice(["{}", "abs({})", "floor({})"]), self._input_along(axis))
        name = self.rng.choice(["argmax", "argmin"])
        return Term(f"{name}({term.text}, over={axis})", term.axes - {axis})

    def argmax(self, depth):
        axis = self.rng.choice(self.named)
        term, best = self._along(axis, depth), self._where_best(axis)
        if self.rng.random() < 0.5:
            return self._taken(term, best, axis)
        return joined(f"where(index({axis}) == {{}}, 1.5, {{}})", best, term)

    def causal(self, depth):
        key = self.rng.choice(self.named)
        query = self.rng.choice([each for each in self.named if each != key] or [None])
        last = Term(f"index({query})", frozenset([query])) if query else Term(f"size({key}) // 2")
        term = self._along(key, depth)
        if self.rng.random() < 0.3:
            return joined(f"where(index({key}) <= {{}}, {{}}, 0)", last, term)
        masked = joined(f"where(index({key}) <= {{}}, {{}}, -inf)", last, term)
        masked = self._stored(masked)
        self.temporaries.pop()  # nothing else can bear its infinities
        return joined(f"exp({{0}} - logsumexp({{0}}, over={key}))", masked)

    def position(self, depth):
        axis = self.rng.choice(self.axes)
        form = self.rng.choice(["(index({0}) + 1) / (size({0}) + 1)", "index({0}) % 3 - 0.5"])
        ramp = Term(f"({form.format(axis)})", frozenset([axis]))
        return joined(self.rng.choice(BINARY[:3]), self.term(depth - 1), ramp)

    def condition(self, depth):
        test = joined("({} > 0.5)", self._read(self.rng.choice("xy")))
        if test.axes and self.rng.random() < 0.6:
            name, axes = self.rng.choice(["any", "all"]), self._some(test.axes)
            test = Term(f"{name}({test.text}, over={self._over(axes)})", test.axes - set(axes))
        return joined("where({}, {}, {})", test, self.term(depth - 1), self.term(0))

    def optional(self, depth):
        if "bias" not in self.inputs:
            self.inputs["bias"] = self._input(self._some(self.axes))
        form = self.rng.choice(["({} + {})", "({} * (1.5 if bias is None else {}))"])
        return joined(form, self.term(depth - 1), self._read("bias"))

    def _restacked(self, depth):
        rng, term = self.rng, self._along(PARTS, depth)
        names = [f"p{len(self.lines)}_{at}" for at in range(self.parts)]
        self.lines.append(f"{', '.join(names)} = unstack({term.text}, over={PARTS})")
        parts = [Term(name, term.axes - {PARTS}) for name in names]
        mixed = [joined(rng.choice(BINARY[:5]), *rng.sample(parts, 2)) for _ in parts]
        if rng.random() < 0.4:
            return joined("(silu({}) * {})", parts[0], mixed[0])
        if rng.random() < 0.4:
            mixed[-1] = self._within(self.term(0), {*self.axes} - {PARTS})
        stacked = joined(f"stack({'{}, ' * self.parts}over={PARTS})", *mixed)
        return Term(stacked.text, stacked.axes | {PARTS})

    halves = pairs = thirds = _restacked

    def entry(self, name, dtype, more=""):
        arguments = [
            *(f"Tensor {name}" for name in self.inputs),
            *("float alpha", "bool flag", *(f"int {axis}" for axis in sorted(self.attributes))),
        ]
        dtypes = ", ".join(f"{name} : [int32, int64]" for name in self.indices)
        keys = [
            "infer_meta :",
            f'  axes : "{spelled(self.inputs.values())} -> {spelled(self.outputs.values())}"',
            *[f"  dtypes : {{{dtypes}}}"] * bool(dtypes),
            *["optional : bias"] * ("bias" in self.inputs),
            more,
        ]
        return entry(
            "\n".join(self.lines),
            ", ".join(arguments),
            name=name,
            output=", ".join(f"Tensor({name})" for name in self.outputs),
            dtypes=dtype,
            more="\n".join(keys),
        )

    def sizes(self, rng, *, empty=False):
        """Return the size of each axis. That of `...` is a shape."""
        while True:
            rest = [rng.choice([1, 2, 3, 5, 17, 70]) for _ in range(rng.randint(0, 3))]
            sizes = {axis: rng.choice(SIZES) for axis in self.named}
            if math.prod([*rest, *sizes.values()]) <= MOST_ELEMENTS:
                break
        for shorter, longer in self.selections * len(self.selections):
            sizes[shorter] = min(sizes[shorter], sizes[longer])
        free = [a for a in self.axes if a not in {PARTS, *self.attributes, *self.indexed}]
        if empty and free:
            if (axis := rng.choice(free)) == REST:
                rest.insert(rng.randint(0, len(rest)), 0)
            sizes[axis] = 0
        return {**sizes, REST: rest, PARTS: self.parts}

    def arguments(self, rng, sizes):
        """Return an `Operand`, or None, for each tensor, and then the attributes."""
        given = {}
        for name, pattern in self.inputs.items():
            rest = sizes[REST] if (REST,) in pattern else []
            # An index may not add rows to the value that it indexes.
            is_indexed = name in ("x", "y") and any("take(" in line for line in self.lines)
            if rng.random() < 0.3 and not is_indexed:  # it broadcasts
                rest = [rng.choice([size, 1]) for size in rest[rng.randint(0, len(rest)) :]]
            named = [math.prod(sizes[axis] for axis in dim) for dim in pattern if dim != (REST,)]
            limit = sizes[self.indices[name]] if name in self.indices else None
            given[name] = Operand(rng, [*rest, *named], limit)
        if "bias" in given and rng.random() < 0.5:
            given["bias"] = None
        given |= {"alpha": rng.choice([0.25, -1.5]), "flag": rng.random() < 0.5}
        return given | {axis: sizes[axis] for axis in sorted(self.attributes)}


class Operand:
    """Values that float32 holds exactly, and a layout for them."""

    def __init__(self, rng, shape, limit):
        is_plain = rng.random() < 0.5
        self.shape, self.offset = shape, 0 if is_plain else rng.randint(0, 1)
        steps = [1 if is_plain else rng.choice([1, 1, 1, 2, 3, 0]) for _ in shape]
        order = list(reversed(range(len(shape))))
        if not is_plain:
            rng.shuffle(order)
        self.strides, extent = [0] * len(shape), 1
        for dim in order:
            self.strides[dim] = extent * steps[dim]
            extent *= max(shape[dim] * steps[dim], 1)
        generator = torch.Generator().manual_seed(rng.getrandbits(32))
        if limit is None:
            self.storage = torch.rand(extent + 1, generator=generator) * 4 - 2
        else:
            dtype = rng.choice([torch.int32, torch.int64])
            self.storage = torch.randint(limit, (extent + 1,), generator=generator, dtype=dtype)

    def __repr__(self):
        return f"{self.storage.dtype}{self.shape} with strides {self.strides}"

    def view(self, storage):
        return storage.as_strided(self.shape, self.strides, self.offset)
