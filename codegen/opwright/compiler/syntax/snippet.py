"""One string of a formula, as Python's parser sees it, with the position of each part."""

import ast
import keyword
import re
import warnings
from string import ascii_uppercase

from opwright.axes.model import ELLIPSIS
from opwright.compiler.syntax.scope import Scope
from opwright.diagnostics import Hint, MistakeError, Span, Text

_OWN_KEYWORDS = frozenset({"and", "or", "not", "if", "else", "is", "in", "None", "True", "False"})
_WORD = re.compile(r"\b[A-Za-z_]\w*")
# A word in a string or in a comment is no name.
_WORD_OR_TEXT = re.compile(rf"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|{_WORD.pattern}""")

Node = ast.expr | ast.stmt | ast.keyword


class Snippet:
    def __init__(self, text: Text, scope: Scope) -> None:
        self.text, self.scope = text, scope
        # `in` tests only strings, and is otherwise a name like any other.
        own_names = {*scope.arguments, *scope.outputs, *(() if scope.strings else ["in"])}
        self._lines = [0, *(match.end() for match in re.finditer("\n", text.value))]
        self._indent = len(text.value) - len(text.value.lstrip(" "))
        # A name that is a Python keyword hides behind one of equal length, so positions hold.
        words = set(_WORD.findall(text.value))
        names = set(keyword.kwlist) - (_OWN_KEYWORDS - own_names)
        self._real_names: dict[str, str] = {}
        disguises = {}
        for word in sorted(words & names):
            options = (letter + word[1:] for letter in ascii_uppercase)
            disguises[word] = next((free for free in options if free not in words), word)
            self._real_names[disguises[word]] = word
            words.add(disguises[word])
        self._code = _WORD_OR_TEXT.sub(lambda match: disguises.get(match[0], match[0]), text.value)

    def name(self, node: ast.Name) -> str:
        return self.real_name(node.id)

    def real_name(self, word: str) -> str:
        return self._real_names.get(word, word)

    def axis(self, node: ast.expr) -> str | None:
        """Return the name of an axis, if `node` is a name or `...`."""
        if isinstance(node, ast.Constant) and node.value is Ellipsis:
            return ELLIPSIS
        return self.name(node) if isinstance(node, ast.Name) else None

    def _offset(self, line: int, column: int) -> int:
        line = min(max(line, 1), len(self._lines))
        return self._lines[line - 1] + column + (self._indent if line == 1 else 0)

    def span(self, node: Node) -> Span:
        start = self._offset(node.lineno, node.col_offset)
        return self.text.locate(start, self._offset(node.end_lineno or 1, node.end_col_offset or 0))

    def source(self, node: ast.expr) -> str:
        """Return `node` as text on one line, with its names as they were written."""
        return _WORD_OR_TEXT.sub(lambda match: self.real_name(match[0]), ast.unparse(node))

    def mistake(self, code: str, message: str, node: Node, hint: Hint) -> MistakeError:
        return MistakeError(code, message, self.span(node), hint)

    def statements(self) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self._code[self._indent :]).body
        except SyntaxError as error:
            start = self._offset(error.lineno or 1, max((error.offset or 1) - 1, 0))
            start = min(start, len(self.text.value.rstrip()) - 1)
            span, reason = self.text.locate(start, start + 1), error.msg
        except (ValueError, RecursionError, MemoryError):
            span, reason = self.text.span, "it is too deeply nested, or holds a null character"
        hint = "use Python's expression syntax; for several lines, start with `expr : |`"
        if re.search(r"^\s*return\s", self.text.value, re.MULTILINE):
            hint = "drop `return`: the last line is the result"
        raise MistakeError("formula-syntax", f"cannot parse this formula: {reason}", span, hint)
