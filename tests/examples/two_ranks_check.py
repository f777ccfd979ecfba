"""For `make test-llama`: a patched model on two gloo ranks, with a sharded vocabulary or FSDP."""

import json
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaForCausalLM

from support.llama import save_tiny_model
from support.llm_ops import load_part
from support.projects import ROOT, TIMEOUT


def shard_vocabulary(model):
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    assert len(model.lm_head.weight.to_local()) < model.config.vocab_size
    return model


def shard_parameters(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def losses_of(model):
    """The tokens come from both shards, and some labels are ignored."""
    seeded = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (2, 24), generator=seeded)
    # At a rate of 0.01, plain SmolLM2 itself ends 0.07 away from its loss in float64.
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.001)
    for _ in range(5):
        (loss := model(tokens, labels=tokens.where(tokens % 5 > 0, -100)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield (loss.full_tensor() if isinstance(loss, DTensor) else loss).item()


@pytest.mark.parametrize("shard", [shard_vocabulary, shard_parameters])
def test_five_losses_are_those_of_the_plain_model(request, tmp_path, monkeypatch, shard):
    name = request.config.getoption("--llama") or save_tiny_model(tmp_path)
    expected = [*losses_of(LlamaForCausalLM.from_pretrained(name).float())]
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    printed = subprocess.check_output([*launch, __file__, name, shard.__name__], timeout=TIMEOUT)
    assert json.loads(printed) == pytest.approx(expected, rel=0, abs=1e-4)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    layers = "rms_norm", "swiglu", "gated_linear", "rope"
    load_part(*layers, "cross_entropy", "linear_cross_entropy", dtypes=("float32", "bfloat16"))
    patch = import_module("llm_ops.models").patch
    shard = globals()[sys.argv[2]]
    model = shard(patch(LlamaForCausalLM.from_pretrained(sys.argv[1]).float()))
    with torch.profiler.profile() as profile:
        model.train()(tokens := torch.arange(9)[None], labels=tokens).loss.backward()
    is_fused = any(each.name == "llm_ops::linear_cross_entropy" for each in profile.events())
    assert is_fused == (shard is shard_parameters)
    model.zero_grad()
    found = [*losses_of(model)]
    if dist.get_rank() == 0:
        print(json.dumps(found))
    dist.destroy_process_group()
