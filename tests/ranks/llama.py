"""examples/llama.py on 2 ranks and on a 2x2 mesh. The folder `llama` has the model to match."""

import json
from pathlib import Path

import pytest
import torch

from opwright.distributed import ring
from ranks.rings import ACROSS, PAIR, gloo_calls
from support.projects import example

llama, FOLDER = example("llama"), Path("llama")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def check_llama_generates_as_transformers_does(_):
    model = llama.Llama.load(FOLDER, ring_id=PAIR)
    assert list(model.generate(EXPECTED["batch"][0], 32)) == EXPECTED["tokens"]


def check_llama_trains_as_one_process_does(_):
    batch = torch.tensor(EXPECTED["batch"])
    for tokens, data_ring in ((batch, None), (batch.chunk(2)[ring(ACROSS).rank()], ACROSS)):
        losses = list(llama.Llama.load(FOLDER, ring_id=PAIR).fit(tokens, 5, data_ring))
        assert losses == pytest.approx(EXPECTED["losses"], rel=0, abs=1e-4)


def check_llama_holds_only_its_shard(_):
    def held(model):
        return sum(each.untyped_storage().nbytes() for each in model.parameters())

    share = held(llama.Llama.load(FOLDER, ring_id=PAIR)) / held(llama.Llama.load(FOLDER))
    assert 0.49 < share < 0.51


def check_a_llama_layer_makes_two_all_reduces_each_way(_):
    model = llama.Llama.load(FOLDER, ring_id=PAIR)
    x = torch.randn(1, 3, 48, requires_grad=True)
    positions = llama.Positions(model.config, 0, 3, x)
    out, forward = gloo_calls(lambda: model.layers[0](x, positions, []))
    assert (forward, gloo_calls(out.sum().backward)[1]) == (2, 2)
