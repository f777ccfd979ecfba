"""The block quantisers of examples/llm_ops, against plain torch."""

import pytest
import torch

from support import float4
from support.llm_ops import FOLDER, load_part

pytestmark = pytest.mark.xdist_group("llm_ops")
NAMES = ("to_mxfp8", "to_mxfp4", "to_nvfp4")


def test_each_takes_at_most_12_lines():
    entries = (FOLDER / "specs" / "microscaling_ops.yaml").read_text().split("\n\n")
    own = [each for each in entries if each.startswith("- op : to_")]
    assert len(own) == len(NAMES) and all(len(each.splitlines()) <= 12 for each in own)


@pytest.mark.slow
def test_their_bits():
    ops = load_part(*NAMES, dtypes=("float32", "bfloat16"))
    for dtype in (torch.float32, torch.bfloat16):
        x = float4.hard_blocks(dtype)
        for name, *more in (*zip(NAMES), ("to_nvfp4", torch.tensor(0.013))):
            found, expected = (getattr(each, name)(x, *more) for each in (ops, float4))
            assert [each.dtype for each in found] == [each.dtype for each in expected]
            assert float4.bytes_of(*found) == float4.bytes_of(*expected), (name, dtype)


@pytest.mark.slow
def test_zeros_come_back_from_nvfp4_under_their_own_scale():
    x = torch.zeros(3, 32)
    ops = load_part("to_nvfp4", "from_nvfp4")
    for outer in (x.abs().max() / (448 * 6), torch.tensor(1e-42)):
        assert ops.from_nvfp4(*ops.to_nvfp4(x, outer), outer, torch.float32).equal(x)
