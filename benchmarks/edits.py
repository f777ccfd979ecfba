"""The time of whole processes: to a first result, after an edit, to start, and to build."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measure import Row, is_chosen

_ROOT = Path(__file__).resolve().parents[1]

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
_NORM_SPEC = """
- op : rms_norm
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "... n, n -> ... n"
  kernel :
    expr : x * rsqrt(mean(x * x, over=n) + {eps}) * weight
  backward : auto
"""
_NORM_CHECK = """
x, weight = torch.randn(8, 1000), torch.randn(1000)
expected = torch.nn.functional.rms_norm(x, [1000], weight, {eps})
assert (ops.rms_norm(x, weight) - expected).abs().max() < 1e-5
"""
_NORM_INLINE = """
import torch
from torch.utils.cpp_extension import load_inline
source = '''
torch::Tensor rms_norm(torch::Tensor x, torch::Tensor weight) {{
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "rms_norm", [&] {{
    using Wide = std::conditional_t<sizeof(scalar_t) == 8, double, float>;
    const scalar_t *xs = x.data_ptr<scalar_t>(), *weights = weight.data_ptr<scalar_t>();
    scalar_t* outs = out.data_ptr<scalar_t>();
    for (int64_t n = weight.numel(), row = 0; row < x.numel(); row += n) {{
      Wide sum = 0;
      for (int64_t i = 0; i < n; ++i) sum += Wide(xs[row + i]) * Wide(xs[row + i]);
      const Wide scale = 1 / std::sqrt(sum / n + Wide({eps}));
      for (int64_t i = 0; i < n; ++i) outs[row + i] = Wide(xs[row + i]) * scale * Wide(weights[i]);
    }}
  }});
  return out;
}}'''
ops = load_inline("edited_norm", source, functions=["rms_norm"], extra_cflags=["-O3"])
"""


def _run(*arguments: str, **variables: str) -> tuple[float, int]:
    """Its seconds, and the peak bytes of the largest process that it or its compilers had."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for ninja
    # An installed package has its bytecode, as torch does.
    environment = {**os.environ, "PATH": path, "PYTHONDONTWRITEBYTECODE": "", **variables}
    # A fresh parent, since the peak of a fork starts at that of this process.
    watcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", watcher, sys.executable, *arguments]
    seconds, peak = subprocess.check_output(command, env=environment, timeout=900).split()
    return float(seconds), int(peak) * 1024


def _to_result(folder: str, spec: str, check: str) -> float:
    """The seconds to the result of a formula that no cache has seen."""
    Path(folder, "specs").mkdir(exist_ok=True)
    Path(folder, "specs", "ops.yaml").write_text(spec)
    return _run("-c", _OURS.format(folder=folder) + check, OPWRIGHT_CACHE_DIR=f"{folder}/ours")[0]


def _edited(folder: str, offset: float) -> float:
    spec = (_ROOT / "examples" / "swish_gate" / "specs" / "ops.yaml").read_text()
    return _to_result(folder, spec.replace("* y", f"* y + {offset}"), _CHECK.format(offset=offset))


def _edited_norm(folder: str, eps: float) -> float:
    return _to_result(folder, _NORM_SPEC.format(eps=eps), _NORM_CHECK.format(eps=eps))


def _inline(folder: str, program: str) -> float:
    return _run("-c", program, TORCH_EXTENSIONS_DIR=f"{folder}/theirs")[0]


def _round(folder: str, with_norm: bool) -> Iterator[float]:
    """One run of `load_inline` serves a first result and an edit, since it builds all again."""
    yield _edited(folder, 0.25)
    yield _inline(folder, (_LOAD_INLINE + _CHECK).format(offset=0.5))
    yield _edited(folder, 0.5)
    if with_norm:
        _edited_norm(folder, 0.25)
        yield _inline(folder, (_NORM_INLINE + _NORM_CHECK).format(eps=0.5))
        yield _edited_norm(folder, 0.5)


def edits(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    rounds, norm_label = [], "edited norm to result"
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(list(_round(folder, is_chosen(norm_label))))
    firsts, inlines, later, *of_norm = zip(*rounds, strict=True)
    yield Row("first result, empty cache", "", "load_inline", "speed", 1.2, firsts, inlines)
    yield Row("edited formula to result", "", "load_inline", "speed", 6, later, inlines)
    if of_norm:
        yield Row(norm_label, "", "load_inline", "speed", 5, of_norm[1], of_norm[0])


def starting(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    call = "import torch, opwright_ops; assert opwright_ops.cos(torch.zeros(1)) == 1"
    _run("-c", call)

    def round_() -> Iterator[float]:
        """The best of four for each, since the time of `import torch` alone varies by a quarter."""
        pairs = [(_run("-c", call)[0], _run("-c", "import torch")[0]) for _ in range(4)]
        return map(min, zip(*pairs, strict=True))

    ours, peer = zip(*(round_() for _ in range(7)), strict=True)
    yield Row("warm import and one call", "", "import torch", "cost", 1.1, ours, peer)


def building(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    with tempfile.TemporaryDirectory() as cache:
        seconds, peak = _run("-m", "opwright", "build", str(_ROOT), OPWRIGHT_CACHE_DIR=cache)
    yield Row("build of the bundled library", "", "4 minutes", "cost", 1, [seconds], [240])
    yield Row("peak memory", "its largest compiler", "2 GB", "cost", 1, [peak], [2e9], "B")
