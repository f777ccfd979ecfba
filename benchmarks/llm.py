"""examples/llm_ops beside plain torch and Inductor: op by op, and in a model."""

import copy
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cliffs.cases import read_entries
from llm_serving import optimizer_contest, serving_contests
from llm_training import WIDTH, Contest, Maker, chain_contests, training_contests
from measure import Row, in_turns, is_chosen, mean_speed, peak_bytes
from opwright.project import open_project
from opwright.project.loading import import_files
from opwright.runtime.library import build_all
from opwright.spec.link.selection import Selection
from passes import both_passes, compiled, outputs, timed, verify

_FOLDER = Path(__file__).resolve().parents[1] / "examples" / "llm_ops"
_DTYPES = ("float32", "bfloat16")
_ROWS = {"1M": 2**20 // WIDTH, "16M": 2**24 // WIDTH}
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

#: For each pass, its name and the times of Opwright, eager torch and Inductor.
Timings = Iterator[tuple[str, list[list[float]]]]


@lru_cache(maxsize=1)  # each load replaces the package
def load_llm_ops(selection: Selection) -> Any:
    """Each kernel compiles at its first call."""
    project = open_project(_FOLDER)
    return import_files(project.package, project.generate(_FOLDER, selection).files)


def llm_library(device: str) -> Any:
    """Return the ops that the groups of this file call. The others would take minutes to build."""
    files = (_FOLDER / "specs" / f"{name}_ops.yaml" for name in ("layer", "loss", "serving"))
    names = (name for file in files for name in read_entries(str(file)))
    return load_llm_ops(Selection((*names, "adamw", "linear_cross_entropy"), (device,), _DTYPES))


def _library(device: str) -> Any:
    build_all((library := llm_library(device)).__name__, device)
    return library


def _maker(device: str, dtype: str) -> Maker:
    return lambda *sizes: torch.randn(sizes, device=device, dtype=getattr(torch, dtype))


def _trained(contest: Contest) -> Timings:
    inputs = [each.detach().requires_grad_() for each in contest.inputs]
    grads = [torch.randn_like(each) for each in outputs(contest.ours, inputs)]
    verify(contest.ours, contest.plain, inputs, grads, roundings=2)
    functions = contest.ours, contest.plain, compiled(contest.plain)
    yield "forward", in_turns(*(partial(each, *inputs) for each in functions))
    yield "both passes", in_turns(*(partial(both_passes, f, inputs, grads) for f in functions))


def _steps(quantised: Tensor) -> Tensor:
    """How many values of its dtype each element lies above zero."""
    codes = quantised.view(torch.int8).int()
    return codes.sign() * (codes & 0x7F) if quantised.is_floating_point() else codes


def verify_writes(contest: Contest) -> None:
    ours, theirs = ([each.clone() for each in contest.inputs] for _ in range(2))
    contest.ours(*ours)
    contest.plain(*theirs)
    for found, expected in zip(ours, theirs, strict=True):
        if found.element_size() == 1:
            assert not found.float().isnan().any(), contest.name  # its code is next to the largest
            assert (_steps(found) - _steps(expected)).abs().max() <= 1, contest.name
            continue
        # Plain bfloat16 rounds at each operation.
        share = 0.02 if found.element_size() == 2 else 0.01 if found.dim() < 3 else 1e-5
        gap = (found.float() - expected.float()).abs().max()
        assert gap <= share * expected.float().abs().max(), contest.name


def _written(contest: Contest, *, with_inductor: bool) -> list[list[float]]:
    verify_writes(contest)

    def plain(*inputs: Tensor) -> None:
        contest.plain(*inputs)

    functions = [
        contest.ours,
        plain,
        *([compiled(contest.compilable or plain)] if with_inductor else []),
    ]
    inputs = [each.clone() for each in contest.inputs]  # the next contest must not meet the writes
    return in_turns(*(partial(each, *inputs) for each in functions))


def _served(contest: Contest) -> Timings:
    yield "forward", _written(contest, with_inductor=True)


def _rows_of(contest: Contest, case: str, timings: Timings) -> Iterator[Row]:
    if is_chosen(contest.name, case):
        for which, (ours, eager, inductor) in timings:
            title, name = f"llm_ops, {which}", f"{contest.name}, {case}"
            yield Row(title, name, "eager", "speed", 0, ours, eager)
            yield Row(title, name, "Inductor", "speed", 0.95, ours, inductor)


def _op_rows(device: str) -> Iterator[Row]:
    ops = _library(device)
    for (size, rows), dtype in product(_ROWS.items(), _DTYPES):
        make, case = _maker(device, dtype), f"{size} {dtype}"
        for contest in training_contests(ops, make, rows):
            yield from _rows_of(contest, case, _trained(contest))
        for contest in (*serving_contests(ops, make, rows), optimizer_contest(ops, make, rows)):
            yield from _rows_of(contest, case, _served(contest))


def llm_ops(device: str) -> Iterator[Row]:
    rows: list[Row] = []
    for row in _op_rows(device):
        rows.append(row)
        yield row
    for peer, target in (("eager", 3), ("Inductor", 1.5)):
        yield mean_speed("llm_ops", [row for row in rows if row.peer_name == peer], target)


def llm_chain(device: str) -> Iterator[Row]:
    """Both are compiled, so ours must fuse with each other and with torch's ops."""
    for dtype in _DTYPES:
        for contest in chain_contests(_library(device), _maker(device, dtype), _ROWS["1M"]):
            if not is_chosen(contest.name, dtype):
                continue
            inputs = [each.detach().requires_grad_() for each in contest.inputs]
            grads = [torch.randn_like(each) for each in outputs(contest.ours, inputs)]
            functions = compiled(contest.ours), compiled(contest.plain)
            verify(functions[0], contest.plain, inputs, grads, roundings=4)
            for which, (ours, peer) in timed(functions, inputs, grads):
                case = f"{contest.name}, {which}, 1M {dtype}"
                yield Row("llm_ops, compiled chain", case, "Inductor", "speed", 0.95, ours, peer)


def llm_tokens(device: str) -> Iterator[Row]:
    for tokens, dtype in product((1, 16), _DTYPES):
        for contest in serving_contests(_library(device), _maker(device, dtype), tokens):
            if is_chosen(contest.name, case := f"{tokens} token(s) {dtype}"):
                ours, eager = _written(contest, with_inductor=False)
                yield Row(
                    "llm_ops, decoding", f"{contest.name}, {case}", "eager", "speed", 3, ours, eager
                )


def llm_bandwidth(device: str) -> Iterator[Row]:
    """All three write to memory that exists. A time is that for each byte that is moved."""
    ops, x = _library(device), torch.randn(2**14, WIDTH, device=device)
    out, fp8, scale = torch.zeros_like(x), x.to(torch.float8_e4m3fn), x[:, 0].clone()
    for name, work, written in (
        ("rms_norm", partial(ops.rms_norm, x, x[0].clone(), out=out), out),
        ("per_token_fp8", partial(ops.per_token_fp8, fp8, x, scale), fp8),
    ):
        ours, peer = in_turns(work, partial(out.copy_, x))
        scaled = [each * 2 * x.nbytes / (x.nbytes + written.nbytes) for each in ours]
        yield Row("llm_ops, bandwidth", f"{name}, 256 MB", "copy_", "speed", 0.85, scaled, peer)


def llm_loss(device: str) -> Iterator[Row]:
    from_library = _library(device)
    logits = torch.randn(2048, 49152, device=device, requires_grad=True)
    label = torch.randint(49152, [2048], device=device)

    def with_ours() -> tuple[Tensor, ...]:
        return torch.autograd.grad(from_library.cross_entropy(logits, label)[0].mean(), logits)

    def with_torch() -> tuple[Tensor, ...]:
        return torch.autograd.grad(functional.cross_entropy(logits, label), logits)

    works = [with_ours, with_torch]
    torch.testing.assert_close(*(work() for work in works), rtol=1e-4, atol=1e-9)
    case, (ours, peer) = "2,048 x 49,152", in_turns(*works)
    yield Row("cross entropy", case, "F.cross_entropy", "speed", 2, ours, peer)
    peak = logits.nbytes + peak_bytes(works[0], device)
    yield Row(
        "peak memory", case, "logits, gradient", "cost", 1.01, [peak], [2 * logits.nbytes], "B"
    )


def _step(model: Any, tokens: Tensor) -> None:
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()


def _models() -> Iterator[tuple[str, Any, float]]:
    """Yield each with its name, and the share of the memory that it may take when patched."""
    from transformers import AutoConfig, AutoModelForCausalLM

    yield "SmolLM2", AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32), 0.5
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
    config = AutoConfig.for_model("llama", vocab_size=2**16, num_hidden_layers=4, **sizes)
    yield "65,536 x 384", AutoModelForCausalLM.from_config(config), 0.3


def llm_model(device: str) -> Iterator[Row]:
    """The gradients of the parameters exist already, so the memory is that of the activations."""
    from importlib import import_module

    llm_library(device)
    for name, plain, share in _models():
        ours = import_module("llm_ops.models").patch(copy.deepcopy(plain.to(device).train()))
        tokens = torch.randint(plain.config.vocab_size, [1, 2048], device=device)
        works: Sequence[Any] = [partial(_step, each, tokens) for each in (ours, plain)]
        own, peer = in_turns(*works, rounds=5)
        yield Row("training step", f"{name}, 2,048 tokens", "unpatched", "speed", 1, own, peer)
        first, second = ([peak_bytes(work, device)] for work in works)
        yield Row("peak memory", name, "unpatched", "cost", share, first, second, "B")
