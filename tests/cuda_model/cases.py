"""The ops of `llm_ops` in bfloat16, at the sizes of a model of 8B parameters."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

WIDTH, MLP, CLASSES, HEADS, KEY_HEADS, HEAD = 4096, 14336, 128256, 32, 8, 128
EXPERTS, TOKENS = 256, 2048
FP8, FP4, POWER = torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


@dataclass(frozen=True)
class Moved:
    """An argument of which an op must move other than all its bytes once."""

    tensor: torch.Tensor
    bytes: int


@dataclass(frozen=True)
class Case:
    op: str
    #: Gives the arguments for so many rows, each of `width` elements.
    arguments: Callable
    width: int = WIDTH
    rows: int = 16384
    is_norm: bool = False
    #: For each pass, the arguments that it reads again after reducing a long row or a whole tensor.
    rereads: tuple = ((), ())
    #: Whether a launch reads positions that an earlier one has found, so that those must finish.
    runs_whole: bool = False
    #: If even one block is too long to emulate: so many rows and twice as many stand for all.
    scaled_from: int = 0

    def kernel_pattern(self):
        return rf"(_reading_|_keyed_|_(lists|singles|terms)_of_)*{self.op}(_item|_grad)?"

    def fewest_rows(self):
        """To count blocks. A row of 4,096 has one, so two for each processor take over 1M."""
        return -(-1_100_000 // self.width)

    def least_bytes(self, rows, of_tensors):
        """For each pass that is modelled, given what its tensors come to."""
        return of_tensors

    def counts(self, launch):
        return True

    def saving(self, keep):
        return torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)


@dataclass(frozen=True)
class Product(Case):
    """The BLAS moves its tensors. That is left out, with its copies, which cuBLAS does not need."""

    #: For each pass, the bytes of scratch that an element needs.
    scratch: tuple = ()

    def kernel_pattern(self):
        return rf"_block\d+_(_saving_)?{super().kernel_pattern()}"

    def fewest_rows(self):
        return max(super().fewest_rows(), 20)  # fewer would not run in blocks

    def least_bytes(self, rows, of_tensors):
        return [each * rows * self.width for each in self.scratch]

    def counts(self, launch):
        return launch.blocks > 0

    def saving(self, keep):
        return nullcontext()  # under hooks, its forward would leave its gradients to the backward


def zeros(*sizes, dtype=torch.bfloat16):
    """Its pages cost nothing until a sampled block touches them."""
    count = int(np.prod(sizes)) * dtype.itemsize
    memory = np.zeros(count + 256, np.uint8)
    aligned = memory[-memory.ctypes.data % 256 :][:count]
    return torch.from_numpy(aligned).view(dtype).view(sizes)


def leaf(*sizes, dtype=torch.bfloat16):
    return zeros(*sizes, dtype=dtype).requires_grad_()


def floats(*sizes):
    return zeros(*sizes, dtype=torch.float32)


def updated(*sizes, dtype=torch.bfloat16):
    return Moved(tensor := zeros(*sizes, dtype=dtype), 2 * tensor.nbytes)


def table(rows, *sizes, used, make=zeros):
    return Moved(tensor := make(rows, *sizes), tensor.nbytes // rows * min(used, rows))


def spread(count, size):
    return torch.arange(count) * size // count


def _heads(make, n):
    return make(n, HEADS, HEAD), make(n, KEY_HEADS, HEAD)


def _rotary(n):
    return spread(n, 2**17), *_heads(updated, n), table(2**17, HEAD, used=n)


def _policy(n):
    return leaf(n, WIDTH), zeros(n), zeros(n, WIDTH, dtype=torch.bool), zeros(n, WIDTH)


def _quantiser(op, dtype, *scale, **more):
    def arguments(n):
        return zeros(n, WIDTH, dtype=dtype), zeros(n, WIDTH), floats(*(s or n for s in scale))

    return Case(op, arguments, **more)


def _quantised_norm(op, *scale):
    def arguments(n):
        out, scales = zeros(n, WIDTH, dtype=FP8), floats(*(s or n for s in scale))
        return out, zeros(n, WIDTH), zeros(WIDTH), scales, updated(n, WIDTH)

    return Case(op, arguments, is_norm=True)


def _adamw(n, grad_dtype):
    def each(make, dtype):
        return [make(n // 4, WIDTH, dtype=dtype) for _ in range(4)]

    param, m, v = (each(updated, torch.float32) for _ in range(3))
    return param, each(zeros, grad_dtype), m, v, 1


def _two_rows(n):
    return leaf(n, CLASSES), zeros(n, CLASSES)


def _rope(n):
    return *_heads(leaf, n), zeros(n, HEAD // 2), zeros(n, HEAD // 2)


def _gradients(n):
    return [[updated(n // 4, WIDTH) for _ in range(4)]]


def _half_adamw(n):
    param, m, v = (_gradients(n)[0] for _ in range(3))
    return param, [zeros(n // 4, WIDTH) for _ in range(4)], m, v, 1


def _channels(n):
    return leaf(4, n // 4, TOKENS)


def _mamba(n):
    per_state, per_channel = (leaf(n // 4, *more, dtype=torch.float32) for more in ([16], []))
    b, c = (leaf(4, 16, TOKENS) for _ in range(2))
    return _channels(n), _channels(n), per_state, b, c, per_channel, _channels(n)


def _routes(n):
    return (torch.arange(n * 8) * 37 % (n * 8)).view(n, 8)


def _head(*tokens):
    """The inner size is small, since the host's BLAS runs a product whole. No kernel sees it."""
    return leaf(*tokens, 8), leaf(CLASSES, 8), spread(int(np.prod(tokens)), CLASSES).view(tokens)


