"""The linear losses of examples/llm_ops beside Liger's `chunked_loss`, for a training step.

It needs `pip install --no-deps liger-kernel==0.8.7`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from llm import load_llm_ops
from measure import Row, in_turns, is_chosen, peak_bytes
from opwright.spec.link.selection import Selection

_LOSSES = "dpo", "cpo", "orpo", "simpo", "kto", "grpo"
_OPS = "linear_log_probability", "linear_jsd", *(f"linear_{name}_loss" for name in _LOSSES)
_WIDTH, _CLASSES = 576, 49152
#: Liger is faster with larger chunks. The logits of this many tokens fill our own scratch memory.
_CHUNK = 512
#: In the second batch, the logits of one pair are too many for our scratch.
_SHORT, _LONG = (8, 128), (2, 512)
_ROUNDS = 3

#: A name, our loss, and Liger's.
_Contest = tuple[str, Callable[[], Tensor], Callable[[], Any]]


class _Batch:
    """The last layers of a model and of its reference, which is near it."""

    def __init__(self, sequences: int, length: int, device: str) -> None:
        self.hidden = torch.randn(sequences, length, _WIDTH, device=device)
        self.weight = torch.randn(_CLASSES, _WIDTH, device=device) / 24
        self.other = [x + 0.1 * x.std() * torch.randn_like(x) for x in (self.hidden, self.weight)]
        self.label = torch.randint(_CLASSES, (sequences, length), device=device)
        self.trained = self.hidden.requires_grad_(), self.weight.requires_grad_()

    def step(self, loss: Callable[[], Any]) -> list[Tensor]:
        total = found[0] if isinstance(found := loss(), tuple) else found
        return [total.detach(), *torch.autograd.grad(total, self.trained)]


def _preferences(ops: Any, liger: Any, batch: _Batch) -> Iterator[_Contest]:
    """Both sides compute the reference's log-probabilities in each step."""
    hidden, weight, label = batch.hidden, batch.weight, batch.label
    pairs = max(1, _CHUNK // (2 * label.shape[1]))
    is_wanted = torch.arange(len(label), device=label.device) % 2 == 0

    def reference() -> Any:
        return ops.linear_log_probability(*batch.other, label)[0].sum(-1)

    dpo = liger.LigerFusedLinearDPOLoss(chunk_size=pairs)
    yield (
        "DPO",
        lambda: ops.linear_dpo_loss(hidden, weight, label, reference()),
        partial(dpo, weight, hidden, label, None, *batch.other),
    )
    for name, options in (("CPO", {}), ("ORPO", {}), ("SimPO", {"compute_nll_loss": False})):
        theirs = getattr(liger, f"LigerFusedLinear{name}Loss")(chunk_size=pairs, **options)
        ours = getattr(ops, f"linear_{name.lower()}_loss")
        yield name, partial(ours, hidden, weight, label), partial(theirs, weight, hidden, label)
    kto = liger.LigerFusedLinearKTOLoss(use_ref_model=True, chunk_size=2 * pairs)
    yield (
        "KTO",
        lambda: ops.linear_kto_loss(hidden, weight, label, is_wanted, reference()),
        partial(kto, hidden, weight, label, None, is_wanted, *batch.other),
    )


def _grpo(ops: Any, liger: Any, batch: _Batch) -> _Contest:
    """Liger splits the classes here, so the whole batch is its best chunk."""
    mask, advantage = batch.label >= 0, torch.randn_like(batch.label[:, 0], dtype=torch.float32)
    share = import_module("llm_ops.losses").sequence_weights(mask, "dapo")
    old = ops.linear_log_probability(*batch.other, batch.label)[0]
    given = *batch.trained, batch.label
    theirs = liger.LigerFusedLinearGRPOLoss(beta=0.04, chunk_size=len(mask))
    return (
        "GRPO",
        partial(ops.linear_grpo_loss, *given, advantage, mask, share, old, old, beta=0.04),
        partial(theirs, *given, mask, advantage, None, old, old),
    )


def _jsd(ops: Any, liger: Any, batch: _Batch) -> _Contest:
    rows, label = batch.hidden.flatten(0, 1), batch.label.flatten()
    given = rows, batch.weight, batch.other[0].flatten(0, 1), batch.other[1], label
    half = 0.5 / len(label)
    theirs = liger.LigerFusedLinearJSDLoss(chunk_size=_CHUNK)
    return "JSD", partial(ops.linear_jsd, *given, soft=half, hard=half), partial(theirs, *given)


def _rows(contest: _Contest, batch: _Batch, device: str) -> Iterator[Row]:
    name, losses = contest[0], contest[1:]
    if not is_chosen(case := "{}, {} x {} tokens".format(name, *batch.label.shape)):
        return
    works = [partial(batch.step, each) for each in losses]
    for found, expected in zip(*(work() for work in works), strict=True):
        assert (found - expected).abs().max() <= 1e-3 * expected.abs().max(), case
    ours, peer = in_turns(*works, rounds=_ROUNDS)
    yield Row("linear losses", case, "Liger", "speed", 1.2, ours, peer)
    first, second = ([peak_bytes(work, device)] for work in works)
    yield Row("peak memory", case, "Liger", "cost", 1, first, second, "B")


def llm_linear_losses(device: str) -> Iterator[Row]:
    try:
        liger = import_module("liger_kernel.chunked_loss")
    except ImportError as error:
        print(f"llm_linear_losses: not measured, since {error}")
        return
    ops, batch = load_llm_ops(Selection(_OPS, (device,), ("float32",))), _Batch(*_SHORT, device)
    for contest in (
        *_preferences(ops, liger, batch),
        _grpo(ops, liger, batch),
        _jsd(ops, liger, batch),
    ):
        torch.compiler.reset()  # Liger's losses share their code, and so a limit on recompiling
        yield from _rows(contest, batch, device)
    batch = _Batch(*_LONG, device)
    yield from _rows(next(_preferences(ops, liger, batch)), batch, device)
