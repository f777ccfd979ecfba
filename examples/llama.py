"""A LLaMA decoder on Opwright's ops. It needs `pip install ".[torch,llama]"`.

python examples/llama.py "What is a tensor?" [--model NAME_OR_FOLDER] [--train STEPS] [--bits 8]

Under torchrun it is tensor parallel, and each rank reads and holds only its shard:

torchrun --standalone --nproc-per-node 3 examples/llama.py
"""

import argparse
import functools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor, nn

import opwright
import opwright_ops as ops
from opwright.distributed import register_ring, ring

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

#: A layer's keys and values so far, as [batch, seq, heads, head_dim]. It starts empty.
Cache = list[Tensor]

MODEL_RING, DATA_RING = 1, 2
_AVERAGE = 4  # a `reduce_type`
_INT4_GROUP = 32  # the weights that share a scale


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
        if (rotary_base := rotary.get("rope_theta", 10000.0)) <= 0:
            raise ValueError(f"{path}: `rope_theta` must be positive")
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
            rotary_base=rotary_base,
            tied=given.get("tie_word_embeddings", False),
        )


@dataclass(frozen=True)
class Place:
    """Where this process is among those that share one model. By default it is alone."""

    ring_id: int | None = None

    def share(self, count: int, things: str, unit: int = 1) -> slice:
        """This rank's part of `count` `things` of size `unit`."""
        if self.ring_id is None:
            return slice(0, count * unit)
        rank, ranks = ring(self.ring_id).rank(), ring(self.ring_id).size()
        if count < ranks:
            raise ValueError(f"{ranks} ranks cannot share {count} {things}")
        return slice(count * rank // ranks * unit, count * (rank + 1) // ranks * unit)

    def enter(self, x: Tensor) -> Tensor:
        """Before column-parallel layers. Those that read one `x` share its all-reduce."""
        return x if self.ring_id is None else ops.c_identity(x, self.ring_id)

    def leave(self, x: Tensor) -> Tensor:
        """After a row-parallel layer."""
        return x if self.ring_id is None else ops.mp_allreduce_sum_(x, self.ring_id)


class Positions:
    """What all layers need to know of `count` new tokens, which follow `start` earlier ones."""

    def __init__(self, config: Config, start: int, count: int, x: Tensor) -> None:
        # In float64, since a float32 angle is off by 0.004 at position 65,536.
        keys = torch.arange(start + count, dtype=torch.float64, device=x.device)
        steps = torch.arange(0, config.head_dim, 2, dtype=torch.float64, device=x.device)
        angles = (keys[start:, None] * config.rotary_base ** (steps / -config.head_dim)).tile(2)
        dtype = torch.promote_types(x.dtype, torch.float32)
        self.sin, self.cos = angles.sin().to(dtype), angles.cos().to(dtype)
        # A single new token sees all keys.
        self.visible = keys <= keys[start:, None] if count > 1 else None


class Linear(nn.Module):
    """It holds these rows and columns of a checkpoint's weight."""

    def __init__(self, inputs: slice, outputs: slice) -> None:
        super().__init__()
        self.part = outputs, inputs
        self.weight = nn.Parameter(torch.empty([each.stop - each.start for each in self.part]))

    def forward(self, x: Tensor) -> Tensor:
        return ops.matmul(x, self.weight, transpose_y=True)


@functools.cache
def _weight_only_ops() -> Any:
    specs = Path(__file__).parent / "llm_ops" / "specs" / "weight_only_ops.yaml"
    return opwright.load(text=specs.read_text(encoding="utf-8"), package="weight_only_ops")


class QuantisedLinear(nn.Module):
    """It holds a weight as integers of 8 or 4 bits, which the kernel unpacks as it reads them."""

    def __init__(self, weight: Tensor, bits: int) -> None:
        super().__init__()
        library = _weight_only_ops()
        if bits == 8:
            self.multiply, parts = library.int8_linear, library.to_int8(weight)
        else:
            group = math.gcd(weight.shape[1], _INT4_GROUP)
            self.multiply, parts = library.int4_linear, library.to_int4(weight, group)
        for name, part in zip(("q", "scale", "low"), parts, strict=False):
            self.register_buffer(name, part)

    def forward(self, x: Tensor) -> Any:
        return self.multiply(x, *self._buffers.values())


class Norm(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.part = (slice(0, config.width),)
        self.weight = nn.Parameter(torch.empty(config.width))
        self.epsilon = config.epsilon

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


class Attention(nn.Module):
    def __init__(self, config: Config, place: Place) -> None:
        super().__init__()
        self.config, self.place = config, place
        whole, keys = (
            slice(0, config.width),
            place.share(config.key_heads, "key heads", config.head_dim),
        )
        # A key head stays with the query heads that read it.
        queries = place.share(
            config.key_heads, "key heads", config.heads // config.key_heads * config.head_dim
        )
        self.q_proj, self.o_proj = Linear(whole, queries), Linear(queries, whole)
        self.k_proj, self.v_proj = Linear(whole, keys), Linear(whole, keys)

    def forward(self, x: Tensor, positions: Positions, cache: Cache) -> Tensor:
        x = self.place.enter(x)
        q, k, v = (
            project(x).unflatten(-1, (-1, self.config.head_dim))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, keys, _ = ops.fused_rotary_position_embedding(
            q, k, sin=positions.sin, cos=positions.cos, use_neox_rotary_style=False
        )
        assert keys is not None
        if cache:
            keys, v = torch.cat([cache[0], keys], 1), torch.cat([cache[1], v], 1)
        cache[:] = keys, v
        q, keys, v = (each.transpose(1, 2) for each in (q, keys, v))
        mixed = nn.functional.scaled_dot_product_attention(
            q, keys, v, positions.visible, enable_gqa=True
        )
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.place.leave(self.o_proj(mixed))


class Mlp(nn.Module):
    def __init__(self, config: Config, place: Place) -> None:
        super().__init__()
        self.place = place
        whole, hidden = slice(0, config.width), place.share(config.mlp_width, "hidden units")
        self.gate_proj, self.up_proj = Linear(whole, hidden), Linear(whole, hidden)
        self.down_proj = Linear(hidden, whole)

    def forward(self, x: Tensor) -> Tensor:
        x = self.place.enter(x)
        return self.place.leave(self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x))))


