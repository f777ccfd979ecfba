"""What `check` says of random numbers, the generator itself, and random formulas that draw."""

import os

import pytest
import torch

from compiler.test_interpreted import Case
from opwright.base import random
from opwright.base.names import KEY, keyed_name
from opwright.compiler.forms.random import PHILOX
from opwright.compiler.ir.expr import Kind, postorder
from opwright.testing.evaluator import random as oracle
from support.draws import (
    FOLDER,
    DrawsInPositions,
    DrawsInProducts,
    DrawsInScans,
    RandomDraws,
    by_oracle,
    entries,
)
from support.projects import assert_one_mistake, entry, problems, run_cli, write_project

SEED = os.environ.get("SWEEP_SEED", "0")
slow, long = pytest.mark.slow, pytest.mark.long
ROWS = 'infer_meta : {axes : "... n -> ... n"}'
DROPOUT = entry("where(uniform() >= 0.5, x, 0)", name="drop")
# Random123's known answers for philox4x32 with 10 rounds: a counter, a key and the result.
KNOWN_ANSWERS = [
    ((0, 0, 0, 0), 0, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, -1, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        0x299F31D0_A4093822,
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "words"), KNOWN_ANSWERS)
def test_the_generator_gives_the_published_words(counter, key, words):
    tensors = tuple(map(torch.tensor, counter))
    assert random.philox(counter, key) == words
    assert random.philox(tensors, torch.tensor(key)) == words
    assert tuple(oracle.philox(tensors, key)) == words


@pytest.mark.parametrize(
    ("expr", "more", "code", "hint"),
    [
        ("x * «rand()", "", "unknown-function", "write `uniform()`"),
        ("x + «randn_like(x)", "", "unknown-function", "write `normal()`"),
        ("«dropout(x, 0.1)", ROWS, "unknown-function", "where(uniform(over=(..., n)) >= p"),
        ("«F.dropout(x, 0.1)", "", "formula-syntax", "where(uniform() >= p, v / (1 - p), 0)"),
        ("«torch.rand_like(x)", "", "formula-syntax", "write `uniform()`"),
        ("«torch.bernoulli(x)", "", "formula-syntax", "write `uniform() < p`"),
        ("«torch.normal(x, 1)", "", "formula-syntax", "write `normal()`"),
        ("«multinomial(x)", ROWS, "unknown-function", "log(-log(uniform(over=(..., n))))"),
        ("«x.uniform_()", "", "formula-syntax", "write `uniform()`"),
        ("«stochastic_round(x)", "", "unknown-function", 'rounding="stochastic"'),
        ("x * «uniform(0, 2)", "", "formula-syntax", "low + (high - low) * uniform()"),
        ("x + «normal(std=2)", ROWS, "formula-syntax", "mean + std * normal(over=(..., n))"),
        ("x * «uniform()", ROWS, "formula-axes", "write `uniform(over=(..., n))`"),
        ("x * uniform(over=«n)", "", "formula-axes", "name the axes under `infer_meta`"),
        ("x * uniform(over=«m)", ROWS, "formula-axes", "`m` is not an axis"),
        ("x * uniform(over=«(n, n))", ROWS, "formula-syntax", "different axes"),
        ('cast(x, «int8, rounding="stochastic")', "", "formula-type", "floor(v + uniform())"),
        ('cast(x, float16, «rounding="up")', "", "formula-syntax", '"nearest" or "stochastic"'),
        ("cast(x, float16, «stochastic=true)", "", "formula-syntax", 'rounding="stochastic"'),
        ("require(«uniform() < 1)\nx", "", "formula-type", "cannot read a tensor"),
        ("drop(x)", "infer_meta : {spmd_rule : «SoftmaxInferSpmd}", "conflicting-keys", "same"),
    ],
)
def test_a_misuse_is_explained(capsys, tmp_path, expr, more, code, hint):
    files = {"specs/ops.yaml": entry(expr, more=more) + DROPOUT}
    assert_one_mistake(capsys, tmp_path, files, code, hint)


def test_a_call_that_draws_for_each_row_needs_rows(capsys, tmp_path):
    callee = entry("x * uniform(over=...)", name="by_row", more=ROWS)
    files = {"specs/ops.yaml": entry("«by_row(x)") + callee}
    assert_one_mistake(capsys, tmp_path, files, "formula-axes", "which this op lacks")


def test_a_backward_entry_cannot_guess_the_numbers_of_its_forward(capsys, tmp_path):
    backward = (FOLDER / "specs" / "backward.yaml").read_text()
    files = {
        "specs/ops.yaml": entry("x * uniform()", name="dither", more="backward : dither_grad"),
        "specs/backward.yaml": backward.replace("expr : out_grad", "expr : «out_grad * uniform()"),
    }
    assert_one_mistake(capsys, tmp_path, files, "formula-type", "`backward : auto`")


