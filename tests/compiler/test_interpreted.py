"""Random formulas on the interpreter, against an evaluator of their text. Nothing is compiled.

Each is checked in its values and its gradients, whole, in blocks and on two ranks. The
formulas take turns with the nestings of the CPU and the loops of a GPU.
"""

import math
import os
import random
from dataclasses import replace

import pytest
import torch

from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.ir.expr import Kind
from opwright.compiler.loops.cpu import CpuPlanner
from opwright.compiler.loops.cuda import CudaPlanner
from opwright.compiler.loops.interpreter import interpret
from opwright.compiler.loops.nesting import nestings_of
from opwright.compiler.loops.schedule import schedule_of
from opwright.compiler.passes.shards import Leaves
from opwright.project import open_project
from opwright.spec.link.auto import derive_backward
from opwright.spec.link.saved_reductions import with_readers
from opwright.spec.link.stages import Stager
from opwright.spec.model import Library
from opwright.testing.evaluator.formulas import evaluate
from support.in_blocks import InBlocks
from support.interpreted import Interpreted, TwoRanks, array_of, assert_agree, operands
from support.products import tiny_blocks
from support.projects import write_project
from support.random_formulas import FORMS, PARTS, RandomFormula, Term
from support.random_products import RandomProducts

SEED = os.environ.get("SWEEP_SEED", "0")
FORMULAS, BATCH, WITH_DOT = 2000, 50, int(os.environ.get("SWEEP_PRODUCTS", "130"))


class WithProd(RandomFormula):
    def _reduced(self, term, axes):
        if self.rng.random() < 0.85:
            return super()._reduced(term, axes)
        factor = f"where({term.text} < -1, 0, 1 + tanh({term.text}) / 4)"
        return Term(f"prod({factor}, over={self._over(axes)})", term.axes - set(axes))


def random_tensor(rng, axes, sizes, limit=None):
    shape = [sizes[axis] for axis in axes]
    draw = (lambda: rng.randrange(limit)) if limit else (lambda: rng.uniform(-2, 2))
    values = [draw() for _ in range(math.prod(shape))]
    return torch.tensor(values, dtype=torch.int64 if limit else torch.float64).reshape(shape)


