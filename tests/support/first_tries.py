"""Formulas whose loops the compiler must tile, bound or turn, each with its meaning in torch."""

import torch
from torch.nn import functional

from support.projects import entry


def tensor_op(
    name, args, axes, expr, *, listed="", output="Tensor(out)", backward=True, dtypes="float32"
):
    keys = ["infer_meta :", f'  axes : "{axes}"', *[f"  dtypes : {{{listed}}}"] * bool(listed)]
    more = "\n".join([*keys, *["backward : auto"] * backward])
    return entry(expr, args, name=name, output=output, dtypes=dtypes, more=more)


ENTRIES = {
    "layer_norm": (
        "Tensor x, Tensor weight",
        "... n, n -> ... n",
        "d = x - mean(x, over=n)\nout = d * rsqrt(mean(d * d, over=n) + 1e-5) * weight",
    ),
    "channel_softmax": ("Tensor x", "b c h w -> b c h w", "exp(x - logsumexp(x, over=c))"),
    "group_norm": (
        "Tensor x, Tensor weight, int g = 21",
        "b g*c h w, g*c -> b g*c h w",
        "d = x - mean(x, over=(c, h, w))\n"
        "out = d * rsqrt(mean(d * d, over=(c, h, w)) + 1e-5) * weight",
    ),
    "matmul": ("Tensor x, Tensor w", "m k, k n -> m n", "sum(x * w, over=k)"),
    "pool": ("Tensor x, Tensor score", "a b c, b c -> a c", "sum(x * sigmoid(score), over=b)"),
    "planes": ("Tensor x, Tensor scale", "c h w, c -> c", "mean(x * x, over=(h, w)) * scale"),
    "shifted": ("Tensor x, Tensor shift", "c h w, c -> c h w", "x - shift"),
    "by_width": ("Tensor x", "c h w -> c", "sum(x * x, over=(h, w)) / size(w)"),
    "shuffle": ("Tensor x, Tensor place", "m n, t -> m t", "take(x, place, over=n)"),
    "lookup": ("Tensor table, Tensor ids", "v h d, t -> t h d", "take(table, ids, over=v)"),
    "combine": (
        "Tensor y, Tensor slot, Tensor prob",
        "m d, t k, t k -> t d",
        "sum(take(y, slot, over=m) * prob, over=k)",
    ),
    "convolve": (
        "Tensor x, Tensor taps",
        "c t, c w -> c t",
        "sum(where(index(t) >= index(w), take(x, index(t) - index(w), over=t), 0) * taps, over=w)",
    ),
    "window_softmax": (
        "Tensor x, int width",
        "q s -> q s",
        "z = where((index(s) <= index(q)) & (index(s) - index(q) > -width), x, -inf)\n"
        "out = exp(z - logsumexp(z, over=s))",
    ),
    "attend": (
        "Tensor query, Tensor key, Tensor value, Tensor length",
        "b d, b s d, b s e, b -> b e",
        "z = where(index(s) < length, sum(query * key, over=d), -inf)\n"
        "out = sum(exp(z - logsumexp(z, over=s)) * value, over=s)",
    ),
    "live_sum": (
        "Tensor x, Tensor length",
        "b s, b -> b",
        "sum(where(index(s) < length, x, 0.5), over=s)",
    ),
}
LISTED = {"combine": "slot : int64", "attend": "length : int64", "live_sum": "length : int64"}
LISTED |= {"shuffle": "place : int64", "lookup": "ids : int64"}
NIBBLES = "stack(" + "".join(f"w >> {shift}, " for shift in range(0, 32, 4)) + "over=nibble) & 15"

