"""Shapes the arguments of the rotary embedding for the formulas in specs/row_ops.yaml."""

import torch
from torch import Tensor

from .library import ops, shaped


def _tables(positions: Tensor, q: Tensor, pairs: bool, base: float) -> list[Tensor]:
    """Return a row of sines and one of cosines for each position."""
    if base <= 0:
        raise RuntimeError("fused_rotary_position_embedding: `rotary_emb_base` must be positive")
    # In float64, since a float32 angle is off by 0.004 at position 65,536.
    exponents = torch.arange(0, q.shape[-1], 2, dtype=torch.float64, device=q.device) / -q.shape[-1]
    angles = positions.reshape(-1, 1) * base**exponents
    halves = (each.to(_accumulator(q)) for each in (angles.sin(), angles.cos()))
    return [torch.stack([each, each], 2 if pairs else 1).flatten(1) for each in halves]


def _accumulator(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def _as_table(table: Tensor, q: Tensor) -> Tensor:
    rows = shaped(table, table.shape[1::2] if table.dim() == 4 else table.shape)
    return rows if rows.dtype in (q.dtype, _accumulator(q)) else rows.to(_accumulator(q))


def rotate(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    sin: Tensor | None,
    cos: Tensor | None,
    ids: Tensor | None,
    pairs: bool,
    time_major: bool,
    base: float,
    *,
    transposed: bool = False,
    wanted: int = -1,
) -> list[Tensor | None]:
    length = q.shape[-4 if time_major else -3]
    if sin is not None and cos is not None:
        tables = [_as_table(sin, q), _as_table(cos, q)]
    elif ids is None:
        tables = _tables(torch.arange(length, device=q.device), q, pairs, base)
    else:
        tables = _tables(ids, q, pairs, base)
        ids = torch.arange(ids.numel(), device=q.device).view(ids.shape)
    if time_major:
        ids = torch.arange(length, device=q.device).unsqueeze(0) if ids is None else ids
        ids = ids.t().expand(q.shape[-4:-2])
    formula = ops.rotate_pairs if pairs else ops.rotate_halves
    return [
        formula(x, *tables, ids, transposed) if x is not None and wanted >> position & 1 else None
        for position, x in enumerate((q, k, v))
    ]


def rotate_back(
    q_grad: Tensor,
    k_grad: Tensor | None,
    v_grad: Tensor | None,
    sin: Tensor | None,
    cos: Tensor | None,
    ids: Tensor | None,
    pairs: bool,
    time_major: bool,
    base: float,
    wanted: int,
) -> list[Tensor | None]:
    grads = (q_grad, k_grad, v_grad)
    return rotate(*grads, sin, cos, ids, pairs, time_major, base, transposed=True, wanted=wanted)
