"""The twins and the inputs of the ops in specs/level1_ops.yaml."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .problem import Function, Problem, Shape

__all__ = ["AT_16M_ELEMENTS", "CONVOLUTIONS", "PROBLEMS"]

_IMAGES, _SMALL_IMAGES = (16, 64, 128, 128), (3, 16, 7, 19)
#: For each number of dims that a window moves along, their small sizes.
_SMALL_EXTENTS = {1: (71,), 2: (25, 37), 3: (8, 9, 13)}


def _rows(twin: Function, shape: Shape = (1024, 16384), count: int = 1) -> Problem:
    return Problem(twin, [shape] * count, [(19, 71)] * count)


def _images(twin: Function, weight_dims: slice | None = None) -> Problem:
    """A weight and a bias have the sizes of the image's `weight_dims`."""

    def shapes(image: Shape) -> list[Shape]:
        return [image, image[weight_dims], image[weight_dims]] if weight_dims else [image]

    return Problem(twin, shapes(_IMAGES), shapes(_SMALL_IMAGES))


def _stack(twin: Function) -> Problem:
    return Problem(twin, [(16, 1024, 1023)], [(3, 37, 71)])


def _product(a: Shape, b: Shape, twin: Function = torch.matmul) -> Problem:
    # Equal sizes stay equal, and the others stay different.
    small = dict(zip(sorted({*a, *b}, reverse=True), (53, 41, 37, 3, 2), strict=False))
    return Problem(twin, [a, b], [[small[size] for size in shape] for shape in (a, b)])


def _square_product(form: Function, twin: Function = torch.matmul) -> Problem:
    return Problem(twin, [(1024, 1024)] * 2, [(53, 53)] * 2, lambda a, b: (form(a), form(b)))


def _pool(function: Function, x: Shape, *options: int) -> Problem:
    """The options are torch's: the width, the stride, the padding and the dilation."""
    return Problem(lambda x: function(x, *options), [x], [(2, 3, *_SMALL_EXTENTS[len(x) - 2])])


def _windows(twin: Function, x: Shape, *weights: Shape) -> Problem:
    """At the small sizes, the windows stay as they are, and the channels are at most 20."""
    small_x = (2, min(x[1], 20), *_SMALL_EXTENTS[len(x) - 2])
    small_weights = [[min(size, 20) for size in shape] for shape in weights]
    return Problem(twin, [x, *weights], [small_x, *small_weights])


def _conv(x: Shape, *weights: Shape, **options: int | Shape) -> Problem:
    function = getattr(functional, f"conv{len(x) - 2}d")
    return _windows(partial(function, **options), x, *weights)


def _transposed(x: Shape, weight: Shape, **options: int | Shape) -> Problem:
    function = getattr(functional, f"conv_transpose{len(x) - 2}d")
    return _windows(partial(function, **options), x, weight)


def _depthwise(x: Tensor, weight: Tensor, padding: int = 0) -> Tensor:
    return functional.conv2d(x, weight, padding=padding, groups=x.shape[1])


def _separable(x: Tensor, weight: Tensor, mix: Tensor) -> Tensor:
    return functional.conv2d(_depthwise(x, weight, padding=1), mix)


def _tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


