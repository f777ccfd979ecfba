"""Measures Opwright beside its peers, and fails if a target is missed."""

import argparse
import os
import sys
from pathlib import Path

import torch

from chart import chart
from cliffs.argument_orders import argument_orders
from cliffs.first_try import first_try
from cliffs.kernelbench import kernelbench
from cliffs.random_formulas import random_formulas
from collectives import collectives
from decoding import decoding, quantised_decoding
from edits import building, edits, starting
from forms.group import forms
from formulas import chain, fused
from generating import generating
from gpu_kernels import kernels
from layers import layers
from llm import llm_bandwidth, llm_chain, llm_loss, llm_model, llm_ops, llm_tokens
from llm_linear_losses import llm_linear_losses
from measure import Row
from pages import LEVEL_FIELD, huge_pages
from parallel_loss import parallel_loss
from products import products
from sharded import sharded
from single_ops import bandwidth, calls, single
from tensor_formulas import tensor_formulas
from writes import writes

GROUPS = {
    group.__name__: group
    for group in (
        *(calls, single, fused, chain, bandwidth, layers, tensor_formulas, kernels),
        *(decoding, llm_ops, llm_tokens, llm_bandwidth, llm_chain, llm_loss, llm_model, huge_pages),
        *(llm_linear_losses, quantised_decoding),
        *(first_try, argument_orders, random_formulas, kernelbench, products, forms),
        *(writes, sharded, parallel_loss, collectives, starting, edits, building, generating),
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=GROUPS, default=[each for each in GROUPS if each != "kernels"]
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--chart", type=Path, default="build/performance.svg", help="the file to draw"
    )
    options = parser.parse_args()

    if not LEVEL_FIELD.items() <= os.environ.items():  # malloc reads them when a process starts
        os.execve(sys.executable, sys.orig_argv, os.environ | LEVEL_FIELD)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(
            "torch sees no GPU; give it a CUDA build, as in `make bench-gpu PYTHON=python3`"
        )
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    torch.manual_seed(0)
    capability, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    print(f"torch {torch.__version__}, {options.device}, {capability}, {threads} thread(s)")
    print(f"{'':<64} {'Opwright':>9} {'peer':>9} {'':<16} median ratio (quartiles)     target")
    rows: list[Row] = []
    for group in options.only:
        for row in GROUPS[group](options.device):
            print(row, flush=True)
            rows.append(row)
    options.chart.parent.mkdir(parents=True, exist_ok=True)
    options.chart.write_text(chart(rows), encoding="utf-8")
    missed = sum(not row.holds for row in rows)
    print(f"{len(rows) - missed} of {len(rows)} rows hold; the chart is {options.chart}")
    return int(missed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
