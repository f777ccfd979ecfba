import torch

from opwright.spmd import Rule


def project(x, weight, transposed):
    return x @ (weight.T if transposed else weight)


def project_grad(x, weight, grad, transposed):
    weight_grad = x.flatten(0, -2).T @ grad.flatten(0, -2)
    return (grad @ weight, weight_grad.T) if transposed else (grad @ weight.T, weight_grad)


def flipped(x):
    return x.flip(0)


def numbered_rows(x, first):
    return x * torch.arange(first, first + len(x), device=x.device)[:, None]


def numbered_rows_rule(x, first):
    dims = ("row", "column")
    return Rule(
        [dims],
        [dims],
        linear=[[0]],
        local_attrs=lambda shard: {"first": first + shard.starts["row"]},
    )