#: The problems with no product of two matrices, no window and no scan.
AT_16M_ELEMENTS = {
    "p4_matrix_times_column": Problem(
        torch.matmul, [(128, 2**17), (2**17, 1)], [(19, 71), (71, 1)]
    ),
    "p5_matrix_times_scalar": _rows(lambda x: x * 3.14),
    "p12_diagonal_times_matrix": _product([4096], (4096, 4096), lambda d, x: d[:, None] * x),
    "p19_relu": _rows(lambda x: x.relu()),
    "p20_leaky_relu": _rows(functional.leaky_relu),
    "p21_sigmoid": _rows(lambda x: x.sigmoid()),
    "p22_tanh": _rows(lambda x: x.tanh()),
    "p23_softmax": _rows(lambda x: x.softmax(1)),
    "p24_log_softmax": _rows(lambda x: x.log_softmax(1)),
    "p25_swish": _rows(functional.silu),
    "p26_gelu": _rows(functional.gelu),
    "p27_selu": _rows(functional.selu),
    "p28_hard_sigmoid": _rows(functional.hardsigmoid),
    "p29_softplus": _rows(functional.softplus),
    "p30_softsign": _rows(functional.softsign),
    "p31_elu": _rows(functional.elu),
    "p32_hard_tanh": _rows(functional.hardtanh),
    "p33_batch_norm": _images(
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, True), slice(1, 2)
    ),
    "p34_instance_norm": _images(functional.instance_norm),
    "p35_group_norm": _images(lambda x, w, b: functional.group_norm(x, 8, w, b), slice(1, 2)),
    "p36_rms_norm": _images(lambda x: x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt()),
    "p37_frobenius_norm": _images(lambda x: x / torch.linalg.vector_norm(x)),
    "p38_l1_norm": _rows(lambda x: x / x.abs().mean(1, keepdim=True)),
    "p39_l2_norm": _rows(lambda x: x / torch.linalg.vector_norm(x, dim=1, keepdim=True)),
    "p40_layer_norm": _images(lambda x, w, b: functional.layer_norm(x, w.shape, w, b), slice(1, 4)),
    "p47_middle_sum": _stack(lambda x: x.sum(1)),
    "p48_middle_mean": _stack(lambda x: x.mean(1)),
    "p49_middle_max": _stack(lambda x: x.amax(1)),
    "p51_middle_argmax": _stack(lambda x: x.argmax(1)),
    "p52_middle_argmin": _stack(lambda x: x.argmin(1)),
    "p53_middle_min": _stack(lambda x: x.amin(1)),
    "p88_tanh_gelu": _rows(_tanh_gelu),
    "p94_mse_loss": _rows(functional.mse_loss, count=2),
    "p95_cross_entropy": Problem(
        functional.cross_entropy,
        [(4096, 4096), [4096]],
        [(19, 71), [19]],
        lambda x, label: (x, torch.randint_like(label, x.shape[1], dtype=torch.int64)),
    ),
    "p96_huber_loss": _rows(functional.smooth_l1_loss, count=2),
    "p98_kl_div_loss": replace(
        _rows(lambda x, target: functional.kl_div(x.log(), target, reduction="batchmean"), count=2),
        prepare=lambda x, target: (x.softmax(1), target.softmax(1)),
    ),
    "p99_triplet_loss": _rows(functional.triplet_margin_loss, (4096, 4096), count=3),
    "p100_hinge_loss": Problem(
        lambda x, target: (1 - x * target).clamp(min=0).mean(),
        [(4096, 4096), [4096]],
        [(19, 71), [71]],
        lambda x, target: (x, target.sign()),
    ),
}

_PRODUCTS = {
    "p1_square_product": _square_product(lambda x: x),
    "p2_product": _product((512, 2048), (2048, 1024)),
    "p3_batched_product": _product((2, 512, 1024), (2, 1024, 2048)),
    "p6_long_product": _product((256, 16384), (16384, 256)),
    "p7_short_product": _product((4096, 64), (64, 4096)),
    "p8_irregular_product": _product((1641, 589), (589, 1185)),
    "p9_tall_product": _product((4096, 32), (32, 4096)),
    "p10_product_of_3d": _product((1, 1024, 2048), (2048, 768)),
    "p11_product_of_4d": _product((1, 16, 512, 256), (256, 768)),
    "p13_symmetric_product": _square_product(lambda x: (x + x.T) / 2),
    "p14_upper_product": _square_product(torch.triu, lambda a, b: (a @ b).triu()),
    "p15_lower_product": _square_product(torch.tril, lambda a, b: (a @ b).tril()),
    "p16_product_a_transposed": _product((2048, 512), (2048, 1024), lambda a, b: a.T @ b),
    "p17_product_b_transposed": _product((512, 2048), (1024, 2048), lambda a, b: a @ b.T),
    "p18_product_both_transposed": _product((2048, 512), (1024, 2048), lambda a, b: a.T @ b.T),
    "p86_separable": _windows(_separable, (1, 64, 384, 384), (64, 1, 3, 3), (128, 64, 1, 1)),
    "p87_pointwise": _conv((1, 64, 384, 384), (128, 64, 1, 1)),
    "p97_attention": Problem(
        functional.scaled_dot_product_attention, [(1, 4, 512, 1024)] * 3, [(2, 3, 37, 41)] * 3
    ),
}

_WINDOWS = {
    "p41_max_pool1d": _pool(functional.max_pool1d, (1, 192, 65536), 8, 1, 4, 3),
    "p42_max_pool2d": _pool(functional.max_pool2d, (1, 4, 512, 512), 4, 1, 1, 1),
    "p43_max_pool3d": _pool(functional.max_pool3d, (1, 2, 128, 128, 128), 3, 2, 1, 3),
    "p44_mean_pool1d": _pool(functional.avg_pool1d, (1, 64, 65536), 8, 1, 4),
    "p45_mean_pool2d": _pool(functional.avg_pool2d, (1, 4, 2048, 2048), 11),
    "p46_mean_pool3d": _pool(functional.avg_pool3d, (1, 2, 128, 128, 256), 3, 2, 1),
    "p82_depthwise": _windows(_depthwise, (1, 64, 512, 512), (64, 1, 3, 3)),
    "p83_depthwise": _windows(_depthwise, (4, 8, 512, 512), (8, 1, 3, 1)),
    "p84_depthwise": _windows(_depthwise, (1, 128, 256, 512), (128, 1, 3, 3)),
    "p85_depthwise": _windows(_depthwise, (2, 128, 128, 256), (128, 1, 3, 7)),
}

