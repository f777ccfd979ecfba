"""Finds what a spec names in `kernels/` and `python/`. It imports and compiles nothing."""

import ast
import glob
import importlib.util
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from opwright.base.build_options import BuildOptions
from opwright.base.cpp_sources import ProjectFiles, defines_function, line_of_function, mentions
from opwright.diagnostics import Hint, MistakeError, Reporter, Text, suggest
from opwright.spec.syntax.tokens import IDENTIFIER

SUFFIXES = {"cpu": (".cpp", ".cc"), "cuda": (".cu",)}

_NAME = IDENTIFIER.pattern
_PYTHON_FUNCTION = re.compile(rf"({_NAME}(?:\.{_NAME})*):({_NAME})")


def _top_level(statements: Sequence[ast.AST]) -> Iterator[tuple[str, ast.AST]]:
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.alias):
            yield node.asname or node.name, node
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node
        else:
            yield from _top_level(list(ast.iter_child_nodes(node)))


def _check_arity(function: ast.AST, name: Text, count: int, keywords: Sequence[str]) -> None:
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return
    declared = function.args
    names = [each.arg for each in (*declared.posonlyargs, *declared.args)]
    unfilled = set(names[count : len(names) - len(declared.defaults)]) - set(keywords)
    if unfilled or (count > len(names) and not declared.vararg):
        message = f"`{function.name}({ast.unparse(declared)})` would get {count} argument(s)"
        hint = "it gets what `param` or `invoke` lists, or else all of `args` but no `output_mask`"
        raise MistakeError("wrong-arguments", message, name.span, hint)


def _only(files: Sequence[str], name: Text, hint: str) -> str | None:
    if len(files) > 1:
        message = f"`{name.value}` is in both {files[0]} and {files[1]}"
        raise MistakeError("duplicate-name", message, name.span, hint)
    if files and re.search(r'["\\\n]', files[0]):
        message = f"C++ cannot include a file named {files[0]!r}"
        raise MistakeError("bad-name", message, name.span, "rename the file")
    return files[0] if files else None


@dataclass(slots=True)
class Sources:
    root: Path
    build: Mapping[str, BuildOptions]
    reporter: Reporter
    _texts: dict[str, dict[str, str]] = field(default_factory=dict)
    _modules: dict[Path, dict[str, ast.AST]] = field(default_factory=dict)

    def _kernel_texts(self, device: str) -> dict[str, str]:
        if device not in self._texts:
            self._texts[device] = {
                path.relative_to(self.root).as_posix(): path.read_text("utf-8", errors="replace")
                for path in sorted((self.root / "kernels" / device).rglob("*"))
                if path.suffix in SUFFIXES[device] and path.is_file() and path.name[0] != "."
            }
        return self._texts[device]

    def kernel_file(self, name: Text, device: str) -> str | None:
        """The file that is named after the function, or else the one that defines it."""
        texts = self._kernel_texts(device)
        found = [path for path in texts if Path(path).stem == name.value]
        found = found or [path for path in texts if line_of_function(texts[path], name.value)]
        return _only(found, name, "name the file that defines it after the function")

    def _files_naming(self, name: Text, device: str) -> tuple[list[str], list[str], list[str]]:
        """Those that have the function's body, those that include it, and the others."""
        *namespaces, last = name.value.removeprefix("::").split("::")
        files = ProjectFiles("", self.root.resolve(), self.build)
        listed = map(os.path.normpath, files.options(device).sources)
        own = [*self._kernel_texts(device), *(e for e in listed if e.endswith(SUFFIXES[device]))]
        defining, including, others = list[str](), list[str](), list[str]()
        for path in dict.fromkeys(own):
            texts = list(map(files.read, files.with_includes([path], device)))
            if all(any(mentions(text, word) for text in texts) for word in (*namespaces, last)):
                bodies = [defines_function(text, last) for text in texts]
                (defining if bodies[0] else including if any(bodies) else others).append(path)
        return defining, including, others

    def launcher_file(self, name: Text, device: str) -> str | None:
        """With no body on any device, the function may come from a macro or a linked library."""
        defining, including, others = self._files_naming(name, device)
        if defining or including or not others:
            return _only(defining or including[:1], name, "rename one of the two")
        has_body = any(any(self._files_naming(name, each)[:2]) for each in SUFFIXES)
        return None if has_body else _only(others[:1], name, "")

    def _definitions(self, path: Path, name: Text) -> dict[str, ast.AST]:
        if path not in self._modules:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._modules[path] = dict(_top_level(ast.parse(path.read_bytes()).body))
            except (SyntaxError, ValueError, RecursionError) as error:
                message = f"{path.relative_to(self.root)} is not valid Python"
                raise MistakeError("unreadable-file", message, name.span, str(error)) from None
        return self._modules[path]

    def is_installed(self, name: Text) -> bool:
        """Whether `module:function` names a module that Python has, and `python/` does not."""
        if not (match := _PYTHON_FUNCTION.fullmatch(name.value)):
            return False
        top, *below = match[1].split(".")
        if any(os.path.exists(self.root / "python" / each) for each in (top, f"{top}.py")):
            return False
        spec = None if top == "__main__" else importlib.util.find_spec(top)
        for part in below:  # `find_spec` would import the packages on the way
            folders = spec and spec.submodule_search_locations
            spec = PathFinder.find_spec(part, list(folders)) if folders else None
        return bool(spec and spec.origin)

    def python_function(
        self, name: Text | None, count: int | None = None, keywords: Sequence[str] = ()
    ) -> str | None:
        """Return `module:function` if it exists and takes `count` arguments, or else report it."""
        if name is None:
            return None
        if not (match := _PYTHON_FUNCTION.fullmatch(name.value)):
            hint: Hint = "write `module:function`, where the module is in `python/`"
            raise MistakeError("bad-name", f"`{name.value}` names no function", name.span, hint)
        stem = self.root.joinpath("python", *match[1].split("."))
        path = next(filter(os.path.isfile, (stem / "__init__.py", stem.with_suffix(".py"))), None)
        if path is None:
            others = [name[:-3] for name in glob.glob("*.py", root_dir=stem.parent)]
            hint = suggest(stem.name, others) if others else "create it, or for a kernel install it"
            message = f"there is no {stem.relative_to(self.root)}.py"
            self.reporter.missing("missing-function", message, name.locate(*match.span(1)), hint)
            return None
        definitions = self._definitions(path, name)
        if match[2] not in definitions and definitions.keys().isdisjoint({"*", "__getattr__"}):
            message = f"{path.relative_to(self.root)} has no `{match[2]}`"
            hint = suggest(match[2], definitions) if definitions else "define it"
            self.reporter.missing("missing-function", message, name.locate(*match.span(2)), hint)
            return None
        if match[2] in definitions and count is not None:
            _check_arity(definitions[match[2]], name, count, keywords)
        return name.value
