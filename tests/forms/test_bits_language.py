"""What `check` says of bits, 4-bit floats and `DataType` attributes."""

import pytest

from support.projects import assert_one_mistake, entry, problems, write_project

ROWS = 'infer_meta : {axes : "... n -> ... n"}'
PACKS = 'infer_meta : {axes : "... n -> ... n", dtypes : {out : %s}}'


@pytest.mark.parametrize(
    ("expr", "more", "code", "hint"),
    [
        ("«bitcast(x * 2, int32)", "", "formula-type", "`bitcast(cast(v, float32), int32)`"),
        ("«bitcast(cast(x, float32), int16)", "", "formula-type", "keeps the width"),
        ("«bitcast(cast(x, int8), bool)", "", "formula-type", "`bitcast(v, uint8) != 0`"),
        ("«bitcast(cast(x, float4_e2m1fn), uint8)", "", "formula-type", "as narrow as"),
        ("«bitcast(x, x.dtype)", "", "formula-type", "name one of the two dtypes"),
        ("«bitcast(x, kind)", "", "formula-type", "a dtype that the spec or a tensor gives"),
        ("«bitcast(x)", "", "formula-syntax", "takes a value and a dtype"),
        ("«x.view(torch.int32)", "", "formula-syntax", "write `bitcast(x, int32)`"),
        ("«x.to(kind)", "", "formula-syntax", "write `cast(v, kind)`"),
        ("«frexp(x)", "", "unknown-function", ">> 23"),
        ("x * «kind", "", "formula-type", "write `cast(v, kind)`"),
        ("cast(x, «float4_e2m1fn_x2)", ROWS, "unknown-dtype", "write `cast(v, float4_e2m1fn)`"),
        ("x", PACKS % "«float4_e2m1fn", "unknown-dtype", "as float4_e2m1fn_x2"),
    ],
)
def test_mistakes(capsys, tmp_path, expr, more, code, hint):
    spec = entry(expr, "Tensor x, DataType kind", more=more)
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": spec}, code, hint)


@pytest.mark.parametrize(
    ("expr", "hint"),
    [
        ("x / exp2(floor(log2(max(abs(x), over=n))) - 2)", ">> 23) - 127"),
        ("x * 2 ** ceil(log2(x))", "+ 0x7FFFFF"),
        ("floor(log2(x))", None),
    ],
)
def test_a_rounded_logarithm_that_gives_a_scale_gets_a_hint(capsys, tmp_path, expr, hint):
    found = problems(capsys, write_project(tmp_path, entry(expr, more=ROWS)))
    assert [(each["severity"], hint in each["message"]) for each in found] == (
        [("warning", True)] if hint else []
    )


def test_an_op_that_is_named_bitcast_keeps_its_meaning(capsys, tmp_path):
    own = entry("x + y", "Tensor x, Tensor y", name="bitcast")
    assert not problems(capsys, write_project(tmp_path, own + entry("bitcast(x * 2, x)")))
