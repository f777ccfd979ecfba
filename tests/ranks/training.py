"""A tiny LLaMA of our ops on DTensors: FSDP2, with tensor and sequence parallelism inside it."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import opwright
import opwright_ops as ops
from support.projects import ROOT

formulas = opwright.load(ROOT / "tests" / "fixtures" / "staged")
serving = opwright.load(ROOT / "tests" / "fixtures" / "serving")

WORDS, WIDTH, HIDDEN, HEADS = 37, 16, 24, 4
BATCH, LENGTH, STEPS = 4, 6, 5
#: By the last part of a weight's name. The others are the norms'.
COLUMN_PARALLEL, ROW_PARALLEL = ("q", "k", "v", "gate", "up", "table", "head"), ("o", "down")


def weight(*shape):
    return nn.Parameter(torch.randn(shape, dtype=torch.float64) / 4 + (len(shape) == 1))


def placed(x, placement):
    return x.redistribute(placements=[placement]) if isinstance(x, DTensor) else x


def linear(x, matrix):
    return ops.matmul(x, matrix, transpose_y=True)


def normed(x, scale):
    """Each rank norms its own part of the sequence, and then gets the others'."""
    return placed(formulas.rms_norm(x, scale), Replicate())


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = weight(WIDTH), weight(WIDTH)
        self.q, self.k, self.v, self.o = (weight(WIDTH, WIDTH) for _ in range(4))
        self.gate, self.up = weight(HIDDEN, WIDTH), weight(HIDDEN, WIDTH)
        self.down = weight(WIDTH, HIDDEN)

    def attend(self, x):
        q, k, v = (ops.reshape(linear(x, w), [0, 0, HEADS, -1]) for w in (self.q, self.k, self.v))
        q, k, _ = ops.fused_rotary_position_embedding(q, k)
        q, k, v = (ops.transpose(each, [0, 2, 1, 3]) for each in (q, k, v))
        mixed = ops.matmul(formulas.causal_softmax(ops.scale(linear(q, k), 0.5)), v)
        return linear(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, -1]), self.o)

    def forward(self, x):
        x = ops.add(x, self.attend(normed(x, self.first_norm)))
        y = normed(x, self.second_norm)
        return ops.add(x, linear(ops.swiglu(linear(y, self.gate), linear(y, self.up)), self.down))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.norm = weight(WORDS, WIDTH), weight(WORDS, WIDTH), weight(WIDTH)
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, tokens, labels):
        x = placed(formulas.lookup(self.table, tokens), Shard(1))
        for layer in self.layers:
            x = layer(x)
        self.seen = x, (logits := linear(normed(x, self.norm), self.head))
        return formulas.cross_entropy(logits, labels).mean()


def parallel(model, mesh):
    for module in model.modules():
        for name, whole in list(module.named_parameters(recurse=False)):
            dim = 0 if name in COLUMN_PARALLEL else 1 if name in ROW_PARALLEL else None
            placements = [Replicate() if dim is None else Shard(dim)]
            part = distribute_tensor(whole.detach(), mesh["inner"], placements, src_data_rank=None)
            module.register_parameter(name, nn.Parameter(part))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh["outer"])
    return model


def losses(model, tokens, labels):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := model(tokens, labels)).backward()
        optimizer.step()
        yield loss.detach()


def check_llama_on_dtensors_trains_as_one_process_does(meshes):
    mesh, alone = meshes[1], Llama()
    spread = parallel(copy.deepcopy(alone), mesh)
    batch = torch.randint(WORDS, (2, BATCH, LENGTH))
    own = (each.chunk(2)[mesh["outer"].get_local_rank()] for each in batch)
    found = losses(spread, *(DTensor.from_local(each, mesh["inner"]) for each in own))
    ours = torch.stack([each.full_tensor() for each in found]) / 2
    torch.distributed.all_reduce(ours, group=mesh.get_group("outer"))
    expected = [each.item() for each in losses(alone, *batch)]
    assert ours.tolist() == pytest.approx(expected, rel=0, abs=1e-8)
    assert expected[-1] < expected[0] - 0.5
    assert [each.placements for each in spread.seen] == [(Shard(1),), (Shard(2),)]
    for part, whole in zip(spread.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(part.full_tensor(), whole, rtol=0, atol=1e-8)


def check_an_optimizer_over_lists_sends_nothing(meshes):
    alone = Llama().float()
    parts = list(parallel(copy.deepcopy(alone), meshes[1]).parameters())
    grads = []
    for part, whole in zip(parts, alone.parameters(), strict=True):
        whole.grad = whole.detach().cos()
        grads.append(part.detach().cos())
    m, v = ([torch.zeros_like(each) for each in parts] for _ in "mv")
    with torch.no_grad(), CommDebugMode() as traffic:
        serving.adamw(parts, grads, m, v, step=1)
    assert traffic.get_total_counts() == 0
    torch.optim.AdamW(alone.parameters()).step()
    for part, whole in zip(parts, alone.parameters(), strict=True):
        torch.testing.assert_close(part.full_tensor(), whole)
