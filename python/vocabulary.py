"""An embedding and a loss whose vocabulary is split over the ranks.

Neither reads a value, so both can be traced. An id that no rank has is left out of range for
torch's own lookup, which then raises on every rank.
"""

import torch
from torch import Tensor

from . import layers
from .library import ops


def embedding(weight: Tensor, x: Tensor, start_index: int, vocab_size: int) -> Tensor:
    layers.check_lookup("c_embedding", x, weight)
    if start_index < 0:
        raise ValueError(f"c_embedding: `start_index` is {start_index}, but cannot be negative")
    local = x.long() - start_index
    is_elsewhere = (local < 0) | (local >= weight.shape[0])
    is_invalid = (x < 0) | (x.long() >= vocab_size) if vocab_size >= 0 else x < 0
    if weight.shape[0] == 0:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, 1))
    rows = torch.embedding(weight, local.masked_fill(is_elsewhere, 0).masked_fill(is_invalid, -1))
    return rows.masked_fill(is_elsewhere.unsqueeze(-1), 0)


def cross_entropy(
    logits: Tensor, label: Tensor, ignore_index: int, ring_id: int, rank: int, nranks: int
) -> tuple[Tensor, Tensor]:
    op = "c_softmax_with_cross_entropy"
    if not (logits.is_floating_point() and logits.dim()):
        raise RuntimeError(f"{op}: `logits` must be floating-point, with a dim for the classes")
    label = label.unsqueeze(-1) if label.dim() == logits.dim() - 1 else label
    layers.check_label(op, label, logits, [*logits.shape[:-1], 1], soft=False)
    label, classes = label.long(), logits.shape[-1]
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if classes == 0:
        scores = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf)

    # One gather tells each rank the largest logit of every row, and where its own classes start.
    largest = scores.detach().amax(-1).flatten().double()
    mine = torch.cat([largest, largest.new_full([1], classes)]).unsqueeze(-1)
    everyone = ops.c_concat(mine, rank, nranks, ring_id)
    counts = everyone[-1].long()
    start = ops.c_split(counts.cumsum(0) - counts, rank, nranks, ring_id).squeeze(0)
    shifted = scores - everyone[:-1].amax(-1).to(scores.dtype).view(label.shape)

    is_ignored, local = label == ignore_index, label - start
    is_elsewhere = (local < 0) | (local >= classes) | is_ignored
    is_invalid = ((label < 0) | (label >= counts.sum())) & ~is_ignored
    index = local.masked_fill(is_elsewhere, 0).masked_fill(is_invalid, shifted.shape[-1])
    picked, powers = shifted.gather(-1, index).masked_fill(is_elsewhere, 0), shifted.exp()
    parts = torch.cat([powers.sum(-1, keepdim=True), picked], -1)
    total, target = ops.mp_allreduce_sum(parts, ring_id).split(1, -1)

    loss = (total.log() - target).masked_fill(is_ignored, 0)
    softmax = powers.narrow(-1, 0, classes) / ops.c_identity(total, ring_id)
    return softmax.to(logits.dtype), loss.to(logits.dtype)
