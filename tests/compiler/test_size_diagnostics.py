"""What `check` says about `infer_meta.sizes`, and about axes that no tensor has."""

import pytest

from support.projects import assert_one_mistake, entry, problems, write_files

STRIDE = "Tensor x, int stride"


def formula(sizes, expr="take(x, index(o), over=t)", axes="t -> o", args=STRIDE, more="", **keys):
    meta = f'infer_meta : {{axes : "{axes}", sizes : {{{sizes}}}}}'
    return entry(expr, args, more=f"{meta}\n{more}", **keys)


def by_hand(meta):
    head = f"- op : f\n  args : ({STRIDE})\n  output : Tensor(out)\n"
    return f"{head}  infer_meta : {{{meta}}}\n  invoke : aten::relu(x)\n"


WINDOW = formula(
    "", "sum(take(x, index(w), over=t), over=w)", "... t -> ...", "Tensor x, int w", name="window"
)
REFUSED = [
    (formula('o : "t // «strid"'), "unknown-name", "did you mean `stride`?"),
    (formula("o : t // «k", args="Tensor x, float k"), "unknown-name", "must be an `int`"),
    (formula("o : t // «stride", more="optional : stride"), "unknown-name", "not optional"),
    (formula("o : 1 + «t / 2"), "bad-axes", "cannot have `t / 2`"),
    (formula('o : " 1 + «2.0"'), "bad-axes", "cannot have `2.0`"),
    (formula('o : "«min(t)"'), "bad-axes", "`min(a, b)`"),
    (formula("o : «t +"), "bad-axes", "not integer arithmetic"),
    (formula(f"o : «{'t+' * 100}t"), "bad-axes", "at most 200"),
    (formula("o : «-1"), "bad-axes", "negative"),
    (formula("o : «4 // 0"), "bad-axes", "divides by zero"),
    (formula("o : «[1]"), "wrong-shape", "must be text"),
    (formula("o : «o + 1"), "bad-axes", "o -> o"),
    (formula("o : «p + 1, p : 2 * o"), "bad-axes", "o -> p -> o"),
    (formula("o : 2, «oo : 2"), "unknown-name", "did you mean `o`?"),
    (formula("o : 2, «2 : 2"), "bad-name", "not a valid name"),
    (formula("", axes="t -> «o"), "bad-axes", "`sizes : {o : 2}`"),
    (formula("o : 3", "stack(x, x, over=«o)", "t -> t o"), "formula-axes", "it has 3 already"),
    (formula("o : 2", "index(«k)", args="Tensor x, float k"), "formula-axes", "not an axis"),
    (entry("x", more="infer_meta : {«sizes : {n : 2}}"), "conflicting-keys", "needs `axes`"),
    (by_hand("func : UnchangedInferMeta, «sizes : {n : 2}"), "missing-key", "needs `axes`"),
    (by_hand('axes : "t -> m", sizes : {m : «u}'), "unknown-name", "`u`"),
    (by_hand('axes : "t -> t", sizes : {«m : 2}'), "unknown-name", "uses the axis `m`"),
    # Calls
    (formula("", "«window(x, 2)", "w t -> w") + WINDOW, "formula-axes", "an axis `w` of its own"),
    (
        formula("", "window(x, «stride ** 2)", "m t -> m") + WINDOW,
        "formula-call",
        "size of an axis",
    ),
    (formula("", "window(x, 2) + «window(x, 3)", "m t -> m") + WINDOW, "formula-axes", "2 already"),
]
ACCEPTED = [
    formula("o : 0"),
    formula("", "x * size(stride) + max(x, low)", "t -> t", f"{STRIDE}, int low"),
    formula("", "window(x, w)", "m t -> m", "Tensor x, int w") + WINDOW,
    formula("", "window(x, size(t) // 2)", "m t -> m") + WINDOW,
    formula("k : 2", "a, b = unstack(x * index(k), over=k)\na + b", "t -> t"),
]


@pytest.mark.parametrize(("spec", "code", "hint"), REFUSED, ids=lambda value: value[:0])
def test_refused(capsys, tmp_path, spec, code, hint):
    assert_one_mistake(capsys, tmp_path, {"specs/ops.yaml": spec}, code, hint)


@pytest.mark.parametrize("spec", ACCEPTED, ids=lambda value: value[:0])
def test_accepted(capsys, tmp_path, spec):
    assert problems(capsys, write_files(tmp_path, {"specs/ops.yaml": spec})) == []
