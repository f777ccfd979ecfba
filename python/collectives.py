"""The collectives of specs/collective_ops.yaml, on `torch.distributed`."""

import torch
import torch.distributed as dist
from torch import Tensor

from opwright.distributed import extreme_keys, from_extreme_keys, ring, ring_size

from .library import ops, require

SUM, MAX, MIN, PRODUCT, AVERAGE = range(5)

_Gradients = tuple[Tensor | None, Tensor | None]

_REDUCTIONS = ("SUM", "MAX", "MIN", "PRODUCT", "SUM")
# gloo's sum of bools leaves bytes that are neither true nor false.
_BOOL_REDUCTIONS = ("MAX", "MAX", "MIN", "MIN")
# Neither gloo nor NCCL reduces these.
_CARRIERS = {torch.int16: torch.int32, torch.bool: torch.uint8}


def _checked_ring(ring_id: int, nranks: int, rank: int | None = None) -> "dist.ProcessGroup":
    group = ring(ring_id)
    if nranks not in (0, group.size()):
        raise ValueError(f"`nranks` is {nranks}, but ring {ring_id} has {group.size()} rank(s)")
    if rank not in (None, group.rank()) and (rank, nranks) != (0, 0):
        raise ValueError(f"`rank` is {rank}, but this is rank {group.rank()} of ring {ring_id}")
    return group


def _resized(op: str, x: Tensor, dim: int, ring_id: int, nranks: int, *, joins: bool) -> Tensor:
    if nranks < 0:
        raise ValueError(f"{op}: `nranks` is {nranks}; pass the ring's size, or 0")
    if not x.dim():
        raise RuntimeError(f"{op}: `x` must have at least one dim")
    count, shape = nranks or ring_size(ring_id), list(x.shape)
    if not joins:
        require(
            shape[dim] % count == 0,
            lambda: f"{op}: dim {dim} of shape {list(x.shape)} has no {count} equal parts",
        )
    shape[dim] = shape[dim] * count if joins else shape[dim] // count
    return x.new_empty(shape)


def all_gather_shape(x: Tensor, ring_id: int, nranks: int) -> Tensor:
    return _resized("all_gather", torch.atleast_1d(x), 0, ring_id, nranks, joins=True)


def reduce_scatter_shape(x: Tensor, ring_id: int, nranks: int) -> Tensor:
    return _resized("reduce_scatter", x, 0, ring_id, nranks, joins=False)


def split_shape(x: Tensor, nranks: int, ring_id: int) -> Tensor:
    return _resized("c_split", x, -1, ring_id, nranks, joins=False)


def concat_shape(x: Tensor, nranks: int, ring_id: int) -> Tensor:
    return _resized("c_concat", x, -1, ring_id, nranks, joins=True)


def _reduction(x: Tensor, reduce_type: int) -> "dist.ReduceOp.RedOpType":
    if reduce_type not in range(len(_REDUCTIONS)):
        raise ValueError(
            f"all_reduce: `reduce_type` is {reduce_type}, "
            "but must be 0 sum, 1 max, 2 min, 3 product or 4 average"
        )
    if reduce_type == AVERAGE and not (x.is_floating_point() or x.is_complex()):
        raise RuntimeError(f"all_reduce: an average cannot have dtype {x.dtype}")
    if x.is_complex() and reduce_type not in (SUM, AVERAGE):
        raise RuntimeError("all_reduce: complex numbers have only a sum and an average")
    names = _BOOL_REDUCTIONS if x.dtype == torch.bool else _REDUCTIONS
    reduction: dist.ReduceOp.RedOpType = getattr(dist.ReduceOp, names[reduce_type])
    return reduction


def _carrier(x: Tensor, *, copy: bool) -> Tensor:
    """A process group reads a tensor as if it were contiguous."""
    dtype = _CARRIERS.get(x.dtype, x.dtype)
    return x.to(dtype, copy=copy, memory_format=torch.contiguous_format).contiguous()


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _as_bytes(x: Tensor) -> Tensor:
    """A backend can move these, whatever dtypes it knows."""
    return x.as_strided([x.numel()], [1]).view(torch.uint8)


