"""For `make test-llama`: the real model on three ranks, against transformers in one process."""

import json
import subprocess
import sys

import pytest
import torch

from support.llama import expected_of
from support.projects import ROOT, TIMEOUT, example

llama = example("llama")


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    command += map(str, arguments)
    return subprocess.run(command, stdout=subprocess.PIPE, timeout=TIMEOUT, check=True).stdout


def test_tokens_and_losses(request, monkeypatch):
    folder = llama.find_model(request.config.getoption("--llama"))
    expected = expected_of(folder)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    tokens, losses = json.loads(torchrun(__file__, folder, json.dumps(expected["batch"])))
    assert tokens == expected["tokens"]
    assert losses == pytest.approx(expected["losses"], rel=0, abs=1e-4)


def test_the_command_prints_what_one_process_does(request):
    command = [ROOT / "examples" / "llama.py", "--model", request.config.getoption("--llama")]
    alone = subprocess.check_output([sys.executable, *command], timeout=TIMEOUT)
    assert len(alone) > 32
    assert torchrun(*command) == alone


if __name__ == "__main__":
    llama.join_ranks("cpu", replicas=1, timeout=TIMEOUT)
    model = llama.Llama.load(llama.find_model(sys.argv[1]), ring_id=llama.MODEL_RING)
    batch = json.loads(sys.argv[2])
    found = list(model.generate(batch[0], 32)), list(model.fit(torch.tensor(batch), 5))
    if torch.distributed.get_rank() == 0:
        print(json.dumps(found))
    torch.distributed.destroy_process_group()
