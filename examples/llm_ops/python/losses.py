"""Reduces the losses of rows and tokens to one number."""

import torch
from torch import Tensor

__all__ = ["mean_cross_entropy", "mean_of_rows", "reduce_policy_loss"]

_ops = getattr(torch.ops, __name__.partition(".")[0])


def mean_of_rows(loss: Tensor, label: Tensor, ignore_index: int = -100) -> Tensor:
    """Return the mean over the rows that are not ignored, or 0 if all are."""
    kept = label != ignore_index
    return loss.where(kept, 0).sum() / kept.sum().clamp(min=1)


def mean_cross_entropy(
    logits: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    smoothing: float = 0.0,
    softcap: float | None = None,
    z_weight: float = 0.0,
) -> Tensor:
    """As `F.cross_entropy`, with the classes in the last dim, plus `z_weight` times the z-loss."""
    loss, z_loss = _ops.cross_entropy(logits, label, weight, ignore_index, smoothing, softcap)
    kept = label != ignore_index
    total = kept if weight is None else weight[label * kept] * kept
    mean: Tensor = loss.sum() / total.sum()
    return mean + z_weight * mean_of_rows(z_loss, label, ignore_index) if z_weight else mean


def reduce_policy_loss(
    loss: Tensor, mask: Tensor, normaliser: str = "grpo", count: float | None = None
) -> Tensor:
    """`count` is the longest completion for "dr_grpo", and the tokens of all ranks for "dapo"."""
    lengths = mask.sum(-1)
    match normaliser, count:
        case "grpo", _:
            return (loss.sum(-1) / lengths.clamp(min=1)).mean()
        case ("bnpo", _) | ("dapo", None):
            return loss.sum() / lengths.sum().clamp(min=1)
        case "dapo", float() | int() as tokens:
            return loss.sum() / tokens
        case "dr_grpo", _:
            return loss.sum(-1).mean() / (count or mask.shape[-1])
        case "luspo", _:
            return loss.sum(-1).mean()
    raise ValueError(f"{normaliser!r} is none of grpo, bnpo, dapo, dr_grpo and luspo")
