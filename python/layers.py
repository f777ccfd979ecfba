"""Layers that are made of ATen's ops, with Paddle's arguments."""

import torch
from torch import Tensor

from .library import ops, require, wrap_axis

_DROPOUT_MODES = ("upscale_in_train", "downgrade_in_infer", "downscale_in_infer")


def check_lookup(op: str, x: Tensor, weight: Tensor) -> None:
    if x.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"{op}: `x` has dtype {x.dtype}, but must be int32 or int64")
    if weight.dim() != 2:
        raise RuntimeError(f"{op}: `weight` of shape {list(weight.shape)} must have 2 dims")
    if x.device != weight.device:
        raise RuntimeError(
            f"{op}: `x` is on the device {x.device}, and `weight` on {weight.device}"
        )


def embedding(x: Tensor, weight: Tensor, padding_idx: int, sparse: bool) -> Tensor:
    check_lookup("embedding", x, weight)
    if padding_idx == -1:
        return torch.embedding(weight, x, sparse=sparse)
    if not 0 <= padding_idx < weight.shape[0]:
        raise IndexError(
            f"embedding: `padding_idx` {padding_idx} is not one of {weight.shape[0]} rows"
        )
    rows = torch.embedding(weight, x, padding_idx, sparse=sparse)
    return rows.masked_fill((x == padding_idx).unsqueeze(-1), 0)


def check_label(op: str, label: Tensor, scores: Tensor, shape: list[int], soft: bool) -> None:
    if label.is_floating_point() != soft or label.dtype == torch.bool or label.is_complex():
        wanted = "probabilities" if soft else "integer classes"
        if op == "cross_entropy_with_softmax" and not soft:
            wanted += ", unless `soft_label` is set"
        raise RuntimeError(f"{op}: `label` has dtype {label.dtype}, but must hold {wanted}")

    def message() -> str:
        return (
            f"{op}: `label` has shape {list(label.shape)}, "
            f"but must have {shape} to fit scores of shape {list(scores.shape)}"
        )

    require(label.dim() == len(shape), message)
    for size, wanted_size in zip(label.shape, shape, strict=True):
        require(size == wanted_size, message)


def cross_entropy(
    scores: Tensor, label: Tensor, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int
) -> tuple[Tensor, Tensor]:
    axis = wrap_axis("cross_entropy_with_softmax", axis, scores)
    if not scores.is_floating_point():
        raise RuntimeError(f"cross_entropy_with_softmax: `input` cannot have dtype {scores.dtype}")
    shape = list(scores.shape)
    if not soft_label:
        shape[axis] = 1
        label = label.unsqueeze(axis) if label.dim() == scores.dim() - 1 else label
    check_label("cross_entropy_with_softmax", label, scores, shape, soft_label)
    softmax = scores.softmax(axis) if use_softmax else scores
    source = scores.log_softmax(axis) if use_softmax else scores
    # What does not count is masked before the logarithm or the product, which could give NaN.
    if soft_label:
        if not use_softmax:
            source = source.masked_fill((label == 0) & (source == 0), 1).log()
        terms = label * source.masked_fill((label == 0) & source.isinf(), 0)
        return softmax, -terms.sum(axis, keepdim=True)
    label = label.long()
    ignored = label == ignore_index
    picked = source.gather(axis, label.masked_fill(ignored, 0))
    picked = picked if use_softmax else picked.masked_fill(ignored, 1).log()
    return softmax, (-picked).masked_fill(ignored, 0)


def seeded_mask(x: Tensor, seed_tensor: Tensor | None, keep: float, seed: int) -> Tensor:
    generator = torch.Generator(x.device)
    generator.manual_seed(seed if seed_tensor is None else int(seed_tensor))
    return x.new_empty(x.shape, dtype=torch.bool).bernoulli_(keep, generator=generator)


def dropout(
    x: Tensor,
    seed_tensor: Tensor | None,
    p: float,
    is_test: bool,
    mode: str,
    seed: int,
    fix_seed: bool,
) -> tuple[Tensor, Tensor]:
    if mode not in _DROPOUT_MODES:
        raise ValueError(f"dropout: `mode` is {mode!r}, but must be one of {_DROPOUT_MODES}")
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: `p` is {p}, but must be a probability")
    if not x.is_floating_point():
        raise RuntimeError(f"dropout: `x` has dtype {x.dtype}, but must be floating-point")
    upscales = mode == "upscale_in_train"
    if is_test:
        return x if upscales else x * (1 - p), x.new_ones((), dtype=torch.bool).expand(x.shape)
    if seed_tensor is not None or fix_seed:
        mask = ops.seeded_mask(x.detach(), seed_tensor, 1 - p, seed)
    else:
        out, mask = torch.native_dropout(x, p, True)
        if upscales:
            return out, mask
    return x * mask * (1 / (1 - p) if upscales and p < 1 else 1), mask
