"""`compatibility.FORMAT` rises when what a generated package relies on has changed."""

import ast
import hashlib
import importlib
import inspect
import re

import pytest

from opwright.compatibility import FORMAT
from support.projects import ROOT

#: The digest of each format's interface. That of a released format never changes.
INTERFACES = {3: "72e8a288e46584e6"}

HEADERS = ROOT / "codegen" / "opwright" / "include"
_COMMENT_OR_STRING = re.compile(r'//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\\n])*"')


def cpp_interface(text):
    """Return the tokens of a header, without its comments and the bodies of its functions."""
    kept, depth = [], 0
    for token in re.findall(r"\w+|[^\s\\]", _COMMENT_OR_STRING.sub("", text)):
        if depth or (token == "{" and (kept[-1] == ")" or kept[-2:] == [")", "const"])):
            depth += (token == "{") - (token == "}")
        else:
            kept.append(token)
    assert depth == 0
    return kept


def python_interface(text):
    """Return the fields of a class, and the parameters of each public function."""
    found = []
    (top,) = ast.parse(text).body
    for node in top.body if isinstance(top, ast.ClassDef) else [top]:
        if isinstance(node, ast.AnnAssign):
            found.append(ast.unparse(node))
        elif isinstance(node, ast.FunctionDef) and not re.match("_[a-z]", node.name):
            found.append(f"{node.name}({ast.unparse(node.args)})")
    return found


def imported_by_a_package():
    """Yield the name and the source of all that it imports from Opwright, and of their bases."""
    for path in (ROOT / "generated" / "opwright_ops").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if not (isinstance(node, ast.ImportFrom) and str(node.module).startswith("opwright.")):
                continue
            for name in (alias.name for alias in node.names):
                value = getattr(importlib.import_module(node.module), name)
                for each in getattr(value, "__mro__", [value]):
                    if getattr(each, "__module__", "").startswith("opwright."):
                        yield f"{node.module}.{name} {each.__name__}", inspect.getsource(each)


def test_the_format_covers_the_tables_and_the_headers():
    parts = {name: python_interface(text) for name, text in imported_by_a_package()}
    for path in HEADERS.rglob("*.*"):
        parts[path.relative_to(HEADERS).as_posix()] = cpp_interface(path.read_text())
    digest = hashlib.sha256(repr(sorted(parts.items())).encode()).hexdigest()[:16]
    assert digest == INTERFACES.get(FORMAT), (
        f"The tables or the headers have a new interface. If format {FORMAT} has been released, "
        f"raise `compatibility.FORMAT`. Then record {digest!r} for the format in INTERFACES."
    )


HEADER = "struct Sum { int count; int add(int x) const { if (x) { return 1; } return 0; } };"
TABLE = "class Ref:\n    name: str = ''\n    def get(self, x): return 1\n    def _own(self): ..."


@pytest.mark.parametrize(
    ("interface", "text", "old", "new", "is_change"),
    [
        (cpp_interface, HEADER, "add", "plus", True),
        (cpp_interface, HEADER, "int x", "int x, int y", True),
        (cpp_interface, HEADER, "int count", "long count", True),
        (cpp_interface, HEADER, "return 0;", "return 2;  // }\n", False),
        (python_interface, TABLE, "name: str", "name: int", True),
        (python_interface, TABLE, "self, x", "self", True),
        (python_interface, TABLE, "return 1", "return 2", False),
        (python_interface, TABLE, "_own", "_other", False),
    ],
)
def test_what_counts_as_a_change(interface, text, old, new, is_change):
    assert (interface(text) != interface(text.replace(old, new))) == is_change
