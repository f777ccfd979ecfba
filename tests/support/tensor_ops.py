"""Plain torch for each op of tests/fixtures/tensors, and arguments to call it with."""

import torch
from torch.nn import functional

from support.tensors import leaf


def rms_norm(x, weight, eps=1e-6):
    return functional.rms_norm(x, weight.shape, weight, eps)


def add_rms_norm(x, residual, weight):
    return rms_norm(x + residual, weight), x + residual


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    weight = x.new_ones(x.shape[-1]) if weight is None else weight  # or it has no second order
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def batch_statistics(x):
    return torch.var_mean(x.flatten(0, -2), 0, correction=0)[::-1]


def silu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def rotate(x, position, cos_table, sin_table):
    turn = torch.complex(cos_table, sin_table)[position].unsqueeze(-2)
    return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turn).flatten(-2)


def causal_softmax(x):
    queries, keys = x.shape[-2:]
    unseen = torch.ones(queries, keys, dtype=torch.bool, device=x.device).triu(keys - queries + 1)
    return x.masked_fill(unseen, -torch.inf).softmax(-1)


def cross_entropy(logits, label):
    rows = logits.reshape(-1, logits.shape[-1])
    return functional.cross_entropy(rows, label.flatten().long(), reduction="none").view(
        label.shape
    )


def kl_divergence(student, teacher):
    logs = student.log_softmax(-1), teacher.log_softmax(-1)
    return functional.kl_div(*logs, reduction="none", log_target=True).sum(-1)


def quantize(x, group):
    groups = x.float().unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1).clamp(min=1e-10) / 448
    scaled = (groups / scale[..., None]).clamp(-448, 448)
    return scaled.flatten(-2).to(torch.float8_e4m3fn), scale


def _labels(*shape):
    labels = torch.randint(0, 37, shape)
    labels.view(-1)[1] = -100
    return labels


def _cases(x):
    return {
        "rms_norm": (rms_norm, x(4, 3, 37), x(37)),
        "add_rms_norm": (add_rms_norm, x(4, 37), x(4, 37), x(37)),
        "layer_norm": (layer_norm, x(4, 3, 37), x(37), x(37)),
        "group_norm": (
            lambda x, weight, bias, groups: functional.group_norm(x, groups, weight, bias),
            *(x(4, 6, 3, 5), x(6), x(6), 2),
        ),
        "batch_statistics": (batch_statistics, x(4, 3, 37)),
        "silu_and_mul": (silu_and_mul, x(4, 3, 74)),
        "rotate": (rotate, x(4, 3, 2, 38), torch.randint(0, 5, (4, 3)), x(5, 19), x(5, 19)),
        "causal_softmax": (causal_softmax, x(4, 5, 19)),
        "lookup": (
            lambda table, ids: table[ids],
            *(x(6, 19), torch.randint(0, 6, (4, 3), dtype=torch.int32)),
        ),
        "cross_entropy": (cross_entropy, x(4, 3, 37), _labels(4, 3)),
        "kl_divergence": (kl_divergence, x(4, 37), x(4, 37)),
        "row_extremes": (lambda x: (x.amax(-1), x.argmax(-1), (x < 0).any(-1)), x(4, 3, 37)),
        "unit": (lambda x: functional.normalize(x, dim=-1), x(4, 37)),
    }


NAMES = list(_cases(lambda *_: None))


def case(name, dtype=torch.float64):
    """The reference, and the arguments. Each float tensor wants a gradient."""
    reference, *arguments = _cases(lambda *shape: leaf(*shape, dtype=dtype))[name]
    return reference, arguments
