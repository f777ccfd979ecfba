"""examples/llama.py beside transformers, on SmolLM2-135M. It downloads that if it must."""

import sys
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from measure import Row

_TOKENS, _ROUNDS = 32, 5


def decoding(device: str) -> Iterator[Row]:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    try:
        from transformers import LlamaForCausalLM

        llama = import_module("llama")
        folder = llama.find_model(llama.DEFAULT_MODEL)
    except (ImportError, OSError) as error:
        print(f"decoding: not measured, since {error}")
        return
    ours = llama.Llama.load(folder).to(device)
    theirs: Any = LlamaForCausalLM.from_pretrained(folder).float()
    theirs.to(device)
    prompt = list(range(100, 116))

    def their_tokens() -> Iterator[int]:
        """A bare greedy loop, which spares them the cost of `generate`."""
        tokens, cache = torch.tensor([prompt], device=device), None
        for _ in range(_TOKENS + 1):
            with torch.no_grad():
                out = theirs(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = out.logits[:, -1:].argmax(-1), out.past_key_values
            yield int(tokens)

    times: tuple[list[float], list[float]] = [], []
    for _ in range(_ROUNDS):
        streams = ours.generate(prompt, _TOKENS + 1), their_tokens()
        assert len(set(map(next, streams))) == 1  # the prompt is not timed
        for _ in range(_TOKENS):
            found = set()
            for stream, seconds in zip(streams, times, strict=True):
                start = time.perf_counter()
                found.add(next(stream))
                seconds.append(time.perf_counter() - start)
            assert len(found) == 1
    yield Row("SmolLM2-135M, a token", "", "transformers", "speed", 1.2, *times)
