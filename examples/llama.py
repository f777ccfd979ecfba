"""A LLaMA decoder on Opwright's ops. It needs the extra packages of `pip install ".[llama]"`.

python examples/llama.py "What is a tensor?" [--model NAME_OR_FOLDER]
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoTokenizer

import opwright_ops as ops

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

#: A layer's keys and values so far, as [batch, seq, heads, head_dim]. It starts empty.
Cache = list[Tensor]


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_heads: int
    head_dim: int
    epsilon: float
    rotary_base: float
    tied: bool

    @classmethod
    def read(cls, path: Path) -> "Config":
        given: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        rotary = {**given, **(given.get("rope_scaling") or given.get("rope_parameters") or {})}
        plain = {
            "model_type": "llama",
            "hidden_act": "silu",
            "rope_type": "default",
            "type": "default",
        }
        for key, value in {**plain, "attention_bias": False, "mlp_bias": False}.items():
            if rotary.get(key, value) != value:
                raise ValueError(f"{path}: this example cannot run `{key}` = {rotary[key]!r}")
        width, heads = given["hidden_size"], given["num_attention_heads"]
        return cls(
            vocabulary=given["vocab_size"],
            width=width,
            mlp_width=given["intermediate_size"],
            layers=given["num_hidden_layers"],
            heads=heads,
            key_heads=given.get("num_key_value_heads") or heads,
            head_dim=given.get("head_dim") or width // heads,
            epsilon=given.get("rms_norm_eps", 1e-6),
            rotary_base=rotary.get("rope_theta", 10000.0),
            tied=given.get("tie_word_embeddings", False),
        )


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))

    def forward(self, x: Tensor) -> Tensor:
        return ops.matmul(x, self.weight, transpose_y=True)


class Norm(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.width))
        self.epsilon = config.epsilon

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.q_proj = Linear(config.width, config.heads * config.head_dim)
        self.k_proj = Linear(config.width, config.key_heads * config.head_dim)
        self.v_proj = Linear(config.width, config.key_heads * config.head_dim)
        self.o_proj = Linear(config.heads * config.head_dim, config.width)

    def forward(self, x: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        q, k, v = (
            ops.reshape(project(x), [0, 0, -1, self.config.head_dim])
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, keys, _ = ops.fused_rotary_position_embedding(
            q,
            k,
            position_ids=positions,
            use_neox_rotary_style=False,
            rotary_emb_base=self.config.rotary_base,
        )
        assert keys is not None
        if cache:
            keys, v = ops.concat([cache[0], keys], 1), ops.concat([cache[1], v], 1)
        cache[:] = keys, v
        visible = torch.arange(keys.shape[1], device=x.device) <= positions.T
        q, keys, v = (ops.transpose(each, [0, 2, 1, 3]) for each in (q, keys, v))
        mixed = nn.functional.scaled_dot_product_attention(q, keys, v, visible, enable_gqa=True)
        out: Tensor = self.o_proj(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, -1]))
        return out


class Mlp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = Linear(config.width, config.mlp_width)
        self.up_proj = Linear(config.width, config.mlp_width)
        self.down_proj = Linear(config.mlp_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))
        return out


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(config), Attention(config)
        self.post_attention_layernorm, self.mlp = Norm(config), Mlp(config)

    def forward(self, x: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        x = ops.add(x, self.self_attn(self.input_layernorm(x), positions, cache))
        return ops.add(x, self.mlp(self.post_attention_layernorm(x)))


class Llama(nn.Module):
    """Its parameters have the names of transformers' checkpoints, without the leading `model.`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embed_tokens = Linear(config.width, config.vocabulary)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = Norm(config)
        self.lm_head = None if config.tied else Linear(config.width, config.vocabulary)

    @classmethod
    def load(cls, folder: Path, dtype: torch.dtype = torch.float32) -> "Llama":
        config = Config.read(folder / "config.json")
        weights = {
            name.removeprefix("model."): tensor.to(dtype)
            for path in sorted(folder.glob("*.safetensors"))
            for name, tensor in load_file(path).items()
            if not (name.endswith("inv_freq") or (config.tied and name == "lm_head.weight"))
        }
        with torch.device("meta"):
            model = cls(config)
        model.load_state_dict(weights, assign=True)
        return model

    def forward(self, tokens: Tensor, caches: list[Cache] | None = None) -> Tensor:
        """The logits for `tokens`, which are [batch, seq] and follow those in `caches`."""
        caches = caches or [[] for _ in self.layers]
        start = caches[0][0].shape[1] if caches[0] else 0
        positions = torch.arange(start, start + tokens.shape[1], device=tokens.device)[None]
        x = ops.embedding(tokens, self.embed_tokens.weight)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, positions, cache)
        logits: Tensor = (self.lm_head or self.embed_tokens)(self.norm(x))
        return logits

    def loss(self, tokens: Tensor) -> Tensor:
        """The mean cross entropy of each token, given those before it."""
        logits = ops.cast(self(tokens[:, :-1]), torch.float32)
        return ops.mean(ops.cross_entropy_with_softmax(logits, tokens[:, 1:])[1])

    @torch.no_grad()
    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """Yields the likeliest token, `count` times."""
        caches: list[Cache] = [[] for _ in self.layers]
        tokens = torch.tensor([prompt], device=self.norm.weight.device)
        for _ in range(count):
            tokens = self(tokens, caches)[:, -1:].argmax(-1)
            yield int(tokens)


def find_model(name: str) -> Path:
    """A local folder as it is, or a download from the Hugging Face Hub."""
    if Path(name).is_dir():
        return Path(name)
    patterns = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with a LLaMA on Opwright's ops.")
    parser.add_argument("prompt", nargs="?", default="What is a tensor?")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    folder = find_model(options.model)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model = Llama.load(folder, getattr(torch, options.dtype)).to(options.device)
    text, is_chat = options.prompt, bool(tokenizer.chat_template)
    if is_chat:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    answer: list[int] = []
    for token in model.generate(
        tokenizer.encode(text, add_special_tokens=not is_chat), options.tokens
    ):
        if token == tokenizer.eos_token_id:
            break
        answer.append(token)
    print(tokenizer.decode(answer))


if __name__ == "__main__":
    main()