def test_a_random_op_that_hides_a_built_in_function_is_not_passed_over(capsys, tmp_path):
    files = {"specs/ops.yaml": entry("«round(x)") + entry("floor(x + uniform())", name="round")}
    assert_one_mistake(capsys, tmp_path, files, "formula-call", "ops.round")


def test_older_meanings_of_the_names_stay(capsys, tmp_path):
    ops = entry("normal = uniform * 2\nnormal", "Tensor uniform", name="g")
    ops += entry("x / 2", name="normal") + entry("normal(x)")
    assert problems(capsys, write_project(tmp_path, ops)) == []
    assert sorted(entries(tmp_path)) == ["f", "g", "normal"]


def test_an_op_may_have_the_name_of_the_form_that_it_calls(tmp_path):
    ops = entry("x + normal()", name="normal") + entry("normal(x) * normal()")
    kernel = entries(write_project(tmp_path, ops))[keyed_name("f")].formula
    assert kernel.formulas[Kind.FLOATING].places == 2


def test_a_draw_changes_no_dtype_of_integers_and_takes_no_complex_ones(capsys, tmp_path):
    text = entry("x * (uniform() < 0.5)").replace(
        "  kernel :\n", "  kernel :\n    dtypes : [int8]\n"
    )
    kernel = entries(write_project(tmp_path, text))[keyed_name("f")].formula
    assert kernel.programs[Kind.INTEGER].stored == ("",)
    (found,) = problems(capsys, write_project(tmp_path, text.replace("int8", "complex64")))
    assert "random numbers cannot compute with complex" in found["message"]


def test_each_place_and_each_inlined_call_has_a_stream_of_its_own(tmp_path):
    text = "noise = uniform()\nnoise * noise + uniform() + drop(x) + drop(x) + normal()"
    op = entries(write_project(tmp_path, entry(text) + DROPOUT))[keyed_name("f")]
    nodes = postorder(op.formula.programs[Kind.FLOATING].outputs)
    streams = [node.args[1].args[0].value for node in nodes if node.op is PHILOX]
    assert sorted(streams) == [0, 2, 4, 6, 8, 9]


@pytest.mark.parametrize("axes", ["... h n", "... h*n", "h n"])
@pytest.mark.parametrize(
    "text",
    [
        "x * uniform(over=(..., n))",
        "drop(x) / max(x, over=n) * normal(over=...)",
        'x * cast(max(x, over=n), float8_e5m2, rounding="stochastic")',
    ],
)
def test_a_called_formula_draws_for_all_the_rows_that_it_gets(tmp_path, axes, text):
    more = f'infer_meta : {{axes : "{axes} -> {axes}", sizes : {{n : 4}}}}'
    ops = entry("inner(x)", more=more) + entry(text, name="inner", more=ROWS) + DROPOUT
    folder, rows = write_project(tmp_path, ops), torch.rand(6, 4, dtype=torch.float64)
    given = rows.view({"... h n": (2, 3, 4), "... h*n": (2, 12), "h n": (6, 4)}[axes])
    assert torch.equal(
        by_oracle("f", given, folder=folder).view(6, 4), by_oracle("inner", rows, folder=folder)
    )
    outputs = entries(folder)[keyed_name("f")].formula.programs[Kind.FLOATING].outputs
    assert all("h" in node.axes for node in postorder(outputs) if node.op is PHILOX)


def test_explain_shows_the_kernel_and_that_no_mask_is_saved(capsys):
    status, out, _ = run_cli(capsys, "explain", "dropout", FOLDER, "--ir")
    assert status == 0
    assert "schema    dropout(Tensor x, float p=0.5) -> Tensor" in out
    assert f"saves     {KEY}\n" in out and "random_uniform" in out


class DrawingCase(Case):
    def __init__(self, number, formula, op):
        super().__init__(number, formula, op)
        formula.inputs[KEY] = []
        self._tensors[KEY] = torch.tensor(self.rng.getrandbits(62))


@pytest.mark.parametrize(
    ("kind", "count"),
    [
        (RandomDraws, 26),
        *(pytest.param(kind, 13, marks=slow) for kind in (DrawsInScans, DrawsInPositions)),
        pytest.param(DrawsInProducts, 13, marks=long),
    ],
)
def test_random_formulas_agree_with_the_oracle_whole_in_blocks_and_on_shards(tmp_path, kind, count):
    formulas = [kind(f"{SEED} draws {number}", number) for number in range(count)]
    texts = [each.entry(f"f{number}", "float64") for number, each in enumerate(formulas)]
    ops = entries(write_project(tmp_path, "".join(texts)))
    drawing = [number for number in range(count) if ops[f"f{number}"].keyed]
    assert len(drawing) > count // 2  # a form may drop a term that it has made
    for number in drawing:
        print(texts[number])
        DrawingCase(number, formulas[number], ops[keyed_name(f"f{number}")]).check()
