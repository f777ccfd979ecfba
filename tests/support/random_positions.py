"""Random tensor formulas with reductions by position, `put` and `topk`."""

from support.random_formulas import FORMS, REST, RandomFormula, Term, joined
from support.random_products import RandomProducts

# Each hides what a position with no term gets.
BY_POSITION = [
    "sum({v}, {how})",
    "(sum({v}, {how}) / (1 + sum({one}, {how})))",
    "where(sum({one}, {how}) > 0, mean({v}, {how}), 0.5)",
    "where(sum({one}, {how}) > 0, logsumexp({v}, {how}), 0.5)",
    "maximum(max({v}, {how}), -9.5)",
    "minimum(min({v}, {how}), 9.5)",
    "maximum(max(floor({v}) + ({v} - detach({v})), {how}), -9.5)",
]


class _Placing:
    def _positions(self, axis, axes):
        name = f"i{len(self.indices)}"
        self.inputs[name], self.indices[name] = self._input(axes), axis
        self.indexed.add(axis)
        return self._read(name)

    def _counted(self, position, axes):
        """Return the text of an index and of the option that says where it counts."""
        test = joined("({} > -1)", self._input_along(self.rng.choice(sorted(position.axes))))
        options = [(position.text, ""), (f"{position.text} - 1", f", where={position.text} > 0")]
        return self.rng.choice(
            options + [(position.text, f", where={test.text}")] * (test.axes <= axes)
        )

    def by_position(self, depth):
        rng, into = self.rng, self.rng.choice([each for each in self.axes if each != REST])
        over = self._some(self.axes)[:2]
        carried = (each for each in self.axes if each != into and rng.random() < 0.2)
        position = self._positions(into, {*over[: rng.randint(1, 2)], *carried})
        form = rng.choice(BY_POSITION)
        value = self._input_along(over[-1]) if "floor" in form else self._along(over[-1], depth)
        axes = value.axes | position.axes
        index, test = self._counted(position, axes - {into} | {*over})
        how = f"over={self._over(over)}, by={index}, into={into}{test}"
        one = "1" if position.axes >= {*over} else f"1 + 0 * {value.text}"
        text = form.format(how=how, v=value.text, one=one)
        return self._stored(Term(text, axes - {*over} | {into}))

    def put(self, depth):
        axis = self.rng.choice([each for each in self.axes if each != REST])
        target = self._along(axis, depth)
        position = self._positions(axis, self._some(self.axes))
        axes = target.axes | position.axes
        index, test = self._counted(position, axes - {axis})
        value = self._within(self.term(depth - 1), axes)
        return Term(f"put({target.text}, {value.text}, {index}, over={axis}{test})", target.axes)

    def top(self, depth):
        """Of an input, in which all precisions see the same ties."""
        rng, axis = self.rng, self.rng.choice([each for each in self.axes if each != REST])
        term = joined(rng.choice(["{}", "abs({})", "floor({})"]), self._input_along(axis))
        others = (each for each in self.named if each not in term.axes and axis in self.named)
        into = rng.choice([axis, *others])
        self.selections += [(into, axis)] * (into != axis)
        names = f"best{len(self.lines)}", f"at{len(self.lines)}"
        self.lines.append(f"{', '.join(names)} = topk({term.text}, over={axis}, into={into})")
        best, position = (Term(name, term.axes - {axis} | {into}) for name in names)
        if rng.random() < 0.5:
            return best
        self.indexed.add(axis)
        return self._taken(self._along(axis, depth), position, axis)

    def placed(self, depth):
        self._left, self._number = self._left - 1, self._number + 1
        return (self.by_position, self.put, self.top)[self._number % 3](depth)


class RandomPositions(_Placing, RandomFormula):
    """Each other form takes its turn to follow one of these. Others may come before it."""

    def __init__(self, seed, number, most=2):
        self._left, self._number = most, number
        super().__init__(seed, FORMS[number % len(FORMS)], axes=(1, 2, 2, 3, 3))

    def term(self, depth):
        if self._left > 0 and self.rng.random() < (0.7 if depth > 0 else 0.25):
            return self.placed(depth)
        return super().term(depth)

    def _output(self, name, term, axes):
        if name == "out1" or (name == "out0" and not self.indices):
            term = self.put(1) if self.rng.random() < 0.7 else self.placed(1)
            axes = term.axes
        super()._output(name, term, axes)


class PositionsBesideProducts(_Placing, RandomProducts):
    def __init__(self, seed, number):
        self._number = number
        super().__init__(seed, number)

    def term(self, depth):
        is_turn = depth > 1 and self._left > 1 and self.rng.random() < 0.8
        return self.placed(depth) if is_turn else super().term(depth)

    def _along(self, axis, depth):
        return super()._along(axis, max(depth, 2 * (self._left > 0)))
