"""`opwright test` passes each op of tests/fixtures/right, and fails it after one small edit."""

import shutil
import textwrap

import pytest
import torch

from opwright.project import open_project
from opwright.spec.link.selection import Selection
from opwright.testing.plan import checks_of
from opwright.testing.session import Session
from support.projects import ROOT, entry, write_project

RIGHT = ROOT / "tests" / "fixtures" / "right"
FILES = ("python/kernels.py", "specs/ops.yaml", "specs/backward.yaml")

# The op, the text to replace, its replacement, and what the failure must say.
FAULTS = {
    "no ignore_index": ("loss", "label == ignore_index", "label < 0", "`out`"),
    "a fixed ignore_index": ("loss", "label == ignore_index", "label == -100", "`out`"),
    "ignored rows are read": ("loss", ".masked_fill(ignored, 0)[..., None]", "[..., None]", "-100"),
    "ignored rows get a gradient": ("loss", " * (label != ignore_index)", "", "of `logits`"),
    "the last class is lost": ("loss", "label.long()", "label.long().clamp(max=199)", "`out`"),
    "int32 labels are misread": (
        "loss",
        "label.long()",
        "(label.long() >> 8 // label.itemsize - 1)",
        "int32",
    ),
    "epsilon outside the root": (
        "norm",
        "torch.rsqrt(squares + eps)",
        "(torch.rsqrt(squares) + eps)",
        "`out`",
    ),
    "a fixed epsilon": ("norm", "(squares + eps)", "(squares + 1e-6)", "`out`"),
    "no epsilon in the backward": ("norm", "keepdim=True) + eps)", "keepdim=True))", "of `x`"),
    "a sum for a mean": ("norm", "(scaled * normed).mean", "(scaled * normed).sum", "of `x`"),
    "the weight gets a wrong gradient": (
        "norm",
        "(out_grad * normed)",
        "(out_grad * x)",
        "of `weight`",
    ),
    "the backward drops the weight": (
        "norm",
        "wide(out_grad) * weight,",
        "wide(out_grad),",
        "of `x`",
    ),
    "a reduced axis is split": (
        "norm",
        'n, n -> ... n", replicate',
        'n, n -> ... n", split',
        "from x S",
    ),
    "a read input is not saved": (
        *("norm", "  kernel : {python : 'kernels:norm_grad'}"),
        *("  no_need_buffer : weight\n  kernel : {python : 'kernels:norm_grad'}", "of `x`"),
    ),
    "another built-in epsilon": ("unit", "+ 1e-6", "+ 1e-5", "`out`"),
    "a zero row has no gradient": (
        *("norm", "(wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()"),
        *(
            "(wide(x).square().mean(-1, keepdim=True) + eps).rsqrt() * x.any() / x.any()",
            "not finite",
        ),
    ),
    "no built-in epsilon": ("unit", " + 1e-6", "", "`out`"),
    "float32 inside float64": ("unit", "x / (x.square()", "x / (x.float().square()", "float64"),
    "no maximum is taken off": ("softmax", "(x - x.amax(-1, keepdim=True))", "x", "`out`"),
    "the wrong axis": ("softmax", "powers.sum(-1,", "powers.sum(0,", "`out`"),
    "no empty input": ("softmax", "    if not x.numel():\n        return x\n", "", "empty"),
    "the backward overwrites its gradient": (
        *("softmax", "out * (out_grad - (out * out_grad).sum(-1, keepdim=True))"),
        *("out * out_grad.sub_((out * out_grad).sum(-1, keepdim=True))", "`gradient`"),
    ),
    ">= for >": ("threshold", "where(x > limit", "where(x >= limit", "`out`"),
    ">= for > in the backward": ("threshold", "* (x > limit)", "* (x >= limit)", "of `x`"),
    "a constant for an attribute": ("threshold", "x, fill)", "x, -2.0)", "`out`"),
    "no upper bound": ("relu6", "x.clamp(0, 6)", "x.clamp(min=0)", "`out`"),
    "no upper bound in the backward": ("relu6", " & (x < 6)", "", "of `x`"),
    "the input is overwritten": ("relu6", "x.clamp(0, 6)", "x.clamp_(0, 6)", "input `x`"),
    "a sum in bfloat16": (
        *("row_sum", "wide(x).sum(-1).to"),
        *("sum(x.unbind(-1), x.new_zeros(x.shape[:-1])).to", "bfloat16"),
    ),
    "only the first block": ("row_sum", "wide(x).sum", "wide(x)[..., :1024].sum", "`out`"),
    "a ragged end is dropped": (
        *("row_sum", "wide(x).sum"),
        *("wide(x)[..., : max(8, x.shape[-1] // 8 * 8)].sum", "`out`"),
    ),
    "int32 inside int64": (
        "row_sum",
        "wide(x).sum(-1)",
        "(wide(x) if x.is_floating_point() else x.int()).sum(-1)",
        "int64",
    ),
    "an axis is kept by mistake": (
        "row_sum",
        '"... n -> ...", sum_over : n}',
        '"... n -> ... n"}',
        "shapes",
    ),
    "the bias is subtracted": ("affine", "weight + bias", "weight - bias", "`out`"),
    "an absent bias is read": ("affine", "x @ weight if bias is None else ", "", "bias = None"),
    "an addend as a multiplier": ("affine", "addends : bias", "multipliers : bias", "to out P"),
    "repeated ids do not add up": ("lookup", "accumulate=True", "accumulate=False", "of `table`"),
    "the padding row learns": ("lookup", " * (ids != padding)[..., None]", "", "of `table`"),
    "a turn the other way": (
        "rotate",
        "- b * angle.sin(), b * angle.cos() +",
        "+ b * angle.sin(), b * angle.cos() -",
        "`out`",
    ),
    "a flag is ignored": ("rotate", "-1 if pairs else -2", "-2", "pairs = True"),
    "strides are ignored": (
        "rotate",
        "x.tensor_split(2, -1)",
        "x.as_strided(x.shape, x.contiguous().stride()).tensor_split(2, -1)",
        "contiguous",
    ),
    "epsilon under the root": (
        "adam",
        "(grad.abs() + eps)",
        "(grad * grad + eps).sqrt()",
        "`param`",
    ),
    "state is not written": ("adam", "m.mul_(0.9).add_(", "m = m.mul(0.9).add(", "`m`"),
    "truncation for rounding": ("quantize", " + 0.5 * steps.sign()", "", "`q`"),
    "128 steps for 127": ("quantize", "(127 / top)", "(128 / top)", "`q`"),
    "a scale for the whole tensor": (
        "quantize",
        "x.abs().amax(-1)",
        "x.abs().amax().expand(x.shape[:-1])",
        "`q`",
    ),
    "floor for round": ("fake_quantize", "(1 / step)).round()", "(1 / step)).floor()", "`out`"),
    "an unclipped straight-through": ("fake_quantize", " * (x.abs() <= 2)", "", "of `x`"),
    "dropout does not rescale": ("dropout", "x * mask / (1 - p)", "x * mask", "random draws"),
    "dropout keeps with p": ("dropout", ">= p", "< p", "random draws"),
    "a new mask in the backward": (
        "dropout",
        "out_grad * mask",
        "out_grad * (torch.rand(mask.shape) >= p)",
        "of `x`",
    ),
    "the first item for each": ("add_each", "ys[at]", "ys[0]", "`outs[1]`"),
    "the last item is skipped": ("scale_each", "for x in xs:", "for x in xs[:-1]:", "`xs[1]`"),
    "a length is one too long": ("attend", "< length[:, None]", "<= length[:, None]", "`out`"),
    "a length is cut short": ("attend", "length[:, None]", "length[:, None].clamp(max=3)", "`out`"),
    "padding is read": (
        "attend",
        "torch.where(is_kept, weight * value, 0)",
        "(weight * value)",
        "nan",
    ),
    "a large number for -inf": ("hide", "(mask, -torch.inf)", "(mask, -1e9)", "should have -inf"),
    "a NaN is dropped": ("threshold", ".where(~x.isnan(), x)", "", "should have nan"),
    "a row of -inf": ("log_total", ".nan_to_num(torch.nan, 0, 0)", "", "should have -inf"),
    "zero times -inf": ("entropy", "log_p == -torch.inf, 0", "log_p > 1e30, 0", "it has nan"),
    "zero times -inf in the backward": (
        "entropy",
        ".masked_fill(log_p.isinf(), 0)",
        "",
        "of `log_p`",
    ),
}


