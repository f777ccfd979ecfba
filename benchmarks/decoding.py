"""examples/llama.py on SmolLM2-135M, which it downloads if it must."""

import sys
import time
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from measure import Row

_TOKENS, _ROUNDS = 32, 5
_PROMPT = list(range(100, 116))
_TEXT = """\
The ferry left the harbour at six, before the bakery had opened, and most of its passengers slept. \
A woman near the window was reading a book about bridges. She had learned that an arch carries its \
load by pressing its stones together, while a cable carries it by being pulled, and that engineers \
choose between the two by looking at the ground on either side. When the island came into view, \
she put the book away and counted the houses along the shore. There were fewer than last year. \
Her brother was waiting on the pier with two bicycles, and he told her that the school had closed \
in the spring, because only four children were left. They rode up the hill without talking. At the \
top, the old apple trees were heavy with fruit, and somebody had painted the door of the house blue.
"""


def _example(group: str) -> tuple[Any, Path] | None:
    """Return examples/llama.py and the folder of its model, or say why they are missing."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    try:
        import_module("transformers")
        llama = import_module("llama")
        return llama, llama.find_model(llama.DEFAULT_MODEL)
    except (ImportError, OSError) as error:
        print(f"{group}: not measured, since {error}")
        return None


def decoding(device: str) -> Iterator[Row]:
    if not (example := _example("decoding")):
        return
    from transformers import LlamaForCausalLM

    llama, folder = example
    ours = llama.Llama.load(folder).to(device)
    theirs: Any = LlamaForCausalLM.from_pretrained(folder).float()
    theirs.to(device)

    def their_tokens() -> Iterator[int]:
        """A bare greedy loop, which spares them the cost of `generate`."""
        tokens, cache = torch.tensor([_PROMPT], device=device), None
        for _ in range(_TOKENS + 1):
            with torch.inference_mode():
                out = theirs(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = out.logits[:, -1:].argmax(-1), out.past_key_values
            yield int(tokens)

    times: tuple[list[float], list[float]] = [], []
    for _ in range(_ROUNDS):
        streams = ours.generate(_PROMPT, _TOKENS + 1), their_tokens()
        assert len(set(map(next, streams))) == 1  # the prompt is not timed
        for _ in range(_TOKENS):
            found = set()
            for stream, seconds in zip(streams, times, strict=True):
                start = time.perf_counter()
                found.add(next(stream))
                seconds.append(time.perf_counter() - start)
            assert len(found) == 1
    yield Row("SmolLM2-135M, a token", "", "transformers", "speed", 1.2, *times)


def _token_times(models: Sequence[Any]) -> list[list[float]]:
    """The models take turns, so none finds its weights in the cache."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(_ROUNDS):
        streams = [model.generate(_PROMPT, _TOKENS + 1) for model in models]
        for _ in range(_TOKENS + 1):
            for stream, seconds in zip(streams, times, strict=True):
                start = time.perf_counter()
                next(stream)
                seconds.append(time.perf_counter() - start)
        for seconds in times:
            del seconds[-1 - _TOKENS]  # that of the prompt
    return times


def quantised_decoding(device: str) -> Iterator[Row]:
    if not (example := _example("quantised_decoding")):
        return
    from transformers import AutoTokenizer

    llama, folder = example
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor([tokenizer.encode(_TEXT)], device=device)
    plain, int8, int4 = (llama.Llama.load(folder).to(device) for _ in range(3))
    models = plain, int8.quantise(8), int4.quantise(4)
    with torch.no_grad():
        before, *after = (model.loss(tokens).exp().item() for model in models)
    peer, *times = _token_times(models)
    for name, target, perplexity, ours in zip(("int8", "int4"), (2, 0), after, times, strict=True):
        case = f"{name}, perplexity {before:.2f} to {perplexity:.2f}"
        yield Row("SmolLM2-135M, a token", case, "our float32", "speed", target, ours, peer)
