"""Rules for matrix products, lookups and attention."""

from dataclasses import replace
from math import gcd
from typing import Any

from opwright.spmd.rule import Dims, Rule, broadcast, numbered, offers_of
from opwright.spmd.specs import TensorSpec


def _matrix(x: TensorSpec, axes: Dims, transposed: bool) -> Dims:
    if not x.shape:
        raise ValueError("a matrix product needs operands with at least one dim")
    return ("k",) if len(x.shape) == 1 else axes[::-1] if transposed else axes


def matmul(
    x: TensorSpec, y: TensorSpec, transpose_x: bool = False, transpose_y: bool = False
) -> Rule:
    (x_batch, y_batch), batch = broadcast(x.shape[:-2], y.shape[:-2])
    left, right = _matrix(x, ("m", "k"), transpose_x), _matrix(y, ("k", "n"), transpose_y)
    out = batch + tuple(axis for axis in "mn" if axis in left + right)
    inputs = [x_batch + left, y_batch + right]
    # A mesh dim that several axes want goes to a batch, then to the longer of `m` and `n`.
    sizes = dict(zip((*inputs[0], *inputs[1]), (*x.shape, *y.shape), strict=True))
    ranks = {"m": 1, "n": 2 if sizes.get("m", 0) >= sizes.get("n", 0) else 0.5, "k": 3}
    offers = sorted(offers_of((x, inputs[0]), (y, inputs[1])), key=lambda o: ranks.get(o[0], 0))
    return Rule(inputs, [out], {"k": "sum"}, linear=[[0], [1]], offers=offers)


def gemm_epilogue(
    x: TensorSpec,
    y: TensorSpec,
    bias: TensorSpec,
    trans_x: bool = False,
    trans_y: bool = False,
    activation: str = "none",
) -> Rule:
    product = matmul(x, y, trans_x, trans_y)
    follows_y = len(y.shape) > 1 and bias.shape == (y.shape[-2 if trans_y else -1],)
    inputs = [*product.inputs, ("n" if follows_y else None,)]
    rule = Rule(inputs, [*product.outputs] * 2, offers=offers_of((x, inputs[0]), (y, inputs[1])))
    if activation != "none":
        return rule
    linear = [[0, 2], [1, 2]]
    return replace(
        rule, outputs=[*product.outputs, None], reduced={"k": "sum"}, linear=linear, addends=[2]
    )


def whole_table(
    x: TensorSpec, weight: TensorSpec, padding_idx: int = -1, sparse: bool = False
) -> Rule:
    ids = numbered(len(x.shape))
    # torch's second derivative fails on a rank that has no ids.
    return Rule([ids, ("row", "width")], [(*ids, "width")], linear=[[1]], filled=ids)


def embedding(
    x: TensorSpec, weight: TensorSpec, padding_idx: int = -1, sparse: bool = False
) -> Rule:
    """A rank reads the rows that others hold as zeros. It needs to be told its `start_index`."""
    return replace(
        whole_table(x, weight),
        reduced={"row": "sum"},
        local_attrs=lambda shard: {"start_index": shard.starts["row"]},
    )


def c_embedding(
    weight: TensorSpec, x: TensorSpec, start_index: int = 0, vocab_size: int = -1
) -> Rule:
    ids = numbered(len(x.shape))
    return Rule(
        [("row", "width"), ids],
        [(*ids, "width")],
        {"row": "sum"},
        linear=[[0]],
        local_attrs=lambda shard: {"start_index": start_index + shard.starts["row"]},
    )


def attention(
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    fixed_seed_offset: TensorSpec | None = None,
    attn_mask: TensorSpec | None = None,
    **_: Any,
) -> Rule:
    """Its results are the output, the softmax, its log-sum-exp, and the generator's state."""
    queries, keys = ("batch", "seq", "heads", None), ("batch", None, "heads", None)
    scores = ("batch", "heads", "seq", "keys")
    mask: Dims | None = None
    if attn_mask:
        pairs = zip(scores[4 - len(attn_mask.shape) :], attn_mask.shape, strict=True)
        mask = tuple(None if size == 1 or axis == "keys" else axis for axis, size in pairs)
    return Rule(
        [queries, keys, keys, (None,) if fixed_seed_offset else None, mask],
        [(*queries[:3], "width"), scores, scores[:3], ("state",)],
        replicated=["seq"],
        sizes={"width": v.shape[3], "keys": k.shape[1], "state": 2},
        divides=shared_heads(q, k),
        constant=[3],
        offers=offers_of((q, queries), (k, keys), (attn_mask, mask)),
    )


def shared_heads(*tensors: TensorSpec | None, dim: int = -2) -> dict[str, int]:
    """With fewer key heads than query heads, each rank needs whole groups."""
    counts = {each.shape[dim] for each in tensors if each}
    return {"heads": gcd(*counts)} if len(counts) > 1 else {}
