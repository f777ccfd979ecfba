"""The shape rules that `infer_meta.func` can name. The names are Paddle's."""

from collections.abc import Callable
from dataclasses import dataclass

from opwright.base.types import Type
from opwright.shapes import general, products, rows
from opwright.shapes.plan import ShapePlan


@dataclass(frozen=True, slots=True)
class Builtin:
    function: Callable[..., ShapePlan]
    #: The type of each argument that it reads, and whether that may be None. It ignores any others.
    takes: tuple[tuple[Type, bool], ...]
    outputs: int


def _builtin(function: Callable[..., ShapePlan], takes: str, outputs: int = 1) -> Builtin:
    types = ((Type.named(word.rstrip("?")), word.endswith("?")) for word in takes.split())
    return Builtin(function, tuple(types), outputs)


_ARITIES = ("Unary", "Binary", "Ternary", "Quaternary", "Quinary")

BUILTINS = {
    "UnchangedInferMeta": _builtin(general.like_each, "Tensor?"),
    "UnchangedMultiInferMeta": _builtin(general.like_each, "Tensor[]?"),
    **{
        f"General{arity}GradInferMeta": _builtin(general.like_each, "Tensor? " * count, count)
        for count, arity in enumerate(_ARITIES, 1)
    },
    "CreateInferMeta": _builtin(general.create, "int[] DataType?"),
    "CreateLikeInferMeta": _builtin(general.create_like, "Tensor DataType?"),
    "CastInferMeta": _builtin(general.cast, "Tensor DataType?"),
    "ElementwiseInferMeta": _builtin(general.elementwise, "Tensor Tensor"),
    "CompareInferMeta": _builtin(general.compare, "Tensor Tensor"),
    "MatmulInferMeta": _builtin(products.matmul, "Tensor Tensor bool bool"),
    "FusedGemmEpilogueInferMeta": _builtin(
        products.gemm_epilogue, "Tensor Tensor Tensor bool bool str", 2
    ),
    "SoftmaxInferMeta": _builtin(rows.softmax, "Tensor int"),
    "SoftmaxGradInferMeta": _builtin(rows.softmax_grad, "Tensor Tensor int"),
    "LayerNormInferMeta": _builtin(rows.layer_norm, "Tensor Tensor? Tensor? float int", 3),
    "LayerNormGradInferMeta": _builtin(
        rows.layer_norm_grad, "Tensor Tensor? Tensor? Tensor Tensor Tensor float int", 3
    ),
    "FusedRopeInferMeta": _builtin(rows.rotary, f"Tensor {'Tensor? ' * 5} bool bool", 3),
    "FusedRopeGradInferMeta": _builtin(
        rows.rotary_grad, f"{'Tensor? ' * 3} Tensor Tensor? Tensor? bool bool", 3
    ),
}
