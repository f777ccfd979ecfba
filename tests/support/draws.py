"""The library in tests/fixtures/random, and random formulas that draw random numbers."""

from functools import cache

import torch

import opwright
from opwright.base.names import KEY, keyed_name
from opwright.project import open_project
from opwright.testing.evaluator.formulas import evaluate
from support.projects import ROOT
from support.random_formulas import BINARY, FORMS, RandomFormula, Term, joined
from support.random_positions import RandomPositions
from support.random_products import RandomProducts
from support.random_scans import RandomScans

FOLDER = ROOT / "tests" / "fixtures" / "random"


@cache
def library():
    return opwright.load(FOLDER, package="draws")


@cache
def entries(folder=FOLDER):
    return {op.name: op for op in open_project(folder).read()[0].ops}


def seeded(function, *arguments, seed=0):
    torch.manual_seed(seed)
    return function(*arguments)


def by_oracle(name, *arguments, seed=0, folder=FOLDER):
    """What the op should give after `torch.manual_seed(seed)`."""
    op = entries(folder)[keyed_name(name)]
    given = {each.name: each.default for each in op.arguments} | dict(
        zip(op.passable, arguments, strict=False)
    )
    given[KEY] = seeded(torch.randint, 2**62, (), seed=seed)
    outputs = evaluate(op, given, entries(folder)).outputs
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class _Drawing:
    """Its first form has a draw inside, and others may."""

    has_drawn = False

    def term(self, depth):
        rng, term = self.rng, super().term(depth)
        if self.has_drawn and rng.random() < 0.75:
            return term
        self.has_drawn = True
        axes = self._some(self.axes, 0)
        over = f"over={self._over(axes)}"
        if (choice := rng.random()) < 0.3:
            return joined("where({} >= 0.25, {}, 0)", Term(f"uniform({over})", {*axes}), term)
        if choice < 0.5:  # of a value that is exact, so that both sides round it alike
            value = self._read(rng.choice("xy"))
            dtype = rng.choice(["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
            return joined(f'({{}} * cast({{}}, {dtype}, rounding="stochastic"))', term, value)
        noise = Term(f"{rng.choice(['uniform', 'normal'])}({over})", frozenset(axes))
        return joined(rng.choice(BINARY[:3]), term, noise)


class RandomDraws(_Drawing, RandomFormula):
    def __init__(self, seed, number):
        super().__init__(seed, FORMS[number % len(FORMS)])


class DrawsInProducts(_Drawing, RandomProducts):
    pass


class DrawsInScans(_Drawing, RandomScans):
    pass


class DrawsInPositions(_Drawing, RandomPositions):
    pass
