"""Each bundled op beside torch's own."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.nn import functional

from support.tensors import random


@dataclass(frozen=True)
class Case:
    name: str
    reference: object
    arity: int = 1
    attributes: tuple = ()
    dtype: torch.dtype = torch.float64
    differentiable: bool = True
    in_place: bool = True
    positive: bool = False

    def __str__(self):
        return "-".join([self.name, *map(str, self.attributes)])

    def ours(self, ops, suffix=""):
        return lambda *tensors: getattr(ops, self.name + suffix)(*tensors, *self.attributes)

    def inputs(self, dtype=None, shape=(2, 3), requires_grad=False):
        tensors = [
            random(shape, dtype or self.dtype, positive=self.positive).requires_grad_(
                requires_grad and self.differentiable
            )
            for _ in range(self.arity)
        ]
        return [random(shape, torch.bool), *tensors] if self.name == "where" else tensors

    @property
    def target(self):
        return int(self.name == "where")


CASES = [
    Case("cos", torch.cos),
    Case("sin", torch.sin),
    Case("exp", torch.exp),
    Case("rsqrt", torch.rsqrt, positive=True),
    Case("silu", functional.silu, in_place=False),
    Case("gelu", functional.gelu, in_place=False),
    Case("gelu", partial(functional.gelu, approximate="tanh"), attributes=(True,), in_place=False),
    Case("relu", torch.relu),
    Case("scale", lambda x: x * 2.0 + 4.0, attributes=(2.0, 4.0)),
    Case("scale", lambda x: (x + 3) * 2, attributes=(2, 3, False)),
    Case("bitwise_not", torch.bitwise_not, dtype=torch.int32, differentiable=False),
    Case("bitwise_and", torch.bitwise_and, 2, dtype=torch.int32, differentiable=False),
    Case("add", torch.add, 2),
    Case("subtract", torch.sub, 2),
    Case("multiply", torch.mul, 2),
    Case("divide", torch.div, 2),
    Case("elementwise_pow", torch.pow, 2, in_place=False, positive=True),
    Case("equal", torch.eq, 2, differentiable=False),
    Case("not_equal", torch.ne, 2, differentiable=False),
    Case("where", torch.where, 2),
]


def each_case(keep=lambda case: True):
    return pytest.mark.parametrize("case", [case for case in CASES if keep(case)], ids=str)