class Layer(nn.Module):
    def __init__(self, config: Config, place: Place) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(config), Attention(config, place)
        self.post_attention_layernorm, self.mlp = Norm(config), Mlp(config, place)

    def forward(self, x: Tensor, positions: Positions, cache: Cache) -> Tensor:
        x = ops.add(x, self.self_attn(self.input_layernorm(x), positions, cache))
        return ops.add(x, self.mlp(self.post_attention_layernorm(x)))


class Llama(nn.Module):
    """Its parameters have the names of transformers' checkpoints, without the leading `model.`."""

    def __init__(self, config: Config, place: Place) -> None:
        super().__init__()
        self.config, self.place = config, place
        whole, self.words = slice(0, config.width), place.share(config.vocabulary, "words")
        self.embed_tokens = Linear(whole, self.words)
        self.layers = nn.ModuleList(Layer(config, place) for _ in range(config.layers))
        self.norm = Norm(config)
        self.lm_head: nn.Module | None = None if config.tied else Linear(whole, self.words)

    @classmethod
    def load(
        cls, folder: Path, dtype: torch.dtype = torch.float32, ring_id: int | None = None
    ) -> "Llama":
        """With a `ring_id`, this rank's shard of a model that the ring shares."""
        with torch.device("meta"):
            model = cls(Config.read(folder / "config.json"), Place(ring_id))
        parts = {
            f"{name}.weight": module.part
            for name, module in model.named_modules()
            if isinstance(module, Linear | Norm)
        }
        weights = {}
        for path in sorted(folder.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    if (name := key.removeprefix("model.")) in parts:
                        # A copy, since a slice keeps the whole tensor alive.
                        weights[name] = file.get_slice(key)[parts[name]].to(dtype, copy=True)
        model.load_state_dict(weights, assign=True)
        return model

    @torch.no_grad()
    def quantise(self, bits: int) -> "Llama":
        """Replaces the weight of each product. The table of embeddings stays as it is."""
        if bits not in (4, 8):
            raise ValueError(f"weights can have 4 or 8 bits, but not {bits}")
        self.lm_head = self.lm_head or self.embed_tokens
        for parent in list(self.modules()):
            for name, child in list(parent._modules.items()):
                if isinstance(child, Linear) and name != "embed_tokens":
                    setattr(parent, name, QuantisedLinear(child.weight, bits))
        return self

    def _embed(self, tokens: Tensor) -> Tensor:
        table = self.embed_tokens.weight
        if self.place.ring_id is None:
            return ops.embedding(tokens, table)
        rows = ops.c_embedding(table, tokens, self.words.start, self.config.vocabulary)
        return self.place.leave(rows)

    def forward(self, tokens: Tensor, caches: list[Cache] | None = None) -> Tensor:
        """The logits of this rank's words. `tokens` are [batch, seq], and follow `caches`."""
        caches = caches or [[] for _ in self.layers]
        start = caches[0][0].shape[1] if caches[0] else 0
        x = self._embed(tokens)
        positions = Positions(self.config, start, tokens.shape[1], x)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, positions, cache)
        logits: Tensor = (self.lm_head or self.embed_tokens)(self.place.enter(self.norm(x)))
        return logits

    def loss(self, tokens: Tensor) -> Tensor:
        """The mean cross entropy of each token, given those before it."""
        logits, labels = ops.cast(self(tokens[:, :-1]), torch.float32), tokens[:, 1:]
        if (ring_id := self.place.ring_id) is None:
            return ops.mean(ops.cross_entropy_with_softmax(logits, labels)[1])
        return ops.mean(ops.c_softmax_with_cross_entropy(logits, labels, ring_id=ring_id)[1])

    def _likeliest(self, logits: Tensor) -> int:
        if self.place.ring_id is None:
            return int(logits.argmax())
        score, word = logits.max(0)
        best = torch.stack([score.double(), word + self.words.start])
        everyone = ops.all_gather(best[None], self.place.ring_id)
        return int(everyone[everyone[:, 0].argmax(), 1])

    @torch.inference_mode()
    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """Yields the likeliest token, `count` times."""
        caches: list[Cache] = [[] for _ in self.layers]
        for _ in range(count):
            logits = self(torch.tensor([prompt], device=self.norm.weight.device), caches)
            prompt = [self._likeliest(logits[0, -1])]
            yield prompt[0]

    def fit(self, tokens: Tensor, steps: int, data_ring: int | None = None) -> Iterator[float]:
        """Yields the loss before each step of SGD. The ranks of `data_ring` have equal batches."""
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        for _ in range(steps):
            (loss := self.loss(tokens)).backward()
            if data_ring is not None:
                for tensor in (loss := loss.detach(), *(each.grad for each in self.parameters())):
                    assert tensor is not None
                    ops.all_reduce_(tensor, data_ring, _AVERAGE)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()


