import os
import resource
import signal

import torch


def doubled(x):
    return x * 2


def wrong_gradient(x, beta):
    return (x * beta).sin()


def lacks_beta(x, out_grad, beta):
    """It is right for the default."""
    return out_grad * (x * beta).cos()


def wrong_gradient_alone(x):
    return x * x


def wrong_values(x):
    return x * 2.001


def wrong_shape(x):
    return x * 2


def writes_its_input(x):
    return x.mul_(2) if x.is_contiguous() else x * 2


def partial_through_relu(x, weight):
    return (x @ weight).relu()


def partial_through_square(x):
    return x * x


def mixes_a_kept_axis(x):
    return x.cumsum(1)


def fails_when_empty(x):
    return x + 0 * x.flatten()[0]


def crashes(x):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)


def needs_a_mode(x, mode):
    return getattr(x, mode)()


def needs_positives(x):
    return x.log()


def has_a_domain(x, mode):
    return getattr(x - 9, mode)()


def running_sum(x, dim):
    return x.cumsum(dim)


def ignores_dim(x, dim):
    return x.cumsum(-1)


def variance(x, block):
    if block % 16:
        raise ValueError("`block` must be a multiple of 16")
    return x.var(-1)


def detached_variance(x, block):
    return x.detach().var(-1)


def variance_grad(x, out_grad):
    return out_grad[..., None] * 2 * (x - x.mean(-1, keepdim=True)) / (x.shape[-1] - 1)


def solve(a, b):
    return torch.linalg.solve(a, b)