def _two_heads(n):
    hidden, weight, label = _head(n)
    return hidden, weight, zeros(n, 8), zeros(CLASSES, 8), label


def _rollouts(n):
    return *_head(2, n // 2), floats(2), torch.ones(2, n // 2, dtype=torch.bool), floats(2)


def _linear(loss, arguments, *scratch):
    return Product(f"linear_{loss}", arguments, width=CLASSES, rows=256, scratch=scratch)


_MLP, _LOSS = {"width": MLP, "rows": 8192}, {"width": CLASSES, "rows": 2048}
_PACKED = {"width": 2 * MLP, "rows": 8192}
_ROPE = {"width": (HEADS + KEY_HEADS) * HEAD}

TRAINING = [
    Case("relu_squared", lambda n: [leaf(n, MLP)], **_MLP),
    Case("swiglu", lambda n: (leaf(n, MLP), leaf(n, MLP)), **_MLP),
    Case("geglu", lambda n: (leaf(n, MLP), leaf(n, MLP)), **_MLP),
    Case("packed_swiglu", lambda n: [leaf(n, 2 * MLP)], **_MLP),
    Case("dyt", lambda n: (leaf(n, WIDTH), leaf(1), leaf(WIDTH), leaf(WIDTH))),
    Case("softmax", lambda n: [leaf(n, WIDTH)]),
    Case("rms_norm", lambda n: (leaf(n, WIDTH), leaf(WIDTH)), is_norm=True),
    Case("add_rms_norm", lambda n: (leaf(n, WIDTH), leaf(n, WIDTH), leaf(WIDTH)), is_norm=True),
    Case(
        "dropout_add_rms_norm",
        lambda n: (leaf(n, WIDTH), leaf(n, WIDTH), leaf(WIDTH)),
        is_norm=True,
    ),
    Case("layer_norm", lambda n: (leaf(n, WIDTH), leaf(WIDTH), leaf(WIDTH)), is_norm=True),
    Case("poly_norm", lambda n: (leaf(n, WIDTH), leaf(3), leaf()), is_norm=True),
    Case(
        "modulated_rms_norm",
        lambda n: (leaf(4, n // 4, WIDTH), leaf(4, WIDTH), leaf(WIDTH), leaf(4, WIDTH)),
        is_norm=True,
    ),
    Case(
        "group_norm",
        lambda n: (leaf(n, 320, 256), leaf(320), leaf(320), 32),
        width=320 * 256,
        rows=256,
        is_norm=True,
    ),
    Case("rope", _rope, **_ROPE),
    Case("interleaved_rope", _rope, **_ROPE),
    Case(
        "multimodal_rope",
        lambda n: (*_heads(leaf, n), zeros(n, 3, HEAD // 2), zeros(n, 3, HEAD // 2), 16, 24),
        **_ROPE,
    ),
    Case("embedding", lambda n: (table(CLASSES, WIDTH, used=n, make=leaf), spread(n, CLASSES))),
    Case("cross_entropy", lambda n: (leaf(n, CLASSES), spread(n, CLASSES)), **_LOSS),
    Case("log_probability", lambda n: (leaf(1, n, CLASSES), spread(n, CLASSES)[None]), **_LOSS),
    Case("kl_div", _two_rows, **_LOSS),
    Case("jsd", _two_rows, **_LOSS),
    Case("tvd", _two_rows, **_LOSS),
    Case(
        "distillation",
        lambda n: (*_two_rows(n), spread(n, CLASSES)),
        rereads=((0, 1), (0, 1)),
        **_LOSS,
    ),
    *(Case(f"{name}_loss", _policy, rows=1024) for name in ("grpo", "cispo", "sapo", "vespo")),
    Case("adamw", lambda n: _adamw(n, torch.bfloat16), rows=4096),
    Case("stochastic_adamw", _half_adamw, rows=4096),
    Case("clip_grad_norm", _gradients, rows=4096, rereads=((0,), ())),
    Case("route", lambda n: (leaf(n, EXPERTS), 8), width=EXPERTS, rows=1024, runs_whole=True),
    Case(
        "permute",
        lambda n: (leaf(n, WIDTH), _routes(n) % EXPERTS, EXPERTS),
        runs_whole=True,
    ),
    Case("unpermute", lambda n: (leaf(8 * n, WIDTH), _routes(n), leaf(n, 8)), runs_whole=True),
    Case("causal_conv", lambda n: (_channels(n), leaf(n // 4, 4), leaf(n // 4)), width=TOKENS),
    Case("selective_scan", _mamba, width=TOKENS, rows=4 * 2 * WIDTH, scaled_from=132),
]
# Scratch is float32. A loss also computes its gradient: it reads its logits, reads them again after
# each reduction that the next walk waits for, and writes once.
PRODUCTS = [
    _linear("cross_entropy", _head, 4 + 4 + 4),
    _linear("log_probability", lambda n: _head(1, n), 4 + 4, 4 + 4 + 4 + 4),
    _linear("jsd", _two_heads, 3 * (4 + 4) + 4),
    _linear("kl_div", lambda n: (*_head(n)[:2], zeros(n, CLASSES)), 2 * (4 + 2) + 4),
    *(
        _linear(f"{name}_loss", lambda n: _head(2, n // 2), 4 + 4 + 4)
        for name in ("dpo", "cpo", "simpo", "orpo")
    ),
    _linear("kto_loss", lambda n: (*_head(2, n // 2), torch.tensor([True, False])), 4 + 4 + 4),
    _linear("grpo_loss", _rollouts, 4 + 4 + 4),
    Product(
        "gated_linear",
        lambda n: (leaf(n, MLP), leaf(n, MLP), leaf(64, MLP)),
        width=MLP,
        rows=1024,
        scratch=(2 + 2 + 4, 2 * (2 + 2 + 4)),
    ),
    Product(
        "gated_mlp",
        lambda n: (leaf(n, 64), leaf(MLP, 64), leaf(MLP, 64), leaf(64, MLP)),
        width=MLP,
        rows=1024,
        scratch=(4 + 4 + 4, 3 * 4 + 3 * 4),
    ),
]
SERVING = [
    Case("silu_and_mul", lambda n: (zeros(n, MLP), zeros(n, 2 * MLP)), **_MLP),
    Case("gelu_and_mul", lambda n: (zeros(n, MLP), zeros(n, 2 * MLP)), **_MLP),
    Case("clamped_swiglu", lambda n: (zeros(n, MLP), zeros(n, 2 * MLP)), **_MLP),
    Case(
        "silu_and_mul_fp8",
        lambda n: (zeros(n, MLP, dtype=FP8), zeros(n, 2 * MLP), floats()),
        **_MLP,
    ),
    _quantiser("static_fp8", FP8),
    _quantiser("per_tensor_fp8", FP8, rereads=((1,), ())),
    _quantiser("per_token_fp8", FP8, 0),
    _quantiser("per_group_fp8", FP8, 0, WIDTH // 128),
    _quantiser("static_int8", torch.int8),
    _quantiser("per_token_int8", torch.int8, 0),
    _quantiser("per_group_int8", torch.int8, 0, WIDTH // 128),
    Case(
        "add_rms_norm_in_place",
        lambda n: (updated(n, WIDTH), updated(n, WIDTH), zeros(WIDTH)),
        is_norm=True,
    ),
    _quantised_norm("rms_norm_static_fp8"),
    _quantised_norm("rms_norm_per_token_fp8", 0),
    _quantised_norm("rms_norm_per_group_fp8", 0, WIDTH // 128),
    Case("rotary_embedding", _rotary, **_ROPE),
    Case("interleaved_rotary_embedding", _rotary, **_ROPE),
    Case("norm_and_rotary_embedding", lambda n: (*_rotary(n), zeros(HEAD), zeros(HEAD)), **_ROPE),
    Case("sum_experts", lambda n: (zeros(n, WIDTH), zeros(n, 8, WIDTH), floats(n, 8)), rows=4096),
    Case(
        "merge_attention",
        lambda n: [x for _ in range(3) for x in (zeros(n, HEADS, HEAD), floats(n, HEADS))],
    ),
    Case(
        "write_cache",
        lambda n: (
            *(table(2**17, KEY_HEADS, HEAD, used=n) for _ in range(2)),
            *(zeros(n, KEY_HEADS, HEAD) for _ in range(2)),
            torch.arange(n),
        ),
        width=KEY_HEADS * HEAD,
        rows=8192,
    ),
    Case(
        "sample",
        lambda n: (zeros(n, CLASSES), 0.8, 50, 0.9),
        width=CLASSES,
        rows=4,
        runs_whole=True,
    ),
    Case("int8_linear", lambda n: (zeros(1, WIDTH), zeros(n, WIDTH, dtype=torch.int8), floats(n))),
    Case(
        "int4_linear",
        lambda n: (
            zeros(1, WIDTH),
            zeros(n, WIDTH // 2, dtype=torch.uint8),
            *(floats(n, WIDTH // 128) for _ in range(2)),
        ),
    ),
    *(
        Case(f"to_{name}", lambda n: [zeros(n, WIDTH)])
        for name in ("int8", "int4", "mxfp8", "mxfp4", "nvfp4")
    ),
    Case("from_mxfp8", lambda n: (zeros(n, WIDTH, dtype=FP8), zeros(n, WIDTH // 32, dtype=POWER))),
    Case(
        "from_mxfp4",
        lambda n: (zeros(n, WIDTH // 2, dtype=FP4), zeros(n, WIDTH // 32, dtype=POWER)),
    ),
    Case(
        "from_nvfp4",
        lambda n: (zeros(n, WIDTH // 2, dtype=FP4), zeros(n, WIDTH // 16, dtype=FP8)),
    ),
]
CASES = [*TRAINING, *PRODUCTS, *SERVING]
