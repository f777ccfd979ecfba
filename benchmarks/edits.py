"""The time from an edited formula to its result, in a new process."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from formulas import SWISH_GATE
from measure import Row

_CHECK = """
x, y = torch.randn(2, 1000)
error = ops.swish_gate(x, y, 1.5) - (x * torch.sigmoid(1.5 * x) * y + {offset})
assert error.abs().max() < 1e-5
"""
_OURS = """
import opwright, torch
ops = opwright.load("{folder}", package="edited_ops")
"""
# The least that does the same forward pass: contiguous operands, and no autograd.
_LOAD_INLINE = """
import torch
from torch.utils.cpp_extension import load_inline
source = '''
torch::Tensor swish_gate(torch::Tensor x, torch::Tensor y, double beta) {{
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "swish_gate", [&] {{
    using Wide = std::conditional_t<sizeof(scalar_t) == 8, double, float>;
    const scalar_t *xs = x.data_ptr<scalar_t>(), *ys = y.data_ptr<scalar_t>();
    scalar_t* outs = out.data_ptr<scalar_t>();
    for (int64_t i = 0; i < x.numel(); ++i) {{
      outs[i] = Wide(xs[i]) / (1 + std::exp(Wide(-beta) * xs[i])) * ys[i] + Wide({offset});
    }}
  }});
  return out;
}}'''
ops = load_inline("edited", source, functions=["swish_gate"], extra_cflags=["-O3"])
"""


def _seconds(code: str, folder: Path, offset: float) -> float:
    environment = {
        **os.environ,
        "TORCH_EXTENSIONS_DIR": str(folder / "extensions"),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),  # for ninja
    }
    command = [sys.executable, "-c", (code + _CHECK).format(folder=folder, offset=offset)]
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True, timeout=600)
    return time.perf_counter() - start


def edits(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    spec = (SWISH_GATE / "specs" / "ops.yaml").read_text()
    opwright_times, inline_times = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "specs").mkdir()
        for turn in range(4):
            offset = time.time() % 1  # a formula that no cache has seen
            (folder / "specs" / "ops.yaml").write_text(spec.replace("* y", f"* y + {offset}"))
            seconds = _seconds(_OURS, folder, offset)
            if turn:  # the first may have compiled the runtime too
                opwright_times.append(seconds)
                inline_times.append(_seconds(_LOAD_INLINE, folder, offset))
    yield Row("edited formula to result, to load_inline", "speed", 4, opwright_times, inline_times)
