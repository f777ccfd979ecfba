"""The block quantisers of examples/llm_ops, and the global norm of a model's gradients."""

import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cliffs.cases import FORWARD, Case, Maker, load_ops, read_entries
from measure import Row, in_turns, is_chosen
from passes import compiled

_HERE = Path(__file__).resolve().parent
_OPS = read_entries(str(_HERE / "specs" / "bits.yaml"))
_OPS |= read_entries(str(_HERE.parents[1] / "examples/llm_ops/specs/microscaling_ops.yaml"))
_E4M3 = torch.float8_e4m3fn
# The parameters of one layer of SmolLM2-135M.
_LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), *[(1536, 576)] * 3, (576,), (576,)]


def _packed(x: Tensor) -> Tensor:
    """Round to 4-bit floats by arithmetic alone, which Inductor fuses."""
    size = x.abs().clamp(max=6)
    above_two = torch.where(size < 4, size.round() + 2, (size * 0.5).round() + 4)
    code = (
        torch.where(size < 2, (size * 2).round(), above_two).int() | x.view(torch.int32) >> 28 & 8
    )
    return (code[..., 0::2] | code[..., 1::2] << 4).to(torch.uint8).flatten(-2)


def _scaled_for_mx(x: Tensor, power: int) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 32))
    code = ((blocks.abs().amax(-1).view(torch.int32) >> 23) - power).clamp(min=0)
    return blocks / (code.clamp(min=1) << 23).view(torch.float32)[..., None], code.to(torch.uint8)


def _to_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scaled, code = _scaled_for_mx(x, 8)
    return scaled.clamp(-448, 448).to(_E4M3).flatten(-2), code


def _to_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    scaled, code = _scaled_for_mx(x, 2)
    return _packed(scaled), code


def _to_nvfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, 16))
    scale = (blocks.abs().amax(-1) / 6).clamp(2**-6, 448).to(_E4M3)
    return _packed(blocks * (1 / scale.float())[..., None]), scale


def _gradients(layers: int, make: Maker) -> list[Tensor]:
    return [make(*shape) for shape in _LAYER * layers]


def _norm_by_products(grads: list[Tensor]) -> Tensor:
    return torch.stack([torch.dot(each.view(-1), each.view(-1)) for each in grads]).sum().sqrt()


def _clip(norm_of: Callable[[list[Tensor]], Tensor], grads: list[Tensor], limit: float) -> Tensor:
    norm = norm_of(grads)
    torch._foreach_mul_(grads, (limit / (norm + 1e-6)).clamp(max=1))
    return norm


def _row(title: str, case: Case, op: Any, peers: Mapping[str, Any], *given: Any) -> Row:
    own, *times = in_turns(*(partial(each, *given) for each in (op, *peers.values())))
    peer, fastest = min(zip(peers, times, strict=True), key=lambda pair: statistics.median(pair[1]))
    return Row(title, f"{case.label}, {FORWARD}", peer, "speed", 0.95, own, fastest)


def _quantisers(device: str) -> Iterator[Row]:
    for name, plain in (("MXFP8", _to_mxfp8), ("MXFP4", _to_mxfp4), ("NVFP4", _to_nvfp4)):
        entry = _OPS[f"to_{name.lower()}"]
        case = Case(f"{name}, 2048 x 4096", entry, plain, lambda m: [m(2048, 4096)], "bfloat16")
        if is_chosen(case.label, FORWARD):
            (op,), (inputs, _) = load_ops([(case, ())], device), case.operands(device, FORWARD)
            for ours, theirs in zip(op(*inputs), plain(*inputs), strict=True):
                assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
            yield _row("forms", case, op, {"eager": plain, "Inductor": compiled(plain)}, *inputs)


def _norms(device: str) -> Iterator[Row]:
    foreach = partial(torch.nn.utils.get_total_norm, foreach=True)
    peers: dict[str, Any] = {"foreach": foreach, "dot": _norm_by_products}
    for title, name, dtype, layers in (
        ("forms", "global_norm", "float32", 30),
        ("totals", "global_norm", "bfloat16", 30),
        ("totals", "clip", "float32", 30),
    ):
        label = f"{name.replace('_', ' ')}, {len(_LAYER) * layers} gradients"
        case = Case(label, _OPS[name], _norm_by_products, partial(_gradients, layers), dtype)
        if not is_chosen(case.label, FORWARD):
            continue
        (op,), (grads, _) = load_ops([(case, ())], device), case.operands(device, FORWARD)
        # A limit that is never reached keeps the gradients as they are, and costs the same.
        limit = [1e9] if name == "clip" else []
        exact = torch.stack([each.double().square().sum() for each in grads]).sum().sqrt()
        torch.testing.assert_close(op(grads, *limit), exact.to(grads[0].dtype))
        own = {key: partial(_clip, each) if limit else each for key, each in peers.items()}
        yield _row(title, case, op, own, grads, *limit)


def bits(device: str) -> Iterator[Row]:
    yield from _quantisers(device)
    yield from _norms(device)
