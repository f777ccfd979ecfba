import torch

from .tables import KEPT, TWO

calls = []


def running_sum(x, reverse):
    return x.flip(-1).cumsum(-1, dtype=x.dtype).flip(-1) if reverse else x.cumsum(-1, dtype=x.dtype)


def project(x, weight, transposed):
    calls.append(x.shape)
    return x @ (weight.T if transposed else weight)


def project_grad(x, weight, grad, transposed):
    weight_grad = x.reshape(-1, x.shape[-1]).T @ grad.reshape(-1, grad.shape[-1])
    return (grad @ weight, weight_grad.T) if transposed else (grad @ weight.T, weight_grad)


def double_each(xs):
    return [x * TWO for x in xs]


def repeat(x, times):
    return torch.cat([x] * times)


def repeat_shape(x, times):
    return x.new_empty(x.shape[0] * times, *x.shape[1:])


def repeat_grad(grad, times):
    return sum(grad.chunk(times))


def misbehave(x, how):
    if how in ("kept", "kept view"):
        return KEPT if how == "kept" else KEPT[:]
    results = {"alias": x, "strided": x.T.clone().T, "shape": x[1:], "dtype": x.int(), "none": None}
    return results.get(how, how)


def step(param, moment, grad):
    moment = None if moment is None else moment + grad
    return param - (grad if moment is None else moment), moment


def first_row(x):
    return x[0]


def first_row_grad(x, grad):
    return torch.cat([grad[None], torch.zeros_like(x[1:])])


def cube_grad(x, grad):
    return 3 * x * x * grad
