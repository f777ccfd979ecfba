"""`check` refuses a kernel that would not compile within a minute, also a derived one."""

import pytest

from support.projects import entry, problems, write_project


def chain(step, count, **options):
    return entry("t=x\n" + f"t={step}\n" * count + "t", "Tensor x, Tensor y", **options)


@pytest.mark.parametrize(
    ("step", "count", "culprit"),
    [
        ("t*x+1", 2490, "this formula"),
        ("erf(t)", 200, "this formula"),
        ("t*x+1", 500, "the derived `f_grad`"),
        ("max(t*t,t)**t", 60, "the derived `f_grad`"),
        ("max(t*t,t)**t", 25, "the derived `f_double_grad`"),
    ],
)
def test_too_large(capsys, tmp_path, step, count, culprit):
    write_project(tmp_path, chain(step, count, more="backward : auto"))
    (found,) = problems(capsys, tmp_path)
    assert found["code"] == "limit"
    assert found["message"].startswith(f"{culprit} is too large to compile")


def test_a_power_of_integers_is_a_loop(capsys, tmp_path):
    assert problems(capsys, write_project(tmp_path, chain("t**y+x", 1024, dtypes="int64")))


@pytest.mark.parametrize(
    ("step", "fitting", "too_many"),
    [("t*mean(t*y, over=n)", 10, 100), ("t+take(y, index(n) // 2 + (t > 0), over=n)", 3, 40)],
)
def test_with_axes(capsys, tmp_path, step, fitting, too_many):
    def found(count):
        spec = chain(step, count, more='infer_meta : {axes : "... n, ... n -> ... n"}')
        return [each["code"] for each in problems(capsys, write_project(tmp_path, spec))]

    assert (found(fitting), found(too_many)) == ([], ["limit"])


def test_fewer_dtypes_leave_more_room(capsys, tmp_path):
    assert problems(capsys, write_project(tmp_path, chain("tanh(t)", 100)))
    assert not problems(capsys, write_project(tmp_path, chain("tanh(t)", 100, dtypes="float32")))


def test_a_chain_of_shifts_is_refused_before_it_is_expanded(capsys, tmp_path):
    """Each line doubles the kernel, so expanding all of them would never end."""
    step = "t + where(index(n) >= {0}, take(t, index(n) - {0}, over=n), 0)"
    lines = ["t = x", *(f"t = {step.format(2**k)}" for k in range(60)), "t"]
    spec = entry("\n".join(lines), more='infer_meta : {axes : "n -> n"}')
    assert [each["code"] for each in problems(capsys, write_project(tmp_path, spec))] == ["limit"]