def identity(x: Tensor, ring_id: int) -> Tensor:
    ring(ring_id)  # or a wrong one would show only in the backward
    return x


def all_reduce(x: Tensor, ring_id: int, reduce_type: int = SUM) -> Tensor:
    group, reduction = ring(ring_id), _reduction(x, reduce_type)
    if reduce_type in (MAX, MIN) and x.is_floating_point():  # a backend may drop a NaN
        kind = "max" if reduce_type == MAX else "min"
        dist.all_reduce(keys := extreme_keys(x, kind).contiguous(), dist.ReduceOp.MAX, group)
        return from_extreme_keys(keys, kind, x.dtype)
    out = _carrier(x, copy=True)
    # In float16 the sum could overflow where the average does not.
    divides_first = x.dtype == torch.float16
    if reduce_type == AVERAGE and divides_first:
        out /= group.size()
    dist.all_reduce(out, reduction, group)
    if reduce_type == AVERAGE and not divides_first:
        out /= group.size()
    return out.to(x.dtype)


def all_gather(x: Tensor, ring_id: int, nranks: int) -> Tensor:
    group, x = _checked_ring(ring_id, nranks), torch.atleast_1d(x).contiguous()
    out = x.new_empty(group.size() * x.shape[0], *x.shape[1:])
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    if x.numel():
        gather(_as_bytes(out), _as_bytes(x), group)
    return out


def reduce_scatter(x: Tensor, ring_id: int, nranks: int) -> Tensor:
    group, whole = _checked_ring(ring_id, nranks), _carrier(x, copy=False)
    out = whole.new_empty(x.shape[0] // group.size(), *x.shape[1:])
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    if x.numel():
        scatter(_as_real(out), _as_real(whole), _reduction(x, SUM), group)
    return out.to(x.dtype)


def split(x: Tensor, rank: int, nranks: int, ring_id: int) -> Tensor:
    group = _checked_ring(ring_id, nranks, rank)
    size = x.shape[-1] // group.size()
    return x.narrow(-1, group.rank() * size, size)


def concat(x: Tensor, rank: int, nranks: int, ring_id: int) -> Tensor:
    _checked_ring(ring_id, nranks, rank)
    return all_gather(x.unsqueeze(0), ring_id, nranks).movedim(0, -2).flatten(-2)


def bias_once(bias: Tensor, ring_id: int) -> Tensor:
    return bias if ring(ring_id).rank() == 0 else torch.zeros_like(bias)


def identity_grad(out_grad: Tensor, ring_id: int) -> Tensor:
    if out_grad.is_complex():
        parts = torch.view_as_real(out_grad.resolve_conj())
        return torch.view_as_complex(ops.mp_allreduce_sum(parts, ring_id))
    summed: Tensor = ops.mp_allreduce_sum(out_grad, ring_id)
    return summed


def all_reduce_grad(out_grad: Tensor, ring_id: int, reduce_type: int) -> Tensor:
    if reduce_type not in (SUM, AVERAGE):
        raise NotImplementedError("all_reduce: only a sum and an average have a gradient")
    reduced: Tensor = ops.all_reduce(out_grad, ring_id, reduce_type)
    return reduced


def all_gather_grad(x: Tensor, out_grad: Tensor, ring_id: int, nranks: int) -> Tensor:
    part: Tensor = ops.reduce_scatter(out_grad, ring_id, nranks)
    return part if x.dim() else part.squeeze(0)


def _bias_grad(out_grad: Tensor, wanted: int) -> Tensor | None:
    return out_grad.sum_to_size(out_grad.shape[-1:]) if wanted & 2 else None


def all_reduce_biased_grad(out_grad: Tensor, ring_id: int, wanted: int) -> _Gradients:
    x_grad = ops.all_reduce(out_grad, ring_id) if wanted & 1 else None
    return x_grad, _bias_grad(out_grad, wanted)


def reduce_scatter_biased_grad(
    out_grad: Tensor, ring_id: int, nranks: int, wanted: int
) -> _Gradients:
    x_grad = ops.all_gather(out_grad, ring_id, nranks) if wanted & 1 else None
    return x_grad, _bias_grad(out_grad, wanted)