def find_model(name: str) -> Path:
    """A local folder as it is, or a download from the Hugging Face Hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))


def join_ranks(device: str, replicas: int, timeout: float) -> None:
    """Registers the two rings of a mesh with `replicas` rows, each of which shares one model."""
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    limit = timedelta(seconds=timeout)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=limit)
    if dist.get_world_size() % replicas:
        raise ValueError(f"{dist.get_world_size()} ranks do not make {replicas} equal replicas")
    mesh = torch.arange(dist.get_world_size()).view(replicas, -1)
    for ring_id, groups in ((MODEL_RING, mesh), (DATA_RING, mesh.T)):
        register_ring(ring_id, dist.new_subgroups_by_enumeration(groups.tolist(), limit)[0])


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Generates text with a LLaMA on Opwright's ops.")
    add = parser.add_argument
    add("prompt", nargs="?", default="What is a tensor?")
    add("--model", default=DEFAULT_MODEL, help="a name on the Hub, or a folder")
    add("--tokens", type=int, default=64, help="the most tokens to generate")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--device", default="cpu")
    add("--train", type=int, default=0, metavar="STEPS", help="first train on the prompt")
    add("--bits", type=int, choices=[4, 8], help="decode with weights of so many bits")
    add("--replicas", type=int, default=1, help="under torchrun, the data-parallel copies")
    add("--timeout", type=float, default=600, help="the seconds that a rank waits for the others")
    return parser.parse_args()


def main() -> None:
    from transformers import AutoTokenizer

    options = _options()
    if is_parallel := "RANK" in os.environ:
        join_ranks(options.device, options.replicas, options.timeout)
    show = print if not is_parallel or dist.get_rank() == 0 else lambda _: None
    folder = find_model(options.model)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model = Llama.load(folder, getattr(torch, options.dtype), MODEL_RING if is_parallel else None)
    model.to(options.device)
    text, is_chat = options.prompt, bool(tokenizer.chat_template)
    if is_chat:
        messages = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(text, add_special_tokens=not is_chat)

    batch = torch.tensor([prompt], device=options.device)
    for loss in model.fit(batch, options.train, DATA_RING if is_parallel else None):
        show(f"loss {loss:.6f}")
    if options.bits:
        model.quantise(options.bits)
    answer: list[int] = []
    for token in model.generate(prompt, options.tokens):
        if token == tokenizer.eos_token_id:
            break
        answer.append(token)
    show(tokenizer.decode(answer))
    if is_parallel:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
