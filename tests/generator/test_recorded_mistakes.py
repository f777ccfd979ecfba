"""The single edits in ../shared/reference/spec-mistakes.json, alone and in pairs."""

import json
from itertools import combinations

import pytest

from support.projects import problems, shared_file, write_files


@pytest.fixture(scope="module")
def recorded():
    found = json.loads(shared_file("reference/spec-mistakes.json").read_text())
    return found.pop("base"), *found.values()


def check(capsys, folder, base, edits):
    files = dict(base)
    for edit in edits:
        files[edit["file"]] = files[edit["file"]].replace(edit["find"], edit["replace"], 1)
    write_files(folder / "specs", files)
    return [(each["file"].rpartition("/")[2], each["line"]) for each in problems(capsys, folder)]


def is_at(place, edit):
    return place[0] == edit["file"] and place[1] in edit.get("lines", ())


def test_each_edit_is_reported_once_on_its_line_or_accepted(capsys, tmp_path, recorded):
    base, edits = recorded
    for edit in edits:
        found = [is_at(place, edit) for place in check(capsys, tmp_path, base, [edit])]
        assert found == [True] * (edit["expect"] == "error"), edit["name"]


def test_a_second_mistake_adds_no_cascade_and_is_seldom_hidden(capsys, tmp_path, recorded):
    base, edits = recorded
    same_lines = [
        e for e in edits if "lines" in e and e["find"].count("\n") == e["replace"].count("\n")
    ]
    # A file that is not YAML, or a signature that cannot be used, hides what depends on it.
    hiding = ("tab in", "no closing", "no comma", "forward ", "hyphen", "two ops")
    for pair in combinations(same_lines, 2):
        if pair[0]["file"] == pair[1]["file"] and set(pair[0]["lines"]) & set(pair[1]["lines"]):
            continue
        found, names = check(capsys, tmp_path, base, pair), [edit["name"] for edit in pair]
        assert all(is_at(place, pair[0]) or is_at(place, pair[1]) for place in found), names
        assert len(found) == 2 or any(name.startswith(hiding) for name in names), names
