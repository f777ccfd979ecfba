"""Reads `infer_meta.spmd_rule`."""

from opwright.diagnostics import Reporter, suggest
from opwright.spec.fields import as_text
from opwright.spec.sources import Sources
from opwright.spec.yaml_tree import Map

# Paddle's names. Each of these has a rule for its forward op, and one for its gradient.
_FAMILIES = (
    *("CEmbedding", "Cast", "CrossEntropyWithSoftmax", "ElementwiseBinary", "ElementwiseUnary"),
    *("Embedding", "FlashAtt", "FusedGemmEpilogue", "FusedRope", "LayerNorm", "Matmul", "Reshape"),
    *("RmsNorm", "Scale", "Softmax", "SwiGLU", "Transpose", "Where"),
)
_DYNAMIC = (
    *("Concat", "ConcatGrad", "ReductionMax", "ReductionMean", "ReductionSum", "Slice"),
    *("SliceGrad", "Split", "SplitWithNum"),
)
RULES = (
    *(f"{family}{grad}InferSpmd" for family in _FAMILIES for grad in ("", "Grad")),
    *(f"{name}InferSpmdDynamic" for name in _DYNAMIC),
    "ElementwiseBinaryWithPartialInferSpmd",
    "EmbeddingInferSpmdUnsupportVocabParallel",
    "ReductionGradInferSpmd",
)


def read_spmd_rule(section: Map, sources: Sources, reporter: Reporter) -> str | None:
    if "spmd_rule" not in section.values:
        return None
    name = as_text(section.values["spmd_rule"], "spmd_rule")
    if ":" in name.value:
        sources.has_python(name, reporter, count=None)
    elif name.value not in RULES:
        message = f"`{name.value}` is not a known sharding rule"
        reporter.missing("missing-spmd-rule", message, name.span, suggest(name.value, RULES))
    return name.value
