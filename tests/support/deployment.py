"""Models that use each kind of formula."""

import torch


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def everything(ops, tensor_ops):
    """The model, and a function from the size of a batch to its inputs."""

    def forward(x, weight, label):
        normed, total = tensor_ops.add_rms_norm(ops.silu(x), ops.scale(x, 0.5, 1), weight)
        logits = tensor_ops.silu_and_mul(tensor_ops.layer_norm(normed, weight))
        return tensor_ops.cross_entropy(logits, label), *tensor_ops.row_extremes(total)

    def inputs(batch):
        label = torch.randint(0, 6, [batch])
        label[1] = -100
        return torch.randn(batch, 12).double(), torch.randn(12).double(), label

    return forward, inputs


def writing(serving):
    def forward(x, y):
        x, y, m, v = x.clone(), y.clone(), x * 0, y * y
        early_view = x[1]
        serving.add_rms_norm(x, y, v[0] + 1)
        serving.adamw([x], [y], [m], [v], 2, 0.5)
        scale = serving.quantize(q := torch.empty_like(x, dtype=torch.int8), x)
        return x, y, m, v, q, scale, *serving.squared_norms([x, y[0], early_view])

    return forward