class Case:
    def __init__(self, number, formula, op):
        self.rng = rng = random.Random(f"{SEED} {number} arguments")
        self._formula, self._op, self._frame = formula, op, op.formula.frame
        self._interpreted = Interpreted(CpuPlanner, rng) if number % 4 else Interpreted(CudaPlanner)
        self._sizes = {axis: rng.choice([1, 2, 2, 3]) for axis in formula.axes} | {
            PARTS: formula.parts
        }
        for shorter, longer in formula.selections * len(formula.selections):
            self._sizes[shorter] = min(self._sizes[shorter], self._sizes[longer])
        self._attributes = {"alpha": rng.choice([0.25, -1.5]), "flag": rng.random() < 0.5}
        self._attributes |= {axis: self._sizes[axis] for axis in formula.attributes}
        self._tensors = {
            name: random_tensor(rng, axes, self._sizes, self._sizes.get(formula.indices.get(name)))
            for name, axes in self._frame.inputs.items()
            if name != "bias" or rng.random() < 0.5
        }

    def _oracle(self):
        given = dict.fromkeys(self._frame.inputs) | self._attributes
        for name, x in self._tensors.items():
            dims = self._formula.inputs[name]
            shape = [math.prod(self._sizes[axis] for axis in dim) for dim in dims]
            given[name] = x.requires_grad_(x.is_floating_point()).reshape(shape)
        return dict(zip(self._frame.outputs, evaluate(self._op, given, {}).outputs, strict=True))

    def _arrays(self, tensors, patterns):
        return {name: array_of(x, patterns[name], self._sizes) for name, x in tensors.items()}

    def _check(self, op, tensors, expected):
        frame, sizes = op.formula.frame, self._sizes
        arguments = dict.fromkeys(frame.inputs) | self._attributes
        arguments |= self._arrays(tensors, frame.inputs)
        expected = self._arrays(expected, frame.outputs)
        some = self.rng.sample(sorted(expected), self.rng.randint(1, len(expected)))
        wanted = some if op.output_mask else expected
        assert_agree(
            self._interpreted.run(op, sizes, arguments, wanted), {n: expected[n] for n in wanted}
        )

        if op.formula.has_products:
            with tiny_blocks(self.rng.choice([16, 64, 256]), few_rows=self.rng.choice([0, 0, 2])):
                blocks = InBlocks(self._interpreted, op, sizes, arguments, wanted)
            if blocks.plan:
                assert_agree(blocks.run(), {name: expected[name] for name in wanted})

        stager = Stager(op, Kind.FLOATING, Leaves({*op.passable, *frame.outputs}), set())
        if axes := stager.splittable_axes():
            staging = stager.staging({axis := self.rng.choice(axes)})
            ranks = TwoRanks(self._interpreted, sizes, axis, self.rng.randint(1, sizes[axis]))
            found = ranks.run(op, staging, {each.name: each for each in stager.ops}, arguments)
            assert_agree(found, expected)

    def _check_reader(self, backward, tensors, results, gradients):
        """The forward saves its reductions in one nesting, and the reader takes them in another."""
        op = with_readers(Library((backward.op, replace(self._op, backward=backward)))).ops[1]
        if op.formula.has_products:
            self._check_saver(op, tensors, results, gradients)
            return
        if not (reader := op.backward.reader):
            return
        frame, sizes = backward.op.formula.frame, self._sizes
        arguments = dict.fromkeys(frame.inputs) | self._attributes
        arguments |= self._arrays(tensors, frame.inputs)
        nesting = self.rng.choice([each for each in nestings_of(op.formula, "cpu") if each.saves])
        planner = CpuPlanner(schedule_of(op.formula, Kind.FLOATING, nesting), has_mask=False)
        found = interpret(planner, operands(sizes, arguments, reader.reductions))
        assert_agree(found, self._arrays(results, self._frame.outputs))
        arguments |= {name: found[name] for name in reader.reductions}
        expected = self._arrays(gradients, frame.outputs)
        loops = Interpreted(CpuPlanner, self.rng)
        assert_agree(loops.run(reader.op, sizes, arguments, expected), expected)

    def _check_saver(self, op, tensors, results, gradients):
        saver, reader, frame = op.backward.saver, op.backward.reader, op.backward.op.formula.frame
        if saver is None:
            return
        arguments = dict.fromkeys(frame.inputs) | self._attributes
        arguments |= self._arrays(tensors, frame.inputs)
        wanted = [*results, *(reader.reductions if reader else gradients)]
        with tiny_blocks(64):
            blocks = InBlocks(self._interpreted, saver, self._sizes, arguments, wanted)
        assert_agree(found := blocks.run(), self._arrays(results, self._frame.outputs))
        expected = self._arrays(gradients, frame.outputs)
        if reader:
            found = self._interpreted.run(reader.op, self._sizes, arguments | found, expected)
        else:
            read = op.backward.op.formula.names(INPUT) & op.backward.taken("output_grad").keys()
            seed = (arguments[read.pop()] or {(): 0.0})[()]
            found = {n: {at: x * seed for at, x in found[n].items()} for n in expected}
        assert_agree(found, expected)

    def check(self):
        results = self._oracle()
        self._check(self._op, self._tensors, results)

        backward, tensors = derive_backward(self._op, self._op.span), dict(self._tensors)
        total = sum(0 * x.sum() for x in self._tensors.values())
        for argument, origin in zip(backward.op.arguments, backward.origins, strict=True):
            if origin.of in ("output", "output_grad"):
                name, result = list(results.items())[origin.index]
                seed = random_tensor(self.rng, self._frame.outputs[name], self._sizes)
                if origin.of == "output":
                    tensors[argument.name] = result
                elif not argument.optional or self.rng.random() < 0.8:
                    tensors[argument.name] = seed
                    total = total + (result.flatten() * seed.flatten()).sum()
        inputs = {
            output.name: self._tensors[name]
            for output, gradient in zip(backward.op.outputs, backward.gradients, strict=True)
            if (name := self._op.arguments[gradient.input].name) in self._tensors
        }
        found = torch.autograd.grad(total, list(inputs.values()))
        self._check(backward.op, tensors, gradients := dict(zip(inputs, found, strict=True)))
        self._check_reader(backward, tensors, results, gradients)


def check_all(formulas, tmp_path):
    entries = {f"f{n}": formula.entry(f"f{n}", "float64") for n, formula in formulas.items()}
    ops = open_project(write_project(tmp_path, "".join(entries.values()))).read()[0].ops
    by_name = {op.name: op for op in ops}
    for number, formula in formulas.items():
        try:
            Case(number, formula, by_name[f"f{number}"]).check()
        except Exception:
            print(entries[f"f{number}"])
            raise


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(first, marks=pytest.mark.slow if first >= FORMULAS // 4 else ())
        for first in range(0, FORMULAS, BATCH)
    ],
)
def test_random_formulas_agree_with_the_oracle(first, tmp_path):
    numbers = range(first, first + BATCH)
    formulas = {n: WithProd(f"{SEED} interpreted {n}", FORMS[n % len(FORMS)]) for n in numbers}
    check_all(formulas, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, WITH_DOT, len(FORMS)))
def test_random_products_agree_with_the_oracle(first, tmp_path):
    numbers = range(first, first + len(FORMS))
    check_all({n: RandomProducts(f"{SEED} products {n}", n) for n in numbers}, tmp_path)
