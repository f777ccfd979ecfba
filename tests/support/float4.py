"""4-bit floats and the block quantisers, in plain torch."""

import torch

PACKED, E4M3, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu
SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
#: The points between two sizes. A tie goes to the even code, so up at every second one.
TIES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)


def codes(x):
    above = (x.abs() >= tie if at % 2 else x.abs() > tie for at, tie in enumerate(TIES))
    return sum(above, 8 * x.signbit()).to(torch.uint8)


def values(given):
    return torch.tensor([*SIZES, *(-float(each) for each in SIZES)])[given.long()]


def packed(x):
    both = codes(x)
    return (both[..., 0::2] | both[..., 1::2] << 4).view(PACKED)


def unpacked(q):
    both = q.view(torch.uint8)
    return values(torch.stack([both & 15, both >> 4], -1).flatten(-2))


def random_packed(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8).view(PACKED)


def bytes_of(*tensors):
    return [each.contiguous().view(torch.uint8).tolist() for each in tensors]


def _mx(x, power):
    blocks = x.float().unflatten(-1, (-1, 32))
    top = blocks.abs().amax(-1)
    exponent = torch.where(top == 0, -127, (top.frexp().exponent - 1 - power).clamp(min=-127))
    scaled = blocks.double() / 2.0 ** exponent.clamp(min=-126).double().unsqueeze(-1)
    return scaled.float().flatten(-2), (exponent + 127).to(torch.uint8).view(E8M0)


def to_mxfp8(x):
    scaled, scale = _mx(x, 8)
    return scaled.clamp(-448, 448).to(E4M3), scale


def to_mxfp4(x):
    scaled, scale = _mx(x, 2)
    return packed(scaled), scale


def to_nvfp4(x, outer=None):
    blocks, outer = x.float().unflatten(-1, (-1, 16)), torch.ones(()) if outer is None else outer
    scale = (blocks.abs().amax(-1) / 6 / outer).clamp(2**-6, 448).to(E4M3)
    return packed((blocks * (1 / outer / scale.float()).unsqueeze(-1)).flatten(-2)), scale


def hard_blocks(dtype, rows=64):
    """Blocks of all sizes, with ties, zeros, denormals, and maxima beside a power of two."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 160, generator=generator)
    x[::2] = (x[::2] * 8).round() / 8
    x[1::4, 5] = torch.tensor(256.0).nextafter(torch.zeros(()))
    x[:, 32:64] *= 2.0 ** torch.linspace(-140, 120, rows).round().unsqueeze(1)
    x[3, 64:96], x[4, 64:96] = 0, -0.0
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
