"""Random tensor formulas that have scans."""

from support.random_formulas import BINARY, FORMS, RandomFormula, Term, joined
from support.random_positions import RandomPositions
from support.random_products import RandomProducts

# Each stays near 1 however long its axis is. The product meets zeros, and the floor makes ties.
RUNNING = [
    "(cumsum({v}, {how}) / sqrt(1 + size({t})))",
    "cumprod(where({v} < -1.5, 0 * {v}, 1 + tanh({v}) / (1 + size({t}))), {how})",
    "cummax({v}, {how})",
    "cummin({v}, {how})",
    "cummax(floor({x}) + ({x} - detach({x})), {how})",
    "logcumsumexp({v}, {how})",
    "({v} * cumsum({x} > 0, {how}) / (1 + size({t})))",
    "scan(0.75, {v}, {how})",
    "scan({gate}, {v}, {how})",
    "scan({gate}, {v}, start={start}, {how})",
]


class RandomScans(RandomFormula):
    """Each other form takes its turn to follow a scan. Others may come before one."""

    def __init__(self, seed, number, most=3, axes=(1, 2, 2, 3, 3)):
        self._left, self._number = most, number
        super().__init__(seed, FORMS[number % len(FORMS)], axes=axes)

    def running(self, depth):
        rng, self._left, self._number = self.rng, self._left - 1, self._number + 1
        axis, form = rng.choice(self.axes), RUNNING[self._number % len(RUNNING)]
        terms = {"v": lambda: self._stored(self._along(axis, depth - 1))}
        terms["x"] = lambda: self._input_along(axis)
        terms["gate"] = lambda: joined("(0.9 * tanh({}))", self.term(0))
        terms["start"] = lambda: self._within(self.term(0), {*self.axes} - {axis})
        used = {name: make() for name, make in terms.items() if f"{{{name}}}" in form}
        how = f"over={axis}" + rng.choice(
            ["", "", ", reverse=true", ", reverse=true", ", reverse=flag"]
        )
        text = form.format(t=axis, how=how, **{name: each.text for name, each in used.items()})
        term = self._stored(Term(text, joined("", *used.values()).axes))
        return joined(rng.choice(BINARY[:3]), term, self.term(0)) if rng.random() < 0.3 else term

    def term(self, depth):
        if self._left > 0 and self.rng.random() < (0.7 if depth > 0 else 0.25):
            return self.running(depth)
        return super().term(depth)

    def _output(self, name, term, axes):
        if self._left > 0 and not any("cum" in line or "scan" in line for line in self.lines):
            term = joined(BINARY[0], term, self._within(self.running(1), axes))
        super()._output(name, term, axes)


class ScansBesidePositions(RandomPositions):
    running = RandomScans.running

    def __init__(self, seed, number):
        super().__init__(seed, number, most=3)

    def placed(self, depth):
        return self.running(depth) if self._left % 2 else super().placed(depth)


class WideScans(RandomScans):
    """Neither input has all axes, so a scan of both has more states than any tensor holds."""

    def __init__(self, seed, number, most=2):
        super().__init__(seed, number, most, axes=(3,))

    def _input(self, axes):
        if hasattr(self, "inputs"):
            return super()._input(axes)
        self._lacking = "b" if getattr(self, "_lacking", "") else "a"
        return super()._input({*self.axes} - {self._lacking})

    def _along(self, axis, depth):
        return joined("({} * {} + {})", *map(self._read, "xy"), self.term(depth - 1))

    def _output(self, name, term, axes):
        axes = axes - {self.rng.choice("ab")}
        super()._output(name, joined("tanh({})", self._within(term, axes)), axes)


class ScansBesideProducts(RandomProducts):
    def __init__(self, seed, number):
        self._number = number
        super().__init__(seed, number)

    def product(self, depth):
        term = super().product(depth)
        axis, self._number = self.rng.choice(sorted(term.axes)), self._number + 1
        forms = [each for each in RUNNING if not any(n in each for n in ("{x}", "{gate}"))]
        how = f"over={axis}" + self.rng.choice(["", ", reverse=true"])
        return Term(
            forms[self._number % len(forms)].format(v=term.text, t=axis, how=how), term.axes
        )
