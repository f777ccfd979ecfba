"""Random tensor formulas that have matrix products."""

from support.random_formulas import BINARY, FORMS, PARTS, UNARY, RandomFormula, Term, joined


class RandomProducts(RandomFormula):
    """Each form takes its turn to follow a product. Others may come before one."""

    def __init__(self, seed, number):
        self._left = 3
        super().__init__(seed, FORMS[number % len(FORMS)], axes=(3, 3, 4))

    def _operand(self, depth, axes):
        term = self.term(depth - 1)
        for axis in sorted(axes):
            if axis not in term.axes:
                term = joined(self.rng.choice(BINARY[:3]), term, self._input_along(axis))
        return self._within(term, axes)

    def product(self, depth):
        rng = self.rng
        self._left -= 1
        row, column, inner, *others = rng.sample(self.axes, len(self.axes))
        left, right, over = {row, inner}, {column, inner}, [inner]
        for axis in others:
            for each in rng.choice([[], [], [left], [right], [left, right]]):
                each.add(axis)
            over += [axis] * (axis in left & right and rng.random() < 0.4)
        operands = (self._operand(rng.choice([1, 1, depth]), each) for each in (left, right))
        text = joined(f"dot({{}}, {{}}, over={self._over(over)}) / 4", *operands).text
        term = self._stored(Term(text, frozenset(left | right).difference(over)))
        return joined(rng.choice(UNARY), term) if rng.random() < 0.3 else term

    def term(self, depth):
        if depth > 0 and self._left > 0 and self.rng.random() < 0.75:
            return self.product(depth)
        return super().term(depth)

    def _along(self, axis, depth):
        return super()._along(axis, depth + (self._left == 3 and axis != PARTS))

    def masked_rows(self, depth):
        """An attention, whose blocks may skip what its mask hides."""
        query, key, width = self.rng.sample(self.named, 3)
        a, b, c = (self._operand(1, {each, width}) for each in (query, key, key))
        z = self._stored(Term(f"dot({a.text}, {b.text}, over={width})", frozenset([query, key])))
        self.temporaries.pop()
        low, high = f"index({key})", f"index({query}) + {self.rng.choice([0, 1, 2])}"
        seen = self.rng.choice([f"{low} <= {high}", f"{high} + 1 > {low}", f"~({low} > {high})"])
        masked = f"where({seen}, {z.text}, -inf)"
        weights = self.rng.choice([
            f"where({seen}, sigmoid({z.text}), 0)",
            f"exp({masked} - logsumexp({masked}, over={key}))",
            f"where({seen}, {z.text}, 0) / size({key})",
            f"where({seen}, {z.text}, 1)",
        ])  # fmt: skip
        return Term(f"dot({weights}, {c.text}, over={key})", frozenset([query, width]))

    def causal(self, depth):
        return self.masked_rows(depth) if self.rng.random() < 0.7 else super().causal(depth)
