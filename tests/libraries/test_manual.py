"""The examples of four pages run as they stand, and every link leads somewhere."""

import re

import pytest

from support.environments import Environment
from support.projects import ROOT, write_files

PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("README.md", marks=pytest.mark.slow),
        pytest.param("docs/porting.md", marks=pytest.mark.slow),
        pytest.param("docs/deployment.md", marks=pytest.mark.slow),
        pytest.param("docs/tutorial.md", marks=pytest.mark.long),
    ],
)
def test_the_examples_run(ops, tmp_path, page):
    """A block whose first line names a file is added to that file."""
    environment = Environment(tmp_path / "venv")
    (folder := tmp_path / "empty").mkdir()
    environment.borrow_opwright()
    written = (ROOT / page).read_text().rpartition("## From `torch.library`")[2]
    blocks = re.findall(r"^```(sh|python|yaml|toml)\n(.*?)^```", written, re.M | re.S)
    assert len(blocks) >= 3
    for language, text in blocks:
        if named := re.match(r"# ([\w/]+\.\w+)\n", text):
            path = folder / named[1]
            write_files(folder, {named[1]: (path.read_text() if path.exists() else "") + text})
        elif language == "python":
            environment.run('python -c "$CODE"', folder, CODE=text)
        else:
            environment.run(text, folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"(?<!\[)\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, (target, anchor)
