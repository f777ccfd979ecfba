"""Rules for ops that rearrange a tensor."""

from collections.abc import Iterator, Sequence
from math import gcd, prod

from opwright.spmd.rule import Offer, Rule, numbered, replaced, wrapped
from opwright.spmd.specs import TensorSpec


def transpose(x: TensorSpec, perm: Sequence[int]) -> Rule:
    dims = numbered(len(x.shape))
    return Rule([dims], [tuple(dims[each] for each in perm)], linear=[[0]])


def _resolved(x: TensorSpec, shape: Sequence[int]) -> list[int]:
    sizes = [
        x.shape[dim] if size == 0 and dim < len(x.shape) else size for dim, size in enumerate(shape)
    ]
    rest = prod(x.shape) // max(1, prod(size for size in sizes if size != -1))
    return [rest if size == -1 else size for size in sizes]


def _group_heads(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[int, int, bool]]:
    """The first dims of each run that has as many elements on both sides, and if they are alone."""
    starts = {prod(new[:dim]): dim for dim, size in enumerate(new) if size != 1}
    for dim, size in enumerate(old):
        if size != 1 and (match := starts.get(prod(old[:dim]))) is not None:
            yield dim, match, size == new[match]


def reshape(x: TensorSpec, shape: Sequence[int]) -> Rule:
    """Only the outermost dim of a run that is merged or split can stay sharded."""
    sizes = _resolved(x, shape)
    old, new = numbered(len(x.shape), "old"), numbered(len(sizes), "new")
    heads = list(_group_heads(x.shape, sizes)) if prod(sizes) else []
    return Rule(
        [replaced(old, {dim: new[match] for dim, match, _ in heads})],
        [new],
        linear=[[0]],
        sizes=dict(zip(new, sizes, strict=True)),
        divides={new[to]: gcd(x.shape[dim], sizes[to]) for dim, to, alone in heads if not alone},
        filled=new,  # a size of 0 would mean "keep this dim"
        local_attrs=lambda shard: {"shape": list(shard.output_shapes[0])},
    )


def _cheapest_offers(parts: Sequence[TensorSpec], joined: int) -> list[Offer]:
    """Gives each mesh dim the axis that moves the least. Those that all parts agree on go first."""
    places: dict[int, list[int | None]] = {}
    for index, part in enumerate(parts):
        for dim, mesh_dims in enumerate(part.sharding):
            for mesh_dim in mesh_dims:
                places.setdefault(mesh_dim, [None] * len(parts))[index] = dim
    agreed = {mesh_dim: dims[0] for mesh_dim, dims in places.items() if len(set(dims)) == 1}
    chosen = dict(agreed)
    for mesh_dim in sorted(places.keys() - agreed.keys()):
        pairs = list(zip(parts, places[mesh_dim], strict=True))
        moved = {
            dim: sum(prod(part.shape) for part, place in pairs if place not in (None, dim))
            for dim in range(len(parts[0].shape))
            if dim != joined and dim not in chosen.values()
        }
        chosen[mesh_dim] = min(moved, key=moved.__getitem__, default=None)
    dims = sorted({dim for dim in chosen.values() if dim is not None and dim != joined})
    return [(f"d{dim}", tuple(sorted(m for m in chosen if chosen[m] == dim))) for dim in dims]


def concat(x: Sequence[TensorSpec], axis: int = 0) -> Rule:
    dims, dim = numbered(len(x[0].shape)), wrapped(axis, x[0])
    return Rule(
        [[replaced(dims, {dim: None})] * len(x)],
        [dims],
        linear=[[0]],
        sizes={dims[dim]: sum(each.shape[dim] for each in x)},
        offers=_cheapest_offers(x, dim),
    )


def split(x: TensorSpec, sections: Sequence[int], axis: int = 0) -> Rule:
    dims, dim = numbered(len(x.shape)), wrapped(axis, x)
    rest = x.shape[dim] - sum(size for size in sections if size != -1)
    parts = {f"part{index}": rest if size == -1 else size for index, size in enumerate(sections)}
    outputs = [replaced(dims, {dim: part}) for part in parts]
    return Rule([dims], [outputs], linear=[[0]], sizes=parts)


def split_with_num(x: TensorSpec, num: int, axis: int = 0) -> Rule:
    return split(x, [x.shape[wrapped(axis, x)] // num] * num, axis)


def slice_(
    input: TensorSpec,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    infer_flags: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> Rule:
    dims, cut = numbered(len(input.shape)), [wrapped(axis, input) for axis in axes]
    sizes = {
        f"cut{dim}": len(range(input.shape[dim])[start:end])
        for dim, start, end in zip(cut, starts, ends, strict=True)
    }
    out = replaced(dims, {dim: f"cut{dim}" for dim in cut})
    dropped = {wrapped(axis, input) for axis in decrease_axis}
    kept = tuple(axis for dim, axis in enumerate(out) if dim not in dropped)
    return Rule([dims], [kept], linear=[[0]], sizes=sizes)
