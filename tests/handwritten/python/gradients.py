import torch


def running_sum_grad(grad, reverse):
    return torch.ops.by_hand.running_sum(grad, not reverse)
