"""Runs a static program in Paddle's legacy format on the bundled ops.

    python examples/legacy_program.py [PROGRAM.json]

A program has `ops`, the `feed` values, and the `fetch` values to compare with.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opwright_ops import legacy


def to_tensor(record: dict[str, Any]) -> Tensor:
    return torch.tensor(record["data"], dtype=getattr(torch, record["dtype"])).view(record["shape"])


def run_program(program: dict[str, Any]) -> dict[str, Tensor]:
    """The value of every variable."""
    variables = {name: to_tensor(record) for name, record in program["feed"].items()}
    for op in program["ops"]:
        inputs = {slot: [variables[name] for name in names] for slot, names in op["inputs"].items()}
        results = legacy.run(op["type"], inputs, op["attrs"])
        for slot, names in op["outputs"].items():
            variables.update(zip(names, results[slot], strict=False))
    return variables


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a legacy program on the bundled ops.")
    parser.add_argument(
        "program", nargs="?", type=Path, default=Path(__file__).with_suffix(".json")
    )
    program = json.loads(parser.parse_args().program.read_text(encoding="utf-8"))
    variables = run_program(program)
    for name, record in program["fetch"].items():
        expected = to_tensor(record)
        error = ((variables[name] - expected).abs().max() / expected.abs().max()).item()
        print(f"{name}: {len(program['ops'])} ops, relative error {error:.1e}")
        if not error <= 1e-5:
            raise SystemExit(f"{name} differs from the recorded value")


if __name__ == "__main__":
    main()