_SEQUENCES = (512, 32768)
_SCANS = {
    "p89_cumsum": _rows(lambda x: x.cumsum(1), _SEQUENCES),
    # With factors far from 1, nearly all the results would underflow to 0.
    "p90_cumprod": replace(
        _rows(lambda x: x.cumprod(1), _SEQUENCES), prepare=lambda x: [1 + x / 256]
    ),
    "p91_reverse_cumsum": _rows(lambda x: x.flip(1).cumsum(1).flip(1), _SEQUENCES),
    "p92_exclusive_cumsum": _rows(
        lambda x: functional.pad(x[:, :-1].cumsum(1), (1, 0)), _SEQUENCES
    ),
    "p93_masked_cumsum": replace(
        _rows(lambda x, mask: (x * mask).cumsum(1), _SEQUENCES, count=2),
        prepare=lambda x, mask: (x, mask > 0),
    ),
}

#: The dense and the transposed convolutions.
CONVOLUTIONS = {
    "p50_conv2d": _conv((8, 3, 224, 224), (96, 3, 11, 11), [96], stride=4, padding=2),
    "p54_conv3d": _conv((1, 3, 64, 64, 64), (64, 3, 3, 3, 3)),
    "p55_conv2d": _conv((1, 64, 96, 192), (128, 64, 3, 3)),
    "p56_conv2d": _conv((1, 64, 96, 48), (128, 64, 5, 7)),
    "p57_transposed2d": _transposed((1, 64, 192, 192), (64, 64, 3, 3)),
    "p58_transposed3d": _transposed((1, 32, 12, 24, 48), (32, 16, 3, 5, 7)),
    "p59_conv3d": _conv((1, 3, 128, 128, 10), (64, 3, 3, 3, 1)),
    "p60_conv3d": _conv((1, 3, 48, 48, 48), (64, 3, 3, 5, 7)),
    "p61_transposed3d": _transposed((1, 48, 24, 24, 24), (48, 48, 3, 3, 3)),
    "p62_conv2d": _conv((1, 32, 128, 128), (64, 32, 5, 9)),
    "p63_conv2d": _conv((1, 16, 256, 256), (128, 16, 3, 3)),
    "p64_transposed1d": _transposed((1, 128, 32768), (128, 128, 3)),
    "p65_transposed2d": _transposed((1, 64, 128, 128), (64, 64, 3, 7)),
    "p66_conv3d": _conv((1, 3, 16, 64, 64), (64, 3, 3, 5, 7)),
    "p67_conv1d": _conv((1, 64, 65536), (128, 64, 3)),
    "p68_transposed3d": _transposed((1, 32, 20, 20, 20), (32, 64, 3, 5, 5)),
    "p69_transposed2d": _transposed((1, 64, 64, 128), (64, 128, 3, 5)),
    "p70_transposed3d": _transposed((1, 48, 32, 32, 32), (48, 24, 3, 3, 3)),
    "p71_transposed2d": _transposed((1, 32, 256, 512), (32, 32, 3, 3)),
    "p72_transposed3d": _transposed(
        (1, 32, 9, 18, 36),
        (32, 8, 3, 5, 7),
        stride=2,
        padding=(1, 2, 3),
        output_padding=1,
        groups=4,
    ),
    "p73_transposed3d": _transposed(
        (1, 32, 12, 24, 48), (32, 8, 3, 3, 3), stride=2, padding=1, groups=4
    ),
    "p74_transposed1d": _transposed((1, 32, 131072), (32, 64, 5), dilation=3),
    "p75_transposed2d": _transposed(
        (1, 32, 128, 256), (32, 16, 3, 5), stride=(2, 3), padding=(1, 2), dilation=(2, 1), groups=4
    ),
    "p76_conv1d": _conv((1, 64, 131070), (128, 64, 3), stride=3, dilation=4),
    "p77_transposed3d": _transposed(
        (1, 32, 16, 32, 32), (32, 64, 3, 3, 3), stride=2, padding=1, dilation=2
    ),
    "p78_transposed2d": _transposed((1, 32, 160, 320), (32, 32, 3, 7), padding=(1, 3)),
    "p79_transposed1d": _transposed((1, 32, 131072), (32, 64, 3), stride=2, padding=1, dilation=2),
    "p80_conv2d": _conv((1, 32, 128, 128), (64, 32, 5, 9), padding=(2, 4), dilation=(2, 3)),
    "p81_transposed2d": _transposed(
        (1, 32, 64, 128), (32, 64, 3, 3), stride=5, padding=1, dilation=2
    ),
}

PROBLEMS = AT_16M_ELEMENTS | _PRODUCTS | _WINDOWS | _SCANS | CONVOLUTIONS