def results_of(folder, op, package, *skipped):
    project = open_project(folder, package=package)
    session, planned = Session(project), checks_of(project.read()[0], Selection(op, ("cpu",), ()))
    return ((each, session.run(each)) for each in planned if each.name not in skipped)


def first_failure(folder, fault):
    op, old, new, _ = FAULTS[fault]
    shutil.copytree(RIGHT, folder, dirs_exist_ok=True)
    (path,) = (folder / name for name in FILES if old in (RIGHT / name).read_text())
    path.write_text(path.read_text().replace(old, new))
    failures = (
        r for _, r in results_of(folder, (op,), "planted", "opcheck") if r.status == "failed"
    )
    return next(failures).message


@pytest.mark.slow
@pytest.mark.parametrize(
    "skipped", [("opcheck",), pytest.param((), marks=pytest.mark.long)], ids=["most", "all"]
)
def test_every_right_op_passes(ops, skipped):
    results = list(results_of(RIGHT, (), "right", *skipped))
    assert not [f"{check}: {each.message}" for check, each in results if each.status == "failed"]
    untested = {(c.op, c.name) for c, r in results if r.status != "passed" and c.dtype == "float64"}
    assert untested == {
        *(("rounded", "values"), ("rounded", "gradients"), ("binarize", "gradients")),
        *(("dropout", "strided"), ("dropout", "sharding")),
    }


def test_a_detached_output_is_not_held_to_its_slope(tmp_path):
    outputs = "Tensor(out), Tensor(shown)"
    formula = "out = x * x\nshown = detach(out)"
    write_project(
        tmp_path, entry(formula, output=outputs, dtypes="float64", more="backward : auto")
    )
    found = results_of(tmp_path, (), "partly_detached", "opcheck", "sharding")
    assert next(each for check, each in found if check.name == "gradients").status == "passed"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_and_named(ops, tmp_path, fault):
    assert FAULTS[fault][-1] in first_failure(tmp_path, fault)


@pytest.mark.parametrize("fault", ["the weight gets a wrong gradient", "only the first block"])
def test_the_printed_call_gives_the_number_that_was_wrong(ops, tmp_path, fault):
    message, _, code = first_failure(tmp_path, fault).partition("\n\n")
    *setup, call = textwrap.dedent(code).splitlines()
    exec("\n".join(setup), names := {})
    found = eval(call, names)
    wrong = found if isinstance(found, torch.Tensor) else found[1]
    assert f"At [0] it has {wrong[0].item():.10g}," in message