SPEC = "".join(
    [
        *(tensor_op(name, *own, listed=LISTED.get(name, "")) for name, own in ENTRIES.items()),
        tensor_op(
            "standardise",
            "Tensor x",
            "n -> n",
            "d = x - mean(x, over=n)\nout = d * rsqrt(sum(d**2, over=n) / size(n) + 1e-5)",
            backward=False,
            dtypes="float32, float64",
        ),
        tensor_op(
            "as_floats",
            "Tensor x, Tensor y",
            "c h w, c h w -> c h w",
            "128.0 * x + y",
            listed="x : [uint8, bfloat16, float32, float64], y : x, out : float32",
            backward=False,
        ),
        tensor_op(
            "live_means",
            "Tensor x, int live",
            "c h w -> c",
            "mean(where(index(c) < live, x - max(x, over=c), 0), over=(h, w))",
            backward=False,
        ),
        tensor_op(
            "evens",
            "Tensor x",
            "m n*pair -> m n",
            "even, odd = unstack(x, over=pair)\nout = even",
            backward=False,
        ),
        tensor_op("row_sum", "Tensor x", "m n -> m", "sum(x, over=n)", backward=False),
        tensor_op(
            "from_fp8",
            "Tensor w, Tensor scale",
            "n k, n -> n k",
            "w * scale",
            listed="w : [float8_e4m3fn, float8_e5m2, bfloat16]",
            backward=False,
        ),
        tensor_op(
            "from_words",
            "Tensor w, Tensor scale",
            "n k, n k*nibble -> n k*nibble",
            f"(({NIBBLES}) - 8) * scale",
            listed="w : int32",
            backward=False,
        ),
        entry(
            "sum(x * (stack(w & 15, w >> 4, over=pair) * scale + zero), over=(g, k, pair))",
            "Tensor x, Tensor w, Tensor scale, Tensor zero",
            name="packed",
            dtypes="float32, bfloat16",
            more='infer_meta :\n  axes : "... g*k*pair, n g*k, n g, n g -> ... n"\n'
            "  dtypes : {w : uint8}",
        ),
        tensor_op(
            "integers",
            "Tensor a, Tensor b, Tensor c",
            "n, n, n -> n, n, n, n",
            "small = (a << 4 | a >> 4) * b - (a & b) + b // 3 + b % 7\n"
            "large = c * b + (c << (a & 31)) - abs(c)\n"
            "shifted = (c >> (a - 100)) + (c >> b * b * b)\n"
            "rounded = c * c + a",
            listed="a : uint8, b : [int8, int16], c : int32, small : int64, large : int64, "
            "shifted : int64, rounded : float32",
            output="Tensor(small), Tensor(large), Tensor(shifted), Tensor(rounded)",
            backward=False,
        ),
    ]
)


def _convolve(x, taps):
    padded = functional.pad(x, (taps.shape[1] - 1, 0))
    return (padded.unfold(1, taps.shape[1], 1) * taps.flip(1)[:, None]).sum(2)


def _window_softmax(x, width):
    distance = torch.arange(len(x))[:, None] - torch.arange(x.shape[1])
    return x.masked_fill((distance < 0) | (distance >= width), -torch.inf).softmax(1)


def _attend(query, key, value, length):
    is_dead = torch.arange(key.shape[1]) >= length[:, None]
    weights = (query[:, None] * key).sum(2).masked_fill(is_dead, -torch.inf).softmax(1)
    return (weights[..., None] * value).sum(1)


PLAIN = {
    "layer_norm": lambda x, weight: functional.layer_norm(x, weight.shape, weight),
    "channel_softmax": lambda x: x.softmax(1),
    "group_norm": lambda x, weight, g: functional.group_norm(x.contiguous(), g, weight),
    "matmul": torch.matmul,
    "pool": lambda x, score: (x * score.sigmoid()).sum(1),
    "planes": lambda x, scale: x.square().mean((1, 2)) * scale,
    "shifted": lambda x, shift: x - shift[:, None, None],
    "by_width": lambda x: x.square().sum((1, 2)) / x.shape[2],
    "shuffle": lambda x, place: x[:, place],
    "lookup": lambda table, ids: table[ids],
    "combine": lambda y, slot, prob: (y[slot] * prob[..., None]).sum(1),
    "convolve": _convolve,
    "window_softmax": _window_softmax,
    "attend": _attend,
    "live_sum": lambda x, n: torch.where(torch.arange(x.shape[1]) < n[:, None], x, 0.5).sum(1),
}
