"""Each bundled op that is not a formula, beside plain torch."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from opwright_ops._python.references import (
    cross_entropy,
    embedding,
    gemm_epilogue,
    layer_norm,
    matmul,
    rms_norm,
    rotary,
    swiglu,
)

from support.tensors import random


@dataclass(frozen=True)
class Fixed:
    """A floating-point tensor that has no gradient."""

    shape: tuple


@dataclass(frozen=True)
class Indices:
    shape: tuple
    end: int


@dataclass(frozen=True)
class Layer:
    """In `tensors`, a tuple is the shape of a differentiable input, and a list holds several."""

    name: str
    reference: object
    tensors: tuple
    attributes: tuple = ()
    positive: bool = False

    def __str__(self):
        return f"{self.name}{self.tensors}{self.attributes}".replace(" ", "")

    def ours(self, ops):
        return lambda *tensors: getattr(ops, self.name)(*tensors, *self.attributes)

    def theirs(self, *tensors):
        return self.reference(*tensors, *self.attributes)

    def inputs(self, dtype=torch.float64):
        def make(spec):
            if isinstance(spec, Indices):
                return torch.randint(spec.end, spec.shape)
            if isinstance(spec, Fixed):
                return random(spec.shape, dtype)
            if isinstance(spec, list):
                return list(map(make, spec))
            return (
                spec
                if spec is None
                else random(spec, dtype, positive=self.positive).requires_grad_()
            )

        return list(map(make, self.tensors))


_Rotary = partial(Layer, "fused_rotary_position_embedding", rotary)
_Q, _K = (2, 3, 4, 6), (2, 3, 2, 6)

LAYERS = [
    Layer("matmul", matmul, ((2, 3), (3, 4))),
    Layer("matmul", matmul, ((5, 3, 2), (4, 3)), (True, True)),
    Layer("matmul", matmul, ((2, 1, 2, 3), (3, 4, 3)), (False, True)),
    Layer("matmul", matmul, ((3, 2), (2, 3, 4)), (True, False)),
    Layer("matmul", matmul, ((3,), (2, 3, 4)), (True, False)),
    Layer("matmul", matmul, ((3,), (3, 4)), (True, False)),
    Layer("matmul", matmul, ((2, 4, 3), (3,)), (False, True)),
    Layer("matmul", matmul, ((3,), (3,))),
    Layer("fused_gemm_epilogue", gemm_epilogue, ((2, 5, 3), (3, 4), (4,)), (False, False, "none")),
    Layer("fused_gemm_epilogue", gemm_epilogue, ((3, 2), (4, 3), (4,)), (True, True, "gelu")),
    Layer("fused_gemm_epilogue", gemm_epilogue, ((3,), (4, 3), (4,)), (True, True, "relu")),
    Layer("fused_gemm_epilogue", gemm_epilogue, ((2, 3), (3,), (1,)), (False, False, "none")),
    Layer("rms_norm", rms_norm, ((2, 3, 5), (5,)), (1e-3,)),
    Layer("layer_norm", layer_norm, ((2, 3, 4), (12,), (3, 4))),
    Layer("layer_norm", layer_norm, ((2, 3, 4), None, (4,)), (1e-3, -1)),
    Layer("layer_norm", layer_norm, ((3, 4), None, None), (1e-3, 0)),
    Layer("softmax", torch.softmax, ((2, 5),), (-1,)),
    Layer("softmax", torch.softmax, ((3, 4, 2),), (0,)),
    Layer("softmax", torch.softmax, ((),), (0,)),
    Layer("swiglu", swiglu, ((2, 3, 5), (3, 5))),
    Layer("swiglu", swiglu, ((2, 6), None)),
    _Rotary((_Q, None, None, None, None, None)),
    _Rotary((_Q, _K, _K, Fixed((1, 2, 1, 6)), Fixed((1, 2, 1, 6)), None), (True, True)),
    _Rotary((_Q, _K, None, Fixed((7, 6)), Fixed((7, 6)), Indices((2, 3), 7)), (False,)),
    Layer("embedding", embedding, (Indices((2, 6), 3), (3, 4))),
    Layer("embedding", embedding, (Indices((9,), 3), (3, 4)), (1,)),
    Layer("cross_entropy_with_softmax", cross_entropy, ((2, 3, 5), Indices((2, 3, 1), 5))),
    Layer(
        "cross_entropy_with_softmax",
        cross_entropy,
        ((3, 9), Indices((1, 9), 3)),
        (False, False, True, 1, 0),
        positive=True,
    ),
    Layer("cross_entropy_with_softmax", cross_entropy, ((2, 5), (2, 5)), (True,), positive=True),
    Layer("cast", torch.Tensor.to, ((2, 3),), (torch.complex128,)),
    Layer(
        "dropout",
        lambda x, _, p, *rest: x * (1 - p),
        ((2, 3), None),
        (0.25, True, "downgrade_in_infer"),
    ),
    Layer("sum", torch.sum, ((2, 3),)),
    Layer("sum", lambda x, *_: x.sum((0, 2), True), ((2, 3, 4),), ([0, -1], None, True)),
    Layer("mean", torch.mean, ((2, 3, 4),), ([1],)),
    Layer("max", torch.amax, ((2, 3, 4),), ([], True)),
    Layer("reshape", lambda x, _: x.reshape(2, 6, 2), ((2, 3, 4),), ([0, -1, 2],)),
    Layer("transpose", torch.permute, ((2, 3, 4),), ([2, 0, 1],)),
    Layer("concat", torch.cat, ([(2, 3), (2, 1), (2, 2)],), (-1,)),
    Layer("split", lambda x, *_: x.split([1, 3, 2], 1), ((2, 6),), ([1, -1, 2], 1)),
    Layer("split_with_num", torch.chunk, ((4, 3),), (2, 0)),
    Layer("slice", lambda x, *_: x[1, :, -3:], ((2, 3, 4),), ([0, 2], [1, -3], [2, 99], [], [0])),
]


def each_layer(keep=lambda layer: True):
    return pytest.mark.parametrize("layer", [layer for layer in LAYERS if keep(layer)], ids=str)
