"""Reduces the losses of rows and tokens to one number."""

from typing import Any

import torch
from torch import Tensor

__all__ = ["mean_cross_entropy", "mean_of_rows", "reduce_policy_loss", "sequence_weights"]

_ops = getattr(torch.ops, __name__.partition(".")[0])


def _check_shape(name: str, given: Tensor, shape: torch.Size) -> None:
    if given.shape != shape:
        raise ValueError(f"`{name}` has shape {list(given.shape)}, but must have {list(shape)}")


def beside(logits: Tensor, given: Tensor | None) -> Any:
    """Beside DTensor logits, a plain tensor counts as replicated, as under `loss_parallel`."""
    if given is None or not hasattr(logits, "device_mesh") or hasattr(given, "device_mesh"):
        return given
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(given, logits.device_mesh, run_check=False)


def divided(total: Tensor, count: Tensor | float) -> Tensor:
    """If all rows are ignored, the mean is NaN and its gradient is 0, as in torch."""
    count = torch.as_tensor(count, device=total.device)
    return total.where(count != 0, total.detach()) / count


def mean_of_rows(loss: Tensor, label: Tensor, ignore_index: int = -100) -> Tensor:
    """Return the mean over the rows that are not ignored, or 0 if all are."""
    _check_shape("label", label, loss.shape)
    kept: Tensor = beside(loss, label) != ignore_index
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
    _check_shape("label", label, logits.shape[:-1])
    logits, label = logits.reshape(-1, logits.shape[-1]), label.flatten()
    label, weight = beside(logits, label), beside(logits, weight)
    loss, z_loss = _ops.cross_entropy(logits, label, weight, ignore_index, smoothing, softcap)
    kept = label != ignore_index
    total = kept if weight is None else weight[label * kept] * kept
    mean = divided(loss.sum(), total.sum())
    return mean + z_weight * mean_of_rows(z_loss, label, ignore_index) if z_weight else mean


def _divisors(mask: Tensor, normaliser: str, count: Tensor | float | None) -> Tensor:
    lengths = mask.sum(-1)
    ones, sequences = torch.ones_like(lengths), lengths.numel()
    match normaliser:
        case "grpo":
            return lengths.clamp(min=1) * sequences
        case "bnpo" | "dapo":
            tokens = lengths.sum() if count is None or normaliser == "bnpo" else count
            return (ones * tokens).clamp(min=1)
        case "dr_grpo":
            return ones * sequences * (mask.shape[-1] if count is None else count)
        case "luspo":
            return ones * sequences
    raise ValueError(f"{normaliser!r} is none of grpo, bnpo, dapo, dr_grpo and luspo")


def sequence_weights(
    mask: Tensor, normaliser: str = "grpo", count: Tensor | float | None = None
) -> Tensor:
    """Return what the summed token losses of each sequence weigh in the loss of a policy.

    `count` is the longest completion for "dr_grpo". For "dapo", it is the tokens of all ranks,
    divided by the number of ranks if their gradients are averaged, as under DDP and FSDP.
    """
    return 1 / _divisors(mask, normaliser, count).float()


def reduce_policy_loss(
    loss: Tensor, mask: Tensor, normaliser: str = "grpo", count: Tensor | float | None = None
) -> Tensor:
    """Return the sum of the token losses, with the weights of `sequence_weights`."""
    _check_shape("mask", mask, loss.shape)
    return (loss.where(mask, 0).sum(-1) / _divisors(mask, normaliser, count)).sum()
